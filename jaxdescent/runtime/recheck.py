"""Tells from values whether earlier work is this call's, where digests of its code cannot."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdescent.core.program import score
from jaxdescent.core.state import BROKEN, RUNNING, Point, Status
from jaxdescent.runtime.identity import START, witness
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.progress import Progress
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job, Outcome

ROUNDING = 1e-3  # by which a repeated run may differ
NUDGES = np.array([-3e-5, 1e-5, 1e-4])


def _are_close(ours: Any, saved: Any) -> bool:
    return bool(np.allclose(ours, saved, rtol=1e-4, atol=1e-7, equal_nan=True))


def _scores_still_hold(
    job: Job, outcome: Outcome, done: np.ndarray, has_start: Any, most: int
) -> bool:
    """Whether a start and at `most` so many finished runs score now what they did when saved."""
    checks: list[tuple[Any, Point, np.ndarray]] = []
    is_known = np.isfinite(outcome.start_scores[:, 0]) & np.resize(has_start, len(done))
    # A finished run's start may have been scored again, under its final state.
    for lane in np.flatnonzero(is_known & (~done | (not job.starts[1])))[:1]:
        start = take(job.feasible_start_of(lane[None]), (0, ...))
        checks.append((lane, start, outcome.start_scores[lane]))
    is_sound = (done & is_known)[outcome.kept_lanes] & np.isfinite(
        outcome.scores[outcome.kept_lanes, 0]
    )
    for row in np.flatnonzero(is_sound)[-most:]:
        lane, (params, state) = outcome.kept_lanes[row], take(outcome.kept, row)
        checks.append((lane, Point(params, state, job.start_of(lane).hyper), outcome.scores[lane]))
    for lane, point, saved in checks:
        args = job.shared(lane % job.fold_count), point, job.origin_of(lane)
        if not _are_close(np.array(compiled(score, *args)(*args)), saved):
            return False
    return True


def _repeats(
    job: Job, saved: Outcome, lanes: np.ndarray, by_params: bool, rerun: Callable[[Job], Outcome]
) -> np.ndarray | None:
    """For each lane, whether it has its losses again. None if chaos does not explain the others."""
    seeds = len(job.seeds)

    def again(lanes: np.ndarray, nudge: float) -> tuple[Outcome, np.ndarray]:
        settings, places = np.unique(lanes // seeds, return_inverse=True)
        rate, *others = take(job.hyper, settings)
        hyper = [(rate * (1 + nudge)).astype(rate.dtype), *others]
        return rerun(dataclasses.replace(job, hyper=hyper)), places * seeds + lanes % seeds

    ours, places = again(lanes, 0)
    theirs = saved.losses[lanes, : ours.losses.shape[1]]
    is_kept = job.timeline.history_steps <= saved.steps[lanes, None]
    is_kept &= np.cumprod(np.isfinite(theirs), axis=1, dtype=bool)
    size = np.abs(np.where(is_kept, theirs, 0))
    size += ROUNDING * size.max(axis=1, keepdims=True) + 1e-30

    def gap(curves: np.ndarray, rows: Any) -> np.ndarray:
        with np.errstate(all="ignore"):
            gaps = np.abs(curves - ours.losses[places[rows]]) / size[rows]
        return np.where(is_kept[rows], np.nan_to_num(gaps, nan=np.inf), 0)

    gaps = gap(theirs, slice(None))
    is_off = (gaps > ROUNDING).any(axis=1)
    if not _logs_alike(job, saved, lanes[~is_off], ours, places[~is_off]):
        return None
    is_whole = ~is_off & (saved.steps[lanes] == ours.steps[places])
    is_whole &= np.isin(lanes, saved.kept_lanes) & np.isin(places, ours.kept_lanes)
    is_whole &= ~np.isin(saved.status[lanes], BROKEN)
    if by_params and not _end_alike(saved, lanes[is_whole], ours, places[is_whole]):
        return None
    if not is_off.any():
        return ~is_off
    # Rounding can grow. Runs whose rates differ about as little show by how much.
    twins = (again(lanes[is_off], nudge) for nudge in NUDGES)
    spread = np.max([gap(twin.losses[rows], is_off) for twin, rows in twins], axis=0)
    is_chaos = (gaps[is_off] - ROUNDING) / 5 <= np.maximum.accumulate(spread, axis=1)
    return ~is_off if is_chaos.all() else None


def _logs_alike(
    job: Job, saved: Outcome, lanes: np.ndarray, ours: Outcome, places: np.ndarray
) -> bool:
    """Each aux and evaluated score, in the mean, since rounding can tip one entry of a count."""
    timeline, is_sound = job.timeline, ~np.isin(saved.status[lanes], BROKEN)
    lanes, places = lanes[is_sound], places[is_sound]
    steps = np.minimum(saved.steps[lanes], ours.steps[places])[:, None]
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
    """Whether every run has its losses again. The best must, however chaotic it is."""
    saved, call = progress.outcome, progress.call
    lanes = np.flatnonzero((saved.steps > 0) & np.resize(has_start, len(saved.steps)))
    if not len(lanes):
        return True
    is_cut_short = np.isin(saved.status[lanes], (RUNNING, Status.PRUNED))
    budgets = np.where(is_cut_short, saved.steps[lanes], call["steps"])
    with np.errstate(all="ignore"):
        merit = np.nan_to_num(saved.losses[lanes].sum(axis=1) / saved.steps[lanes], nan=np.inf)
    is_lost = np.isin(saved.status[lanes], (*BROKEN, Status.PRUNED))
    best = lanes[np.lexsort((merit, is_lost))[0]]
    strides = {name: call[name] for name in ("stride", "evaluation_stride")}
    for steps in np.unique(budgets).tolist():
        timeline = dataclasses.replace(
            job.timeline, steps=steps, rungs=(), report_every=0, **strides
        )
        part = dataclasses.replace(job, timeline=timeline, dropped=None)
        own = lanes[budgets == steps]
        repeats = _repeats(part, saved, own, by_params, rerun)
        if repeats is None or not repeats[own == best].all():
            return False
    return True


def changed_values(
    ledger: Ledger,
    progress: Progress,
    seeds: np.ndarray,
    unsure: list[str],
    rerun: Callable[[Job], Outcome],
) -> list[str]:
    """Computes again what digests cannot vouch for, and names it if it has changed.

    `seeds` holds the place among the job's of each earlier seed, or -1.
    """
    job, config, must_repeat = ledger.job, ledger.config, bool(unsure)
    if ledger.call["witness"] is not None:
        unsure = [*unsure, "loss, metrics or optimizer (a callback returns something else)"]
    if not unsure or "code" in config.assume_same:
        return []
    if job.loader:  # its steps cannot be taken again
        return unsure
    rows = seeds[:: job.fold_count] // job.fold_count
    starts = jax.tree.map(lambda leaf: leaf[rows % len(leaf)], job.starts)
    earlier = dataclasses.replace(job, hyper=progress.hyper, seeds=progress.seeds, starts=starts)
    saved = progress.call.get("witness") if seeds[0] >= 0 else None
    steps_alike = saved is None or _are_close(witness(earlier), saved)
    most = len(progress.done) if must_repeat else 1
    holds = steps_alike and _scores_still_hold(
        earlier, progress.outcome, progress.done, seeds >= 0, most
    )
    if holds and must_repeat:
        # No loss shows an average, nor a start that is mirrored.
        by_params = START in unsure or config.average is not None
        holds = _takes_its_course(earlier, progress, seeds >= 0, by_params, rerun)
    return [] if holds else unsure
