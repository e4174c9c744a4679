"""Finds what is at fault when no rate can be: the data, the start or the optimizer."""

from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.clock import key_data
from jaxdescent.core.program import Program, TileInputs, projected_gradient
from jaxdescent.core.rows import Data, Rows, block_of, row_shapes
from jaxdescent.core.state import Leaves, Point, Status
from jaxdescent.core.traced import Traced, trace
from jaxdescent.runtime.bad_batches import batch_at_fault
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.footprint import GRADIENT_BYTES, choose_blocks
from jaxdescent.trace.job import Job, Outcome

NO_FINITE_START = (
    "the loss is not finite even at the start, whatever the rate: look for labels out of range, a "
    "log of 0 or a division by 0, as in a masked mean of a batch with no counted row"
)
_DECAY = (
    "weight decay outweighs the gradient at the start, and pulls the params away from it whatever "
    "the rate: lower the decay"
)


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
    sets = [rows for rows in (job.data, job.validation, job.test) if rows.count] or [job.data]
    for rows, losses in list(zip(sets, start_scores.T[job.are_losses], strict=True))[::-1]:
        if not np.isfinite(losses).any():
            _blame(rows.source or rows, "loss")
            if rows is job.test and not job.calls_back and np.isfinite(start_scores[:, 0]).any():
                raise ValueError(
                    f"test cannot be scored: its loss at the start is {losses[0]}; give it labels "
                    "like those of data"
                )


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
    after, _, figures, grads = program.descend(point, program.init(point), data, key, factor)
    return figures[0], grads, after.params


def first_step(job: Job, shared: TileInputs, point: Point) -> tuple[Any, Leaves, Leaves]:
    """The loss on the first rows, its gradient, and the params after one update."""
    factor = job.clock.schedule and np.ones((), job.clock.schedule.outputs.dtype)
    args = shared, point, factor, _first_key(job)
    step = compiled(_first_step, *args, size=job.timeline.batching.size)
    return jax.tree.map(np.asarray, step(*args))


def _highest_start(job: Job) -> Point:
    return take(job.start_of(np.array([np.argmax(job.hyper[0]) * len(job.seeds)])), (0, ...))


def _flat(leaves: Leaves) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def _climbs(job: Job, shared: TileInputs) -> bool:
    """Whether the first update moves every param that it moves along its gradient."""
    start = _highest_start(job)
    _, grads, params = first_step(job, shared, start)
    slopes = (_flat(grads).conj() * (_flat(params) - _flat(start.params))).real
    return bool((slopes >= 0).all() and slopes.any())


def _update(program: Program, schedule: Traced | None, point: Point, grads: Leaves) -> Leaves:
    factor, value = (
        program.factor(point, schedule and schedule(np.int32(0))),
        point.hyper[0] * 0 + 1,
    )
    return program.update(point, program.init(point), value, grads, factor, None)[0]


def _first_move(job: Job, grads: Leaves) -> np.ndarray:
    """Of the params, at the highest rate, if this were their gradient."""
    args = job.program, job.clock.schedule, _highest_start(job), grads
    return _flat(compiled(_update, *args)(*args)) - _flat(args[2].params)


def _never_steps(job: Job, outcome: Outcome, grads: Leaves) -> bool:
    """Whether no run moved at all, though a small part of the highest rate would have shown."""
    start, size = _flat(_highest_start(job).params), np.abs(_flat(grads))
    rate = job.fixed_rate or job.hyper[0].max()
    should_show = (start + 1e-3 * rate * np.minimum(size, 1) != start).any()
    pairs = zip(outcome.kept[0], job.start_of(outcome.kept_lanes).params, strict=True)
    is_still = job.program.patience is None and all(np.array_equal(*pair) for pair in pairs)
    # The square of a huge gradient overflows, which is another matter.
    return should_show and is_still and size.max() < 1e15 and not _first_move(job, grads).any()


def _mostly_decays(job: Job, grads: Leaves) -> bool:
    """Whether the first update shrinks the params by far more than it follows the gradient."""
    pull = _first_move(job, list(map(np.zeros_like, grads)))
    shrinks = ((pull * _flat(_highest_start(job).params).conj()).real <= 0).all()
    return bool(shrinks and np.abs(pull).max() > 4 * np.abs(_first_move(job, grads) - pull).max())


def _fault_of_the_optimizer(job: Job, outcome: Outcome, grads: Leaves) -> str:
    if not job.program.update_calls_loss:
        if _never_steps(job, outcome, grads):
            return (
                "no run moved its params at all: check that the schedule is not 0 for the whole "
                "budget, and that the optimizer takes a step within it"
            )
        if _mostly_decays(job, grads):
            gains = job.ranking.sign * (outcome.start_scores - outcome.scores)
            return (
                ""
                if (gains[:, job.ranking.column] > 0).any()
                else _DECAY
                + ", or pass validation= to see whether it helps there" * (not job.validation.count)
            )
    if _climbs(job, job.shared()):
        return (
            "the optimizer steps up the gradient: give it a learning rate, or chain it with "
            "optax.scale(-1)"
        )
    return ""


def lowered_its_loss(outcome: Outcome) -> bool:
    """Whether any run did."""
    before, after = outcome.start_scores[:, 0], outcome.scores[:, 0]
    with np.errstate(all="ignore"):
        return bool((after < before - 1e-5 * np.abs(before)).any())


def diagnose(job: Job, outcome: Outcome, memory: int) -> str:
    """Why no rate could do, if the start shows it; otherwise nothing."""
    if np.isfinite(outcome.start_scores[0, 0]):
        return _fault_at_the_start(job, outcome, memory) or batch_at_fault(job, outcome)
    return NO_FINITE_START * bool((outcome.status == Status.DIVERGED).all())


def _fault_at_the_start(job: Job, outcome: Outcome, memory: int) -> str:
    is_cut_short = np.isin(outcome.status, (Status.INTERRUPTED, Status.FAILED)).any()
    if lowered_its_loss(outcome) or is_cut_short:
        return ""
    shared = job.shared()
    grads = _whole_gradient(job, shared, memory) or first_step(job, shared, job.first_start)[1]
    for name, grad in zip(job.objective.layout.trained_names, grads, strict=True):
        if not np.isfinite(grad).all():
            _blame(job.data.source or job.data, "gradient")
            return (
                f"the gradient of {name} is {'NaN' if np.isnan(grad).any() else 'infinite'} at the "
                "start, whatever the rate: start elsewhere, or guard any sqrt, norm, log or "
                "division at 0"
            )
    if job.program.project:
        if not np.isfinite(first_step(job, shared, job.first_start)[0]):
            return "the loss is not finite at the start, before any projection: start from inside"
        args = job.program, job.first_start, grads
        grads = compiled(projected_gradient, *args)(*args)
    if not any(grad.any() for grad in grads):
        return (
            "the start is already stationary (its gradient is 0): if it is not the minimum, start "
            "elsewhere, and check that the loss is a smooth function of the params"
        )
    if job.program.project:  # a constraint can hold the params still, or push them uphill
        return ""
    with np.errstate(all="ignore"):
        return _fault_of_the_optimizer(job, outcome, grads)
