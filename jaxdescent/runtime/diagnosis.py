"""Finds what is at fault when no rate can be: the data, the start or the optimizer's sign."""

from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.clock import key_data
from jaxdescent.core.program import TileInputs
from jaxdescent.core.rows import Data, Rows, block_of, row_shapes
from jaxdescent.core.state import Leaves, Point, Status
from jaxdescent.core.traced import Traced, trace
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.footprint import GRADIENT_BYTES, choose_blocks
from jaxdescent.trace.job import Job, Outcome


def _non_finite(rows: Rows) -> list[str]:
    found: dict[str, str] = {}
    for piece in rows.pieces():
        for name, leaf in zip(rows.names, rows.read(piece), strict=True):
            if name not in found and (bad := ~np.isfinite(leaf)).any():
                place: Any = np.unravel_index(bad.argmax(), bad.shape)
                value = "NaN" if np.isnan(leaf[place]) else leaf[place]
                found[name] = f"{name} holds {value} in row {piece.start + place[0]}"
    return list(found.values())


def _blame(rows: Rows, what: str) -> None:
    if found := _non_finite(rows):
        raise ValueError(
            f"{' and '.join(found)}, and the {what} at the start is not finite; drop or fill "
            "such rows, or replace the values with jnp.where before the loss computes with them"
        )


def blame_data_for_the_start(job: Job, start_scores: np.ndarray) -> None:
    """Raise if NaN or infinity in the data is why the loss fails before any step."""
    if job.validation.count and not np.isfinite(start_scores[:, 1]).any():
        _blame(job.validation, "loss")
    if not np.isfinite(start_scores[:, 0]).any():
        _blame(job.data, "loss")


def _first_key(job: Job) -> np.ndarray | None:
    return np.asarray(key_data(job.seeds[0], 0)) if job.program.has_keys else None


def _gradient(
    function: Traced, data: Data, point: Point, key: chex.PRNGKey | None, blocks: Blocks | None
) -> Leaves:
    return over_rows(lambda rows: function(point, rows, key)[2], data, blocks)


def _whole_gradient(job: Job, shared: TileInputs, memory: int) -> Leaves | None:
    """At the start, in training mode. None if it does not fit in memory."""
    function, blocks, start = job.program.gradient, job.program.gradient_blocks, job.first_start
    if job.timeline.batching.size:
        key = job.objective.key_shape
        try:
            function = trace(job.objective.gradient, start, job.data.shapes(job.data.count), key)
            blocks = choose_blocks(function, start, job.data, key, memory, GRADIENT_BYTES, str)
        except (MemoryError, TypeError, ValueError):  # in training, it may take one batch size only
            return None
    args = function, shared.data, start, _first_key(job)
    return list(map(np.asarray, compiled(_gradient, *args, blocks=blocks)(*args)))


def _first_step(
    shared: TileInputs,
    point: Point,
    factor: chex.Array | None,
    key: chex.PRNGKey | None,
    size: int | None,
) -> tuple[Any, Any, Any]:
    program, data = shared.program, shared.data
    if size:
        data = block_of(data, 0, size, range(len(row_shapes(data))))
    after, _, value, grads = program.descend(point, program.init(point), data, key, factor)
    return value, grads, after.params


def first_step(job: Job, shared: TileInputs, point: Point) -> tuple[Any, Leaves, Leaves]:
    """The loss on the first rows, its gradient, and the params after one update."""
    factor = job.clock.schedule and np.ones((), job.clock.schedule.outputs.dtype)
    args = shared, point, factor, _first_key(job)
    step = compiled(_first_step, *args, size=job.timeline.batching.size)
    return jax.tree.map(np.asarray, step(*args))


def _climbs(job: Job, shared: TileInputs) -> bool:
    """Whether the first update moves every param that it moves along its gradient."""
    start = job.start_of(np.array([np.argmax(job.hyper[0]) * len(job.seeds)]))
    start = take(start, (0, ...))
    _, grads, params = first_step(job, shared, start)
    with np.errstate(all="ignore"):
        slopes = [
            (np.conj(g) * (b - a)).real.ravel()
            for g, a, b in zip(grads, start.params, params, strict=True)
        ]
    return bool((np.concatenate(slopes) >= 0).all() and np.concatenate(slopes).any())


def diagnose(job: Job, outcome: Outcome, memory: int) -> str:
    """Why no run lowered the loss, if the first run's start shows it; otherwise nothing."""
    before, after = outcome.start_scores[:, 0], outcome.scores[:, 0]
    with np.errstate(all="ignore"):
        gained = after < before - 1e-5 * np.abs(before)
    if gained.any() or not np.isfinite(before[0]) or (outcome.status == Status.INTERRUPTED).any():
        return ""
    shared = job.shared()
    grads = _whole_gradient(job, shared, memory) or first_step(job, shared, job.first_start)[1]
    for name, grad in zip(job.objective.layout.trained_names, grads, strict=True):
        if not np.isfinite(grad).all():
            _blame(job.data, "gradient")
            return (
                f"the gradient of {name} is {'NaN' if np.isnan(grad).any() else 'infinite'} at the "
                "start, whatever the rate: start elsewhere, or guard any sqrt, norm, log or "
                "division at 0"
            )
    if not any(grad.any() for grad in grads):
        return (
            "the start is already stationary (its gradient is 0): if it is not the minimum, start "
            "elsewhere, and check that the loss is a smooth function of the params"
        )
    if _climbs(job, shared):
        return (
            "the optimizer steps up the gradient: give it a learning rate, or chain it with "
            "optax.scale(-1)"
        )
    return ""
