"""The last word on a run. `xp` is NumPy on the host and `jax.numpy` under a transformation."""

from typing import Any

import numpy as np

from jaxdescent.core.state import RUNNING, Status


def blew_up(
    xp: Any, start: Any, end: Any, sums: Any, ends: np.ndarray, status: Any, steps: Any
) -> Any:
    """Whether a run whose loss is still finite has diverged, judged by its own curve.

    `sums` holds the training loss, summed over slots that end at the steps `ends`. Ending above
    the start is not enough, since noise does that to a start near the optimum.
    """
    curve, seen = sums / np.diff(ends, prepend=0).astype(sums.dtype), ends <= steps[..., None]
    rise, size = end - start, xp.abs(start)

    def highest(count: int) -> Any:
        return xp.where(seen, curve, -xp.inf)[..., :count].max(axis=-1)

    # The start's loss may be 0, so a jump must also be large in the usual unit of a loss.
    peak = highest(max(2, len(ends) // 4))
    is_falling_back = (peak == highest(len(ends))) & (rise < (peak - start) / 10)
    jumped = rise > xp.where(is_falling_back, 1e6, 1e3) * xp.maximum(size, 1)
    stranded = (status == Status.CONVERGED) & (rise > 10 * size) & (rise > 1)
    if len(ends) < 2:
        return jumped | stranded
    # A loss that sums its rows is smaller on a batch than on all the data.
    unit = xp.where(xp.abs(curve[..., 0]) > 0, xp.maximum(size / xp.abs(curve[..., 0]), 1), 1)
    counts = max(2, len(ends) // 4), len(ends) * 3 // 4, len(ends)
    early, late, last = ((highest(count) - curve.min(axis=-1)) * unit for count in counts)
    # A swing that keeps growing may well end near its bottom.
    height = xp.where((rise > size) & (late > 10 * early), xp.maximum(rise, last), rise)
    grows = (height > 10 * early) & (height > 2 * late) & (rise > 1e-4 * size) & seen[..., -1]
    return jumped | stranded | grows


def conclude(xp: Any, status: Any, scores: Any, blown: Any, losses: int) -> tuple[Any, Any]:
    """The final status and scores of stopped lanes. `losses` counts the scores that are losses."""
    diverged = (status == Status.DIVERGED) | ~xp.isfinite(scores[..., 0]) | blown
    status = xp.where(status == RUNNING, int(Status.FINISHED), status)
    failed = xp.where(xp.arange(scores.shape[-1]) < losses, xp.inf, xp.nan).astype(scores.dtype)
    return (
        xp.where(diverged, int(Status.DIVERGED), status),
        xp.where(diverged[..., None], failed, scores),
    )
