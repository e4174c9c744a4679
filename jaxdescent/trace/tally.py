"""Digests of a loader's rows, by which earlier work knows its data again."""

import base64
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from jaxdescent.core.state import Leaves

_PIECE_BYTES = 2**18  # hashed at once
KNOWN_ROWS = 2**14  # by which a loader is known whose passes hold different rows
MOST_PASSES = 24  # in which those are looked for


class Used(NamedTuple):
    """What runs have trained on of a loader's first pass."""

    batches: int = 0
    is_whole: bool = False  # they went on into a second pass
    digest: int = 0
    rows: str = ""  # `Tally.known_rows` as base 64


def row_digests(batch: Leaves) -> list[int]:
    rows = zip(*batch, strict=True)
    return [xxhash.xxh3_64_intdigest(b"".join(x.tobytes() for x in row)) for row in rows]


@functools.cache
def _weights(leaf: int, words: int) -> np.ndarray:
    return np.random.PCG64(leaf).random_raw(words) | np.uint64(1)


class Tally:
    """A digest of all the rows in the first `count` batches, whatever their order.

    Batches that were fetched ahead wait until they are counted, and are then hashed together.
    """

    def __init__(self, first: Leaves, most_rows: int = 0):
        self._most_rows, self._new_rows = most_rows, [np.zeros(0, np.uint32)]
        self._dtypes = [leaf.dtype for leaf in first]
        self._widths = [leaf[0].nbytes for leaf in first]
        self._at_once = max(1, _PIECE_BYTES // (1 + len(first[0]) * sum(self._widths)))
        self._waiting: deque[list[bytes]] = deque()
        self.count = self.digest = 0
        self.has_ended = False

    @property
    def fetched(self) -> int:
        return self.count + len(self._waiting)

    def add(self, batch: Leaves) -> None:
        pairs = zip(batch, self._dtypes, strict=True)
        self._waiting.append([leaf.astype(dtype, copy=False).tobytes() for leaf, dtype in pairs])

    def count_to(self, count: int) -> None:
        while (more := min(count - self.count, len(self._waiting), self._at_once)) > 0:
            batches, rows = [self._waiting.popleft() for _ in range(more)], np.zeros(1, np.uint64)
            for leaf, width in enumerate(self._widths):
                if width:
                    raw = np.frombuffer(b"".join(batch[leaf] for batch in batches), np.uint8)
                    words = raw.reshape(-1, width).view(np.uint8 if width % 4 else np.uint32)
                    rows = rows + words @ _weights(leaf, words.shape[1])
            # Without this mixing, rows could trade their parts unnoticed.
            rows = (rows ^ rows >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
            rows ^= rows >> np.uint64(29)
            self.count, self.digest = self.count + more, (self.digest + int(rows.sum())) % 2**64
            if self._most_rows:
                self._new_rows.append(rows.astype(np.uint32))
                if sum(map(len, self._new_rows)) > 4 * self._most_rows:
                    self.known_rows()

    def known_rows(self) -> np.ndarray:
        """The lowest of the rows' digests, which are a fair sample of them."""
        self._new_rows = [np.unique(np.concatenate(self._new_rows))[: self._most_rows]]
        return self._new_rows[0]

    def used(self, step: int) -> Used:
        rows = base64.b64encode(self.known_rows().astype("<u4").tobytes()).decode()
        return Used(self.count, self.has_ended and step > self.count, self.digest, rows)


def tallied(first: Leaves, batches: Iterable[Leaves], most_rows: int = 0) -> Tally:
    tally = Tally(first, most_rows)
    for number, batch in enumerate(batches, 1):
        tally.add(batch)
        if number % 16 == 0:
            tally.count_to(number)
    tally.count_to(tally.fetched)
    return tally


def is_shuffle_of(used: Used, first: Leaves, new_pass: Callable[[], Iterator[Leaves]]) -> bool:
    """Whether passes hold what was `used`. One may drop some rows, or draw with replacement."""
    missing, digests = np.frombuffer(base64.b64decode(used.rows), "<u4"), []
    for number in range(MOST_PASSES):
        tally = tallied(first, new_pass(), 2**31)
        if (tally.count, tally.digest) == (used.batches, used.digest):
            return True
        if tally.count < used.batches or (used.is_whole and tally.count > used.batches):
            return False
        before, missing = len(missing), np.setdiff1d(missing, tally.known_rows())
        digests.append(tally.digest)
        if number and digests[0] == digests[1]:  # every pass has the same rows
            return tally.count > used.batches and not len(missing)
        if number and (not len(missing) or before == len(missing) > 64):
            break
    return not len(missing)
