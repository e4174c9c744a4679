"""A function of a whole data set, taken a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxdescent.core.cost import Cost
from jaxdescent.core.flat import flatten
from jaxdescent.core.passes import Block, Passes, Values
from jaxdescent.core.rows import Data, Sample, all_rows, block_of, row_shapes
from jaxdescent.core.state import Leaves

PLAIN_SUMS = 128  # with more blocks than this, sums also carry what rounding has lost
_COMBINERS = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "min": jnp.minimum}
_COMBINERS |= {"and": jnp.bitwise_and, "or": jnp.bitwise_or}


@dataclass(frozen=True)
class Blocks:
    """The result is that of all the rows at once, unless it is to be `averaged` over the blocks."""

    size: int
    averaged: bool = False
    cost: Cost | None = field(default=None, compare=False, repr=False)  # of the whole


def block_sizes(rows: int, size: int) -> list[int]:
    return [size, rows % size] if rows % size else [size]


def _fold(data: Data, size: int, add: Callable[[Any, Block, Any], Any], start: Any) -> Any:
    """Calls `add(total, block, number)` for each block, the short last one included."""
    rows = row_shapes(data)[0].shape[0]
    count, rest = (len(data.starts), 0) if isinstance(data, Sample) else divmod(rows, size)

    def add_block(number: chex.Numeric, total: Any) -> Any:
        first = data.starts[number] if isinstance(data, Sample) else number * size
        return add(total, Block(first, size, rows), number * size)

    total = jax.lax.fori_loop(0, count, add_block, start)
    return add(total, Block(count * size, rest, rows), count * size) if rest else total


def _empty(aval: Any, form: Any, compensated: bool) -> tuple[Any, Any]:
    """The total before the first block, and what rounding has lost of it if that is carried."""
    dtype, fill = aval.dtype, {"prod": 1, "and": -1}.get(form, 0)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    if form in ("max", "min"):
        low, high = (-jnp.inf, jnp.inf) if is_float else (False, True)
        if jnp.issubdtype(dtype, jnp.integer):
            low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return jnp.full(aval.shape, jnp.array(low if form == "max" else high, dtype)), None
    if is_float and form == "sum":
        total = jnp.zeros(aval.shape, jnp.promote_types(dtype, jnp.float32))
        return total, total if compensated else None
    if fill:
        return jnp.full(aval.shape, fill).astype(dtype), None
    return jnp.zeros(aval.shape, dtype), None


def _with_part(so_far: tuple[Any, Any], part: Any, form: Any, block: Block) -> tuple[Any, Any]:
    total, lost = so_far
    if form is None:  # a scan's result that is the same in every block, such as a count
        return part, None
    if isinstance(form, int):
        offset = block.offset(total.shape[form])
        update = jax.lax.dynamic_update_slice_in_dim
        return update(total, part, offset, form, allow_negative_indices=False), None
    if lost is None:
        return _COMBINERS[form](total, part.astype(total.dtype)), None
    part = part + lost  # Kahan's summation
    new = total + part
    return new, jnp.where(jnp.isfinite(new), part - (new - total), 0)


def _run_pass(passes: Passes, turn: int, values: Values, data: Data, size: int) -> None:
    flat, shapes = passes.flat, row_shapes(data)
    columns = dict(zip(flat.inputs[-len(shapes) :], range(len(shapes)), strict=True))
    numbers, read = passes.collected.get(turn, []), passes.inputs_read.get(turn, [])
    if isinstance(data, list):  # the data itself need not be put together
        values.update({(n, None): data[columns[n]] for n in numbers if n in columns})
        numbers = [number for number in numbers if number not in columns]
    forms, rows = [passes.forms[number] for number in numbers], shapes[0].shape[0]
    if not numbers:
        return
    if isinstance(data, Sample) and any(isinstance(form, int) for form in forms):
        raise ValueError("a sample cannot stand for rows that are coupled")

    def add(totals: list[Any], block: Block, place: Any) -> list[Any]:
        leaves = block_of(data, place, block.size, [columns[number] for number in read])
        own = values | {(number, 0): leaf for number, leaf in zip(read, leaves, strict=True)}
        passes.run_block(turn, own, block)
        return [
            _with_part(total, own[number, form], form, block)
            for total, number, form in zip(totals, numbers, forms, strict=True)
        ]

    compensated = rows > PLAIN_SUMS * size
    start = [_empty(flat.types[n], passes.forms[n], compensated) for n in numbers]
    for number, form, (total, _) in zip(numbers, forms, _fold(data, size, add, start), strict=True):
        if isinstance(data, Sample) and form == "sum":
            total = total * (rows / (len(data.starts) * size))
        values[number, None] = (
            total if not isinstance(form, str) else total.astype(flat.types[number].dtype)
        )


def _exactly(function: Callable[[Leaves], Any], data: Data, size: int) -> Any:
    shapes = row_shapes(data)
    closed, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    flat, forms = flatten(closed.jaxpr), [*[None] * len(closed.consts), *[0] * len(shapes)]
    passes = Passes(flat, forms, shapes[0].shape[0]).schedule([None] * len(flat.outputs))
    values = passes.given([*closed.consts, *shapes])
    for turn in reversed(range(passes.count)):
        _run_pass(passes, turn, values, data, size)
        passes.run_whole(turn, values)
    return jax.tree.structure(results).unflatten(jnp.asarray(values[n, None]) for n in flat.outputs)


def _averaged(function: Callable[[Leaves], Any], data: Data, size: int) -> Any:
    everything = range(len(row_shapes(data)))
    shapes = jax.eval_shape(lambda: function(block_of(data, 0, size, everything)))
    leaves, tree = jax.tree.flatten(shapes)
    rows = len(data.starts) * size if isinstance(data, Sample) else row_shapes(data)[0].shape[0]

    def add(totals: list[Any], block: Block, place: Any) -> list[Any]:
        parts = jax.tree.leaves(function(block_of(data, place, block.size, everything)))
        pairs = zip(totals, parts, strict=True)
        return [
            _with_part(total, part * (block.size / rows), "sum", block) for total, part in pairs
        ]

    totals = _fold(
        data, size, add, [_empty(leaf, "sum", rows > PLAIN_SUMS * size) for leaf in leaves]
    )
    return tree.unflatten(total for total, _ in totals)


def over_rows(function: Callable[[Leaves], Any], data: Data, blocks: Blocks | None) -> Any:
    """`function(all the rows)`. Differentiate inside `function`, never around this."""
    if blocks is None:
        return function(all_rows(data))
    return (_averaged if blocks.averaged else _exactly)(function, data, blocks.size)
