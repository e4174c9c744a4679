"""The memory and work that a job's lanes need."""

import math
from typing import Any

import jax

from jaxdescent.lane.cost import Cost, cost_of
from jaxdescent.lane.job import Job
from jaxdescent.lane.timeline import ceil_div


def nbytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def start_bytes(job: Job) -> int:
    """The size of one lane's params and state."""
    return sum(nbytes(leaf) // len(leaf) for leaf in jax.tree.leaves(job.starts))


def lane_bytes(job: Job) -> int:
    return 2 * start_bytes(job) + nbytes(job.program.init.outputs) + 32


def step_cost(job: Job) -> Cost:
    program = job.program
    gradient, update = cost_of(program.gradient), cost_of(program.update)
    blocks = program.gradient_blocks
    repeats = ceil_div(job.data.count, blocks.size) if blocks else 1
    work = (repeats * a + b for a, b in zip(gradient[:-1], update[:-1], strict=True))
    return Cost(*work, peak_bytes=max(gradient.peak_bytes, update.peak_bytes))  # type: ignore[misc]


def working_bytes(job: Job) -> int:
    """The most that one lane needs beyond its own state, in a step or an evaluation."""
    measures = [m for m in (job.program.on_data, job.program.on_validation) if m]
    evaluation = max(cost_of(m.traced).peak_bytes for m in measures)
    return max(step_cost(job).peak_bytes, evaluation * (3 if job.timeline.check_every else 1))


def pooled_lanes(job: Job) -> int:
    """How many lanes share a clock, and so may share a tile."""
    return job.lanes // len(job.seeds) if job.clock.depends_on_seed else job.lanes
