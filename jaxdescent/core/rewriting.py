"""Replaces some of a traced program's operations, in its loops and branches too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdescent.core.flat import bind, flatten, opened
from jaxdescent.core.traced import once_for_each

# By a primitive's name: a function of its operands and parameters, which gives None to leave it.
Rules = Mapping[str, Callable[..., Any]]


@once_for_each
def operation_names(jaxpr: core.Jaxpr) -> frozenset[str]:
    own = frozenset(eqn.primitive.name for eqn in jaxpr.eqns)
    return own.union(*map(operation_names, core.subjaxprs(jaxpr)))


def applies(rules: Rules, closed: Any) -> bool:
    return not operation_names(opened(closed)[0]).isdisjoint(rules)


def _in_parameter(value: Any, rules: Rules) -> Any:
    if isinstance(value, tuple):
        parts = [_in_parameter(part, rules) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(value, "_make", tuple)(parts)
    if not (isinstance(value, core.ClosedJaxpr) and applies(rules, value)):
        return value
    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in value.in_avals]
    return jax.make_jaxpr(lambda *args: rewritten(value, args, rules))(*shapes)


def rewritten(closed: Any, args: Sequence[Any], rules: Rules) -> list[Any]:
    """The program's results. They cannot be differentiated."""
    jaxpr, closed_over = opened(closed)
    flat = flatten(jaxpr)
    values = flat.constants | dict(zip(flat.inputs, [*closed_over, *args], strict=True))

    def operand(number: int) -> Any:
        if number not in flat.uniform:
            return jax.numpy.asarray(values[number])
        aval = flat.types[number]
        return np.broadcast_to(flat.uniform[number].astype(aval.dtype), aval.shape)

    for eqn, inputs, outputs in flat.operations:
        operands, rule = [values[number] for number in inputs], rules.get(eqn.primitive.name)
        results = rule and rule(*map(operand, inputs), **eqn.params)
        if results is None:
            results = bind(
                eqn, operands, {k: _in_parameter(v, rules) for k, v in eqn.params.items()}
            )
        values.update(
            zip(outputs, results if isinstance(results, Sequence) else [results], strict=True)
        )
    return [values[number] for number in flat.outputs]
