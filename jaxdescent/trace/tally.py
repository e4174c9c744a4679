"""Digests of a loader's rows, by which earlier work knows its data again."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxdescent.core.state import Leaves

_PIECE_BYTES = 2**18  # hashed at once
MOST_ROWS = 2**21  # whose digests are kept, so that an endless stream takes bounded memory
MOST_PASSES = 24  # of a new shuffle, in which they are looked for
FEW = 4  # new rows that chance could bring just after a pass that brought none


class Used(NamedTuple):
    """What runs have trained on. A digest is the sum of its rows', whatever their order."""

    batches: int = 0  # no later one held a new row
    digest: int = 0
    pass_length: int = 0  # of the first pass, if they went beyond it
    pass_digest: int = 0

    def joined(self, other: "Used") -> "Used":
        return Used(*max(self[:2], other[:2]), *(self if self.pass_length else other)[2:])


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
    rows = (rows ^ rows >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return rows ^ rows >> np.uint64(29)


def _plus(digest: int, rows: np.ndarray) -> int:
    return (digest + int(rows.sum())) % 2**64


def _look_up(rows: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of each row among the ordered ones, and whether it is there."""
    places = ordered.searchsorted(rows)
    return places, ordered.take(places, mode="clip") == rows


class _Hasher:
    """Hashes many small batches at once. It copies each, since a loader may reuse its arrays."""

    def __init__(self, first: Leaves):
        self._kinds = [(leaf.dtype, leaf[0].size) for leaf in first]
        self.at_once = max(1, _PIECE_BYTES // (1 + sum(leaf.nbytes for leaf in first)))

    def copy(self, batch: Leaves) -> list[bytes]:
        pairs = zip(batch, self._kinds, strict=True)
        return [leaf.astype(dtype, copy=False).tobytes() for leaf, (dtype, _) in pairs]

    def rows(self, copies: Sequence[list[bytes]]) -> np.ndarray:
        leaves = zip(zip(*copies, strict=True), self._kinds, strict=True)
        return row_digests(
            [np.frombuffer(b"".join(x), dtype).reshape(-1, n) for x, (dtype, n) in leaves if n]
        )


def digest_of(
    first: Leaves, batches: Iterable[Leaves], see: Callable[[np.ndarray], None] = lambda _: None
) -> tuple[int, int]:
    """Their number and their digest. `see` gets those of their rows, a piece at a time."""
    hasher, count, digest = _Hasher(first), 0, 0
    for copies in itertools.batched(map(hasher.copy, batches), hasher.at_once):
        see(rows := hasher.rows(copies))
        count, digest = count + len(copies), _plus(digest, rows)
    return count, digest


class KnownRows:
    """A set of digests, as sorted runs of falling length. Past `MOST_ROWS`, it forgets all."""

    def __init__(self) -> None:
        self._room, self._runs = MOST_ROWS, list[np.ndarray]()
        self._unsorted, self._unsorted_count = list[np.ndarray](), 0

    def add(self, rows: np.ndarray | None) -> None:
        """None stands for more than can be kept."""
        if rows is None:
            self._room = -1
        elif self._room >= 0:
            self._unsorted.append(rows)
            self._unsorted_count += len(rows)
        if self._unsorted_count > self._room:
            self._sort()

    def _outside_runs(self, rows: np.ndarray) -> np.ndarray:
        rows = np.sort(rows)
        for run in self._runs:
            rows = rows[~_look_up(rows, run)[1]]
        return rows

    def _sort(self) -> None:
        if self._unsorted and len(rows := self._outside_runs(np.concatenate(self._unsorted))):
            rows = rows[np.append(True, rows[1:] != rows[:-1])]
            self._room -= len(rows)
            while self._runs and len(self._runs[-1]) <= 2 * len(rows):
                rows = np.sort(np.concatenate([self._runs.pop(), rows]))
            self._runs.append(rows)
        self._unsorted, self._unsorted_count = [], 0
        if self._room < 0:
            self._runs = []

    def unknown(self, rows: np.ndarray) -> np.ndarray:
        self._sort()
        return self._outside_runs(rows) if self._runs else rows

    def all(self) -> np.ndarray | None:
        self._sort()
        if len(self._runs) > 1:
            self._runs = [np.sort(np.concatenate(self._runs), kind="stable")]
        return None if self._room < 0 else next(iter(self._runs), np.zeros(0, np.uint64))


class Tally:
    """Follows one course through a loader. Batches fetched ahead wait until they are counted."""

    def __init__(self, first: Leaves, known: KnownRows):
        self._hasher, self._known, self._waiting = _Hasher(first), known, deque[list[bytes]]()
        self.count = self._digest = 0
        self.pass_length = 0  # of the first, once it has ended
        self.used = Used()
        self._news = deque[tuple[int, int]](maxlen=2**16)  # when rows were new, and how many

    @property
    def fetched(self) -> int:
        return self.count + len(self._waiting)

    def add(self, batch: Leaves) -> None:
        self._waiting.append(self._hasher.copy(batch))

    def count_to(self, count: int) -> None:
        while (more := min(count - self.count, len(self._waiting), self._hasher.at_once)) > 0:
            if self.count == self.pass_length:
                self.used = Used(*self.used[:2], self.count, self._digest)
            if self.count < self.pass_length:
                more = min(more, self.pass_length - self.count)
            elif self.pass_length:  # short pieces at first, to see how soon new rows cease
                more = min(more, max(self.pass_length, self.count // 8))
            rows = self._hasher.rows([self._waiting.popleft() for _ in range(more)])
            self.count, self._digest = self.count + more, _plus(self._digest, rows)
            if len(new := self._known.unknown(rows) if self.used.pass_length else rows):
                self._known.add(new)
                self._news.append((self.count, len(new)))
                self.used = Used(self.count, self._digest, *self.used[2:])

    @property
    def most_unmet(self) -> int | None:
        """The most rows that a new shuffle of the same data could add, once a pass has ended."""
        if not self.used.pass_length:
            return None
        quiet_passes = (self.count - self.used.batches) // self.pass_length
        if quiet_passes:
            return (FEW - 1) // quiet_passes
        return FEW + 2 * sum(
            rows for end, rows in self._news if end > self.count - self.pass_length
        )


def is_shuffle_of(
    used: Used,
    rows: np.ndarray | None,
    most_unmet: int | None,
    first: Leaves,
    new_pass: Callable[[], Iterator[Leaves]],
) -> bool:
    """Whether passes hold the sorted `rows` that were used. One may drop some, or repeat some."""
    earlier = used[2:] if used.pass_length else used[:2]
    if rows is None:
        return digest_of(first, new_pass()) == earlier
    is_missing, passes = np.ones(len(rows), bool), list[tuple[int, int]]()
    unmet = set[int]()

    def see(found: np.ndarray) -> None:
        places, is_known = _look_up(found, rows)
        is_missing[places[is_known]] = False
        if most_unmet is not None and len(unmet) <= most_unmet and len(passes) < 2:
            unmet.update(found[~is_known].tolist())

    while len(rows) and len(passes) < MOST_PASSES:
        before = is_missing.sum()
        passes.append(this := digest_of(first, new_pass(), see))
        if this[0] < earlier[0] or (used.pass_length and this[0] > earlier[0]):
            return False
        if most_unmet is not None and len(unmet) > most_unmet:
            return False
        if this == earlier and not is_missing.any():
            return True
        if len(passes) == 2 and passes[0] == this:  # every pass has the same rows
            return this[0] > earlier[0] and not is_missing.any()
        if len(passes) > 1 and (not is_missing.any() or before == is_missing.sum() > 64):
            break
    return not is_missing.any()
