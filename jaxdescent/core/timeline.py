"""When things happen in a run: the budget, cut into segments of uninterrupted steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import chex
import numpy as np

from jaxdescent.core.state import Status


@dataclass(frozen=True)
class Batching:
    """How an epoch is cut. `size` is None in batch descent and when there is no data."""

    rows: int
    size: int | None
    drop_last: bool
    shuffle: bool

    @property
    def tail(self) -> int:
        """Rows in the short last batch; 0 if there is none."""
        return 0 if self.size is None or self.drop_last else self.rows % self.size

    @property
    def steps_per_epoch(self) -> int:
        return 1 if self.size is None else self.rows // self.size + bool(self.tail)


NO_ROWS = Batching(0, None, False, False)


class Segments(NamedTuple):
    """A table with a row for each segment. Its parts run in this order; flags are 0 or 1."""

    begin: chex.Array  # steps taken before it
    full: chex.Array  # steps on full batches
    tail: chex.Array  # flag: one step on the short last batch
    snapshot: chex.Array  # flag: keep the params, if they are finite
    check: chex.Array  # flag: test the full gradient against tol
    evaluation: chex.Array  # flag: evaluate, and apply patience
    slot: chex.Array  # where its losses go in the history
    evaluation_slot: chex.Array  # where its evaluation goes in the history


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def marks(steps: int, stride: int) -> np.ndarray:
    """Each multiple of the stride, and the end."""
    return np.append(np.arange(stride, steps, stride), steps)


def history_stride(steps: int, steps_per_epoch: int, length: int) -> int:
    """Steps between history entries: whole epochs if that leaves enough of a curve."""
    stride = ceil_div(steps, length)
    if stride > 1 and (stride >= steps_per_epoch or steps >= 20 * steps_per_epoch):
        return ceil_div(stride, steps_per_epoch) * steps_per_epoch
    # One that divides the epoch keeps all segments alike.
    return next(
        (n for n in range(stride, min(4 * stride, stride + 1000)) if steps_per_epoch % n == 0),
        stride,
    )


@dataclass(frozen=True)
class Timeline:
    """Periods are in steps; 0 means never. Whatever has a period also happens at the end."""

    steps: int
    batching: Batching
    stride: int
    snapshot_every: int
    check_every: int
    evaluate_every: int
    evaluation_stride: int
    rungs: tuple[int, ...] = ()  # where a sweep prunes
    report_every: int = 0  # to the caller's callback

    def _periods(self) -> list[int]:
        epoch = self.batching.steps_per_epoch if self.batching.tail else 0
        periods = {
            self.stride,
            self.snapshot_every,
            self.check_every,
            self.evaluate_every,
            self.report_every,
            epoch,
        } - {0}
        return [p for p in periods if not any(p != q and p % q == 0 for q in periods)]

    def most_segments(self, steps: int) -> int:
        """An upper bound on the segments in any stretch of this many steps."""
        return min(steps, sum(steps // period + 1 for period in self._periods()) + 1)

    def segments(self, start: int, stop: int, short: Sequence[int] = ()) -> Segments:
        """`short` has the steps at which a loader's short batches end."""
        cuts = [np.arange((start // p + 1) * p, stop, p) for p in self._periods()]
        end = np.concatenate([*cuts, [*short, stop]])
        end = np.unique(end) if len(cuts) > 1 or short else end
        begin = np.concatenate([[start], end[:-1]])

        def due(period: int) -> np.ndarray:
            return (end % period == 0) | (end == self.steps) if period else np.zeros_like(end, bool)

        tail = (end % self.batching.steps_per_epoch == 0) & bool(self.batching.tail)
        tail[np.searchsorted(end, short)] = True
        check, evaluation = due(self.check_every), due(self.evaluate_every)
        snapshot = due(self.snapshot_every) | due(self.report_every) | check | evaluation
        snapshot |= np.isin(end, self.rungs) if self.rungs else False
        slots = begin // self.stride, begin // max(1, self.evaluation_stride)
        columns = (begin, end - begin - tail, tail, snapshot, check, evaluation, *slots)
        return Segments(*(column.astype(np.int32) for column in columns))

    def best_step(self, xp: ModuleType, status: Any, steps: Any, waits: Any) -> Any:
        """That of the params that a lane keeps. `waits` is None without patience."""
        if waits is None:
            return steps
        every = self.evaluate_every
        evaluations = xp.where(steps == self.steps, ceil_div(self.steps, every), steps // every)
        best = xp.minimum((evaluations - waits) * every, steps)
        return xp.where(status == Status.CONVERGED, steps, best)

    @property
    def history_steps(self) -> np.ndarray:
        """The step at which each slot of the history ends."""
        return marks(self.steps, self.stride)

    @property
    def evaluation_steps(self) -> np.ndarray:
        """The step of each evaluation that the history keeps."""
        return (
            marks(self.steps, self.evaluation_stride) if self.evaluate_every else np.zeros(0, int)
        )
