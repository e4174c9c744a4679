"""Decides whether a function of a whole data set sees its rows at once or in blocks."""

import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.cost import cost_of
from jaxdescent.core.rows import Hosted, Rows
from jaxdescent.core.state import Point
from jaxdescent.core.traced import Traced, trace
from jaxdescent.trace.cache import cached

# A lane that needs no more than the first takes all the rows at once; else blocks of the second.
EVALUATION_BYTES = 2**22, 2**20
GRADIENT_BYTES = 2**26, 2**22
LEAST_ROWS, MOST_ROWS = 32, 4096  # fewer are slow; more make a plain float32 sum inexact
MOST_REPEATS = 3  # of the work, by several passes, unless memory leaves no choice


def streams(rows: Rows, memory: int | None) -> bool:
    """Whether the rows stay on the host."""
    return memory is not None and rows.count > 1 and rows.nbytes > memory // 2


def _in_blocks(
    function: Traced, point: Point, rows: Rows, key: chex.PRNGKey | None, size: int, hosted: bool
) -> Blocks:
    def whole(point: Point, data: Any, key: chex.PRNGKey | None) -> Any:
        return over_rows(lambda batch: function(point, batch, key), data, Blocks(size))

    def build() -> Blocks:
        return Blocks(size, cost=cost_of(trace(whole, point, data, key)))

    shapes = rows.shapes(rows.count)
    data = Hosted(jax.ShapeDtypeStruct((), np.int32), tuple(shapes)) if hosted else shapes
    return cached((Blocks, size), (function, point, data, key), build)


def choose_blocks(
    function: Traced,
    point: Point,
    rows: Rows,
    key: chex.PRNGKey | None,
    memory: int | None,
    limits: tuple[int, int],
    refusal: Callable[[str], str],
) -> Blocks | None:
    """For `function(point, all the rows, key)`. Raises if it cannot fit in `memory` either way.

    `memory` is None under a JAX transformation, where the caller may differentiate the result.
    """
    if memory is None or not rows.count:
        return None
    whole, hosted, blocks = cost_of(function), streams(rows, memory), None
    needed = whole.peak_bytes + rows.nbytes
    is_large = hosted or needed > min(limits[0], memory // 8)
    if rows.count > 1 and (is_large or rows.count > 16 * MOST_ROWS):
        most = max(LEAST_ROWS, rows.count * min(limits[1], memory // 16) // needed)
        most = min(most, MOST_ROWS, rows.count // 2, max(1, rows.count * memory // (4 * needed)))
        blocks = _in_blocks(function, point, rows, key, 2 ** int(math.log2(most)), hosted)
        cost = blocks.cost
        assert cost is not None
        repeats = (cost.flops + cost.elements) / (whole.flops + whole.elements + 2 * needed)
        of_rows = rows.nbytes // rows.count * blocks.size  # which all the lanes share
        saves = cost.peak_bytes - of_rows < whole.peak_bytes / 2
        if hosted or (saves and (repeats <= MOST_REPEATS or needed > memory // 3)):
            needed = cost.peak_bytes + rows.nbytes * (not hosted)
        else:
            blocks = None
    if needed > memory:
        raise MemoryError(refusal(f"would need {needed:,} bytes, but the budget is {memory:,}"))
    return blocks
