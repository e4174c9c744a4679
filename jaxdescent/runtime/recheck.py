"""Tells from values whether earlier work is this call's, where digests of its code cannot."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdescent.core.program import score
from jaxdescent.core.state import Point
from jaxdescent.core.timeline import ceil_div
from jaxdescent.runtime.identity import is_from_another_jax, witness
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.progress import Progress
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job, Outcome

RERUN_SETTINGS = 16  # the best may have come to rest before a schedule differs
NUDGES = np.array([-3e-5, 1e-5, 1e-4])


def _are_close(ours: Any, saved: Any) -> bool:
    return bool(np.allclose(ours, saved, rtol=1e-4, atol=1e-7, equal_nan=True))


def _scores_still_hold(job: Job, outcome: Outcome, done: np.ndarray, has_start: Any) -> bool:
    """Whether a start and a finished run score now what they did when they were saved."""
    checks: list[tuple[Any, Point, np.ndarray]] = []
    is_known = np.isfinite(outcome.start_scores[:, 0]) & np.resize(has_start, len(done))
    # A finished run's start may have been scored again, under its final state.
    for lane in np.flatnonzero(is_known & (~done | (not job.starts[1])))[:1]:
        start = take(job.feasible_start_of(lane[None]), (0, ...))
        checks.append((lane, start, outcome.start_scores[lane]))
    is_sound = (done & is_known)[outcome.kept_lanes] & np.isfinite(
        outcome.scores[outcome.kept_lanes, 0]
    )
    for row in np.flatnonzero(is_sound)[-1:]:
        lane, (params, state) = outcome.kept_lanes[row], take(outcome.kept, row)
        checks.append((lane, Point(params, state, job.start_of(lane).hyper), outcome.scores[lane]))
    for lane, point, saved in checks:
        args = job.shared(lane % job.fold_count), point, job.origin_of(lane)
        if not _are_close(np.array(compiled(score, *args)(*args)), saved):
            return False
    return True


def _takes_its_course(job: Job, progress: Progress, rerun: Callable[[Job], Outcome]) -> bool:
    """Whether the longest runs have their losses again, as far as rounding allows.

    A best run that is chaotic proves little, so it is refused. Format version 1 is let off, since
    this release may not run on the jax that wrote it.
    """
    call, stride = progress.call, progress.call["stride"]
    steps, losses = (
        x[:: len(job.seeds)] for x in (progress.outcome.steps, progress.outcome.losses)
    )
    steps = np.where(steps == call["steps"], steps, steps // stride * stride)
    steps = np.minimum(steps, (np.cumprod(np.isfinite(losses), axis=1)).sum(axis=1) * stride)
    if not (longest := int(steps.max())):
        return True  # no step is kept
    losses, whole = losses[:, : ceil_div(longest, stride)], np.flatnonzero(steps == longest)
    best_first = whole[np.argsort(losses[whole].sum(axis=1))]
    settings = best_first[:: ceil_div(len(whole), RERUN_SETTINGS)]
    timeline = dataclasses.replace(
        job.timeline, steps=longest, stride=stride, rungs=(), report_every=0
    )
    one = {"starts": take(job.starts, slice(1)), "seeds": job.seeds[: job.fold_count]}

    def course(nudges: np.ndarray) -> np.ndarray:
        rate, *others = take(job.hyper, np.tile(settings, len(nudges)))
        hyper = [(rate * (1 + nudges.repeat(len(settings)))).astype(rate.dtype), *others]
        again = dataclasses.replace(job, hyper=hyper, timeline=timeline, dropped=None, **one)
        return rerun(again).losses[:: job.fold_count].reshape(len(nudges), len(settings), -1)

    def gap(curves: np.ndarray) -> np.ndarray:
        floor = 1e-3 * np.abs(saved).max(axis=1, keepdims=True) + 1e-30
        return np.nan_to_num(np.abs(curves - ours) / (np.abs(saved) + floor), nan=np.inf)

    saved, (ours,) = losses[settings], course(np.zeros(1))
    is_off = (gap(saved) > 1e-3).any(axis=1)
    if not is_off.any():
        return True
    if is_off[0] and "version_1" not in call:
        return False
    # Rounding can grow. Runs whose rates differ about as little show by how much.
    spread = np.maximum.accumulate(gap(course(NUDGES)).max(axis=0), axis=1)
    return bool(((gap(saved) - 1e-3) / 5 <= spread).all())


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
    job = ledger.job
    if ledger.call["witness"] is not None:
        unsure = [*unsure, "loss, metrics or optimizer (a callback returns something else)"]
    if not unsure:
        return []
    rows = seeds[:: job.fold_count] // job.fold_count
    starts = jax.tree.map(lambda leaf: leaf[rows % len(leaf)], job.starts)
    earlier = dataclasses.replace(job, hyper=progress.hyper, seeds=progress.seeds, starts=starts)
    saved = progress.call.get("witness") if seeds[0] >= 0 else None
    steps_alike = saved is None or _are_close(witness(earlier), saved)
    holds = steps_alike and _scores_still_hold(earlier, progress.outcome, progress.done, seeds >= 0)
    if holds and is_from_another_jax(progress.call, job, ledger.config):
        holds = seeds[0] >= 0 and _takes_its_course(earlier, progress, rerun)
    return [] if holds else unsure
