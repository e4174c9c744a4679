"""Means and sums over a whole data set, taken a block of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxdescent.lane.rows import Data, block_of, row_count
from jaxdescent.lane.state import Leaves


@dataclass(frozen=True)
class Blocks:
    """`summed` says, for each output, whether it is a sum over rows instead of a mean."""

    size: int
    summed: tuple[bool, ...]


def over_rows(function: Callable[[Leaves], list[Any]], data: Data, blocks: Blocks | None) -> Any:
    """`function(all the rows)`. It returns a list with one pytree for each of `blocks.summed`."""
    if blocks is None:
        assert isinstance(data, list)
        return function(data)
    rows = row_count(data)
    count, rest = divmod(rows, blocks.size)

    def share(start: Any, size: int) -> list[Any]:
        outputs = function(block_of(data, start, size))
        return [
            output if summed else jax.tree.map(lambda x: x * (size / rows), output)
            for output, summed in zip(outputs, blocks.summed, strict=True)
        ]

    def add_block(number: Any, total: list[Any]) -> list[Any]:
        return jax.tree.map(jnp.add, total, share(number * blocks.size, blocks.size))

    if rest:
        first = share(count * blocks.size, rest)
    else:
        first = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: share(0, blocks.size)))
    return jax.lax.fori_loop(0, count, add_block, first)
