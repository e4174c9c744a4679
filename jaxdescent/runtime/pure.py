"""A whole run as one differentiable scan, for calls under `jit`, `vmap` or `grad`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.ending import Stopped, finish
from jaxdescent.core.program import TileInputs, score
from jaxdescent.core.scan import Chunk, ChunkShape, Log, alone, empty_log, run_segment
from jaxdescent.core.state import Lane, Point, first_lane
from jaxdescent.core.timeline import Segments
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.job import Job, Outcome


def run_pure(job: Job) -> tuple[Outcome, Lane]:
    """The outcome of a job of one lane, with no axis of lanes, and the lane as it ended."""
    timeline, program = job.timeline, job.program
    seed = jnp.asarray(job.seeds[0]).astype(jnp.uint32)
    rows = [rows.whole() for rows in (job.data, job.validation, job.test)]
    shared, origin = TileInputs(program, *jax.tree.map(jnp.asarray, rows)), (seed, None)
    start = jax.tree.map(jnp.asarray, job.first_start)
    # The start's scores only decide where to stop. A loss may have no derivative there.
    feasible = program.feasible(start)
    start_scores = jnp.stack(score(*jax.lax.stop_gradient((shared, feasible)), origin))
    best = program.to_beat(jnp, start_scores)
    lane = first_lane(start, program.init(start), best, origin, feasible)
    table = timeline.segments(0, timeline.steps)
    form = ChunkShape(
        timeline.batching.tail,
        bool(timeline.check_every),
        len(timeline.history_steps),
        len(timeline.evaluation_steps),
        job.record_params,
    )

    def repeat(name: str, count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        # Reverse mode needs fixed trip counts: run to the largest, and skip what is past the end.
        counts = getattr(table, name)

        def masked(carry: Any, i: Any) -> tuple[Any, None]:
            if counts.min() == counts.max():
                return body(i, carry), None
            return jax.lax.cond(i < count, body, lambda _, same: same, i, carry), None

        return jax.lax.scan(masked, carry, np.arange(counts.max(), dtype=np.int32))[0]

    def one_segment(carry: tuple[Lane, Log], segment: Segments) -> tuple[Any, None]:
        ticks = job.clock.ticks(seed, segment.begin, int((table.full + table.tail).max()))
        return run_segment(
            alone, repeat, *carry, shared, Chunk(1, segment, ticks, None, form)
        ), None

    (lane, log), _ = jax.lax.scan(one_segment, (lane, empty_log(shared, lane, form)), table)
    end = Point(*lane.kept, start.hyper)
    sums = jnp.stack(log.sums, -1)
    last = None if program.patience is None else jax.lax.stop_gradient(lane.now)
    stopped = Stopped(
        feasible, end, start_scores, sums[:, 0], lane.status, lane.steps, origin, last
    )

    def among(wanted: Any, function: Any, lanes: Any, otherwise: Any) -> Any:
        return jnp.where(wanted[0], function(lanes), otherwise)

    def at(lanes: tuple[Point, Any]) -> jax.Array:
        return jnp.stack(score(shared, *take(lanes, 0)))[None]

    status, scores, _ = take(finish(jnp, among, at, take(stopped, None), *job.ending), 0)
    evaluations = jnp.stack(log.scores, -1) if log.scores else jnp.zeros((0, job.score_counts[1]))
    path = [
        jnp.concatenate([s[None], p]) for s, p in zip(feasible.params, log.params, strict=False)
    ]
    best_step = timeline.best_step(jnp, lane.status, lane.steps, lane.waits)
    course = start_scores, sums[:, 0], evaluations, sums[:, 1:], best_step, None, path
    return Outcome(status, lane.steps, scores, *course, lane.kept, None), lane
