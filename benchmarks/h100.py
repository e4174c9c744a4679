"""Compiles the workloads for an H100 with no card, and counts what would run: never a time.

`make h100` installs what it needs.
"""

import dataclasses
import functools
import itertools
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from benchmarks.speed import Contest
from jaxdescent.backends import nvidia
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.scan import advance
from jaxdescent.core.traced import shape_of
from jaxdescent.runtime import choice, loop
from jaxdescent.runtime.chunks import Chunks
from jaxdescent.runtime.machine import Machine
from jaxdescent.runtime.plan import make_plan
from jaxdescent.runtime.tiles import lane_shapes
from jaxdescent.trace import cache

MULTIPROCESSORS, GIB = 132, 2**30
LIMITS = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "core_count": MULTIPROCESSORS,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{a}": 2**n - 1 for a, n in zip("xyz", (31, 16, 16), strict=True)},
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * GIB,
    "memory_bandwidth": 3352 * 10**9,
}


@functools.cache
def device():
    limits = " ".join(f"{name}: {value}" for name, value in LIMITS.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {limits} }}"
    )
    card = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return card.devices[0]


def read_thunks(text):
    """From XLA's list of what it launches: the kernels of a step, and the loops that the host runs.

    A loop outside every command buffer is the host's. It waits at each turn unless XLA knows its
    count, which is read from the program. A step is the deepest loop body that has many kernels.
    """
    enclosing, kernels, on_host = [], {}, 0
    for number, line in enumerate(text.splitlines()):
        if not (thunk := re.match(r"( *)\d+: (k\w+)", line)):
            continue
        depth, kind = len(thunk[1]), thunk[2]
        enclosing = [outer for outer in enclosing if outer[0] < depth]
        if kind == "kWhile":
            on_host += all(outer[1] != "kCommandBuffer" for outer in enclosing)
        elif kind not in ("kCommandBuffer", "kSequential", "kConditional") and "sort" not in line:
            body = tuple(outer[2] for outer in enclosing if outer[1] == "kWhile")
            kernels[body] = kernels.get(body, 0) + 1
        enclosing.append((depth, kind, number))
    if not kernels:
        raise ValueError("XLA's list of launches has a form that this does not know")
    most = max(count for body, count in kernels.items() if body)
    return max((len(body), n) for body, n in kernels.items() if n > most / 6)[1], on_host


def launches(compile_with):
    with tempfile.TemporaryDirectory() as folder:
        compile_with({"xla_dump_to": folder})
        (thunks,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        (program,) = Path(folder).glob("*gpu_after_optimizations.txt")
        kernels, on_host = read_thunks(thunks.read_text())
        loops = re.findall(r" while\(.*", program.read_text())
    unknown = sum("known_trip_count" not in line for line in loops)
    return {"kernels_a_step": kernels, "waiting_loops": min(on_host, unknown)}


class _Captured(Exception):  # noqa: N818
    pass


def job_of(call):
    """The job that a public call is about to run."""

    def capture(job, *_):
        raise _Captured(job)

    with mock.patch.object(loop, "arrange", capture):
        try:
            call()
        except _Captured as captured:
            return captured.args[0]
    raise AssertionError("the call ran no job")


def planned(job, asked):
    """The engine, the inputs of a chunk, and how many shapes of program the job's chunks need."""
    machine = Machine((device(),), 16, 30 * GIB, 64 * GIB)
    job, engine, _ = choice.arrange(job, machine, asked)
    on_host = dataclasses.replace(engine, devices=tuple(jax.devices("cpu")[:1]))
    chunks = Chunks(job, dataclasses.replace(make_plan(job, machine, engine), engine=on_host))
    stops = [0]
    while stops[-1] < job.timeline.steps:
        stops.append(chunks.stop_after(stops[-1]))
    built = (chunks.build(0, job.timeline.segments(*span)) for span in itertools.pairwise(stops))
    counts = {"programs": len({str(shape_of(chunk)) for chunk in built})}
    counts["tiles"] = -(-job.lanes // engine.width)
    return engine, (advance, lane_shapes(job), (job.shared(), chunks.shapes())), counts


def of_xla(job):
    engine, arguments, counts = planned(job, "xla")

    def compile_with(options):
        dumping = dataclasses.replace(engine, options=(*engine.options, *options.items()))
        with mock.patch.object(cache, "in_background", lambda compiler, *args: compiler(*args)):
            dumping.compile(*arguments)

    return counts | launches(compile_with)


def of_fused(job):
    try:
        engine, arguments, counts = planned(job, "fused")
        source = engine.source(*arguments)[0]
    except UnsupportedError as error:
        return {"left_to_xla": f"left to XLA, since it does not take {error}"}
    binary = nvidia.compile_cuda(source, "9.0", "--no-cache")
    blocks, threads = source.launch_shape(engine.width)
    counts |= {"barriers_a_step": source.barriers, "threads": threads, "blocks": blocks}
    counts["multiprocessors"] = MULTIPROCESSORS
    counts |= {"registers": binary.registers, "spilled_bytes": binary.spilled_bytes}
    return counts | {"shared_bytes": source.shared_bytes}


def of_baseline(call):
    on = jax.sharding.SingleDeviceSharding(device())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jnp.shape(x), x.dtype, sharding=on), call.args
    )
    return launches(call.func.lower(*shapes).compile)


def compile_workload(workload, epochs=37):
    """The budget fits no chunk, so that a program for the remainder would show."""
    with jax.enable_x64(workload.is_wide), jax.default_matmul_precision("highest"):
        contest = Contest(workload, "xla")
        job = job_of(contest.ours(epochs))
        parts = {"xla": of_xla(job), "fused": of_fused(job)}
        return {"workload": workload.name, "baseline": of_baseline(contest.theirs(epochs))} | parts


def faults(row):
    for engine in ("xla", "fused"):
        if row[engine].get("programs", 1) != 1:
            yield f"{row['workload']}: {engine} needs {row[engine]['programs']} training programs"
        if row[engine].get("waiting_loops"):
            yield f"{row['workload']}: {engine} has a loop that waits for the host"


def line(row):
    def counts(part):
        return ", ".join(f"{name.replace('_', ' ')} {n}" for name, n in part.items())

    fused = row["fused"].get("left_to_xla") or counts(row["fused"])
    parts = f"baseline: {counts(row['baseline'])}", f"xla: {counts(row['xla'])}", f"fused: {fused}"
    return "\n    ".join([row["workload"], *parts])
