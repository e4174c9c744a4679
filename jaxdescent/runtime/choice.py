"""Which engine runs a job, how wide its tiles are, and why. Only shapes and operations count.

The estimates need only be right to a factor of two or so. They are for a 4 GHz core with AVX-512,
and for a data-centre card. `benchmarks.engines` checks the choices on the CPU.
"""

import dataclasses
import math
import os

import numpy as np

from jaxdescent.backends.base import Engine
from jaxdescent.backends.cpu import CpuEngine, this_processor
from jaxdescent.backends.gpu import GpuEngine, card_of
from jaxdescent.backends.xla import XlaEngine
from jaxdescent.core.cost import most_matrices
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.timeline import ceil_div
from jaxdescent.runtime.machine import Machine
from jaxdescent.runtime.sizes import (
    batch_bytes,
    gathered_bytes,
    is_worth_prefetching,
    lane_bytes,
    pooled_lanes,
    step_cost,
    working_bytes,
)
from jaxdescent.trace.footprint import streams
from jaxdescent.trace.job import Job

XLA_TILE_SECONDS = 2e-3  # of one step: a CPU tile any wider is no faster for each lane
PACK_BYTES = 2**26  # beyond this, a kernel's step runs from main memory
FUSED_OPERATIONS = 500  # a step with more must also repay the time it takes to compile
COMPILE_SECONDS = 1e-4  # for each operation, beyond XLA's; a third, as later calls share it
TEAM_FLOPS, MOST_IN_A_TEAM = 6_000_000, 8  # of a step, for each core that shares one lane
ROUNDS = 4  # of a search, which share the cost of building a kernel
TILE_SECONDS = 1e-3  # of the host's time
BRIEF_SECONDS = 0.025  # a job of few lanes that is this short cannot repay a second compilation
# Each tile has a core to itself, so XLA must not split its operations over threads as well.
_ONE_THREAD = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
# With WHILE among them, a GPU runs a whole chunk as one graph, and no loop waits for the host.
COMMAND_BUFFERS = (
    (
        "xla_gpu_enable_command_buffer",
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION,CONDITIONAL,WHILE",
    ),
    ("xla_disable_hlo_passes", "dynamic-slice-annotator"),  # a graph cannot hold its copies
    ("xla_gpu_graph_min_graph_size", 1),
)
FUSED_ON_GPU = False  # whether "auto" may choose it there
GPU_TILE_BYTES = 2**62  # `benchmarks.gpu` also times a tile that fits the L2 cache
LAUNCH_SECONDS = 1e-6  # for each operation of a step on a GPU


def _even_width(job: Job, widest: int, workers: int, unit: int = 1) -> int:
    """In `unit`s of lanes: the width, at most `widest`, that gives each worker as many tiles."""
    units = ceil_div(pooled_lanes(job), unit)
    turn = workers // math.gcd(workers, job.groups)
    return ceil_div(units, ceil_div(ceil_div(units, max(1, widest)), turn) * turn)


def _lanes_that_fit(job: Job, machine: Machine) -> int:
    sharers = max(machine.cores, len(machine.devices)) if machine.is_cpu else 1
    return max(1, machine.memory // (3 * sharers * (lane_bytes(job) + working_bytes(job))))


def _job_seconds(job: Job, engine: Engine, machine: Machine) -> float:
    tiles = ceil_div(pooled_lanes(job), engine.width) * job.groups
    turns = ceil_div(tiles, machine.cores if machine.is_cpu else 1)
    return turns * engine.width * engine.lane_seconds * job.timeline.steps + tiles * TILE_SECONDS


def _narrowness(job: Job) -> float:
    """How many of this processor's vectors it takes to hold 16 of the job's floats."""
    return job.score_dtype.itemsize * 4 / this_processor().vector_lanes


def _reread_bytes(job: Job) -> int:
    """Of batch descent's rows, if they are too many to stay in a core's cache."""
    return job.data.nbytes if not job.timeline.batching.size and job.data.nbytes > 2**20 else 0


def _drops_lanes(job: Job) -> bool:
    """Stopped lanes save time only as whole tiles, so such a job wants several."""
    can_stop = job.program.tol is not None or job.program.patience is not None
    return can_stop or bool(job.timeline.rungs)


def xla_engine(job: Job, machine: Machine) -> XlaEngine:
    cost, devices = step_cost(job), machine.devices[: min(pooled_lanes(job), machine.widest)]
    widest, workers = _lanes_that_fit(job, machine), 1
    if machine.is_cpu:
        threads = max(1, min(cost.flops / 1.5e7, machine.cores / job.lanes))
        seconds = cost.flops * 4.4e-12 * _narrowness(job) / threads + cost.convolution_flops * 3e-10
        seconds += cost.elements * 1.7e-10 * job.score_dtype.itemsize / 4
        # Under vmap, convolutions become grouped ones, which are slow on the CPU.
        widest = (
            1 if cost.convolution_flops else min(widest, max(4, int(XLA_TILE_SECONDS / seconds)))
        )
        workers = ceil_div(machine.cores, len(devices))
    else:
        seconds = cost.flops / 1e13 + cost.elements / 5e11
        widest = min(widest, max(1, GPU_TILE_BYTES // lane_bytes(job)))
        if _drops_lanes(job):  # a tile that is wide enough to hide its launches
            widest = min(widest, math.ceil(8 * cost.operations * LAUNCH_SECONDS / seconds))
    width = _even_width(job, min(widest, machine.widest // len(devices)), workers, len(devices))
    if machine.is_cpu:  # a tile's rows. A gather also keeps a small loop from being one kernel
        is_gathered = (job.timeline.batching.size or 1) > 1
        gathering = is_gathered * (1.5e-6 + min(batch_bytes(job), 2**13) * 5e-10)
        seconds += (gathering + (batch_bytes(job) + _reread_bytes(job)) * 4e-11) / width
    seconds += gathered_bytes(job) / (3e9 if machine.is_cpu else 1e12)
    seconds += cost.operations * (1e-8 if machine.is_cpu else LAUNCH_SECONDS) / width
    # With no matmul, vectors can run across the lanes instead of along a short axis.
    axis = -1 if machine.is_cpu and not cost.flops and cost.elements < 32 * cost.operations else 0
    options = (_ONE_THREAD if job.lanes > width else ()) if machine.is_cpu else COMMAND_BUFFERS
    # LAPACK on a batch holds one of XLA's threads while it waits for the others, so several such
    # calls at once can wait for ever. One matrix at a time needs no other thread.
    in_turn = machine.is_cpu and most_matrices(*job.program.functions) > 0
    return XlaEngine(
        devices,
        width,
        0 if in_turn else axis,
        seconds / len(devices),
        options,
        in_turn=in_turn,
        in_graphs=not machine.is_cpu and bool(options),
    )


def _in_tiles(job: Job, machine: Machine, pack: int, seconds: float) -> CpuEngine:
    """Several tiles for each core, so that there are some to drop when lanes stop."""
    widest = min(_lanes_that_fit(job, machine), machine.widest, 2**22 // lane_bytes(job))
    packs = min(ceil_div(job.lanes, 4 * machine.cores * pack), widest // pack)
    return CpuEngine(pack, _even_width(job, packs, machine.cores, pack), seconds)


def _inside(job: Job, machine: Machine) -> CpuEngine:
    cost = step_cost(job)
    element = 7.3e-11 if lane_bytes(job) + cost.peak_bytes > 2**20 else 4.4e-11
    seconds = (cost.flops * 4e-12 + cost.elements * element) * _narrowness(job)
    seconds += max(batch_bytes(job), gathered_bytes(job)) * 3.4e-11
    seconds += _reread_bytes(job) * 2e-11
    # With narrower vectors a step takes longer, so waiting for each other costs less beside it.
    worth = int(cost.flops * max(1, 16 / this_processor().vector_lanes) ** 2) // TEAM_FLOPS
    team = min(machine.cores // job.lanes, worth, MOST_IN_A_TEAM)
    team = max(1, team) if os.name == "posix" else 1  # the kernel calls sched_yield
    engine = _in_tiles(job, machine, 1, seconds / team**0.75 + cost.operations * 7e-10)
    return dataclasses.replace(engine, team=team)


def _across(job: Job, machine: Machine) -> CpuEngine:
    cost, lanes = step_cost(job), pooled_lanes(job)
    pack = vector = round(16 / _narrowness(job))
    while pack > 4 and lanes <= machine.cores * pack // 2 and lanes == job.lanes:
        pack //= 2  # a narrower vector is no slower, and leaves lanes for the idle cores
    widest = min(_lanes_that_fit(job, machine), machine.widest, lanes, job.lanes // machine.cores)
    if job.timeline.batching.size and cost.flops < 8192:
        # A tiny step mostly waits, for its rows and for its own results. More lanes share the wait.
        while pack < 4 * vector and 2 * pack <= widest:
            pack *= 2
    held = pack * (lane_bytes(job) + cost.peak_bytes)
    outgrown = min(1, held / 2**22) + min(1, held / 2**25)  # a core's cache, then the shared one
    seconds = cost.flops * 4.8e-12 + cost.elements * (2e-11 + 4e-11 * outgrown)
    seconds = seconds * 16 * ceil_div(pack, vector) + cost.operations * 1.5e-9
    return _in_tiles(job, machine, pack, seconds / pack + gathered_bytes(job) * 8e-11)


def _cpu_engine(job: Job, machine: Machine) -> CpuEngine:
    """With vectors across lanes, or inside each: whichever is faster."""
    inside, across, cost = _inside(job, machine), _across(job, machine), step_cost(job)
    # Only a lane that runs alone can take a loop for as long as it likes.
    is_free = job.has_hidden_loop or "while" in job.program.operation_names
    room = min(
        _lanes_that_fit(job, machine),
        machine.widest,
        PACK_BYTES // (lane_bytes(job) + cost.peak_bytes),
    )
    # Arrays far shorter than a vector gain nothing from it, and each masked store stalls a load.
    is_tiny = not cost.flops and cost.elements < 3 * cost.operations
    if is_free or across.pack > room or (job.lanes == 1 and not is_tiny):
        return inside
    if is_tiny:
        return across
    return min(across, inside, key=lambda engine: _job_seconds(job, engine, machine))


def gpu_engine(job: Job, machine: Machine, asked: str) -> GpuEngine:
    cost, devices = step_cost(job), machine.devices[: min(pooled_lanes(job), machine.widest)]
    card = card_of(devices[0])
    needed = lane_bytes(job) + cost.peak_bytes - gathered_bytes(job)
    # What batch descent makes of its rows can go to device memory, if XLA is not to have the job.
    may_spill = asked == "fused" and not job.timeline.batching.size
    if needed > card.shared_bytes and not (may_spill and 2 * lane_bytes(job) < card.shared_bytes):
        raise UnsupportedError(
            f"a step that needs {needed:,} bytes, in {card.shared_bytes:,} of shared memory"
        )
    needed += 2 * batch_bytes(job) * is_worth_prefetching(job)
    work = cost.flops // 2 + cost.elements
    threads = 1 if needed <= 512 else 128 if work < 2**16 else 256 if work < 2**19 else 512
    # Leave room for several blocks on a multiprocessor, if there are lanes for them.
    crowd = ceil_div(job.lanes, card.multiprocessors * len(devices))
    shared_bytes = min(
        card.shared_bytes, max(2**14, needed * 2, card.shared_bytes // min(crowd, 4) - 1024)
    )
    blocks = min(card.shared_bytes // shared_bytes, 512 // threads, crowd) if threads > 1 else 1
    at_once = card.multiprocessors * (blocks if threads > 1 else 512)
    widest = min(_lanes_that_fit(job, machine), machine.widest // len(devices))
    width = _even_width(job, min(widest, at_once) if _drops_lanes(job) else widest, 1, len(devices))
    seconds = (work / threads * 2e-9 + 1e-6) / min(width, at_once) / len(devices)
    return GpuEngine(
        devices, width, 0, seconds, threads=threads, shared_bytes=shared_bytes, blocks=blocks
    )


def choose_engine(job: Job, machine: Machine, asked: str) -> tuple[Engine, str]:
    xla = xla_engine(job, machine)
    if asked == "xla":
        return xla, "it was asked for"
    if not machine.is_cpu:
        if asked == "auto" and not FUSED_ON_GPU:
            return xla, "the fused kernel is unproved on a GPU"
        reason = "it was asked for" if asked == "fused" else "a lane fits in shared memory"
        return gpu_engine(job, machine, asked), reason
    fused, cost = _cpu_engine(job, machine), step_cost(job)
    if asked == "fused":
        return fused, "it was asked for"
    if len(machine.devices) > 1:
        return xla, "the lanes are sharded over several devices"
    if lane_bytes(job) + cost.peak_bytes > PACK_BYTES:
        return xla, "the model is too large to stay in the cache"
    with_xla, with_fused = (_job_seconds(job, engine, machine) for engine in (xla, fused))
    is_slow_to_build = cost.code > FUSED_OPERATIONS
    repays = with_xla - with_fused > cost.code * COMPILE_SECONDS
    if (is_slow_to_build and not repays) or (job.lanes < 8 and with_xla < BRIEF_SECONDS):
        return xla, "the job is too short to repay building a kernel"
    if with_fused > with_xla:
        return xla, "XLA should be faster for these shapes"
    vectors = "inside each run" if fused.pack == 1 else "across runs"
    return fused, f"the model is small enough for one kernel, with vectors {vectors}"


def _tilings(job: Job, machine: Machine) -> list[Job]:
    """The ways in which its lanes may share tiles, from the least mixed to the most."""
    if job.streams or streams(job.validation, job.memory):
        return [job]
    ways = [job]
    if job.tiles_by_seed and len(job.seeds) > job.fold_count:
        ways.append(dataclasses.replace(job, mixes_seeds=True))
    if job.fold_count == 1:
        return ways
    copies = job.fold_count * (job.data.nbytes + job.validation.nbytes)
    return ways * (copies <= machine.memory // 4) + [
        dataclasses.replace(ways[-1], mixes_folds=True)
    ]


def _as_typical(job: Job, machine: Machine) -> Job:
    if job.typical_round is None:
        return job
    trials, seeds = job.typical_round
    if not machine.is_cpu:  # spare lanes cost nothing there, and further launches do
        trials, seeds = max(trials, 16), max(seeds, 2)
    return dataclasses.replace(
        job,
        hyper=[np.resize(values, trials) for values in job.hyper],
        seeds=np.resize(job.seeds, seeds * job.fold_count),
        timeline=dataclasses.replace(job.timeline, rungs=(), steps=ROUNDS * job.timeline.steps),
    )


def arrange(job: Job, machine: Machine, asked: str) -> tuple[Job, Engine, str]:
    """The job with its seeds and folds mixed where that is faster, its engine, and the reason.

    Lanes of one seed and fold share a gather, but too few of them leave vectors and cores idle.
    """
    ways = _tilings(_as_typical(job, machine), machine)
    if not machine.is_cpu and ways[-1].lanes <= _lanes_that_fit(ways[-1], machine):
        ways = ways[-1:]  # one launch, which a card seldom fills
    choices = [(way, *choose_engine(way, machine, asked)) for way in ways]
    way, engine, reason = min(choices, key=lambda c: _job_seconds(c[0], c[1], machine))
    mixed = dataclasses.replace(job, mixes_seeds=way.mixes_seeds, mixes_folds=way.mixes_folds)
    return mixed, engine, reason


def start_engine(job: Job, engine: Engine, machine: Machine) -> Engine:
    """The start is often one point. For a large model, a whole tile of it would be a waste."""
    if isinstance(engine, CpuEngine) and engine.pack == 1:
        return dataclasses.replace(engine, packs=1)
    batch = job.timeline.batching.size or max(1, job.data.count)
    tile_seconds = (
        engine.lane_seconds * engine.width * (job.data.count + job.validation.count) / batch / 3
    )
    if machine.is_cpu and tile_seconds > 0.03 and not job.loss_axes and len(job.starts[0][0]) == 1:
        return XlaEngine(machine.devices[:1], 1, 0, 0.0)
    return engine
