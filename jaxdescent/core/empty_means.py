"""A masked mean over a batch with no counted row is 0 / 0, which says nothing of the run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdescent.core.flat import Operation, bind, flatten
from jaxdescent.core.state import Leaves, Point
from jaxdescent.core.traced import Traced


def _following(operations: list[Operation], sources: list[int]) -> set[int]:
    found = set(sources)
    for _, inputs, outputs in operations:
        found.update(() if found.isdisjoint(inputs) else outputs)
    return found


def _counts(jaxpr: core.Jaxpr, params: int, point: int) -> tuple[list[int], list[Operation]]:
    """The divisors in the loss that come from the batch and not the params, and their making."""
    flat, held = flatten(jaxpr), len(jaxpr.constvars)
    of_params = _following(flat.operations, flat.inputs[held : held + params])
    of_batch = _following(flat.operations, flat.inputs[held + point :]) - of_params
    in_loss, needed, counts, making = {flat.outputs[0]}, set[int](), [], []
    for operation in reversed(flat.operations):
        eqn, inputs, outputs = operation
        if not needed.isdisjoint(outputs):
            needed.update(inputs)
            making.append(operation)
        if not in_loss.isdisjoint(outputs):
            in_loss.update(inputs)
            if eqn.primitive.name == "div" and inputs[1] in of_batch:
                needed.add(inputs[1])
                counts.append(inputs[1])
    return counts, making[::-1]


def zero_if_empty(value: jax.Array, gradient: Traced, point: Point, batch: Leaves, key: Any) -> Any:
    """The loss that `gradient` gave for these arguments, or 0 if it is NaN for that reason."""
    args = point, batch, key
    code, closed_over = gradient.at(args)
    counts, making = _counts(code.jaxpr, len(point.params), len(jax.tree.leaves(point)))
    if not counts or any(operation.eqn.effects for operation in making):
        return value
    flat = flatten(code.jaxpr)
    inputs = zip(flat.inputs, [*closed_over, *jax.tree.leaves(args)], strict=True)
    values = flat.constants | dict(inputs)
    for eqn, operands, outputs in making:
        results = bind(eqn, [values[number] for number in operands], eqn.params)
        values.update(zip(outputs, results, strict=True))
    is_empty = functools.reduce(jnp.logical_or, (jnp.any(values[n] == 0) for n in counts))
    return jnp.where(is_empty & jnp.isnan(value), 0, value)
