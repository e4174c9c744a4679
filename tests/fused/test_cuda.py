"""The CUDA emitter, proved as far as it can be without a GPU, and on one if there is one."""

import os
import shutil
import subprocess
import types
from dataclasses import replace
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.backends import nvidia
from jaxdescent.backends.gpu import GpuEngine, shared_memory_limit
from jaxdescent.compiler.cuda import emit_cuda
from jaxdescent.compiler.pipeline import routine_of
from jaxdescent.runtime import choice, loop, plan, wave
from jaxdescent.trace.cache import PROGRAMS as COMPILED
from tests.common import cpu_only, line_loss, regression
from tests.fused import test_engine
from tests.fused.programs import PROGRAMS, assert_matches_xla

ON_GPU = jax.default_backend() == "gpu"


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("REQUIRE_CUDA_TOOLS") else pytest.skip)(f"needs {what}")


def assert_compiles_without_spills(source):
    try:
        nvidia._bindings()[1].nvrtcVersion()
    except (ValueError, RuntimeError):
        need(False, "NVRTC, from the dev extra")
    for capability in ("8.0", "9.0"):
        binary = nvidia.compile_cuda(source, capability)
        assert (
            binary.cubin.startswith(b"\x7fELF")
            and binary.registers > 0
            and binary.spilled_bytes == 0
        )
        assert source.shared_bytes <= shared_memory_limit(capability)


def under_thread_sanitizer(source, folder):
    """A stand-in for `nvidia.load`, which runs the same source on threads of the CPU."""
    need(shutil.which("g++") and shutil.which("setarch"), "g++ with ThreadSanitizer")
    folder.mkdir()
    (folder / "kernel.cu").write_text(source.text)
    flags = [
        "-std=c++17",
        "-fsanitize=thread",
        "-w",
        '-DKERNEL="kernel.cu"',
        f"-DSHARED_BYTES={source.shared_bytes}",
    ]
    harness = Path(__file__).with_name("cuda_on_cpu.h")
    subprocess.run(["g++", *flags, "-I.", "-xc++", harness, "-o", "run"], cwd=folder, check=True)

    def launch(_, lanes, buffers):
        arrays = [np.asarray(buffer) for buffer in buffers]
        for n, array in enumerate(arrays):
            array.tofile(folder / str(n))
        # ThreadSanitizer cannot start under some kernels' address randomization.
        command = [
            "setarch",
            "-R",
            "./run",
            lanes,
            *source.launch_shape(lanes),
            *range(len(arrays)),
        ]
        done = subprocess.run(
            list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr[:2000]
        for n, array in enumerate(arrays):
            if array.flags.writeable:
                array[...] = np.fromfile(folder / str(n), array.dtype).reshape(array.shape)

    return launch


@pytest.fixture
def sources(monkeypatch, tmp_path):
    """Each source that gets loaded. With no GPU, it is loaded onto the CPU."""
    seen, load = [], nvidia.load

    def loading(source, devices):
        seen.append(source)
        return (
            load(source, devices)
            if ON_GPU
            else under_thread_sanitizer(source, tmp_path / str(len(seen)))
        )

    monkeypatch.setattr(nvidia, "load", loading)
    yield seen
    COMPILED.clear()


def run(name, threads, shared_bytes):
    program, shape, shared = PROGRAMS[name]
    lanes = np.random.default_rng(1).standard_normal((3, *shape), np.float32)
    engine = GpuEngine((jax.devices()[0],), 3, 0, 0, threads=threads, shared_bytes=shared_bytes)
    shared = jax.tree.map(np.asarray, shared)
    kernel = engine.compile(lambda _, x, shared: program(x, shared), lanes[0], shared)
    assert_matches_xla(engine.unload(kernel(engine.load(lanes), shared)), program, lanes, shared)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_in_a_block(name, sources):
    run(name, 32, 2**13)
    assert_compiles_without_spills(*sources)


@pytest.mark.parametrize("name", ["scatters", "control flow", "random numbers"])
def test_program_in_one_thread(name, sources):
    run(name, 1, 0)


@cpu_only
def test_the_sanitizer_catches_a_missing_barrier(tmp_path):
    x = np.ones((8, 8), np.float32)
    source = emit_cuda(routine_of(lambda x, y: x @ y @ x, x, x)[0], 32, 2**13)
    broken = source._replace(text=source.text.replace("__syncthreads();", "", 1))
    with pytest.raises(AssertionError, match="data race"):
        under_thread_sanitizer(broken, tmp_path / "broken")(
            None, 1, [np.zeros(16, "uint8"), x, x, x.copy()]
        )


@pytest.fixture
def as_if_on_an_a100(monkeypatch):
    def choose(job, machine, asked):
        xla = choice.xla_engine(job, machine._replace(cores=1))
        card = types.SimpleNamespace(compute_capability="8.0")
        if asked == "xla":
            return xla, ""
        engine = choice._gpu_engine(job, type(xla)((card,), xla.width, 0, 0))
        return GpuEngine(
            xla.devices, xla.width, 0, 1e-7, (), engine.threads, engine.shared_bytes
        ), ""

    if not ON_GPU:
        monkeypatch.setattr(loop, "choose_engine", choose)


NETWORK = test_engine.loss, test_engine.PARAMS, test_engine.DATA


@pytest.mark.parametrize(
    ("problem", "options", "has_block"),
    [
        ((line_loss, *regression()), {"optimizer": "sgd", "batch_size": 1}, False),
        ((line_loss, *regression()), {"optimizer": "sgd", "batch_size": 2, "seeds": 3}, False),
        (
            NETWORK,
            {"batch_size": 16, "validation": NETWORK[2], "patience": 2, "schedule": "cosine"},
            True,
        ),
    ],
)
def test_a_whole_sweep(problem, options, has_block, sources, as_if_on_an_a100):
    fused, xla = (
        jd.sweep(*problem, learning_rates=[1e-3, 1e-2, 1e30], epochs=2, engine=e, **options)
        for e in ("fused", "xla")
    )
    assert fused.engine == "fused" and fused.status.tolist() == xla.status.tolist()
    for i in range(2):
        chex.assert_trees_all_close(
            (fused[i, 0].params, fused[i, 0].history),
            (xla[i, 0].params, xla[i, 0].history),
            rtol=1e-4,
            atol=1e-6,
        )
    for source in sources:
        assert (source.threads > 1) == has_block
        assert_compiles_without_spills(source)


def test_what_does_not_fit_in_shared_memory_is_refused(as_if_on_an_a100):
    with pytest.raises(ValueError, match="shared memory"):
        jd.sweep(lambda w: w @ w, np.ones(10**5), learning_rates=[1, 2], steps=1, engine="fused")


@pytest.mark.parametrize(
    "options", [{"epochs": 4}, {"epochs": 300, "tol": 1e-9}, {"steps": 2000, "batch_size": None}]
)
@pytest.mark.parametrize("unroll", [1, 4])
def test_the_xla_path_of_a_gpu_fixes_its_counts_and_reads_one_chunk_late(
    options, unroll, monkeypatch
):
    params, data = regression()
    options = {
        "batch_size": 5,
        "learning_rates": [1e-3, 1e-2],
        "validation": data,
        "engine": "xla",
    } | options
    expected, forms, advance = jd.sweep(line_loss, params, data, **options), [], wave.Waves._advance

    def spying(self, tile, kernel, chunk, segments):
        advance(self, tile, kernel, chunk, segments)
        forms.append(chunk.result().form)
        assert tile.unread is not None

    monkeypatch.setattr(
        loop, "make_plan", lambda *a: replace(plan.make_plan(*a), on_accelerator=True)
    )
    monkeypatch.setattr(choice, "GPU_TUNING", choice.Tuning(unroll))
    monkeypatch.setattr(wave.Waves, "_advance", spying)
    chex.assert_trees_all_close(
        jd.sweep(line_loss, params, data, **options).outcome, expected.outcome, rtol=1e-4
    )
    assert all(len(form.known) == 6 for form in forms) and len(set(forms)) <= 3
