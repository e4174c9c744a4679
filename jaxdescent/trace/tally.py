"""Digests of a loader's rows, by which earlier work knows its data again."""

import functools
from collections import deque
from collections.abc import Iterable

import numpy as np
import xxhash

from jaxdescent.core.state import Leaves

_PIECE_BYTES = 2**18  # hashed at once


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


def tallied(first: Leaves, batches: Iterable[Leaves]) -> list[int]:
    """The count and the digest of all these."""
    tally = Tally(first)
    for number, batch in enumerate(batches, 1):
        tally.add(batch)
        if number % 16 == 0:
            tally.count_to(number)
    tally.count_to(tally.fetched)
    return [tally.count, tally.digest]
