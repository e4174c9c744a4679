"""The memory and work that a job's lanes need."""

import math

import chex
import jax

from jaxdescent.core.blocks import Blocks
from jaxdescent.core.cost import Cost, cost_of
from jaxdescent.core.traced import Traced
from jaxdescent.trace.job import Job


def nbytes(tree: chex.ArrayTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def start_bytes(job: Job) -> int:
    """The size of one lane's params and state."""
    return sum(nbytes(leaf) // len(leaf) for leaf in jax.tree.leaves(job.starts))


def lane_bytes(job: Job) -> int:
    return 2 * start_bytes(job) + nbytes(job.program.init.outputs) + 32


def _cost(function: Traced, blocks: Blocks | None) -> Cost:
    return (blocks and blocks.cost) or cost_of(function)


def step_cost(job: Job) -> Cost:
    program = job.program
    gradient, update = _cost(program.gradient, program.gradient_blocks), cost_of(program.update)
    work = (a + b for a, b in zip(gradient[:-1], update[:-1], strict=True))
    peak = max(gradient.peak_bytes + gathered_bytes(job), update.peak_bytes)
    return Cost(*work, peak_bytes=peak)  # type: ignore[misc]


def working_bytes(job: Job) -> int:
    """The most that one lane needs beyond its own state, in a step or an evaluation."""
    program = job.program
    peaks = [
        step_cost(job).peak_bytes,
        *(_cost(m.traced, m.blocks).peak_bytes for m in program.measures),
    ]
    if program.tol is not None:
        blocks = program.tol_blocks
        is_known = blocks is not None and blocks.cost is not None
        peaks.append(_cost(program.on_data.traced, blocks).peak_bytes * (1 if is_known else 3))
    blocks = program.on_data.blocks
    return max(peaks) + job.mixes_folds * nbytes(
        job.data.shapes(blocks.size if blocks else job.data.count)
    )


def batch_bytes(job: Job) -> int:
    """0 in batch descent, which reads its rows where they lie."""
    return nbytes(job.data.shapes(job.timeline.batching.size or 0))


def gathered_bytes(job: Job) -> int:
    """Of the rows that a lane gathers for itself in a step."""
    if job.mixes_folds:
        return batch_bytes(job) or job.data.nbytes
    return batch_bytes(job) * job.mixes_seeds


def is_worth_prefetching(job: Job) -> bool:
    """On a GPU. A batch then takes its room twice."""
    return 0 < batch_bytes(job) <= 2**15


def pooled_lanes(job: Job) -> int:
    """How many lanes may share a tile."""
    return job.lanes // job.groups
