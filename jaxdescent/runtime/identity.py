"""Tells whether earlier work was done by the same call as the one that would go on from it."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
import xxhash

from jaxdescent.core.program import score
from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Point
from jaxdescent.core.timeline import ceil_div
from jaxdescent.core.traced import Traced, once_for_each
from jaxdescent.runtime.diagnosis import first_step
from jaxdescent.runtime.failures import tried
from jaxdescent.runtime.progress import Progress
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.config import Config, Folds
from jaxdescent.trace.job import Job, Outcome
from jaxdescent.trace.objective import Axes
from jaxdescent.trace.tally import row_digests

RERUN_STEPS = 32  # of a run whose steps are all alike
NUDGES = np.array([-3e-5, 1e-5, 1e-4])


class OtherCallError(ValueError):
    """The earlier work was done by a call that differs from this one in `different`."""

    def __init__(self, source: str, different: list[str], jax_version: str | None):
        version = [f"jax version ({jax_version})"] * (jax_version not in (None, jax.__version__))
        super().__init__(
            f"{source} was made with different {'; '.join(different + version)}. Repeat the "
            "original call to go on from it, or start afresh"
        )
        self.different, self._parts = different, (source, different, jax_version)

    def __reduce__(self) -> tuple[Any, ...]:
        return OtherCallError, self._parts


def _digest(tree: chex.ArrayTree, text: str = "") -> int:
    """Every call takes one of all its data, so it must be far faster than a cryptographic hash."""
    state = xxhash.xxh3_64(text.encode())
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(leaf, order="C")
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.intdigest()


@once_for_each
def _of_rows(rows: Rows) -> int:
    if not rows.is_ordered:
        return _digest(np.sort(np.array(row_digests(rows.leaves), np.uint64)))
    if rows.source is not None:
        return _digest(rows.chosen, str(_of_rows(rows.source)))
    return _digest([], str([_digest(rows.read(piece)) for piece in rows.pieces()]))


def _of_code(*functions: Traced | None) -> int:
    present = [function for function in functions if function is not None]
    return _digest(present, str([code.lasting_digest for f in present for code in f.codes]))


def start_digests(job: Job) -> np.ndarray:
    each = [_digest(take(job.starts, (row, ...))) for row in range(len(job.starts[0][0]))]
    return np.resize(np.repeat(np.array(each, np.uint64), job.fold_count), len(job.seeds))


def job_key(axes: Axes, fixed_rate: float | None, folds: Folds) -> str:
    """Tells a job from the others of its call, in any process."""
    sizes = "".join(f" {rows.count}" for rows in folds[0]) if folds else ""
    return re.sub(r" at 0x\w+", "", f"{axes.traced} {dict(axes.fixed)} {fixed_rate}{sizes}")


def _is_steady(job: Job) -> bool:
    """Whether it is known to have no schedule, counter or state that could act only later."""
    return job.has_plain_rule and not (job.clock.schedule or job.starts[1])


def describe(job: Job, config: Config, key: str) -> dict[str, Any]:
    """As JSON. `identity` has the caller's values, then the code, which their shapes change too."""
    timeline, program, batching = job.timeline, job.program, job.timeline.batching
    values = {
        "data": (job.data.shapes(1), batching.steps_per_epoch)
        if job.loader
        else _of_rows(job.data),
        "validation": _of_rows(job.validation),
        "batch_size, drop_last or shuffle": (batching.size, batching.drop_last, batching.shuffle),
        "tol, patience or restore_best": (program.tol, program.patience),
        "select or mode": (job.ranking.column, job.ranking.sign),
        "keep or record_params": (config.keep == "best", job.record_params),
        "eval_every or eval_batch_size": (config.eval_every, config.eval_batch_size),
        "prune or history_length": (config.halvings, config.history_length),
    }
    optional = {
        "cv": job.folds and _digest([], str([list(map(_of_rows, fold)) for fold in job.folds])),
        "test": job.test.count and _of_rows(job.test),
        "prune": config.stops_hopeless,
    }
    values |= {name: value for name, value in optional.items() if value}
    code = {
        "loss": _of_code(program.gradient),
        "optimizer or average": _of_code(program.init, program.update),
        "schedule": _of_code(job.clock.schedule, program.schedule),
    }
    code |= {"projection": _of_code(program.project)} if program.project else {}
    measures = (measure.traced for measure in program.measures)
    parts = values, code, {"metrics": _of_code(*measures)}
    return {
        "identity": [{name: str(value) for name, value in part.items()} for part in parts],
        "witness": _witness(job) if job.calls_back and not job.loader else None,
        "first_batch": row_digests(job.data.leaves)[:64] if job.loader else None,
        "is_steady": _is_steady(job),
        "key": key,
        "traced": list(job.objective.axes.traced),
        "steps": timeline.steps,
        "stride": timeline.stride,
        "evaluation_stride": timeline.evaluation_stride,
        "jax": jax.__version__,
    }


def differences(earlier: dict[str, Any], call: dict[str, Any], parts: int = 3) -> list[str]:
    """The names of what differs, in the first part of the identity where anything does."""
    for theirs, ours in zip(earlier["identity"][:parts], call["identity"], strict=False):
        if different := [name for name in ours | theirs if theirs.get(name) != ours.get(name)]:
            return ["projection"] if "projection" in different else different
    return []


def _witness(job: Job) -> list[float]:
    """Figures of the first step, which any change to a callback in it is likely to move."""
    start = job.first_start
    if isinstance(step := tried(lambda: first_step(job, job.shared(), start)), str):
        return [0.0]
    value, grads, params = step
    moves = [new - old for new, old in zip(params, start.params, strict=True)]
    weights = np.random.default_rng(0)
    sums = (np.abs(x.ravel()) @ weights.uniform(1, 2, x.size) for x in (*grads, *moves))
    return np.nan_to_num(
        [float(value), *map(float, sums), *(np.sign(g.real).mean() for g in grads)]
    ).tolist()


def _are_close(ours: Any, saved: Any) -> bool:
    return bool(np.allclose(ours, saved, rtol=1e-4, atol=1e-7, equal_nan=True))


def _scores_still_hold(job: Job, outcome: Outcome, done: np.ndarray, has_start: Any) -> bool:
    """Whether a start and a finished run score now what they did when they were saved."""
    checks: list[tuple[Any, Point, np.ndarray]] = []
    is_known = np.isfinite(outcome.start_scores[:, 0]) & np.resize(has_start, len(done))
    # A finished run's start may have been scored again, under its final state.
    for lane in np.flatnonzero(is_known & (~done | (not job.starts[1])))[:1]:
        checks.append((lane, job.start_of(np.asarray(lane)), outcome.start_scores[lane]))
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
    """Whether the longest run with the lowest losses has them again, as far as rounding allows."""
    call, stride = progress.call, progress.call["stride"]
    steps, losses = (
        x[:: len(job.seeds)] for x in (progress.outcome.steps, progress.outcome.losses)
    )
    steps = np.where(steps == call["steps"], steps, steps // stride * stride)
    steps = np.minimum(steps, (np.cumprod(np.isfinite(losses), axis=1)).sum(axis=1) * stride)
    # Unless all its steps are alike, the later ones may differ where the first do not.
    if call.get("is_steady") and _is_steady(job):
        steps = np.minimum(steps, max(2, RERUN_STEPS // stride) * stride)
    if not (longest := int(steps.max())):
        return True  # no step is kept
    losses = losses[:, : ceil_div(longest, stride)]
    setting = np.argmin(np.where(steps == longest, losses.sum(axis=1), np.inf), keepdims=True)
    timeline = dataclasses.replace(
        job.timeline, steps=longest, stride=stride, rungs=(), report_every=0
    )
    one = {"starts": take(job.starts, slice(1)), "seeds": job.seeds[: job.fold_count]}

    def course(nudges: np.ndarray) -> np.ndarray:
        rate, *others = take(job.hyper, setting.repeat(len(nudges)))
        hyper = [(rate * (1 + nudges)).astype(rate.dtype), *others]
        again = dataclasses.replace(job, hyper=hyper, timeline=timeline, dropped=None, **one)
        return rerun(again).losses[:: job.fold_count]

    def gap(curves: np.ndarray) -> np.ndarray:
        return np.abs(curves - ours) / (np.abs(ours) + 1e-3 * np.abs(ours).max() + 1e-30)

    ours = course(np.zeros(1))
    if (gap(losses[setting]) <= 1e-3).all():
        return True
    # Rounding can grow. Runs whose rates differ about as little show by how much.
    spread = np.maximum.accumulate(np.nan_to_num(gap(course(NUDGES)), nan=np.inf).max(axis=0))
    return bool((gap(losses[setting]) <= 1e-3 + 5 * spread).all())


def is_from_another_jax(call: dict[str, Any], job: Job) -> bool:
    """It traced other programs, so only values can tell. A loader's steps cannot be run again."""
    return call["jax"] != jax.__version__ and job.loader is None


def changed_values(
    job: Job,
    call: dict[str, Any],
    progress: Progress,
    seeds: np.ndarray,
    unsure: list[str],
    rerun: Callable[[Job], Outcome],
) -> list[str]:
    """Computes again what digests cannot vouch for, and names it if it has changed.

    `seeds` holds the place among the job's of each earlier seed, or -1.
    """
    if call["witness"] is not None:
        unsure = [*unsure, "loss, metrics or optimizer (a callback returns something else)"]
    if not unsure:
        return []
    rows = seeds[:: job.fold_count] // job.fold_count
    starts = jax.tree.map(lambda leaf: leaf[rows % len(leaf)], job.starts)
    earlier = dataclasses.replace(job, hyper=progress.hyper, seeds=progress.seeds, starts=starts)
    saved = progress.call.get("witness") if seeds[0] >= 0 else None
    steps_alike = saved is None or _are_close(_witness(earlier), saved)
    holds = steps_alike and _scores_still_hold(earlier, progress.outcome, progress.done, seeds >= 0)
    if holds and is_from_another_jax(progress.call, job):
        holds = seeds[0] >= 0 and _takes_its_course(earlier, progress, rerun)
    return [] if holds else unsure
