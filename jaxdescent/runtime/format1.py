"""Recognises the call behind a checkpoint of format version 1, which traced it in other ways."""

import functools
import itertools
from typing import Any

import jax

from jaxdescent.core.blocks import block_sizes
from jaxdescent.core.rows import Rows
from jaxdescent.core.traced import Traced, trace_each
from jaxdescent.runtime.identity import code_digest
from jaxdescent.trace.job import Job

_REVISED_LOSSES = ("_without_impossible_classes", "_without_certain_rows")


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


def is_same_in_blocks(job: Job, name: str, digest: str) -> bool:
    """Whether this part of the identity is the job's own, traced a block at a time."""
    objective, held_out = job.objective, job.validation.count > 0
    if name == "loss" and not job.timeline.batching.size:
        parts = [_traces(job, objective.gradient, job.data)]
    elif name == "metrics":
        parts = [_traces(job, functools.partial(objective.measure, metrics=not held_out), job.data)]
        if held_out:
            parts += [
                _traces(job, functools.partial(objective.measure, metrics=True), job.validation)
            ]
    else:
        return False
    return any(code_digest(*traces) == digest for traces in itertools.product(*parts))


def was_revised(job: Job, name: str) -> bool:
    """Whether we have since changed what this part traces to, so that only its values can tell."""
    program = job.program
    parts = {"loss": [program.gradient], "metrics": program.functions}
    parts["optimizer"] = [program.update]
    if name in parts and jax.default_backend() != "cpu":  # matmuls now ask for full precision
        return True
    texts = [str(function.codes[0].jaxpr) for function in parts.get(name, [])]
    return any(revised in text for revised in _REVISED_LOSSES for text in texts)
