"""Tells from values whether earlier work is this call's, where digests of its code cannot."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxdescent.core.program import score
from jaxdescent.core.state import BROKEN, RUNNING, Point, Status
from jaxdescent.runtime.failures import tried
from jaxdescent.runtime.identity import START
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.progress import Progress
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job, Outcome

CALLBACK = "code in a callback"
MOST_SECONDS = 60  # of earlier work that is repeated for the sake of a callback
ROUNDING = 1e-3  # by which a repeated run may differ


def _are_close(ours: Any, saved: Any) -> bool:
    return bool(np.allclose(ours, saved, rtol=1e-4, atol=1e-7, equal_nan=True))


def _scores(*args: Any) -> np.ndarray:
    return np.array(compiled(score, *args)(*args))


def _scores_still_hold(job: Job, outcome: Outcome, done: np.ndarray, has_start: Any) -> bool:
    """Whether a start and the finished runs score now what they did when saved."""
    checks: list[tuple[Any, Point, np.ndarray]] = []
    is_known = np.isfinite(outcome.start_scores[:, 0]) & np.resize(has_start, len(done))
    # A finished run's start may have been scored again, under its final state.
    for lane in np.flatnonzero(is_known & (~done | (not job.starts[1])))[:1]:
        start = take(job.feasible_start_of(lane[None]), (0, ...))
        checks.append((lane, start, outcome.start_scores[lane]))
    is_sound = (done & is_known)[outcome.kept_lanes] & np.isfinite(
        outcome.scores[outcome.kept_lanes, 0]
    )
    for row in np.flatnonzero(is_sound):
        lane, (params, state) = outcome.kept_lanes[row], take(outcome.kept, row)
        checks.append((lane, Point(params, state, job.start_of(lane).hyper), outcome.scores[lane]))
    for lane, point, saved in checks:
        args = job.shared(lane % job.fold_count), point, job.origin_of(lane)
        ours = tried(partial(_scores, *args))
        if isinstance(ours, str) or not _are_close(ours, saved):
            return False
    return True


def _repeats(
    job: Job, saved: Outcome, lanes: np.ndarray, by_params: bool, rerun: Callable[[Job], Outcome]
) -> bool:
    """Whether these lanes have their losses again."""
    seeds = len(job.seeds)
    settings, rows = np.unique(lanes // seeds, return_inverse=True)
    ours = rerun(dataclasses.replace(job, hyper=take(job.hyper, settings)))
    places = rows * seeds + lanes % seeds
    is_broken = np.isin(saved.status[lanes], BROKEN)
    # A run that broke down is last checked where a chunk happens to end.
    steps = np.minimum(saved.steps[lanes], np.where(is_broken, ours.steps[places], np.inf))
    theirs = np.c_[saved.losses[lanes, : ours.losses.shape[1]], saved.scores[lanes, 0]]
    again = np.c_[ours.losses[places], ours.scores[places, 0]]  # only the score shows the last step
    is_finished = (saved.status[lanes] == Status.FINISHED) & np.isfinite(again[:, -1])
    is_kept = np.c_[job.timeline.history_steps <= steps[:, None], is_finished]
    is_kept &= np.cumprod(np.isfinite(theirs), axis=1, dtype=bool)
    size = np.abs(np.where(is_kept, theirs, 0))
    size += ROUNDING * size.max(axis=1, keepdims=True) + 1e-30
    with np.errstate(all="ignore"):
        is_near = np.abs(theirs - again) <= ROUNDING * size
    # Format version 1 had another rule for a blow-up that stays finite.
    ended_early = is_broken & (saved.steps[lanes] < job.timeline.steps)
    is_other = (ours.status[places] != saved.status[lanes]) & ended_early
    if is_other.any() or not is_near[is_kept].all():
        return False
    lanes, places = lanes[~is_broken], places[~is_broken]
    is_whole = saved.steps[lanes] == ours.steps[places]
    is_whole &= np.isin(lanes, saved.kept_lanes) & np.isin(places, ours.kept_lanes)
    return _logs_alike(job, saved, lanes, ours, places) and (
        not by_params or _end_alike(saved, lanes[is_whole], ours, places[is_whole])
    )


def _logs_alike(
    job: Job, saved: Outcome, lanes: np.ndarray, ours: Outcome, places: np.ndarray
) -> bool:
    """Each aux and evaluated score, in the mean, since rounding can tip one entry of a count."""
    timeline, steps = job.timeline, np.minimum(saved.steps[lanes], ours.steps[places])[:, None]
    for name, stride in ("aux", timeline.stride), ("evaluations", timeline.evaluation_stride):
        again = getattr(ours, name)[places]
        theirs = getattr(saved, name)[lanes, : again.shape[1]]
        is_kept = (np.arange(1, 1 + again.shape[1]) * stride <= steps)[..., None]
        with np.errstate(all="ignore"):
            size = np.abs(np.where(is_kept & np.isfinite(theirs), theirs, 0))
            gaps = np.abs(again - theirs) / size.max(axis=1, keepdims=True, initial=1e-30)
        gaps = np.where(is_kept, np.nan_to_num(gaps, posinf=1), 0)
        if (gaps.sum(axis=(0, 1)) > ROUNDING * is_kept.sum()).any():
            return False
    return True


def _end_alike(saved: Outcome, lanes: np.ndarray, ours: Outcome, places: np.ndarray) -> bool:
    def params(outcome: Outcome, lanes: np.ndarray) -> np.ndarray:
        rows = np.searchsorted(outcome.kept_lanes, lanes)
        return np.hstack([x[rows].reshape(len(rows), x[0].size) for x in outcome.kept[0]])

    theirs = params(saved, lanes)
    gaps = np.linalg.norm(theirs - params(ours, places), axis=1)
    return bool((gaps <= ROUNDING * np.linalg.norm(theirs, axis=1) + 1e-7).all())


def _takes_its_course(
    job: Job, progress: Progress, has_start: Any, by_params: bool, rerun: Callable[[Job], Outcome]
) -> bool:
    """Whether every run has its losses again. Chaos is no excuse, since it could hide a change."""
    saved, call = progress.outcome, progress.call
    has_begun = (saved.steps > 0) | np.isin(saved.status, BROKEN)
    lanes = np.flatnonzero(has_begun & np.resize(has_start, len(saved.steps)))
    is_cut_short = np.isin(saved.status[lanes], (RUNNING, Status.PRUNED))
    budgets = np.where(is_cut_short, saved.steps[lanes], call["steps"])
    strides = {name: call[name] for name in ("stride", "evaluation_stride")}
    for steps in np.unique(budgets).tolist():
        timeline = dataclasses.replace(
            job.timeline, steps=steps, rungs=(), report_every=0, **strides
        )
        part = dataclasses.replace(job, timeline=timeline, dropped=None)
        if not _repeats(part, saved, lanes[budgets == steps], by_params, rerun):
            return False
    return True


def changed_values(
    ledger: Ledger,
    progress: Progress,
    seeds: np.ndarray,
    unsure: list[str],
    rerun: Callable[[Job], Outcome],
) -> tuple[list[str], str]:
    """Computes again what digests cannot vouch for. It names what may have changed, and says why.

    `seeds` holds the place among the job's of each earlier seed, or -1.
    """
    job, config, saved, has_start = ledger.job, ledger.config, progress.outcome, seeds >= 0
    names = unsure + [CALLBACK] * job.reads_callbacks
    if not names or "code" in config.assume_same:
        return [], ""
    if job.loader:
        return names, "Its runs cannot be repeated on a loader"
    # Format version 1 must resume with no word from the caller.
    if not unsure and progress.call["seconds"] > MOST_SECONDS and "version_1" not in progress.call:
        return names, f"To repeat its runs as a check would take {progress.call['seconds']:,.0f} s"
    rows = seeds[:: job.fold_count] // job.fold_count
    starts = jax.tree.map(lambda leaf: leaf[rows % len(leaf)], job.starts)
    earlier = dataclasses.replace(job, hyper=progress.hyper, seeds=progress.seeds, starts=starts)
    # No loss shows an average, nor a start that is mirrored.
    by_params = START in unsure or config.average is not None
    holds = _scores_still_hold(earlier, saved, progress.done, has_start) and _takes_its_course(
        earlier, progress, has_start, by_params, rerun
    )
    return ([], "") if holds else (names, "Its figures differed when they were computed again")
