"""The shape of the loss around a job's start: its curvature, and its surface for plots."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.sparse.linalg import LinearOperator, eigsh

from jaxdescent.engines.cache import compiled
from jaxdescent.lane.job import Job
from jaxdescent.lane.program import Shared, full_gradient, score
from jaxdescent.lane.state import Point

SAMPLE_ROWS = 4096  # of data so large that it is evaluated in blocks


def _hessian_times(shared: Shared, point: Point, vector: Any) -> Any:
    flat, unravel = ravel_pytree(point.params)

    def gradient(at: Any) -> Any:
        return ravel_pytree(full_gradient(shared, point._replace(params=unravel(at)))[1])[0]

    # Reverse mode twice, which a custom_vjp allows; the Hessian is symmetric.
    return jax.vjp(gradient, flat)[1](vector)[0]


def _largest_curvature(job: Job) -> float:
    point, blocks = job.first_start, job.program.on_data.blocks
    if any(np.iscomplexobj(leaf) for leaf in point.params):
        return math.nan
    rows = count = job.data.count
    if blocks:
        count = min(rows // blocks.size, max(1, SAMPLE_ROWS // blocks.size)) * blocks.size
    sample = job.data.read(np.linspace(0, rows - 1, count).round().astype(int))
    shared = jax.device_put(Shared(job.program, sample, [], np.asarray(job.seeds[0])))
    size = sum(leaf.size for leaf in point.params)
    start = np.random.default_rng(0).standard_normal(size).astype(job.score_dtype)
    product = compiled(_hessian_times, shared, point, start)

    def times(vector: np.ndarray) -> np.ndarray:
        result = np.asarray(product(shared, point, vector.reshape(-1).astype(start.dtype)), float)
        if not np.isfinite(result).all():
            raise FloatingPointError
        return result * (rows / count if blocks and blocks.summed[0] else 1)

    if size <= 8:
        return float(np.linalg.eigvalsh([times(unit) for unit in np.eye(size)])[-1])
    if not times(start).any():
        return 0.0
    hessian = LinearOperator((size, size), times, dtype=float)
    return float(eigsh(hessian, 1, which="LA", v0=start, ncv=8, tol=1e-3)[0][0])


def stability_limit(job: Job) -> Callable[[], float]:
    """It is worked out when first asked for. NaN if the loss has no second derivative there."""
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    @functools.cache
    def limit() -> float:
        try:
            with jax.enable_x64(x64):
                curvature = _largest_curvature(job)
        except Exception:  # a loss may fail to differentiate twice in any number of ways
            return math.nan
        return math.inf if curvature <= 0 else 2 / curvature

    return limit


def _heights(shared: Shared, point: Point, rows: Any) -> Any:
    unravel = ravel_pytree(point.params)[1]
    return jax.lax.map(lambda row: score(shared, point._replace(params=unravel(row)))[0], rows)


def surface(job: Job) -> Callable[[np.ndarray], np.ndarray] | None:
    """The loss at each row of an array of params, if there are few enough params to draw."""
    if not job.record_params or sum(leaf[0].size for leaf in job.starts[0]) > 2:
        return None

    def heights(rows: np.ndarray) -> np.ndarray:
        shared = Shared(
            job.program, job.data.whole(), job.validation.whole(), np.asarray(job.seeds[0])
        )
        args = shared, job.first_start, rows.astype(job.score_dtype)
        return np.asarray(compiled(_heights, *args)(*args))

    return heights
