"""Digests of a loader's rows, by which earlier work knows its data again."""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.trace.batches import copied, nbytes

_PIECE_BYTES = 2**18  # hashed at once
_ODD = 0x9E3779B97F4A7C15
MOST_ROWS = 2**21  # of one pass, whose digests are kept; so an endless stream takes bounded memory


class Used(NamedTuple):
    """What runs have trained on."""

    batches: int = 0
    order: int = 0  # a digest of all the batches, as they came
    pass_start: int = 0  # the batches before the last pass
    passes: int = 0  # a digest of the rows of each pass before it, whatever their order
    last: int = 0  # and of those of the last pass

    def may_be_shuffle_of(self, other: "Used") -> bool:
        """As far as the passes before the last can tell."""
        return (self.pass_start, self.passes) == (other.pass_start, other.passes)

    def before_last_pass(self) -> "Used":
        return Used(self.pass_start, 0, self.pass_start, self.passes)


@functools.cache
def _weights(leaf: int, words: int) -> np.ndarray:
    return np.random.PCG64(leaf).random_raw(words) | np.uint64(1)


def row_digests(batch: Leaves) -> np.ndarray:
    rows = np.zeros(len(batch[0]), np.uint64)
    for number, leaf in enumerate(batch):
        raw = np.ascontiguousarray(leaf).reshape(len(rows), -1).view(np.uint8)
        words = raw if raw.shape[1] % 4 else raw.view(np.uint32)
        rows += np.einsum("ij,j->i", words, _weights(number, words.shape[1]))
    # Without this mixing, rows could trade their parts unnoticed.
    rows = (rows ^ rows >> np.uint64(32)) * np.uint64(_ODD)
    return rows ^ rows >> np.uint64(29)


def _plus(digest: int, rows: np.ndarray) -> int:
    return (digest + int(rows.sum())) % 2**64


def are_among(rows: np.ndarray, others: np.ndarray) -> bool:
    """Each of them, as often as it stands there."""
    (rows, counts), others = np.unique(rows, return_counts=True), np.sort(others)
    return bool((others.searchsorted(rows, "right") - others.searchsorted(rows) >= counts).all())


class Tally:
    """Follows one course through a loader. Batches fetched ahead wait until they are counted."""

    def __init__(self, first: Leaves, used: Used, rows: np.ndarray | None):
        """`rows` are those of the last pass so far, or None if they are not to be kept."""
        self._first, self._waiting, self.used = first, deque[Leaves](), used
        self._at_once = max(1, _PIECE_BYTES // nbytes(first))
        self._rows, self._row_count = None if rows is None else [rows], 0
        self.pass_length = 0  # of the first, once it has ended

    @property
    def count(self) -> int:
        return self.used.batches

    @property
    def fetched(self) -> int:
        return self.count + len(self._waiting)

    @property
    def rows(self) -> np.ndarray | None:
        return None if self._rows is None else np.concatenate(self._rows)

    def add(self, batch: Leaves, is_a_copy: bool = False) -> None:
        self._waiting.append(batch if is_a_copy else copied(batch))

    def _begin_pass(self) -> None:
        passes = (self.used.passes * _ODD + self.used.last) % 2**64
        self.used = self.used._replace(pass_start=self.count, passes=passes, last=0)
        self._row_count = 0
        self._rows = None if self._rows is None else []

    def _count(self, batches: int) -> None:
        taken = [self._waiting.popleft() for _ in range(batches)]
        leaves = zip(zip(*taken, strict=True), self._first, strict=True)
        rows = row_digests([np.concatenate(x, dtype=like.dtype) for x, like in leaves if like.size])
        count, order, start, passes, last = self.used
        steps = np.arange(count, count + batches, dtype=np.uint64).repeat(
            [len(x[0]) for x in taken]
        )
        places = np.arange(self._row_count, self._row_count + len(rows), dtype=np.uint64)
        order = _plus(order, rows * (2 * (steps * np.uint64(_ODD) + places) + 1))
        self.used = Used(count + batches, order, start, passes, _plus(last, rows))
        self._row_count += len(rows)
        if self._rows is None or self._row_count > MOST_ROWS:
            self._rows = None
        else:
            self._rows.append(rows)

    def count_to(self, count: int) -> None:
        while (more := min(count - self.count, len(self._waiting), self._at_once)) > 0:
            if self.count - self.used.pass_start == self.pass_length > 0:
                self._begin_pass()
            if self.pass_length:
                more = min(more, self.used.pass_start + self.pass_length - self.count)
            self._count(more)
