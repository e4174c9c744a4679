"""Finds a batch that ends a run whatever its rate, as one with no row under a mask does."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.clock import key_data
from jaxdescent.core.program import are_finite
from jaxdescent.core.state import BROKEN, Leaves, Point, Status
from jaxdescent.core.traced import Traced
from jaxdescent.runtime.failures import tried
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job, Outcome


def _is_finite(gradient: Traced, point: Point, batch: Leaves, key: Any) -> jax.Array:
    value, _, grads, *_ = gradient(point, batch, key)
    return are_finite([value, *grads])


def _stays_finite(*args: Any) -> bool:
    return bool(compiled(_is_finite, *args)(*args))


def _batches(job: Job, lane: int, steps: range) -> Iterator[tuple[int, Leaves]]:
    """Those that the lane had in these steps, as far as a loader's are still at hand."""
    if job.loader:
        for start, (leaves, stop, short, tail) in job.loader.latest_windows:
            for step in range(max(start, steps.start), min(stop, steps.stop)):
                first = (step - start) * job.data.count
                count = tail if step + 1 in short else job.data.count
                yield step, [leaf[first : first + count] for leaf in leaves]
        return
    batching, seed = job.timeline.batching, jnp.asarray(job.origin_of(lane)[0])
    data = job.folds[lane % job.fold_count][0] if job.folds else job.data
    rows = job.clock.seeded_part.ticks(seed, jnp.int32(steps.start), len(steps)).rows
    for step, numbers in zip(steps, np.asarray(rows), strict=True):
        is_last = (step + 1) % batching.steps_per_epoch == 0
        yield step, data.read(numbers[: batching.tail * is_last or None])


def batch_at_fault(job: Job, outcome: Outcome) -> str:
    """If no setting is left: where the lowest rate stopped, a batch may fail at the start too."""
    timeline, is_lost = job.timeline, np.isin(outcome.status, (*BROKEN, Status.PRUNED))
    lanes = np.flatnonzero((outcome.status == Status.DIVERGED) & (outcome.steps < timeline.steps))
    has_winner = not is_lost.reshape(-1, len(job.seeds)).any(axis=1).all()
    if has_winner or not len(lanes) or not timeline.batching.size:
        return ""
    lane = int(lanes[np.argmin(job.hyper[0][lanes // len(job.seeds)])])
    start, first = take(job.start_of(np.array([lane])), (0, ...)), int(outcome.steps[lane])
    steps = range(first, min(first + timeline.snapshot_every, timeline.steps))
    for step, batch in _batches(job, lane, steps):
        is_short = job.loader and len(batch[0]) < job.data.count
        program = job.with_short_batch(len(batch[0])) if is_short else job.program
        key = (
            np.asarray(key_data(job.origin_of(lane)[0][None], step))[0]
            if program.has_keys
            else None
        )
        if not tried(partial(_stays_finite, program.gradient, start, batch, key)):
            return (
                f"on the batch of step {step + 1:,}, the loss or its gradient is not finite even "
                "at the starting params, whatever the rate: guard any division by a count of rows, "
                "as with jnp.maximum(count, 1)"
            )
    return ""
