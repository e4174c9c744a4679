"""The CUDA emitter, proved as far as it can be without a GPU, and on one if there is one."""

import functools
import os
import shutil
import subprocess
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.backends import nvidia
from jaxdescent.backends.gpu import GpuEngine, card_of
from jaxdescent.backends.xla import XlaEngine
from jaxdescent.compiler.cuda import emit_cuda
from jaxdescent.compiler.pipeline import routine_of
from jaxdescent.runtime import choice, wave
from jaxdescent.runtime.machine import Machine
from jaxdescent.trace.cache import PROGRAMS as COMPILED
from tests.common import cpu_only, line_loss, regression, sweep_q
from tests.fused import test_engine
from tests.fused.programs import PROGRAMS, assert_matches_xla

ON_GPU = jax.default_backend() == "gpu"


def card(capability):
    return types.SimpleNamespace(compute_capability=capability, core_count=108)


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("REQUIRE_CUDA_TOOLS") else pytest.skip)(f"needs {what}")


def assert_compiles_without_spills(source, capabilities=("8.0", "9.0")):
    try:
        nvidia._bindings()[1].nvrtcVersion()
    except (ValueError, RuntimeError):
        need(False, "NVRTC, from the dev extra")
    for capability in capabilities:
        binary = nvidia.compile_cuda(source, capability, "--no-cache")
        assert (
            binary.cubin.startswith(b"\x7fELF")
            and binary.registers > 0
            and binary.spilled_bytes == 0
        )
        assert source.shared_bytes <= card_of(card(capability)).shared_bytes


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


def run(name, threads, shared_bytes, dtype=np.float32):
    program, shape, shared = PROGRAMS[name]
    lanes = np.random.default_rng(1).standard_normal((3, *shape), dtype)
    engine = GpuEngine((jax.devices()[0],), 3, 0, 0, threads=threads, shared_bytes=shared_bytes)
    shared = jax.tree.map(np.asarray, shared)
    kernel = engine.compile(lambda _, x, shared: program(x, shared), lanes[0], shared)
    assert_matches_xla(engine.unload(kernel(engine.load(lanes), shared)), program, lanes, shared)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_in_a_block(name, sources):
    run(name, 64, 2**13)
    assert_compiles_without_spills(*sources, ["9.0"])


@pytest.mark.parametrize("name", ["scatters", "control flow", "random numbers"])
def test_program_in_one_thread(name, sources):
    run(name, 1, 0)


def test_float64_in_a_block(sources):
    with jax.enable_x64():
        run("other random numbers", 64, 2**13, np.float64)
    assert "double" in sources[0].text


def test_a_long_sum_is_shared_by_all_the_warps(sources):
    lanes = np.random.default_rng(1).standard_normal((2, 1501), np.float32)
    engine = GpuEngine((jax.devices()[0],), 2, 0, 0, threads=128, shared_bytes=2**14)

    def program(x, _):
        return x / jnp.abs(x).max() + (x**2).mean()

    kernel = engine.compile(lambda _, *args: program(*args), lanes[0], ())
    assert_matches_xla(engine.unload(kernel(engine.load(lanes), ())), program, lanes, ())
    assert "__shfl_xor_sync" in sources[0].text and sources[0].barriers <= 3


@cpu_only
@pytest.mark.parametrize("wait", ["__syncthreads();", "__syncwarp();"])
def test_the_sanitizer_catches_a_missing_barrier(wait, tmp_path):
    x = np.ones((8, 8), np.float32)
    source = emit_cuda(routine_of(lambda x, y: x @ (jnp.tanh(x @ y) @ x), x, x)[0], 64, 2**13)
    assert source.text.count(wait)
    broken = source._replace(text=source.text.replace(wait, ""))
    with pytest.raises(AssertionError, match="data race"):
        under_thread_sanitizer(broken, tmp_path / "broken")(
            None, 1, [np.zeros(16, "uint8"), x, x, x.copy()]
        )


@pytest.fixture
def as_if_on_an_a100(monkeypatch):
    """The CPU is planned for as a GPU is."""
    if not ON_GPU:
        monkeypatch.setattr(Machine, "is_cpu", False)
        monkeypatch.setattr(choice, "card_of", lambda _: card_of(card("8.0")))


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
    assert len(sources) == 2, "one kernel trains all the rates and seeds, and one scores them"
    assert ("fetch(&" in sources[0].text) == has_block
    for source in sources:
        assert (source.threads > 1) == has_block
        assert_compiles_without_spills(source)


def test_batch_descent_on_rows_that_outgrow_shared_memory(sources, as_if_on_an_a100):
    rows = np.random.default_rng(0).standard_normal((20_003, 3), np.float32)
    fused, xla = (
        jd.fit(lambda w, x: jnp.cos(x @ w).mean(), np.ones(3), rows, epochs=2, engine=e)
        for e in ("fused", "xla")
    )
    assert sources
    chex.assert_trees_all_close(fused.history, xla.history, rtol=1e-4)


def test_what_does_not_fit_in_shared_memory_is_refused(as_if_on_an_a100):
    with pytest.raises(ValueError, match="shared memory"):
        jd.sweep(lambda w: w @ w, np.ones(10**5), learning_rates=[1, 2], steps=1, engine="fused")


@pytest.mark.parametrize("failing", ["load", "launch"])
def test_a_failure_of_the_driver_sends_the_job_to_xla(failing, as_if_on_an_a100, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA_ERROR_UNKNOWN")

    monkeypatch.setattr(choice, "FUSED_ON_GPU", True)
    monkeypatch.setattr(nvidia, "load", fail if failing == "load" else lambda *_: fail)
    COMPILED.clear()
    result = sweep_q([0.5, 1], steps=2)
    assert result.engine == "xla" and "CUDA_ERROR_UNKNOWN" in result.engine_reason
    assert result.loss.ravel().tolist() == [1 / 32, 0]
    with pytest.raises(ValueError, match="CUDA_ERROR_UNKNOWN"):
        sweep_q([0.5, 1], steps=2, engine="fused")
    COMPILED.clear()


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 300, "tol": 1e-3, "seeds": 2},
        {"steps": 1000, "eval_every": 7, "prune": True},
        {"steps": 2000, "batch_size": None},
    ],
)
def test_a_gpu_compiles_one_training_program_and_ends_each_run_as_the_cpu_does(
    options, monkeypatch, request
):
    params, data = regression()
    call = {"batch_size": 5, "learning_rates": [1e-3, 1e-2, 3], "validation": data} | options
    call |= {"optimizer": "sgd", "engine": "xla"}
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jd.sweep(line_loss, params, data, **call)
        kernels = set()
        advance = wave.Waves._advance

    def spying(self, tile, *args):
        advance(self, tile, *args)
        kernels.add(args[0].kernels)
        assert tile.unread is not None, "the next chunk is queued before this one is read"

    request.getfixturevalue("as_if_on_an_a100")
    monkeypatch.setattr(wave.Waves, "_advance", spying)
    result = jd.sweep(line_loss, params, data, **call)
    assert len(kernels) == 1 and (result.status[2] == "diverged").all()
    for name in ("status", "steps", "scores", "kept"):
        ours, theirs = (getattr(r.parts[0].outcome, name) for r in (result, expected))
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=2e-3), ours, theirs)


def test_the_solvers_that_a_graph_can_hold_agree_with_the_librarys():
    program, shape, shared = PROGRAMS["linear algebra"]
    lanes = np.random.default_rng(1).standard_normal((3, *shape), np.float32)
    engine = XlaEngine((jax.devices()[0],), 3, 0, 0, in_graphs=True)
    kernel = engine.compile(
        lambda lift, x, b: (lift(lambda x: program(x, b))(x), None), lanes[0], shared
    )
    assert_matches_xla(engine.unload(kernel(engine.load(lanes), shared)[0]), program, lanes, shared)


def test_pruning_saves_time_where_a_card_is_full(as_if_on_an_a100, monkeypatch):
    work, advance = [], wave.Waves._advance

    def counting(self, tile, ready):
        segments = ready.segments
        work.append(self.engine.width * segments.full.sum())
        advance(self, tile, ready)

    monkeypatch.setattr(wave.Waves, "_advance", counting)
    rates = np.geomspace(1e-4, 1e-2, 64)
    jd.sweep(
        lambda w: w @ w,
        np.ones(2**19),
        learning_rates=rates,
        steps=16,
        prune=True,
        keep="best",
        optimizer="sgd",
    )
    assert sum(work) <= 0.5 * 64 * 16
