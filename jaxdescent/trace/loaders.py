"""Data that comes a batch at a time: an iterator, a loader, or a function that returns one."""

import itertools
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.trace import tape
from jaxdescent.trace.batches import BatchReader, copied, nbytes
from jaxdescent.trace.data import is_typed_out
from jaxdescent.trace.tally import KnownRows, Tally, Used, digest_of, is_shuffle_of, row_digests

AHEAD_BYTES = 2**25  # of a first pass that is read only to count it
PEEKED = 512  # batches, at most, in which a short one is looked for before compiling
SEARCHED = 10_000  # batches of a loader with no length, in which known rows are looked for
UNKNOWN_EPOCH = 100  # steps that stand for an epoch where its length is not known
OTHER_ORDER = (
    "data is shuffled anew, so the runs that are left would get other batches than those that they "
    "are ranked with; give the loader the same seed for its order in every call"
)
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


def _one_pass(source: Any, argument: str) -> Iterator[Any]:
    opened = source if isinstance(source, Iterable) else source()
    if (
        not isinstance(opened, Iterable)
        or isinstance(opened, tuple | Mapping)
        or hasattr(opened, "shape")
    ):
        raise TypeError(
            f"{argument} is a function that returned a {type(opened).__name__}; return an iterator "
            "or a list of batches"
        )
    iterator = iter(opened)  # only once, since that rewinds a loader that is its own iterator
    with suppress(StopIteration):
        while True:
            yield next(iterator)


def _first_of(batches: Iterator[Any], argument: str) -> Any:
    if (batch := next(batches, None)) is None:
        raise ValueError(f"{argument} gave no batches; if it has been used up, {_AFRESH}")
    return batch


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def joined(source: Any, argument: str, data: Any, most_bytes: int) -> Any:
    """One pass over held-out batches, as one batch that is laid out as `data` is."""
    batches = _one_pass(source, argument)
    read = BatchReader(_first_of(batches, argument), argument, jax.tree.leaves(data, is_typed_out))
    parts, total = [read.first.leaves], 0
    for number, batch in enumerate(batches, 2):
        parts.append(copied(read(batch, number)))
        if (total := total + nbytes(parts[-1])) > most_bytes:
            raise MemoryError(
                f"{argument} is a loader with over {most_bytes:,} bytes of batches, which are all "
                "held at once; make it end sooner, or pass memory-mapped arrays"
            )
    return read.first.tree.unflatten(map(np.concatenate, zip(*parts, strict=True)))


@dataclass
class _Place:
    """How far a source has been used. An iterator's outlives the call, so no batch is lost."""

    read: BatchReader
    unused: deque[Leaves]  # batches that have been read, but not trained on
    tally: Tally  # of the latest runs
    step: int = 0


_left_at: deque[tuple[Callable[[], Any], _Place]] = deque(maxlen=4)


def _recall(iterator: Iterator[Any]) -> _Place | None:
    return next((place for source, place in reversed(_left_at) if source() is iterator), None)


def _remember(iterator: Iterator[Any], place: _Place) -> None:
    try:
        _left_at.append((weakref.ref(iterator, lambda _: place.unused.clear()), place))
    except TypeError:  # the built-in ones allow no weak reference
        _left_at.append((lambda: iterator, place))


class Loader:
    """`first` is its first batch. `may_go_on` says that the call could resume an earlier one."""

    def __init__(self, source: Any, by_epochs: bool, may_go_on: bool):
        self._source, self._by_epochs, self._pass = source, by_epochs, _one_pass(source, "data")
        self.is_one_shot = isinstance(source, Iterator) and not isinstance(source, Sized)
        earlier = _recall(source) if self.is_one_shot else None
        self._goes_on = bool(earlier and may_go_on)
        self.rows = KnownRows()  # that runs have had
        if self.is_one_shot:  # it cannot be shuffled anew
            self.rows.add(None)
        if earlier and (may_go_on or earlier.unused):
            self._place = earlier
        else:
            read = BatchReader(_first_of(self._pass, "data"), "data")
            leaves = read.first.leaves
            self._place = _Place(read, deque([leaves]), Tally(leaves, self.rows))
            if self.is_one_shot:
                _remember(source, self._place)
        self.first, self.example = self._place.read.first, self._place.read.example
        self._has_begun, self._short = False, 0
        self.is_reshuffled = False  # whether its order differs from that of an earlier call
        self.is_resumed = False  # whether some runs have had batches in an earlier call
        self.furthest = 0  # the step that any of those runs has reached
        self.is_shared = False  # whether later runs need the batches that the first ones get
        self._tape: tape.Tape | None = None
        # The batches that follow a check of earlier work, and the step at which they begin.
        self._checked: tuple[Iterator[Leaves], int] | None = None
        self.used = Used()  # the most that any runs have had
        self.length = self._stated_length() or (self._counted() if by_epochs else None)

    def _stated_length(self) -> int | None:
        try:
            length = len(self._source)
        except (TypeError, NotImplementedError):
            return None
        return length if length < 2**31 or self._by_epochs else None

    def _counted(self) -> int:
        unused, room = self._place.unused, AHEAD_BYTES // nbytes(self.first.leaves)
        count, before = len(unused), self._place.step * self._goes_on
        if self.is_one_shot and (left := operator.length_hint(self._source, -1)) >= 0:
            return before + count + left
        for count, batch in enumerate(self._pass, len(unused) + 1):
            if count <= room or self.is_one_shot:
                unused.append(copied(self._place.read(batch, count)))
            if count > room and self.is_one_shot:
                raise ValueError(
                    f"epochs was given, but data is an iterator that has not ended after {count:,} "
                    f"batches and cannot be counted; give `steps` instead, or {_AFRESH}"
                )
        if count > len(unused):
            unused.clear()
            self._pass = _one_pass(self._source, "data")
        return before + count

    def short_size(self, steps: int) -> int:
        """That of a short batch among the first, or 0. To know it early saves compiling twice."""
        ahead, size = self._place.unused, self.first.count
        room = min(steps, PEEKED, AHEAD_BYTES // 8 // nbytes(self.first.leaves))
        try:
            while ahead and not self._has_begun and len(ahead) < room and len(ahead[-1][0]) == size:
                ahead.append(copied(self._place.read(next(self._pass), len(ahead) + 1)))
        except StopIteration:
            pass
        except Exception as error:  # the steps before it are still to be taken
            self._pass = _raising(error)
        self._short = next((len(x) for x, *_ in ahead if len(x) < size), self._short)
        return self._short

    def _another_pass(self) -> Iterator[Leaves]:
        self._place.unused.clear()  # a loader may serve only one pass at a time
        self._pass = _one_pass(self._source, "data")
        for number, batch in enumerate(_one_pass(self._source, "data"), 1):
            yield self._place.read(batch, number)

    @property
    def most_unmet(self) -> int | None:
        return self._place.tally.most_unmet

    def has_rows(self, used: Used, rows: np.ndarray | None, most_unmet: int | None) -> bool:
        """Whether it is the data that earlier runs `used`, shuffled anew."""
        is_known = used == self.used and (rows is None or not len(self.rows.unknown(rows)))
        self.used, most = self.used.joined(used), self.length or max(SEARCHED, used.batches + 1)
        self.rows.add(rows)
        return not self.is_one_shot and (
            is_known
            or is_shuffle_of(
                used,
                rows,
                most_unmet,
                self.first.leaves,
                lambda: itertools.islice(self._another_pass(), most),
            )
        )

    def replays(self, used: Used, start: int, steps: int) -> bool:
        """Whether it begins with what earlier runs `used`. No run needs a batch before `start`."""
        is_known, count = used == self.used or (self._goes_on and self._place.step), used.batches
        self.used = self.used.joined(used)
        if is_known:
            return True
        batches = self._from_the_start(steps)
        if start < count and (self.is_one_shot or not self.is_shared):
            tape.refuse_if_no_room(count * nbytes(self.first.leaves))
            batches = tape.Tape(iter(batches), count + 1)
        rest = iter(batches)
        is_same = digest_of(self.first.leaves, self._passing(rest, 0, count)) == used[:2]
        if is_same and used.pass_length:
            if count == used.pass_length:  # only the next batch shows whether the pass has ended
                rest = itertools.chain([next(rest)], rest)
            is_same = self._place.tally.pass_length == used.pass_length
        self._checked = (iter(batches), 0) if isinstance(batches, tape.Tape) else (rest, count)
        return is_same

    def _next_pass(self, before: int) -> Iterator[Leaves]:
        unused, ahead = self._place.unused, []
        if self._has_begun:
            self._pass = _one_pass(self._source, "data")
        else:
            self._has_begun, ahead = True, list(unused)
        if not self.is_one_shot:
            unused.clear()
        count = len(ahead)
        while ahead:
            yield ahead.pop(0)
        for number, batch in enumerate(self._pass, before + count + 1):
            leaves = self._place.read(batch, number)
            if self.is_one_shot:
                unused.append(leaves := copied(leaves))
            yield leaves

    def _passes(self, given: int, steps: int) -> Iterator[Leaves]:
        """`given` counts the batches that an earlier call has had of the first pass."""
        length, first = self.length or 0, 0
        if not given or self._place.tally.fetched < given:
            self._place.tally = Tally(self.first.leaves, self.rows)
        tally = self._place.tally
        while True:
            before = given
            for given, batch in enumerate(self._next_pass(before), before + 1):
                if self._by_epochs and given - first > length:
                    break
                if given == tally.fetched + 1:
                    tally.add(batch)
                yield batch
            if given == before:
                raise ValueError(
                    f"data ended after {given:,} batches, but the budget is {steps:,} steps; lower "
                    f"the budget, or to go through it again, {_AFRESH}"
                )
            if self._by_epochs and given - first != length:
                raise ValueError(
                    f"an epoch of data should have {length:,} batches, but the one from step "
                    f"{first:,} had {given - first if given - first < length else 'more'}; give "
                    "`steps` in place of epochs"
                )
            first, tally.pass_length = given, tally.pass_length or given

    def _from_the_start(self, steps: int) -> Iterable[Leaves]:
        if self.is_shared and not self.is_one_shot and self._tape is None:
            needed = steps * nbytes(self.first.leaves)
            if needed > tape.MEMORY_BYTES:  # one that repeats its order is spared the file
                again = next(self._another_pass())
                if np.array_equal(row_digests(again), row_digests(self.first.leaves)):
                    return self._passes(0, steps)
            tape.refuse_if_no_room(needed)
            self._tape = tape.Tape(self._passes(0, steps), sys.maxsize)
        return self._tape or self._passes(0, steps)

    def trained_to(self, step: int) -> None:
        place = self._place
        for _ in range(min(step - place.step, len(place.unused)) * self.is_one_shot):
            place.unused.popleft()
        place.step = max(place.step, step)
        place.tally.count_to(step)
        self.used = self.used.joined(place.tally.used)

    def batches(self, starts: set[int], steps: int) -> Iterator[Leaves]:
        """For runs that stand at these steps. Only a replay goes through earlier epochs again."""
        start = min(starts)
        checked, self._checked = self._checked, None
        if checked and checked[1] <= start:
            yield from self._skipping(*checked, start)
        if self._has_begun and self.is_one_shot:
            raise ValueError(
                "data is an iterator, which can be read only once, and the runs that come next "
                f"need its batches again; {_AFRESH}"
            )
        if self.is_shared and self.is_reshuffled and start < self.furthest:
            raise ValueError(OTHER_ORDER)
        if self._goes_on and self.is_resumed and starts != {self._place.step}:
            raise ValueError(
                "data is an iterator that does not stand at step "
                f"{min(starts - {self._place.step}):,}, where some runs do; pass it from its start"
            )
        if self._goes_on and start:
            yield from self._passes(start, steps)
        self._place.step = 0
        batches = iter(self._from_the_start(steps))
        skipped = start % (self.length or 1) if self.is_reshuffled else start
        yield from self._skipping(batches, 0, skipped)

    def _passing(self, batches: Iterator[Leaves], first: int, stop: int) -> Iterator[Leaves]:
        """Batches that earlier runs have trained on."""
        for step in range(first + 1, stop + 1):
            yield next(batches)
            if step % 32 == 0 or step == stop:
                self.trained_to(step)

    def _skipping(self, batches: Iterator[Leaves], first: int, start: int) -> Iterator[Leaves]:
        deque(self._passing(batches, first, start), maxlen=0)
        yield from batches
