"""Decides how a loss or metric is taken over a whole data set: in one piece, or in blocks."""

import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.engines.cache import compiled
from jaxdescent.lane.blocks import Blocks
from jaxdescent.lane.cost import cost_of
from jaxdescent.lane.objective import Objective
from jaxdescent.lane.program import Measure
from jaxdescent.lane.rows import Rows
from jaxdescent.lane.state import Leaves, Point
from jaxdescent.lane.traced import Traced, joined, trace

WHOLE_BYTES = 2**22  # a lane that needs no more than this sees all the rows at once
BLOCK_BYTES = 2**20


def _whole_and_halves(function: Traced, point: Point, batch: Leaves, key: Any) -> Any:
    halves = [leaf.reshape(2, -1, *leaf.shape[1:]) for leaf in batch]
    return function(point, batch, key), jax.vmap(lambda half: function(point, half, key))(halves)


def block_sizes(rows: int, size: int) -> list[int]:
    return [size, rows % size] if rows % size else [size]


@dataclass(frozen=True)
class Measurer:
    objective: Objective
    point: Point  # a real one: whether a function adds up over rows is found by trying it
    key: Any
    batch_size: int | None
    memory: int | None  # None under a transformation, where nothing can be tried

    def _summed(self, function: Traced, rows: Rows, size: int) -> list[bool | None]:
        """For each output: True for a sum over rows, False for a mean, None for anything else."""
        # Away from the start, where all rows may well have the same loss.
        noise = np.random.default_rng(0)
        params = [
            (p + 0.1 * (np.abs(p).mean() or 0.1) * noise.standard_normal(p.shape, np.float32))
            for p in self.point.params
        ]
        point = self.point._replace(params=[np.asarray(p) for p in params])
        key = None if self.key is None else np.zeros(2, np.uint32)
        args = function, point, rows.read(np.arange(-size // 2, size // 2)), key
        wholes, halves = jax.tree.map(np.asarray, compiled(_whole_and_halves, *args)(*args))
        slots = self.objective.layout.slots
        eps = max(float(jnp.finfo(s.dtype).eps) for s in slots if s.role == "trained")
        tolerance = 2 * eps if eps > 1e-6 else 4e-6
        kinds: list[bool | None] = []
        for whole, parts in zip(wholes, halves, strict=True):
            is_sum, is_mean = (
                math.isclose(whole, combined, abs_tol=tolerance * np.abs(parts).sum())
                for combined in (parts.sum(), parts.mean())
            )
            kinds.append(is_sum if is_sum != is_mean else None)
        # A metric that is 0 on these rows, such as accuracy by chance, shows nothing either way.
        return [False if i and not halves[i].any() else kind for i, kind in enumerate(kinds)]

    def measure(self, rows: Rows, name: str, metrics: bool) -> Measure:
        function = functools.partial(self.objective.measure, metrics=metrics)

        @functools.cache
        def traced(size: int) -> Traced:
            return trace(function, self.point, rows.shapes(size), self.key)

        def in_blocks(size: int, summed: list[Any]) -> Measure:
            traces = map(traced, block_sizes(rows.count, size))
            return Measure(joined(*traces), Blocks(size, tuple(map(bool, summed))))

        whole = Measure(traced(rows.count), None)
        if self.memory is None or rows.count <= 64:
            return whole
        needed = cost_of(whole.traced).peak_bytes + rows.nbytes
        if needed <= min(WHOLE_BYTES, self.memory // 8):
            return whole
        most = rows.count * min(BLOCK_BYTES, self.memory // 16) // needed
        size = min(2 ** int(math.log2(max(32, most))), rows.count // 2 * 2)
        summed = self._summed(joined(traced(size), traced(size // 2)), rows, size)
        if None not in summed:
            return in_blocks(size, summed)
        if needed <= self.memory // 3 or (self.batch_size is None and name == "data"):
            return whole
        size = min(self.batch_size or size, rows.count)
        culprit = ["loss", *(f"metrics[{m!r}]" for m in self.objective.metrics)][summed.index(None)]
        warnings.warn(
            f"{culprit} is not a mean or a sum over rows, and all of {name} at once would need "
            f"{needed:,} bytes; what is reported is its mean over batches of {size} rows",
            stacklevel=2,
        )
        return in_blocks(size, summed)
