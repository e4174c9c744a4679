"""The course of a setting's score: smoothed, with a band over its seeds."""

import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxdescent.core.state import BROKEN, Status
from jaxdescent.results.runs import SweepRecord
from jaxdescent.trace.checks import one_of, whole_number


def smoothed(curves: np.ndarray, window: int) -> np.ndarray:
    """Centred means. They narrow towards the start, where a curve falls too fast to average."""
    places, known = np.arange(curves.shape[-1]), np.isfinite(curves)
    reach = np.minimum(window // 2, places // 4)
    totals, counts = np.zeros(curves.shape), np.zeros(curves.shape)
    for shift in range(-reach.max(), reach.max() + 1):
        source = np.clip(places + shift, 0, places[-1])
        counted = (abs(shift) <= reach) & (source == places + shift) & known[..., source]
        totals, counts = totals + np.where(counted, curves[..., source], 0), counts + counted
    return np.where(known, totals / np.maximum(counts, 1), np.nan)


def _course(sweep: SweepRecord, lanes: np.ndarray, score: str) -> tuple[np.ndarray, np.ndarray]:
    """On the steps of its longest run."""
    history = sweep.history_at(lanes)
    if score == "loss" or not history.evaluation_step.size:
        steps, values = (
            history.step,
            (history.aux | {"loss": history.loss}).get(score, history.loss),
        )
    else:
        starts = sweep.start_scores.reshape(-1, sweep.start_scores.shape[-1])[lanes]
        later = history.validation_loss if score == "validation_loss" else history.metrics[score]
        steps = np.pad(history.evaluation_step, [(0, 0), (1, 0)])
        values = np.column_stack([starts[:, list(sweep.scores).index(score)], later])
    common = np.unique(steps[np.argmax(steps[:, -1])])
    places = [np.unique(own, return_index=True) for own in steps]
    # A fold with a row more may take a step more, so each run is read where the longest stood.
    ends = np.where(sweep.codes.ravel()[lanes] == Status.FINISHED, steps[:, -1], common[-1])
    return common, np.array(
        [
            np.interp(common * end / max(1, common[-1]), own, curve[first], right=np.nan)
            for (own, first), curve, end in zip(places, values, ends, strict=True)
        ]
    )


def draw_course(
    ax: Axes,
    sweep: SweepRecord,
    setting: int,
    score: str,
    smooth: int | None,
    *,
    band: bool = True,
    as_share: bool = False,
    **style: Any,
) -> None:
    """The band runs from the lowest seed to the highest. Folds are averaged first."""
    lanes = setting * sweep.shape[-1] + np.arange(sweep.shape[-1])
    steps, values = _course(sweep, lanes, one_of("score", score, sweep.scores))
    window = (
        len(steps) // 25 * sweep.is_random if smooth is None else whole_number("smooth", smooth)
    )
    steps = steps / sweep.part_of(lanes[0]).history_steps[-1] if as_share else steps
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of runs that stopped
        by_seed = np.nanmean(
            smoothed(values, window).reshape(len(sweep.seeds), -1, len(steps)), axis=1
        )
        mean, low, high = (f(by_seed, axis=0) for f in (np.nanmean, np.nanmin, np.nanmax))
    has_diverged = np.isin(sweep.codes.ravel()[lanes], BROKEN).any()
    (line,) = ax.plot(steps, mean, ":" if has_diverged else "-", **style)
    if band and len(by_seed) > 1:
        ax.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, lw=0)
