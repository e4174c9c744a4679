"""The last word on a run. `xp` is NumPy on the host and `jax.numpy` under a transformation."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import chex
import numpy as np
from jax.typing import DTypeLike

from jaxdescent.core.state import BROKEN, RUNNING, Leaves, Origin, Point, Status


class Stopped(NamedTuple):
    """Lanes after their last step. Every array has a leading axis of lanes."""

    start: Point
    end: Point
    start_scores: chex.Array
    losses: chex.Array  # in training, summed over each slot of the history
    status: chex.Array
    steps: chex.Array
    origin: Origin
    last: Point | None = None  # where training stands, if `end` has the best params instead


# `among(wanted, function, lanes, otherwise)` gives `function(lanes)` for the lanes that are wanted.
# The host spares the others that work.
Among = Callable[..., chex.Array]


def _travel(xp: ModuleType, start: Leaves, end: Leaves) -> chex.Array:
    """How far the params moved, beside their size at the start or 1."""

    def largest(leaves: Leaves) -> chex.Array:
        each = [xp.abs(x).max(axis=tuple(range(1, x.ndim)), initial=0) for x in leaves]
        return xp.stack(each).max(axis=0)

    return largest([b - a for a, b in zip(start, end, strict=True)]) / xp.maximum(largest(start), 1)


def _blew_up(xp: ModuleType, lanes: Stopped, rise: chex.Array, ends: np.ndarray) -> chex.Array:
    """Whether a run whose loss is still finite has diverged, judged by its own curve.

    The slots of its history end at the steps `ends`. Ending above the start is not enough, since
    noise does that to a start near the optimum.
    """
    curve = lanes.losses / np.diff(ends, prepend=0).astype(rise.dtype)
    seen, start = ends <= lanes.steps[:, None], lanes.start_scores[:, 0]
    size = xp.abs(start)

    def highest(count: int | np.integer) -> chex.Array:
        return xp.where(seen, curve, -xp.inf)[..., :count].max(axis=-1)

    # The start's loss may be 0, and a loss has no natural unit, so the params show what is large.
    travel = _travel(xp, lanes.start.params, lanes.end.params)
    least = xp.where(travel > 30, 0, xp.where(travel > 0.25, 1, 1e6))
    peak = highest(max(2, len(ends) // 4))
    is_falling_back = (peak == highest(len(ends))) & (rise < (peak - start) / 10)
    jumped = rise > xp.where(is_falling_back, 1e6, 1e3) * xp.maximum(size, least)
    stranded = (lanes.status == Status.CONVERGED) & (rise > 10 * size)
    stranded &= (rise > least) | ((travel > 0.25) & (size > 0))
    if len(ends) < 2:
        return jumped | stranded
    # A loss that sums its rows is smaller on a batch than on all the data.
    unit = xp.where(xp.abs(curve[..., 0]) > 0, xp.maximum(size / xp.abs(curve[..., 0]), 1), 1)
    counts = np.array(
        [max(2, len(ends) // 4), max(1, len(ends) // 2), len(ends) * 3 // 4, len(ends)]
    )
    early, half, late, last = ((highest(count) - curve.min(axis=-1)) * unit for count in counts)
    # A swing that keeps growing may well end near its bottom.
    height = xp.where((rise > size) & (late > 10 * early), xp.maximum(rise, last), rise)
    grows = (height > 10 * early) & (height > 2 * late) & (rise > 1e-4 * size) & seen[..., -1]
    # Weight decay or a warm-up also makes a loss drift up ever faster, but only as a power of time.
    is_sure = (travel > 0.25) | (half < 1e-6 * size) | (len(ends) < 4)
    if len(ends) >= 4:
        times = ends[counts[1:] - 1] - 0.5
        shares = [np.divide(*np.diff(t)[::-1]) for t in (times, np.log(times))]
        is_sure |= xp.log(last / late) > np.mean(shares) * xp.log(late / half)
    return jumped | stranded | (grows & is_sure)


def when_broken(are_losses: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The scores of a run that diverged or failed."""
    return np.where(are_losses, np.inf, np.nan).astype(dtype)


def finish(
    xp: ModuleType,
    among: Among,
    score: Callable[[tuple[Point, Origin]], chex.Array],
    lanes: Stopped,
    ends: np.ndarray,
    are_losses: np.ndarray,
    drifting: Sequence[bool],
) -> tuple[chex.Array, chex.Array, chex.Array]:
    """The final status and scores, and the start's scores.

    `score` gives the scores of points with their origins; `are_losses` marks the losses among them.
    `drifting` marks the leaves of the state that move on whatever the params do.
    """
    if lanes.last is not None:  # the best params would hide a later blow-up
        hides = (lanes.status == RUNNING) & (_travel(xp, lanes.end.params, lanes.last.params) != 0)
        status = xp.where(hides, RUNNING, int(Status.FAILED))  # which spares the others a score
        at_last = lanes._replace(end=lanes.last, last=None, status=status)
        status = finish(xp, among, score, at_last, ends, are_losses, drifting)[0]
        lanes = lanes._replace(status=xp.where(status == Status.DIVERGED, status, lanes.status))
    before = lanes.start_scores
    unknown = xp.full_like(before, xp.nan)
    scores = among(
        ~xp.isin(lanes.status, np.array(BROKEN)), score, (lanes.end, lanes.origin), unknown
    )
    is_finite = xp.isfinite(scores[:, 0])
    if any(drifting):  # a loss may rise or fall just because of them
        pairs = zip(lanes.start.state, lanes.end.state, strict=True)
        state = [pair[drifts] for pair, drifts in zip(pairs, drifting, strict=True)]
        again = among(is_finite, score, (lanes.start._replace(state=state), lanes.origin), before)
        before = xp.where(xp.isfinite(again), again, before)
    diverged = ~is_finite | among(
        scores[:, 0] > before[:, 0],
        lambda some: _blew_up(xp, some[0], some[1], ends),
        (lanes._replace(start_scores=before), scores[:, 0] - before[:, 0]),
        xp.zeros_like(is_finite),
    )
    status = xp.where(lanes.status == RUNNING, int(Status.FINISHED), lanes.status)
    status = xp.where(diverged & (status != Status.FAILED), int(Status.DIVERGED), status)
    return (
        status,
        xp.where(diverged[:, None], when_broken(are_losses, scores.dtype), scores),
        before,
    )
