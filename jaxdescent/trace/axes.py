"""Reads from the traced programs what they do with each setting."""

import functools
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxdescent.core.alike import Unfolded, compute_alike
from jaxdescent.core.flat import Flat, arguments_read, flatten
from jaxdescent.core.rows import flattened_column
from jaxdescent.core.state import Leaves
from jaxdescent.core.traced import Traced, trace
from jaxdescent.trace.after_update import projected
from jaxdescent.trace.job import Job
from jaxdescent.trace.objective import Objective
from jaxdescent.trace.optimizers import Factory, trace_rule
from jaxdescent.trace.signatures import settings_named_by
from jaxdescent.trace.type_tests import callers_code, may_test_a_type

_ROUNDING = {"floor", "ceil", "round"}
_MOVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}

# How large a result can be, from how large its integer operands can.
_BOUNDS: dict[str, Any] = {"add": sum, "sub": sum, "mul": math.prod} | dict.fromkeys(
    ("abs", "convert_element_type", "div", "max", "min", "neg", "rem", "select_n", "sign"), max
)
_EXACT = {"eq", "ne", "lt", "le", "gt", "ge", "convert_element_type"}


def are_integers(values: list[Any]) -> bool:
    return all(isinstance(value, numbers.Integral) for value in values)


def fits_in_lanes(values: list[Any], dtype: DTypeLike) -> bool:
    """Whether lanes can carry these values as floats of this type."""
    if isinstance(values[0], jax.core.Tracer):
        return not values[0].shape and jnp.issubdtype(values[0].dtype, jnp.floating)
    if not all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
        return False
    whole = [value for value in values if isinstance(value, numbers.Integral)]
    if any(abs(int(value)) > 2 ** (jnp.finfo(dtype).nmant + 1) for value in whole):
        return False
    # A decay such as 0.999999 matters by its distance from 1.
    exact = np.array(values, float)
    with np.errstate(all="ignore"):
        keeps_distance = ~(np.abs(exact.astype(dtype) - exact) > 1e-3 * np.abs(1 - exact))
    return bool(keeps_distance.all()) and flattened_column(exact, dtype) is None


def _taking_points(job: Job) -> list[Traced]:
    return [
        function for function in job.program.functions if function is not job.program.to_evaluate
    ]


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


def functions_of(job: Job, in_evaluation: bool) -> list[Traced]:
    """All of its programs that take a point, or just the loss in evaluation."""
    if not in_evaluation:
        return _taking_points(job)
    measure, blocks = job.program.on_data.traced, job.program.on_data.blocks
    if len(measure.outputs) > 1:
        rows = job.data.shapes(blocks.size if blocks and blocks.averaged else job.data.count)
        args = job.first_start, rows, job.objective.key_shape
        measure = trace(lambda *args: job.objective.measure(*args, metrics=False)[:1], *args)
    return [measure]


def _rounds_a_result(function: Traced, place: int) -> bool:
    """Whether it rounds arithmetic on a setting, as in `arange(n) < share * n`.

    Python would do that arithmetic in float64, and could land on the other side.
    """
    flat = Unfolded(function, {})
    own, computed = {flat.arguments[place]}, set[int]()
    exact = set(flat.constants)  # or whole numbers
    for eqn, inputs, outputs in flat.operations:
        name, is_computed = eqn.primitive.name, not computed.isdisjoint(inputs)
        is_float = [jnp.issubdtype(flat.types[n].dtype, jnp.floating) for n in (*inputs, *outputs)]
        if own.intersection(inputs) and own.issuperset(set(inputs) - exact):
            rounds = is_computed and (name in _ROUNDING or not is_float[-1])
            if is_float[0] and (rounds or name == "rem"):
                return True
            own.update(outputs)
            computed.update(outputs if is_computed or (is_float[-1] and name not in _MOVES) else ())
        elif exact.issuperset(inputs) or (name == "convert_element_type" and not is_float[0]):
            exact.update(outputs)
    return False


def _with_plain(job: Job, plain: Mapping[str, Any]) -> Objective:
    axes = job.objective.axes
    return replace(job.objective, axes=replace(axes, fixed={**axes.fixed, **plain}))


def _rows_of(job: Job, function: Traced) -> Leaves:
    shapes = function.codes[0].shapes[len(jax.tree.leaves(job.first_start)) :]
    return job.data.shapes(shapes[0][0]) if job.data.count else []


def _readers(job: Job, names: Collection[str], plain: Mapping[str, Any]) -> list[Traced]:
    """The loss, metrics, schedule and projection, if they name any of these.

    A gradient keeps a traced number for its way back, and would differ.
    """
    objective, point, key = _with_plain(job, plain), job.first_start, job.objective.key_shape
    found = [trace(objective.factor, point, np.int32(0))] if objective.schedule else []
    if not settings_named_by(objective.projection).isdisjoint(names):
        found.append(trace(functools.partial(projected, objective), point))
    if any(map(objective.reads, names)):
        measure = job.program.on_validation or job.program.on_data
        scoring = functools.partial(objective.measure, metrics=True)
        found.append(trace(objective.train, point, _rows_of(job, job.program.gradient), key))
        found.append(trace(scoring, point, _rows_of(job, measure.traced), key))
    return found


def _rule(
    job: Job, factory: Factory, names: Collection[str], plain: Mapping[str, Any]
) -> list[Traced]:
    """The optimizer's start and update, if it names any of these."""
    if factory.axes.isdisjoint(names):
        return []
    inputs = _rows_of(job, job.program.gradient), job.objective.key_shape
    return list(trace_rule(factory, _with_plain(job, plain), job.first_start, None, [inputs])[:2])


def traces_faithfully(
    job: Job, factory: Factory, columns: Mapping[str, list[Any]], at_any_value: set[int]
) -> bool:
    """Whether the job computes what it would with these settings as plain numbers.

    `at_any_value` gathers the ids of the programs that are seen to do so whatever the values.
    """
    if id(job.program) in at_any_value:
        return True
    with callers_code() as ran:
        readers, rule = _readers(job, columns, {}), _rule(job, factory, columns, {})
    if is_blind := not any(map(may_test_a_type, ran)):
        columns = {name: sorted({min(values), max(values)}) for name, values in columns.items()}
    if any(_rounds_a_result(f, _place(job, name)) for f in readers for name in columns):
        return False
    for turn in range(max(map(len, columns.values()))):
        plain = {name: values[turn % len(values)] for name, values in columns.items()}
        known = {_place(job, name): value for name, value in plain.items()}
        try:
            others = _readers(job, columns, plain) + _rule(job, factory, columns, plain)
        except (TypeError, AttributeError, ZeroDivisionError):  # it wants arrays, then
            continue
        except Exception:
            if not job.calls_back:
                raise
            continue  # a check that fails on this value, as it will for those runs alone
        pairs = zip(readers + rule, others, strict=True)
        if not all(compute_alike(ours, known, theirs, known) for ours, theirs in pairs):
            return False
    at_any_value.update([id(job.program)] * is_blind)
    return True


def reads_traced(job: Job, name: str, in_evaluation: bool) -> bool:
    return any(arguments_read(f)[_place(job, name)] for f in functions_of(job, in_evaluation))
