"""How a job is cut into waves, tiles and chunks. Plans come from shapes, never from timings."""

import math
from dataclasses import dataclass
from typing import Any

import jax

from jaxdescent.driver.machine import Machine
from jaxdescent.engines.base import Engine
from jaxdescent.engines.xla import XlaEngine
from jaxdescent.lane.cost import Cost, cost_of
from jaxdescent.lane.job import Job
from jaxdescent.lane.timeline import ceil_div

CHUNK_SECONDS = 0.1  # of one tile: short enough for Ctrl-C, long enough to hide the host
CPU_TILE_BYTES = 2**19  # a tile's working set should stay in one core's cache
CPU_WAVE_BYTES = 2**27  # on the CPU, more lanes in flight than this gain nothing


@dataclass(frozen=True)
class Plan:
    engine: Engine
    workers: int
    wave_settings: int
    chunk_steps: int
    capacity: int  # steps that a chunk's buffers hold: rounded up, so budgets share a program
    device: Any

    @property
    def on_accelerator(self) -> bool:
        return self.device.platform != "cpu"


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
    work = (repeats * a + b for a, b in zip(gradient[:3], update[:3], strict=True))
    return Cost(*work, peak_bytes=max(gradient.peak_bytes, update.peak_bytes))  # type: ignore[misc]


def working_bytes(job: Job) -> int:
    """The most that one lane needs beyond its own state, in a step or an evaluation."""
    measures = [m for m in (job.program.on_data, job.program.on_validation) if m]
    evaluation = max(cost_of(m.traced).peak_bytes for m in measures)
    return max(step_cost(job).peak_bytes, evaluation * (3 if job.timeline.check_every else 1))


def pooled_lanes(job: Job) -> int:
    """How many lanes share a clock, and so may share a tile."""
    return job.lanes // len(job.seeds) if job.clock.depends_on_seed else job.lanes


def even_width(job: Job, widest: int, workers: int) -> int:
    """The width, at most `widest`, that fills its tiles and gives each worker as many."""
    lanes = pooled_lanes(job)
    turn = workers // math.gcd(workers, job.lanes // lanes)
    return ceil_div(lanes, ceil_div(ceil_div(lanes, max(1, widest)), turn) * turn)


def xla_engine(job: Job, machine: Machine) -> XlaEngine:
    cost = step_cost(job)
    devices = machine.devices[: pooled_lanes(job)]
    workers = ceil_div(machine.cores, len(devices)) if machine.is_cpu else 1
    sharers = workers * len(devices) if machine.is_cpu else 1
    widest = machine.memory // (3 * sharers * (lane_bytes(job) + working_bytes(job)))
    working_set = lane_bytes(job) + cost.peak_bytes
    if machine.is_cpu:
        widest = min(widest, CPU_TILE_BYTES // working_set)
        if cost.elements * job.lanes * job.timeline.steps < 10**6:
            workers = 1  # too little work to share out
    widest = min(max(1, widest) * len(devices), machine.widest)
    width = ceil_div(even_width(job, widest, workers), len(devices))
    if machine.is_cpu:
        seconds = cost.flops / 4e10 + cost.elements / 6e9 + cost.operations * 3e-8 / width
    else:
        seconds = cost.flops / 1e13 + cost.elements / 5e11 + cost.operations * 1e-6 / width
    # With small arrays, vectors run across the lanes instead of along a short axis.
    lanes_last = machine.is_cpu and cost.elements < 32 * cost.operations
    return XlaEngine(devices, width, -1 if lanes_last else 0, seconds / len(devices))


def _chunk_steps(job: Job, engine: Engine, machine: Machine) -> tuple[int, int]:
    timeline, clocks = job.timeline, job.lanes // pooled_lanes(job)
    seconds = engine.lane_seconds
    for period in (timeline.review_every, timeline.check_every):
        if period:
            rows = job.validation.count if period == timeline.review_every else 0
            batch = timeline.batching.size or job.data.count or 1
            seconds += engine.lane_seconds * ((rows or job.data.count) / batch) / period
    longest = CHUNK_SECONDS / (seconds * engine.width)
    batch = timeline.batching.size or 1
    longest = min(longest, max(2**14, 2**19 // clocks) / batch)
    if job.streams and timeline.batching.size:
        window_bytes = min(2**25, machine.memory // (8 * clocks))
        longest = min(longest, window_bytes / nbytes(job.data.shapes(batch)))
    capacity = 2 ** int(math.log2(max(1, longest)))
    while capacity > 1024 and capacity // 4 >= timeline.steps:
        capacity //= 4
    steps = min(capacity, timeline.steps)
    if job.lanes > engine.width and seconds * job.lanes * timeline.steps > 0.05:
        steps = min(steps, ceil_div(timeline.steps, 16))  # so that stopped lanes are dropped soon
    epoch = timeline.batching.steps_per_epoch
    return (steps // epoch * epoch if timeline.steps > steps > epoch else steps), capacity


def make_plan(job: Job, machine: Machine, engine: Engine) -> Plan:
    workers = machine.cores if machine.is_cpu else 1
    room = machine.memory * (1 if machine.is_cpu else len(machine.devices)) // 3
    if machine.is_cpu and not job.timeline.rungs:
        room = min(room, CPU_WAVE_BYTES)
    tiles = max(1, room // (lane_bytes(job) * engine.width * workers)) * workers
    settings = tiles * engine.width // len(job.seeds)
    if job.clock.depends_on_seed:
        settings = max(1, settings // engine.width) * engine.width
    steps, capacity = _chunk_steps(job, engine, machine)
    return Plan(engine, workers, max(1, settings), steps, capacity, machine.devices[0])
