"""Keeps a loader in step with the runs that train on it, from one call to the next."""

import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.trace import tape
from jaxdescent.trace.batches import BatchReader, copied, nbytes
from jaxdescent.trace.sources import AFRESH, first_of, one_pass
from jaxdescent.trace.tally import Tally, Used, are_among, row_digests

AHEAD_BYTES = 2**25  # of a first pass that is read only to count it
PEEKED = 512  # batches, at most, in which a short one is looked for before compiling
SEARCHED = 10_000  # batches of a loader with no length, in which the end of a pass is looked for
UNKNOWN_EPOCH = 100  # steps that stand for an epoch where its length is not known
_OTHER_ORDER = (
    "data is shuffled anew, so the runs that are left would get other batches than those that they "
    "are ranked with; make the loader anew with the seed that it had, or pass assume_same='data' "
    "to accept that"
)
_COUNT = operator.attrgetter("count")


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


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
        self._source, self._by_epochs, self._pass = source, by_epochs, one_pass(source, "data")
        self.is_one_shot = isinstance(source, Iterator) and not isinstance(source, Sized)
        earlier = _recall(source) if self.is_one_shot else None
        self._goes_on = bool(earlier and may_go_on)
        if earlier and (may_go_on or earlier.unused):
            self._place = earlier
        else:
            read = BatchReader(first_of(self._pass, "data"), "data")
            leaves = read.first.leaves
            self._place = _Place(read, deque([leaves]), Tally(leaves, Used(), None))
            if self.is_one_shot:
                _remember(source, self._place)
        self.first, self.example = self._place.read.first, self._place.read.example
        self._has_begun, self._short = False, 0
        self.is_reshuffled = False  # whether its order differs from that of an earlier call
        self.is_resumed = False  # whether some runs have had batches in an earlier call
        self.is_assumed = False  # whether the caller vouches for it, in any order
        self.is_shared = False  # whether later runs need the batches that the first ones get
        self.latest_windows = deque[Any](maxlen=3)  # with their first steps, to explain a NaN
        self._tape: tape.Tape | tape.Repeating | None = None
        # The batches that follow a check of earlier work, and the step at which they begin.
        self._checked: tuple[Iterator[Leaves], int] | None = None
        self._base = Used()  # where its first pass stands in the runs' course
        self._longest = self._tally(Used())  # of the runs that have had the most batches
        self._recognised, self._has_fed = set[Used](), False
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
                    f"batches and cannot be counted; give `steps` instead, or {AFRESH}"
                )
        if count > len(unused):
            unused.clear()
            self._pass = one_pass(self._source, "data")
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

    def _begins_alike_again(self) -> bool:
        self._place.unused.clear()  # a loader may serve only one pass at a time
        self._pass = one_pass(self._source, "data")
        again = self._place.read(next(one_pass(self._source, "data")), 1)
        return np.array_equal(row_digests(again), row_digests(self.first.leaves))

    def _tally(self, used: Used) -> Tally:
        no_rows = np.zeros(0, np.uint64)
        return Tally(self.first.leaves, used, None if self.is_one_shot else no_rows)

    def record(self) -> tuple[Used, np.ndarray | None]:
        """What runs have had, with the rows of a pass that they may have left unfinished."""
        used = self._longest.used
        is_whole = used.batches - used.pass_start == (self._longest.pass_length or self.length)
        if self.is_reshuffled and self._has_fed and not self.is_one_shot:  # no one order gives them
            used = used._replace(order=0)
        return used, None if is_whole else self._longest.rows

    def _begin_at(self, base: Used) -> None:
        self._base, self._tape, self._checked = base, None, None
        self._place.tally = self._tally(base)

    def assume(self, used: Used, begins_alike: bool) -> None:
        """Take it for the data that earlier runs `used`. Only a new order is not read through."""
        self._longest = max(self._longest, Tally(self.first.leaves, used, None), key=_COUNT)
        self.is_assumed, self.is_reshuffled = True, self.is_reshuffled or not begins_alike
        if not (begins_alike or self._has_fed or self.is_shared):
            has_passes = self.length and not self.is_one_shot
            step = used.pass_start if has_passes else used.batches
            self._begin_at(Used(step, pass_start=step))

    def _follow(self, tally: Tally, batches: Iterator[Leaves], stop: int) -> None:
        for step, batch in enumerate(self._passing(batches, tally.count, stop), tally.count + 1):
            tally.pass_length = self._place.tally.pass_length
            tally.add(batch)
            if step % 32 == 0 or step == stop:
                tally.count_to(step)

    def _pass_holds(self, rows: np.ndarray | None, tally: Tally, rest: Iterator[Leaves]) -> bool:
        """Reads on to the end of the pass that `tally` is in."""
        if rows is None:
            return False
        if length := tally.pass_length or self.length:
            self._follow(tally, rest, tally.used.pass_start + length)
        else:
            for batch in self._passing(rest, tally.count, tally.count + SEARCHED):
                if self._place.tally.pass_length:
                    break
                tally.add(batch)
                tally.count_to(tally.fetched)
            else:
                return False
        return (found := tally.rows) is not None and are_among(rows, found)

    def recognises(self, used: Used, rows: np.ndarray | None, start: int, steps: int) -> bool:
        """Whether it gives again what earlier runs `used`, perhaps with each pass shuffled anew.

        No run needs a batch before `start`.
        """
        self._longest = longest = max(
            self._longest, Tally(self.first.leaves, used, rows), key=_COUNT
        )
        if used in self._recognised:
            return True
        if self._goes_on and self._place.step:  # it is the iterator that they had, or none
            return self._place.tally.used == used
        if self._base.batches:
            self._begin_at(Used())
        batches, tally = self._from_the_start(steps), self._tally(Used())
        if start < used.batches and (self.is_one_shot or not self.is_shared):
            tape.refuse_if_no_room(used.batches * nbytes(self.first.leaves))
            batches = tape.Tape(iter(batches), used.batches)
        self._follow(tally, rest := iter(batches), used.batches)
        is_taped = isinstance(batches, tape.Tape)
        self._checked = (iter(batches), 0) if is_taped else (rest, used.batches)
        if tally.used.order != used.order:
            if self.is_one_shot or not tally.used.may_be_shuffle_of(used):
                return False
            self.is_reshuffled = True
            if tally.used.last != used.last:
                if not self._pass_holds(rows, tally, rest):
                    return False
                self._longest = longest
                self._begin_at(used.before_last_pass())
        self._recognised.add(used)
        return True

    def _next_pass(self, before: int) -> Iterator[Leaves]:
        unused, ahead = self._place.unused, []
        if self._has_begun:
            self._pass = one_pass(self._source, "data")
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
        length, first = self.length or 0, 0 if given else self._base.batches
        if not given or self._place.tally.fetched < given:
            self._place.tally = self._tally(self._base)
        given, tally = given or first, self._place.tally
        while True:
            before = given
            for given, batch in enumerate(self._next_pass(before), before + 1):
                if self._by_epochs and given - first > length:
                    break
                if given == tally.fetched + 1:
                    tally.add(batch, is_a_copy=self.is_one_shot)
                yield batch
            if given == before:
                raise ValueError(
                    f"data ended after {given:,} batches, but the budget is {steps:,} steps; lower "
                    f"the budget, or to go through it again, {AFRESH}"
                )
            if self._by_epochs and given - first != length:
                raise ValueError(
                    f"an epoch of data should have {length:,} batches, but the one from step "
                    f"{first:,} had {given - first if given - first < length else 'more'}; give "
                    "`steps` in place of epochs"
                )
            first, tally.pass_length = given, tally.pass_length or given - first

    def _from_the_start(self, steps: int) -> Iterable[Leaves]:
        if self.is_shared and not self.is_one_shot and self._tape is None:
            needed = steps * nbytes(self.first.leaves)
            if needed > tape.MEMORY_BYTES and self._begins_alike_again():  # it is spared the file
                self._tape = tape.Repeating(lambda: self._passes(0, steps))
            else:
                tape.refuse_if_no_room(needed)
                self._tape = tape.Tape(self._passes(0, steps), sys.maxsize)
        return self._tape or self._passes(0, steps)

    def trained_to(self, step: int) -> None:
        place = self._place
        for _ in range(min(step - place.step, len(place.unused)) * self.is_one_shot):
            place.unused.popleft()
        place.step = max(place.step, step)
        place.tally.count_to(step)
        self._longest = max(self._longest, place.tally, key=_COUNT)

    def refuse_if_unfair(self) -> None:
        """Before any step, since runs that come later may be waiting for the old order."""
        if self.is_shared and self.is_reshuffled and not self.is_assumed:
            raise ValueError(_OTHER_ORDER)

    def batches(self, starts: set[int], steps: int) -> Iterator[Leaves]:
        """For runs that stand at these steps."""
        start = min(starts)
        if start < self._base.batches:
            self._begin_at(Used())
        checked, self._checked, self._has_fed = self._checked, None, True
        if checked and checked[1] <= start:
            yield from self._skipping(*checked, start)
        if self._has_begun and self.is_one_shot:
            raise ValueError(
                "data is an iterator, which can be read only once, and the runs that come next "
                f"need its batches again; {AFRESH}"
            )
        if self._goes_on and self.is_resumed and starts != {self._place.step}:
            raise ValueError(
                "data is an iterator that does not stand at step "
                f"{min(starts - {self._place.step}):,}, where some runs do; pass it from its start"
            )
        if self._goes_on and start:
            yield from self._passes(start, steps)
        self._place.step = self._base.batches
        yield from self._skipping(iter(self._from_the_start(steps)), self._base.batches, start)

    def _passing(self, batches: Iterator[Leaves], first: int, stop: int) -> Iterator[Leaves]:
        """Batches that earlier runs have trained on."""
        for step in range(first + 1, stop + 1):
            yield next(batches)
            if step % 32 == 0 or step == stop:
                self.trained_to(step)

    def _skipping(self, batches: Iterator[Leaves], first: int, start: int) -> Iterator[Leaves]:
        deque(self._passing(batches, first, start), maxlen=0)
        yield from batches
