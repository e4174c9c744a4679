"""How a job is cut into waves, tiles and chunks. Plans come from shapes, never from timings."""

import math
from dataclasses import dataclass

from jaxdescent.backends.base import Engine
from jaxdescent.backends.cpu import CpuEngine
from jaxdescent.backends.gpu import GpuEngine
from jaxdescent.core.cost import most_matrices
from jaxdescent.core.timeline import ceil_div
from jaxdescent.runtime.choice import start_engine
from jaxdescent.runtime.machine import Machine
from jaxdescent.runtime.sizes import is_worth_prefetching, lane_bytes, nbytes, working_bytes
from jaxdescent.trace.job import Job

CHUNK_SECONDS = 0.25  # of one tile: short enough for Ctrl-C, long enough to hide the host
BRIEFEST_CHUNK_SECONDS = 0.015  # below this, the host's share shows
CPU_WAVE_BYTES = 2**26  # on the CPU, more lanes in flight than this gain nothing


@dataclass(frozen=True)
class Plan:
    engine: Engine
    start_engine: Engine
    workers: int
    wave_settings: int
    chunk_steps: int
    capacity: int  # steps that a chunk's buffers hold: rounded up, so budgets share a program
    on_accelerator: bool
    limits_blas: bool  # tiles that call LAPACK fill the cores, so its own threads would only fight
    prefetches: bool


def _chunk_steps(job: Job, engine: Engine, machine: Machine) -> tuple[int, int]:
    timeline, clocks = job.timeline, job.groups
    seconds = engine.lane_seconds
    for period in (timeline.evaluate_every, timeline.check_every):
        if period:
            rows = job.validation.count if period == timeline.evaluate_every else 0
            batch = timeline.batching.size or job.data.count or 1
            seconds += engine.lane_seconds * ((rows or job.data.count) / batch) / period
    longest = CHUNK_SECONDS / (seconds * engine.width)
    batch = timeline.batching.size or 1
    longest = min(longest, max(2**14, 2**19 // clocks) / batch)
    if timeline.report_every:  # no chunk passes a report, so longer buffers would be a waste
        longest = min(longest, max(16, 2 * timeline.report_every - 1))
    if job.has_windows:
        window_bytes = min(2**25, machine.memory // (8 * clocks))
        longest = min(longest, window_bytes / nbytes(job.data.shapes(batch)))
    capacity = 2 ** int(math.log2(max(1, longest)))
    while capacity > 1024 and capacity // 4 >= timeline.steps:
        capacity //= 4
    steps = min(capacity, timeline.steps)
    # Stopped lanes are dropped between chunks, so a run should have many.
    briefest = math.ceil(BRIEFEST_CHUNK_SECONDS / (seconds * engine.width))
    if isinstance(engine, CpuEngine) and lane_bytes(job) > 2**16:  # it copies them in and out
        briefest = max(briefest, math.ceil(30 * lane_bytes(job) / 4e9 / seconds))
    if not timeline.report_every or timeline.report_every > timeline.steps // 16:
        steps = min(steps, max(briefest, ceil_div(timeline.steps, 16)))
    for period in (timeline.report_every or timeline.batching.steps_per_epoch, timeline.stride):
        if timeline.steps > steps > period:  # chunks that repeat one pattern share their programs
            return steps // period * period, capacity
    return steps, capacity


def make_plan(job: Job, machine: Machine, engine: Engine) -> Plan:
    affordable = machine.memory // max(1, engine.width * working_bytes(job))
    # A loss that batches its own matrices can be safe from LAPACK's waiting only by running alone.
    matrices = most_matrices(*job.program.functions)
    is_alone = not machine.is_cpu or matrices > 1
    teams = machine.cores // (engine.team if isinstance(engine, CpuEngine) else 1)
    workers = 1 if is_alone else max(1, min(teams, affordable))
    room = machine.memory * (1 if machine.is_cpu else len(machine.devices)) // 3
    if machine.is_cpu and not (job.timeline.rungs or job.timeline.report_every or job.loader):
        room = min(room, CPU_WAVE_BYTES)
    tiles = max(1, room // (lane_bytes(job) * engine.width * workers)) * workers
    settings = tiles * engine.width // len(job.seeds)
    if job.tiles_by_seed or job.groups > 1:
        settings = max(1, settings // engine.width) * engine.width
    steps, capacity = _chunk_steps(job, engine, machine)
    return Plan(
        engine,
        start_engine(job, engine, machine),
        workers,
        max(1, settings),
        steps,
        capacity,
        not machine.is_cpu,
        matrices > 0 and workers > 1 and job.lanes > engine.width,
        isinstance(engine, GpuEngine) and is_worth_prefetching(job),
    )
