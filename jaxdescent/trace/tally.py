"""Digests of a loader's rows, by which earlier work knows its data again."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from jaxdescent.core.state import Leaves

_PIECE_BYTES = 2**18  # hashed at once
MOST_PASSES = 8  # in which known rows are looked for


class Used(NamedTuple):
    """What runs have trained on of a loader's first pass."""

    batches: int = 0
    is_whole: bool = False  # they went on into a second pass
    digest: int = 0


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

    def __init__(self, first: Leaves):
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
            self.digest = (self.digest + int((rows ^ rows >> np.uint64(29)).sum())) % 2**64
            self.count += more


def tallied(first: Leaves, batches: Iterable[Leaves]) -> tuple[int, int]:
    """The count and the digest of all these."""
    tally = Tally(first)
    for number, batch in enumerate(batches, 1):
        tally.add(batch)
        if number % 16 == 0:
            tally.count_to(number)
    tally.count_to(tally.fetched)
    return tally.count, tally.digest


def is_shuffle_of(
    used: Used, known_rows: list[int], first: Leaves, new_pass: Callable[[], Iterator[Leaves]]
) -> bool:
    """Whether passes hold what was `used`. If that was only a part, `known_rows` stand for it."""
    missing, tallies = set(known_rows), []

    def ticking_off(batch: Leaves) -> Leaves:
        missing.difference_update(row_digests(batch) if missing else ())
        return batch

    for number in range(MOST_PASSES):
        tallies.append(tallied(first, map(ticking_off, new_pass())))
        if tallies[-1] == (used.batches, used.digest):
            return True
        if used.is_whole and tallies[-1][0] != used.batches:
            return False
        if number and tallies[0] == tallies[1]:  # every pass has the same rows
            return used.batches < tallies[0][0] and not missing
        if number and not missing:  # a pass drops some, or draws with replacement
            return True
    return len(missing) <= len(known_rows) // 10
