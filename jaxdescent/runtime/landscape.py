"""The shape of the loss around a job's start: its curvature, and its surface for plots.

Both are worked out only when asked for, so they keep their own copy of some rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.clock import key_data
from jaxdescent.core.program import loss_gradient
from jaxdescent.core.rows import Data, Rows, Sample, owned
from jaxdescent.core.state import Leaves, Point
from jaxdescent.core.traced import Traced
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job

SAMPLE_ROWS, SAMPLE_BLOCK = 4096, 16
WHOLE_ROWS, WHOLE_BYTES = 2**16, 2**23  # data beyond either is sampled, if its rows can be split


class Deferred:
    """A figure that is worked out when first asked for. What that takes is never pickled."""

    def __init__(self, work: Callable[[], float]):
        self._work = work

    @staticmethod
    def known(value: float) -> "Deferred":
        return Deferred(functools.partial(float, value))

    def __call__(self) -> float:
        value = self._work()
        self._work = functools.partial(float, value)  # which lets go of its rows
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred.known, (self(),)


class Surface:
    """The loss at each row of an array of params. A pickle, like a file, holds None for it."""

    def __init__(self, job: Job):
        self._heights = _on_rows(job, _heights)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return self._heights(places)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _rows_to_use(rows: Rows, blocks: Blocks | None) -> tuple[Data, Blocks | None]:
    is_small = rows.count <= WHOLE_ROWS and rows.nbytes <= WHOLE_BYTES
    if blocks is None or is_small or rows.count < 2 * max(SAMPLE_ROWS, blocks.size):
        return [np.array(leaf) for leaf in rows.whole()], blocks
    size = blocks.size if blocks.averaged else SAMPLE_BLOCK
    starts = (
        np.linspace(0, rows.count // size - 1, max(1, SAMPLE_ROWS // size)).astype(np.int32) * size
    )
    leaves = rows.read((starts[:, None] + np.arange(size)).reshape(-1))
    return Sample(leaves, starts, tuple(rows.shapes(rows.count))), Blocks(size, blocks.averaged)


def _on_rows(job: Job, function: Callable[..., Any]) -> Callable[[np.ndarray], np.ndarray]:
    """`function(measure, start, rows, key, array)` over the data, as a function of the array."""
    measure, start = owned((job.program.on_data.traced, job.first_start))
    seed = np.asarray(job.seeds[0]) if job.program.has_keys else None
    x64, dtype = jax.config.jax_enable_x64, job.score_dtype  # type: ignore[attr-defined]
    data, blocks = _rows_to_use(job.data, job.program.on_data.blocks)

    def call(array: np.ndarray) -> np.ndarray:
        with jax.enable_x64(x64):
            args = measure, start, data, seed, array.astype(dtype)
            return np.asarray(compiled(function, *args, blocks=blocks)(*args), float)

    return call


def _key(seed: chex.Array | None) -> Any:
    return None if seed is None else key_data(seed, -1)


def _hessian_times(
    measure: Traced,
    point: Point,
    data: Data,
    seed: chex.Array | None,
    vector: Any,
    blocks: Blocks | None,
) -> Any:
    flat, unravel = ravel_pytree(point.params)

    def on_rows(rows: Leaves) -> Any:
        def gradient(at: Any) -> Any:
            moved = point._replace(params=unravel(at))
            return ravel_pytree(loss_gradient(measure, moved, rows, _key(seed))[1])[0]

        # Reverse mode twice, which a custom_vjp allows; the Hessian is symmetric.
        return jax.vjp(gradient, flat)[1](vector)[0]

    return over_rows(on_rows, data, blocks)


def _sharpest_curvature(product: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """In size, if any is upward: a step down a far sharper slope leaves the start's region too."""

    def times(vector: np.ndarray) -> np.ndarray:
        if not np.isfinite(result := product(vector.reshape(-1))).all():
            raise FloatingPointError
        return result

    if size <= 8:
        lowest, highest = np.linalg.eigvalsh([times(unit) for unit in np.eye(size)])[[0, -1]]
        return float(max(highest, -lowest) * (highest > 0))
    start = np.random.default_rng(0).standard_normal(size)
    if not times(start).any():
        return 0.0
    hessian = LinearOperator((size, size), times, dtype=float)

    def extreme(which: str) -> float:
        return float(eigsh(hessian, 1, which=which, v0=start, ncv=8, tol=1e-3)[0][0])

    sharpest = extreme("LM")
    return abs(sharpest) * (sharpest > 0 or extreme("LA") > 0)


def stability_limit(job: Job) -> Deferred:
    """NaN if the loss has no second derivative at the start, or a loader holds the rows."""
    params = job.first_start.params
    if job.loader or any(np.iscomplexobj(leaf) for leaf in params):
        return Deferred.known(math.nan)
    product, size = _on_rows(job, _hessian_times), sum(leaf.size for leaf in params)

    def limit() -> float:
        try:
            curvature = _sharpest_curvature(product, size)
        except Exception:  # a loss may fail to differentiate twice in any number of ways
            return math.nan
        return math.inf if curvature <= 0 else 2 / curvature

    return Deferred(limit)


def _heights(
    measure: Traced,
    point: Point,
    data: Data,
    seed: chex.Array | None,
    places: Any,
    blocks: Blocks | None,
) -> Any:
    unravel = ravel_pytree(point.params)[1]

    def height(place: Any) -> Any:
        moved = point._replace(params=unravel(place))
        return over_rows(lambda rows: measure(moved, rows, _key(seed))[0], data, blocks)

    return jax.lax.map(height, places)


def surface(job: Job) -> Surface | None:
    """None unless there are few enough params to draw."""
    if not job.record_params or sum(leaf[0].size for leaf in job.starts[0]) > 2:
        return None
    return Surface(job)
