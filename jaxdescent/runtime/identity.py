"""Tells whether a checkpoint was made by the same call as the one that finds it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxdescent.core.program import score
from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Point
from jaxdescent.core.traced import Traced, array_digest
from jaxdescent.runtime.diagnosis import first_step
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job, Outcome

Identity = list[dict[str, str]]


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _of_arrays(tree: Any) -> str:
    return _digest(map(array_digest, jax.tree.leaves(tree)))


def _of_rows(rows: Rows) -> str:
    return _digest(_of_arrays(rows.read(piece)) for piece in rows.pieces())


def code_digest(*functions: Traced | None) -> str:
    present = [function for function in functions if function is not None]
    return _digest([_of_arrays(present), *(c.lasting_digest for f in present for c in f.codes)])


def identity_of(job: Job, grid: str, keep_all: bool) -> Identity:
    """The caller's values, then the code, which also changes when the values' shapes do."""
    timeline, program = job.timeline, job.program
    batching, validation = timeline.batching, program.on_validation
    values = {
        "learning_rates": _of_arrays(job.hyper[0]),
        "grid": grid,
        "seeds": _of_arrays(job.seeds),
        "params or state": _of_arrays(job.starts),
        "data": _of_rows(job.data),
        "validation": _of_rows(job.validation),
        "batch_size, drop_last or shuffle": str(
            (batching.size, batching.drop_last, batching.shuffle)
        ),
        "epochs or steps": str(timeline.steps),
        "tol or patience": str((program.tol, program.patience)),
        "select or mode": str((job.ranking.column, job.ranking.sign)),
        "keep or record_params": str((keep_all, job.record_params)),
    }
    code = {
        "loss": code_digest(program.gradient),
        "optimizer": code_digest(program.init, program.update),
        "schedule": code_digest(job.clock.schedule),
        "eval_every": str(timeline.evaluate_every),
        "prune": str(timeline.rungs),
        "history_length": str((timeline.stride, timeline.evaluation_stride)),
    }
    return [
        values,
        code,
        {"metrics": code_digest(program.on_data.traced, validation.traced if validation else None)},
    ]


def calls_back(job: Job) -> bool:
    """Whether its programs call out to Python, where no digest can see what they compute."""
    codes = (code for function in job.program.functions for code in function.codes)
    return any(code.digest != code.lasting_digest for code in codes)


def witness(job: Job) -> list[float]:
    """Figures of the first step, which any change to a callback in it is likely to move."""
    start = job.first_start
    value, grads, params = first_step(job, job.shared(), start)
    moves = [new - old for new, old in zip(params, start.params, strict=True)]
    weights = np.random.default_rng(0)
    sums = (np.abs(x.ravel()) @ weights.uniform(1, 2, x.size) for x in (*grads, *moves))
    return np.nan_to_num(
        [float(value), *map(float, sums), *(np.sign(g.real).mean() for g in grads)]
    ).tolist()


def are_close(ours: Any, saved: Any) -> bool:
    return bool(np.allclose(ours, saved, rtol=1e-4, atol=1e-7, equal_nan=True))


def scores_still_hold(job: Job, outcome: Outcome, done: np.ndarray) -> bool:
    """Whether a start and a finished run score now what they did when they were saved."""
    shared, checks = job.shared(), []
    # A finished run's start may have been scored again, under its final state.
    for lane in np.flatnonzero(~done | (not job.starts[1]))[:1]:
        checks.append((lane, job.start_of(lane), outcome.start_scores[lane]))
    is_sound = done[outcome.kept_lanes] & np.isfinite(outcome.scores[outcome.kept_lanes, 0])
    for row in np.flatnonzero(is_sound)[-1:]:
        lane, (params, state) = outcome.kept_lanes[row], take(outcome.kept, row)
        checks.append((lane, Point(params, state, job.start_of(lane).hyper), outcome.scores[lane]))
    for lane, point, saved in checks:
        args = shared, point, job.seed_of(lane)
        if not are_close(np.array(compiled(score, *args)(*args)), saved):
            return False
    return True
