"""The loop over a chunk of steps, written once for every engine.

An engine supplies `lift`, which makes a function of one lane into a function of its tile. The
loop itself, and so the clock, stays outside of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdescent.core import program as lanes
from jaxdescent.core.clock import Clock, Ticks
from jaxdescent.core.program import TileInputs
from jaxdescent.core.rows import Subsets, batch_of, in_fold
from jaxdescent.core.state import Lane, Leaves, Origin, Point, Status
from jaxdescent.core.timeline import Segments

Lift = Callable[[Callable[..., Any]], Callable[..., Any]]
Repeat = Callable[[str, Any, Callable[[Any, Any], Any], Any], Any]


def alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """The `lift` of a single lane."""
    return function


class Log(NamedTuple):
    """A stretch of history. Every array has a leading axis of slots."""

    sums: Leaves  # of the loss and of each aux, over the slot's steps
    scores: Leaves
    params: Leaves
    status: Any = None  # one slot: at the end of the chunk


@dataclass(frozen=True)
class ChunkShape:
    """What fixes the shape of a chunk's loop."""

    tail: int  # rows in the short last batch
    checks: bool
    slots: int
    evaluation_slots: int
    record_params: bool
    # Where a tile mixes seeds: each lane reads its rows and key from this, and not from `ticks`.
    own_clock: Clock | None = None
    prefetch: bool = False  # whether a step fetches the next one's batch; for a lane alone


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chunk:
    count: chex.Array  # rows of `segments` in use
    segments: Segments  # with slots counted from the chunk's first
    ticks: Ticks
    window: Leaves | None  # when streaming: the rows that `ticks` refers to
    form: ChunkShape = field(metadata={"static": True})


def _at(array: chex.Array | None, index: chex.Numeric) -> Any:
    if array is None:
        return None
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _put(array: chex.Array, value: chex.Array, index: chex.Numeric) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def empty_log(shared: TileInputs, lane: Lane, form: ChunkShape) -> Log:
    program = shared.program
    scores = (program.on_validation or program.on_data).traced.outputs
    tile, dtype = lane.status.shape, scores[0].dtype
    return Log(
        [jnp.zeros((form.slots, *tile), dtype) for _ in program.gradient.outputs[2:]],
        [jnp.zeros((form.evaluation_slots, *tile), dtype) for _ in scores if form.evaluation_slots],
        [jnp.zeros((form.slots, *p.shape), p.dtype) for p in lane.now.params if form.record_params],
    )


def run_segment(
    lift: Lift, repeat: Repeat, lane: Lane, log: Log, shared: TileInputs, chunk: Chunk
) -> tuple[Lane, Log]:
    """Run the one segment in `chunk.segments`. `repeat(name, count, body, carry)` is a for loop."""
    program, segment, ticks, form = shared.program, chunk.segments, chunk.ticks, chunk.form
    data: Any = shared.data if chunk.window is None else chunk.window
    end = segment.begin + segment.full + segment.tail

    def draw(seed: chex.Array, number: chex.Numeric) -> tuple[Any, Any]:
        """The rows and the key of a step."""
        own = form.own_clock.ticks(seed, number, 1) if form.own_clock else None
        rows, key = (
            _at(getattr(ticks, name), number - ticks.first)
            if getattr(own, name, None) is None
            else _at(getattr(own, name), 0)
            for name in ("rows", "key")
        )
        return rows, key

    def step(
        number: chex.Numeric, carry: tuple[Lane, Any], size: int | None, batch: Any = None
    ) -> Any:
        def inputs(seed: chex.Array, fold: chex.Array | None) -> tuple[Any, Any]:
            rows, key = draw(seed, number)
            own: Any = in_fold(data, fold)
            return own if rows is None else batch or batch_of(own, rows[:size]), key

        def of_one(lane: Lane) -> tuple[Lane, Any]:
            batch, key = common or inputs(*lane.origin)
            return lanes.step(program, lane, batch, factor, key, number)

        # Outside the lift, so that it is gathered once for all the lanes.
        common = None if form.own_clock or isinstance(data, Subsets) else inputs(*carry[0].origin)
        factor = _at(ticks.factor, number - ticks.first)
        lane, figures = lift(of_one)(carry[0])
        return lane, jax.tree.map(jnp.add, carry[1], figures)

    def fetch(rows: chex.Array) -> Leaves:
        return batch_of(in_fold(data, lane.origin[1]), rows)  # type: ignore[arg-type]

    def step_and_fetch(turn: chex.Numeric, carry: Any) -> Any:
        (batch, rows), number = carry[1], segment.begin + turn
        fetched = fetch(rows), draw(lane.origin[0], number + 2)[0]
        return step(number, carry[0], None, batch), fetched

    carry = lane, [jnp.zeros(sums.shape[1:], sums.dtype) for sums in log.sums]
    if form.prefetch:
        first, second = (draw(lane.origin[0], segment.begin + n)[0] for n in (0, 1))
        ahead = fetch(first), second
        carry = repeat("full", segment.full, step_and_fetch, (carry, ahead))[0]
    else:
        carry = repeat("full", segment.full, lambda i, c: step(segment.begin + i, c, None), carry)
    if form.tail:
        carry = repeat("tail", segment.tail, lambda _, c: step(end - 1, c, form.tail), carry)
    lane, totals = carry
    lane = lanes.stop(lane, ~jnp.isfinite(totals[0]), Status.DIVERGED)
    sums = zip(log.sums, totals, strict=True)
    log = log._replace(sums=[_put(x, _at(x, segment.slot) + new, segment.slot) for x, new in sums])
    if form.record_params:
        params = lift(lambda lane: lanes.evaluation_point(program, lane).params)(lane)
        path = [_put(old, new, segment.slot) for old, new in zip(log.params, params, strict=True)]
        log = log._replace(params=path)

    snapshot = lift(lambda lane: lanes.snapshot(program, lane, end))
    lane = repeat("snapshot", segment.snapshot, lambda _, lane: snapshot(lane), lane)
    if form.checks:
        check = lift(lambda lane: lanes.check(shared, lane, end))
        lane = repeat("check", segment.check, lambda _, lane: check(lane), lane)

    def evaluation(_: Any, carry: tuple[Lane, Leaves]) -> tuple[Lane, Leaves]:
        lane, scores = lift(lambda lane: lanes.evaluation(shared, lane))(carry[0])
        pairs = zip(carry[1], scores, strict=True)
        return lane, [_put(old, new, segment.evaluation_slot) for old, new in pairs]

    if form.evaluation_slots:
        lane, scores = repeat("evaluation", segment.evaluation, evaluation, (lane, log.scores))
        log = log._replace(scores=scores)
    return lane, log


def advance(lift: Lift, lane: Lane, inputs: tuple[TileInputs, Chunk]) -> tuple[Lane, Log]:
    """Take a tile through a chunk."""
    shared, chunk = inputs

    def repeat(name: str, count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(jnp.int32(0), count, body, carry)

    def one_segment(row: chex.Numeric, carry: tuple[Lane, Log]) -> tuple[Lane, Log]:
        segment = Segments(*(_at(column, row) for column in chunk.segments))
        part = Chunk(1, segment, chunk.ticks, chunk.window, chunk.form)
        return run_segment(lift, repeat, *carry, shared, part)

    log = empty_log(shared, lane, chunk.form)
    lane, log = repeat("segments", chunk.count, one_segment, (lane, log))
    return lane, log._replace(status=lane.status[None])


def evaluate(lift: Lift, tile: tuple[Point, Origin], shared: TileInputs) -> tuple[Leaves, None]:
    """Score a tile of points with their origins. It has `advance`'s signature, and no log."""
    return lift(lambda lane: lanes.score(shared, *lane))(tile), None
