"""The last word on a run. `xp` is NumPy on the host and `jax.numpy` under a transformation."""

from typing import Any

import jax

from jaxdescent.lane.state import RUNNING, Point, Status


def landmarks(xp: Any, start: Point) -> Point:
    """The start, then the same with all params 0, then with all params 1, on a new first axis."""
    params = [xp.stack([p, xp.zeros_like(p), xp.ones_like(p)]) for p in start.params]
    state, hyper = jax.tree.map(lambda x: xp.stack([x] * 3), (start.state, start.hyper))
    return Point(params, state, hyper)


def blow_up_level(xp: Any, start: Any, at_zeros: Any, at_ones: Any) -> Any:
    """The loss above which a run has blown up, given the loss at each landmark.

    The start's own loss is no scale when the start is the optimum, so the rise from there to
    all-zero params counts too; all-one params serve when even that is nothing.
    """

    def rise(loss: Any) -> Any:
        return xp.where(xp.isfinite(loss), xp.abs(loss - start), 0)

    scale = xp.maximum(xp.abs(start), rise(at_zeros))
    return start + 10 * xp.where(scale > 0, scale, rise(at_ones))


def conclude(xp: Any, status: Any, scores: Any, level: Any) -> tuple[Any, Any]:
    """The final status and scores of lanes that have stopped or spent their budget."""
    loss = scores[..., 0]
    diverged = (status == Status.DIVERGED) | ~xp.isfinite(loss) | (loss > level)
    status = xp.where(status == RUNNING, int(Status.FINISHED), status)
    failed = xp.where(xp.arange(scores.shape[-1]) == 0, xp.inf, xp.nan).astype(scores.dtype)
    return (
        xp.where(diverged, int(Status.DIVERGED), status),
        xp.where(diverged[..., None], failed, scores),
    )
