"""Data that comes a batch at a time: an iterator, a loader, or a function that returns one."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Leaves
from jaxdescent.trace.data import as_array, in_order_of, read_rows

AHEAD_BYTES = 2**25  # of a first pass that is read only to count it
PEEKED = 512  # batches, at most, in which a short one is looked for before compiling
UNKNOWN_EPOCH = 100  # steps that stand for an epoch where its length is not known
_AFRESH = "pass a loader, or a function that returns a fresh iterator"


def is_loader(data: Any) -> bool:
    is_array = any(hasattr(data, name) for name in ("__array__", "__array_interface__", "shape"))
    if (
        is_array
        or isinstance(data, Sequence | Set | Mapping)
        or not jax.tree_util.all_leaves([data])
    ):
        return False
    return isinstance(data, Iterable) or callable(data)


def _nbytes(batch: Leaves) -> int:
    return sum(leaf.nbytes + 128 for leaf in batch)


def _drawn_from(iterator: Iterator[Any]) -> Iterator[Any]:
    """A further `for` over a loader that is its own iterator would rewind it."""
    with suppress(StopIteration):
        while True:
            yield next(iterator)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


class Loader:
    """`first` is its first batch, which all the others must be like, though they may be shorter."""

    def __init__(self, source: Any, argument: str, by_epochs: bool):
        self._source, self._argument, self._by_epochs = source, argument, by_epochs
        self._pass = self._open()
        self.example = next(self._pass, None)  # the first batch as it came
        if self.example is None:
            raise ValueError(f"{argument} gave no batches; if it has been used up, {_AFRESH}")
        rows = read_rows(self.example, argument)
        leaves = list(map(np.array, rows.leaves))  # a loader may write over its arrays
        self.first = Rows(leaves, rows.names, rows.tree)
        self._originals = rows.tree.flatten_up_to(self.example)
        self._kinds = [(leaf.shape, leaf.dtype) for leaf in leaves]
        self._ahead: deque[Leaves] | None = deque([leaves])  # None once training has had them
        self._short = 0
        self.length = self._stated_length() or (self._counted() if by_epochs else None)

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self._source, Iterator) and not isinstance(self._source, Sized)

    def _open(self) -> Iterator[Any]:
        opened = self._source if isinstance(self._source, Iterable) else self._source()
        if (
            not isinstance(opened, Iterable)
            or isinstance(opened, tuple | Mapping)
            or hasattr(opened, "shape")
        ):
            raise TypeError(
                f"{self._argument} is a function that returned a {type(opened).__name__}; return "
                "an iterator or a list of batches"
            )
        return _drawn_from(iter(opened))

    def _stated_length(self) -> int | None:
        try:
            length = len(self._source)
        except (TypeError, NotImplementedError):
            return None
        return length if length < 2**31 or self._by_epochs else None

    def _counted(self) -> int:
        assert self._ahead is not None
        if self.is_one_shot and (left := operator.length_hint(self._source, -1)) >= 0:
            return 1 + left
        count, room = 1, AHEAD_BYTES // _nbytes(self.first.leaves)
        for count, batch in enumerate(self._pass, 2):
            if count <= room:
                self._ahead.append(list(map(np.array, self.leaves_of(batch, count))))
            elif self.is_one_shot:
                raise ValueError(
                    f"epochs was given, but data is an iterator that has not ended after {count:,} "
                    f"batches and cannot be counted; give `steps` instead, or {_AFRESH}"
                )
        self._pass = iter(())
        if count > max(room, 1):
            self._ahead = None
        return count

    def short_size(self, steps: int) -> int:
        """That of a short batch among the first, or 0. To know it early saves compiling twice."""
        ahead, size = self._ahead or deque(), self.first.count
        room = min(steps, PEEKED, AHEAD_BYTES // 8 // _nbytes(self.first.leaves)) if ahead else 0
        try:
            while len(ahead) < room and len(ahead[-1][0]) == size:
                ahead.append(list(map(np.array, self.leaves_of(next(self._pass), len(ahead) + 1))))
        except StopIteration:
            pass
        except Exception as error:  # the steps before it are still to be taken
            self._pass = _raising(error)
        self._short = next((len(x) for x, *_ in ahead if len(x) < size), self._short)
        return self._short

    def leaves_of(self, batch: Any, number: int) -> Leaves:
        first = self.first
        try:
            found = first.tree.flatten_up_to(batch)
        except ValueError:
            raise ValueError(
                f"batch {number:,} of {self._argument} is {jax.tree.structure(batch)}, but the "
                f"first is {first.tree}; give every batch the same structure"
            ) from None
        leaves = [
            x
            if type(x) is np.ndarray
            else np.asarray(as_array(in_order_of(x, name, own, "the first batch"), name))
            for x, name, own in zip(found, first.names, self._originals, strict=True)
        ]
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != self._kinds:
            self._check_unlike(leaves, number)
        return leaves

    def _check_unlike(self, leaves: Leaves, number: int) -> None:
        for leaf, own, name in zip(leaves, self.first.leaves, self.first.names, strict=True):
            rows = leaves[0].shape[0] if leaves[0].ndim else 0
            fits = np.can_cast(
                leaf.dtype, own.dtype, "same_kind" if own.dtype.kind == "f" else "safe"
            )
            if not (fits and 0 < rows <= len(own) and leaf.shape == (rows, *own.shape[1:])):
                raise ValueError(
                    f"{name} is {leaf.dtype}{list(leaf.shape)} in batch {number:,}, but "
                    f"{own.dtype}{list(own.shape)} in the first; a later batch may only have fewer "
                    "rows, so pad or cast them alike"
                )

    def _one_pass(self, before: int) -> Iterator[Leaves]:
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            self._pass = self._open()
        count = len(ahead or ())
        while ahead:
            yield ahead.popleft()
        for number, batch in enumerate(self._pass, before + count + 1):
            yield self.leaves_of(batch, number)

    def _passes(self, steps: int) -> Iterator[Leaves]:
        given = 0
        while True:
            before = given
            for given, batch in enumerate(self._one_pass(before), before + 1):
                if self._by_epochs and given - before > (self.length or 0):
                    break
                yield batch
            if given == before:
                raise ValueError(
                    f"data ended after {given:,} batches, but the budget is {steps:,} steps; lower "
                    f"the budget, or to go through it again, {_AFRESH}"
                )
            if self._by_epochs and given - before != self.length:
                got = given - before if given - before < (self.length or 0) else "more"
                raise ValueError(
                    f"an epoch of data should have {self.length:,} batches, but the one from step "
                    f"{before:,} had {got}; give `steps` in place of epochs"
                )

    def batches(self, start: int, steps: int, is_replay: bool) -> Iterator[Leaves]:
        """Those from step `start` on. Only a replay goes through the earlier epochs again."""
        if self._ahead is None and self.is_one_shot:
            raise ValueError(
                "data is an iterator, which can be read only once, and the runs that come next "
                f"need its batches again; {_AFRESH}"
            )
        within_epoch = start % self.length if self.length and not self.is_one_shot else 0
        yield from itertools.islice(self._passes(steps), start if is_replay else within_epoch, None)

    def joined(self, most_bytes: int) -> Any:
        """One pass, as one batch."""
        batches, total = [], 0
        for batch in self._one_pass(0):
            batches.append(list(map(np.array, batch)))
            if (total := total + _nbytes(batch)) > most_bytes:
                raise MemoryError(
                    f"{self._argument} is a loader with over {most_bytes:,} bytes of batches, "
                    "which are all held at once; make it end sooner, or pass memory-mapped arrays"
                )
        return self.first.tree.unflatten(map(np.concatenate, zip(*batches, strict=True)))
