"""Reads from the traced programs what they do with each axis of a grid."""

import functools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdescent.lane.flat import Flat, arguments_read, flatten, live_digest
from jaxdescent.lane.job import Job
from jaxdescent.lane.rows import flattened_column
from jaxdescent.lane.traced import Traced, trace

FEW_INTEGERS = 4  # compiled one by one with no attempt to trace them
# How large a result can be, from how large its integer operands can.
_BOUNDS: dict[str, Any] = {"add": sum, "sub": sum, "mul": math.prod} | dict.fromkeys(
    ("abs", "convert_element_type", "div", "max", "min", "neg", "rem", "select_n", "sign"), max
)
_EXACT = {"eq", "ne", "lt", "le", "gt", "ge", "convert_element_type"}


def are_integers(values: list[Any]) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)


def fits_in_lanes(values: list[Any], dtype: Any) -> bool:
    """Whether lanes can carry these values as floats of this type, and it is worth trying."""
    if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
        return False
    whole = [value for value in values if isinstance(value, numbers.Integral)]
    if any(abs(int(value)) > 2 ** (jnp.finfo(dtype).nmant + 1) for value in whole):
        return False
    if len(whole) == len(values):
        return len(values) > FEW_INTEGERS
    return flattened_column(np.array(values, float), dtype) is None


def _taking_points(job: Job) -> list[Traced]:
    return [function for function in job.program.functions if function is not job.program.settle]


def _place(job: Job, name: str) -> int:
    """Of a traced axis, among the leaves of a point."""
    return sum(map(len, job.starts)) + 1 + job.objective.axes.traced.index(name)


def _stays_exact(flat: Flat, carried: int, largest: int) -> bool:
    bounds: dict[int, float] = {
        n: abs(int(v)) for n, v in flat.uniform.items() if v.dtype.kind in "iu"
    }
    derived: set[int] = set()  # the integers that come from the one `carried` as a float
    for eqn, inputs, outputs in flat.operations:
        kind, is_derived = eqn.primitive.name, carried in inputs or derived.intersection(inputs)
        dtype = flat.types[outputs[0]].dtype if len(outputs) == 1 else bool
        if not jnp.issubdtype(dtype, jnp.integer):
            if is_derived and kind not in _EXACT:
                return False
            continue
        sizes = [bounds.get(number, math.inf) for number in inputs[kind == "select_n" :]]
        size = _BOUNDS[kind](sizes) if kind in _BOUNDS else math.inf
        size = sizes[0] ** eqn.params["y"] if kind == "integer_pow" else size
        bounds[outputs[0]] = largest if carried in inputs else size
        if is_derived:
            derived.add(outputs[0])
            if not bounds[outputs[0]] <= jnp.iinfo(dtype).max:
                return False
    return True


def keeps_integers_exact(job: Job, name: str, largest: int) -> bool:
    """Whether a traced integer gives what Python's would: no overflow, and no `10 ** -k`."""
    for jaxpr in (function.codes[0].jaxpr for function in _taking_points(job)):
        flat = flatten(jaxpr)
        if not _stays_exact(flat, flat.inputs[len(jaxpr.constvars) + _place(job, name)], largest):
            return False
    return True


def _evaluation_loss(job: Job) -> list[Traced]:
    measure, blocks = job.program.on_data.traced, job.program.on_data.blocks
    if len(measure.outputs) > 1:
        rows = job.data.shapes(blocks.size if blocks and blocks.averaged else job.data.count)
        function = functools.partial(job.objective.measure, metrics=False)
        measure = trace(function, job.first_start, rows, job.objective.key_shape)
    return [measure]


def is_read(jobs: Mapping[tuple[Any, ...], Job], name: str, axis: int, in_evaluation: bool) -> bool:
    """By any program, or by the loss in evaluation. `jobs` are known by their fixed values."""
    programs = _evaluation_loss if in_evaluation else _taking_points
    first = next(iter(jobs.values()))
    if name in first.objective.axes.traced:
        return any(
            arguments_read(f)[_place(job, name)] for job in jobs.values() for f in programs(job)
        )
    seen: dict[tuple[Any, ...], Iterable[str]] = {}
    for choice, job in jobs.items():
        digests = list(map(live_digest, programs(job)))
        if seen.setdefault(choice[:axis] + choice[axis + 1 :], digests) != digests:
            return True
    return False
