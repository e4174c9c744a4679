"""Tiles, memory, devices and hosts change where a lane runs, and never what it computes."""

import _thread
import signal
import socket
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.runtime import machine, plan, wave
from jaxdescent.runtime.machine import this_machine
from jaxdescent.search import study
from tests.common import (
    compilations,
    cpu_only,
    line_loss,
    output_of,
    q,
    regression,
    start_python,
    sweep_q,
)

PARAMS, DATA = regression(rows=50)


def tiles_of(monkeypatch, width):
    monkeypatch.setattr(
        study, "this_machine", lambda memory: this_machine(memory)._replace(widest=width, cores=1)
    )


@pytest.fixture
def advanced(monkeypatch):
    """The width and the number of steps of every call to an engine."""
    calls, advance = [], wave.Waves._advance

    def counting(self, tile, ready):
        segments = ready.segments
        calls.append((self.engine.width, int((segments.full + segments.tail).sum())))
        advance(self, tile, ready)

    monkeypatch.setattr(wave.Waves, "_advance", counting)
    return calls


def test_seven_rates_in_tiles_of_three(monkeypatch, advanced):
    tiles_of(monkeypatch, 3)
    rates = np.arange(7, 0, -1) / 8
    result = sweep_q(rates, steps=1, engine="xla")
    assert advanced == [(3, 1)] * 3 and [run.params for run in result] == (1 - rates).tolist()


@cpu_only
@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_stopped_lanes_cost_nothing_and_change_no_bits(engine, monkeypatch, advanced):
    tiles_of(monkeypatch, 8)
    monkeypatch.setattr(plan, "BRIEFEST_CHUNK_SECONDS", 0)
    options = {"optimizer": "momentum", "batch_size": 7, "epochs": 64, "engine": engine}
    rates = np.geomspace(1e-5, 1e-2, 32)
    whole = jd.sweep(line_loss, PARAMS, DATA, learning_rates=rates, **options)
    full_work, survives = sum(steps for _, steps in advanced), np.arange(32) % 4 == 1
    advanced.clear()
    with compilations() as seen:
        thinned = jd.sweep(
            line_loss, PARAMS, DATA, learning_rates=np.where(survives, rates, 1e9), **options
        )
    assert sum(steps for _, steps in advanced) < 0.35 * full_work and not seen
    for i in np.flatnonzero(survives):
        chex.assert_trees_all_equal(thinned[i, 0], whole[i, 0])


def wide(w):
    return jnp.sum(q(w - 1))


def test_waves_and_keeping_only_the_best(monkeypatch):
    rates, start = np.geomspace(1e-3, 1.9, 40), np.zeros(5000, np.float32)
    options = {"optimizer": "sgd", "learning_rates": rates, "steps": 3, "seeds": 2, "engine": "xla"}
    with pytest.raises(MemoryError, match=r"80 runs would take 1.6\dMB.*keep='best'"):
        jd.sweep(wide, start, memory=10**6, **options)
    result = jd.sweep(wide, start, memory=10**6, keep="best", **options)
    np.testing.assert_allclose(result.loss[:, 1], 2500 * (1 - rates) ** 6, rtol=1e-3, atol=1e-6)
    best = rates[np.abs(1 - rates).argmin()]
    np.testing.assert_allclose(result.best.params, 1 - (1 - best) ** 3, rtol=1e-6)
    assert result[0, 0].params is None and len(result.parts[0].outcome.kept[0][0]) == 2


def test_an_impossible_sweep_is_refused_before_it_is_laid_out():
    values = np.linspace(0, 0.9, 10**4)
    with pytest.raises(MemoryError, match="1,000,000,000,000 runs"):
        jd.sweep(q, 1.0, learning_rates=values, grid={"b1": values, "b2": values}, steps=1)


def test_running_out_of_memory_halves_the_tile(monkeypatch):
    advance = wave.Waves._advance

    def cramped(self, *args):
        if self.engine.width > 2 and self.step > 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        advance(self, *args)

    monkeypatch.setattr(plan, "BRIEFEST_CHUNK_SECONDS", 0)
    rates = np.linspace(0.01, 0.1, 16)
    expected = sweep_q(rates, steps=32, engine="xla")
    monkeypatch.setattr(wave.Waves, "_advance", cramped)
    chex.assert_trees_all_close(
        sweep_q(rates, steps=32, engine="xla").parts[0].outcome,
        expected.parts[0].outcome,
        rtol=1e-5,
    )


@pytest.mark.parametrize("options", [{"batch_size": 64}, {"batch_size": 64, "tol": 1e-9}, {}])
def test_streaming_from_a_memory_map_changes_nothing(options, tmp_path):
    params, (X, y) = regression(rows=20_001, features=20, dtype=np.float64)
    np.save(tmp_path / "X.npy", X)
    data = np.load(tmp_path / "X.npy", mmap_mode="r"), y
    options = options | {
        "learning_rates": np.geomspace(1e-3, 0.1, 8),
        "epochs": 2,
        "validation": data,
        "history_length": 9,
    }
    held, streamed = (jd.sweep(line_loss, params, data, memory=m, **options) for m in (None, 10**6))
    chex.assert_trees_all_close(
        streamed.parts[0].outcome, held.parts[0].outcome, rtol=1e-4, atol=1e-6
    )


def test_histories_are_bounded():
    history = jd.minimize(q, 1.0, steps=123_456, metrics={"q": q}).history
    assert (
        500 < len(history.step) <= 1001
        and len(history.metrics["q"]) <= 1000
        and history.step[-1] == 123_456
    )


@pytest.mark.parametrize("engine", ["xla", "auto"])
def test_ctrl_c_leaves_the_partial_result(engine, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    advance = wave.Waves._advance

    def interrupting(self, *args, once=threading.Semaphore()):  # noqa: B008
        advance(self, *args)
        if self.step and once.acquire(blocking=False):
            _thread.interrupt_main()

    monkeypatch.setattr(wave.Waves, "_advance", interrupting)
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep_q([1e20] + [1e-6] * 8, steps=10**9, engine=engine, history_length=10**4)
    partial = caught.value.partial
    assert partial.status[:, 0].tolist() == ["diverged"] + [
        "interrupted"
    ] * 8 and "interrupted" in str(partial)
    run = partial[1, 0]
    assert 0 < run.steps < 10**9 and run.params == pytest.approx(
        np.exp(-1e-6 * run.steps), rel=0.05, abs=1e-30
    )


SWEEP = """
import sys, jax, numpy as np
if len(sys.argv) > 1:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]),
                               coordinator_bind_address=sys.argv[1])
import jaxdescent as jd
from jaxdescent.runtime import wave
from tests.common import line_loss, regression
advance, places, lanes = wave.Waves._advance, set(), set()
def spying(self, tile, *args):
    advance(self, tile, *args)
    places.update(tile.state.status.sharding.device_set)
    lanes.update(tile.lanes.tolist())
wave.Waves._advance = spying
rates = [*np.geomspace(1e-3, 0.3, 10), 1e9]
result = jd.sweep(line_loss, *regression(), optimizer="sgd", learning_rates=rates, batch_size=5,
                  epochs=3, seeds=2, engine="xla")
print("RESULT", len(places), len(lanes), *result.loss.ravel(), *result.best.params["w"])
"""


def results_of(*processes):
    try:
        return [
            np.array(output_of(p).split("RESULT")[1].splitlines()[0].split(), float)
            for p in processes
        ]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def on_one_device():
    return results_of(start_python(SWEEP))[0]


def test_lanes_spread_over_devices(on_one_device):
    (result,) = results_of(start_python(SWEEP, JAX_NUM_CPU_DEVICES="4"))
    assert result[:2].tolist() == [4, 22]
    np.testing.assert_allclose(result[2:], on_one_device[2:], rtol=1e-4)


def test_lanes_spread_over_hosts(on_one_device):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    first, second = results_of(
        *(start_python(SWEEP, address, n, JAX_NUM_CPU_DEVICES="2") for n in (0, 1))
    )
    assert (first[:2].tolist(), second[:2].tolist()) == ([2, 12], [2, 10])
    np.testing.assert_array_equal(first[2:], second[2:])
    np.testing.assert_allclose(first[2:], on_one_device[2:], rtol=1e-4)


GAUSSIAN_PROCESS = """
import jax, jax.numpy as jnp, numpy as np, jaxdescent as jd
def loss(p, x):
    K = jnp.exp(p[0] - (x[:, None] - x) ** 2 * jnp.exp(p[1])) + 0.1 * jnp.eye(len(x))
    L = jnp.linalg.cholesky(K)
    fit = jnp.sin(x) @ jax.scipy.linalg.cho_solve((L, True), jnp.sin(x)) / 2
    return fit + jnp.log(L.diagonal()).sum()
x = np.linspace(0, 5, 40, dtype="f")
batched = lambda p, xs: jax.vmap(loss, (None, 0))(p, xs).mean()
for f, data in ((loss, x), (batched, np.tile(x, (16, 1)))):
    best = jd.sweep(f, np.zeros(2), data, learning_rates=np.geomspace(1e-3, 0.1, 32), steps=30).best
    print(best.loss, loss(best.params, x))
"""


def test_lapack_in_the_loss_does_not_hang():
    ours, plain = np.array(output_of(start_python(GAUSSIAN_PROCESS)).split(), float).reshape(2, 2).T
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


@cpu_only
@pytest.mark.parametrize(
    ("groups", "files", "variables"),
    [
        (
            "0::/job/task",
            {"job/memory.max": 2**30, "job/task/memory.max": "max", "job/cpu.max": "9 10"},
            {},
        ),
        (
            "4:memory:/elsewhere",
            {"memory/memory.limit_in_bytes": 2**30},
            {"SLURM_CPUS_ON_NODE": "1"},
        ),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_PER_TASK": "1"}),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "1024", "SLURM_CPUS_PER_TASK": "1"}),
    ],
)
def test_the_default_budget_respects_a_container_or_job(
    groups, files, variables, tmp_path, monkeypatch
):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "GROUPS", tmp_path)
    assert this_machine(None)[1:4] == (1, 2**29, 2**29)


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_seeds_share_a_tile_and_each_keeps_its_own_start_batches_and_keys(engine, monkeypatch):
    def loss(params, batch, key):
        kept = jax.random.bernoulli(key, 0.9, batch[0].shape)
        return line_loss(params, (batch[0] * kept, batch[1]))

    def start(key):
        return {"w": jax.random.normal(key, (3,)), "b": 0.0}

    advance, seeds_in_a_tile = wave.Waves._advance, []

    def spying(self, tile, *args):
        seeds_in_a_tile.append(len(set(tile.lanes % 24)))
        advance(self, tile, *args)

    monkeypatch.setattr(wave.Waves, "_advance", spying)
    options = {"batch_size": 7, "epochs": 3, "schedule": "cosine", "validation": DATA, "tol": 1e-9}
    result = jd.sweep(loss, start, DATA, learning_rates=[0.1], seeds=24, engine=engine, **options)
    assert max(seeds_in_a_tile) > 1
    for seed in (0, 5, 23):
        alone = jd.fit(loss, start, DATA, learning_rate=0.1, seed=seed, **options)
        ours, theirs = ((run.params, run.history) for run in (result[0, seed], alone))
        chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-6)


NAN_IN_THE_GRADIENT = """
import jax.numpy as jnp, numpy as np, jaxdescent as jd
x = np.array([1, 2, 3, np.nan])
loss = lambda w, x: jnp.where(x == x, (w * x - 1) ** 2, 0).mean()
try:
    jd.sweep(loss, 0.0, x, learning_rates=[0.1, 0.2], steps=2)
except ValueError as error:
    print(error)
"""


def test_on_two_devices_nan_that_shows_only_in_the_gradient_is_traced_to_its_row():
    assert "NaN in row 3" in output_of(start_python(NAN_IN_THE_GRADIENT, JAX_NUM_CPU_DEVICES="2"))
