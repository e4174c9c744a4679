"""What one lane carries from step to step."""

from enum import IntEnum
from typing import Any, NamedTuple

import chex
import numpy as np

Leaves = list[chex.Array]
Origin = tuple[chex.Array, chex.Array | None]  # a lane's seed, and its fold if there are folds


class Status(IntEnum):
    # A lane that the driver never brings to an end keeps the status it ran under.
    INTERRUPTED = 0
    FINISHED = 1
    CONVERGED = 2
    STALLED = 3
    DIVERGED = 4
    PRUNED = 5
    FAILED = 6


RUNNING = int(Status.INTERRUPTED)
BROKEN = Status.DIVERGED, Status.FAILED
STATUS_NAMES = np.array([status.name.lower() for status in Status])


class Ranking(NamedTuple):
    """Which score decides between settings, and whether more (-1) or less (1) is better."""

    column: int
    sign: int

    def of(self, scores: np.ndarray, status: np.ndarray) -> np.ndarray:
        """Each lane's merit, lower being better; infinite if the lane cannot win."""
        merit = self.sign * scores[..., self.column].astype(np.float64)
        lost = np.isin(status, (*BROKEN, Status.PRUNED)) | np.isnan(merit)
        return np.where(lost, np.inf, merit)


class Point(NamedTuple):
    """All that the loss needs from a lane."""

    params: Leaves
    state: Leaves  # and last, if a loss or metric asks for it, the count of steps
    hyper: Leaves  # the rate, then each traced grid axis


class Lane(NamedTuple):
    """A lane that stops goes on computing until it is dropped; only `kept` stands still.

    That is much cheaper than guarding every write to the params and the optimizer's state.
    """

    now: Point
    opt_state: Leaves
    kept: tuple[Leaves, Leaves]  # the params and state to return
    status: chex.Array
    steps: chex.Numeric
    best: Any  # with patience: the best score so far, lower being better
    waits: Any  # with patience: evaluations since it improved, until it stops
    origin: Origin


def first_lane(
    start: Point,
    opt_state: Leaves,
    best: chex.Array | None,
    origin: Origin,
    feasible: Point | None = None,
) -> Lane:
    """A lane before its first step, with its start as projected. It may have an axis of lanes."""
    shape = start.hyper[0].shape
    return Lane(
        now=start,
        opt_state=opt_state,
        kept=(feasible or start)[:2],
        status=np.full(shape, RUNNING, np.int32),
        steps=np.zeros(shape, np.int32),
        best=best,
        waits=None if best is None else np.zeros(shape, np.int32),
        origin=origin,
    )
