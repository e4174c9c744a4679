"""Recognises the call behind a checkpoint of format version 1, which traced it in other ways."""

import functools
import hashlib
import itertools
from collections.abc import Iterable
from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.core.blocks import block_sizes
from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Status
from jaxdescent.core.traced import Traced, array_digest, trace_each
from jaxdescent.methods.losses import as_in_version_1
from jaxdescent.runtime.failures import ERROR_BYTES
from jaxdescent.runtime.identity import START, is_from_another_jax
from jaxdescent.runtime.progress import Progress
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job

_TRACED = (START, "loss", "optimizer", "schedule", "metrics")


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _of_arrays(tree: chex.ArrayTree) -> str:
    return _digest(map(array_digest, jax.tree.leaves(tree)))


def _of_rows(rows: Rows) -> str:
    return _digest(_of_arrays(rows.read(piece)) for piece in rows.pieces())


def _of_code(*functions: Traced | None) -> str:
    present = [function for function in functions if function is not None]
    return _digest([_of_arrays(present), *(c.lasting_digest for f in present for c in f.codes)])


def _identity(job: Job, grid: str, keep_all: bool) -> list[dict[str, str]]:
    """The caller's values, then the code, which also changes when the values' shapes do."""
    timeline, program = job.timeline, job.program
    batching, validation = timeline.batching, program.on_validation
    values = {
        "learning_rates": _of_arrays(job.hyper[0]),
        "grid": grid,
        "seeds": _of_arrays(job.seeds),
        START: _of_arrays(job.starts),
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
        "loss": _of_code(program.gradient),
        "optimizer": _of_code(program.init, program.update),
        "schedule": _of_code(job.clock.schedule),
        "eval_every": str(timeline.evaluate_every),
        "prune": str(timeline.rungs),
        "history_length": str((timeline.stride, timeline.evaluation_stride)),
    }
    return [
        values,
        code,
        {"metrics": _of_code(program.on_data.traced, validation.traced if validation else None)},
    ]


def _traces(job: Job, function: Any, rows: Rows) -> list[Traced]:
    """At all the rows, and at each size of block that version 1 may have cut them into."""
    sizes = {2**power for power in range(5, rows.count.bit_length())}
    sizes |= {rows.count // 2 * 2, job.timeline.batching.size or rows.count}
    found, start, key = [], job.first_start, job.objective.key_shape
    for size in {rows.count, *(size for size in sizes if 0 < size < rows.count)}:
        shapes = map(rows.shapes, block_sizes(rows.count, size) if size else [0])
        try:
            found.append(trace_each(function, [(start, batch, key) for batch in shapes]))
        except (TypeError, ValueError):  # so it was not traced at this size then, either
            continue
    return found


def _is_same_as_traced_then(job: Job, name: str, digest: str) -> bool:
    """Whether this part of the identity is the job's own, traced as version 1 would have."""
    objective, batching, held_out = job.objective, job.timeline.batching, job.validation.count > 0
    if name == "loss" and batching.size:
        shapes = map(job.data.shapes, filter(None, (batching.size, batching.tail)))
        arguments = [(job.first_start, batch, objective.key_shape) for batch in shapes]
        parts = [[trace_each(objective.gradient, arguments)]]
    elif name == "loss":
        parts = [_traces(job, objective.gradient, job.data)]
    elif name == "metrics":
        parts = [_traces(job, functools.partial(objective.measure, metrics=not held_out), job.data)]
        if held_out:
            parts += [
                _traces(job, functools.partial(objective.measure, metrics=True), job.validation)
            ]
    else:
        return False
    return any(_of_code(*traces) == digest for traces in itertools.product(*parts))


def _was_revised(job: Job, name: str) -> bool:
    """Whether we may have changed what this part traces to, so that only its values can tell."""
    if name == "optimizer" and job.program.update_calls_loss:
        return True
    # Matmuls now ask for full precision.
    return name in ("loss", "metrics", "optimizer") and jax.default_backend() != "cpu"


def migrated(job: Job, progress: Progress, call: dict[str, Any]) -> Progress:
    """Version 1 did not hold the rates and seeds, and had NaN for a diverged validation loss."""
    outcome = progress.outcome
    scores = outcome.scores.copy()
    scores[np.outer(outcome.status == Status.DIVERGED, job.are_losses)] = np.inf
    best_steps = outcome.best_steps if job.program.patience else outcome.steps.copy()
    errors = np.zeros((len(scores), ERROR_BYTES * job.calls_back), np.uint8)
    outcome = outcome._replace(scores=scores, best_steps=best_steps, errors=errors)
    return progress._replace(call=call, hyper=job.hyper, seeds=job.seeds, outcome=outcome)


def differences(job: Job, config: Config, call: dict[str, Any]) -> tuple[list[str], list[str]]:
    """What shows that the checkpoint is another call's, and what only its values can tell."""
    unsure: list[str] = []
    ours = _identity(job, call["settings"], config.keep != "best")
    for theirs, own in zip(call["version_1"], ours, strict=True):
        names = [name for name in own if theirs[name] != own[name]]
        if is_from_another_jax(call):
            unsure += [name for name in names if name in _TRACED]
        else:
            with as_in_version_1(True):
                names = [n for n in names if not _is_same_as_traced_then(job, n, theirs[n])]
            unsure += [name for name in names if _was_revised(job, name)]
        if different := [name for name in names if name not in unsure]:
            return different, []
    return [], unsure
