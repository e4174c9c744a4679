"""Small problems, and the plain optax loop that is the truth for them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd

ROOT = Path(__file__).parent.parent
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise made for the CPU")


def q(w):
    return w**2 / 2


def descend(f=q, start=1.0, rate=0.5, **options):
    return jd.minimize(f, start, optimizer=jd.sgd, learning_rate=rate, **options)


def sweep_q(rates, **options):
    return jd.sweep(q, 1.0, optimizer=jd.sgd, learning_rates=rates, **options)


def distance(w, rows):
    return jnp.mean((w - rows) ** 2) / 2


def regression(rows=22, features=3, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features))
    y = X @ np.arange(1, features + 1) + 1 + 0.1 * rng.standard_normal(rows)
    return {"w": np.full(features, 0.1, dtype), "b": dtype(0.1)}, (X.astype(dtype), y.astype(dtype))


def line_loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2) / 2


def batches_of(data, size, epochs):
    rows = len(jax.tree.leaves(data)[0])
    starts = [*range(0, rows, size or rows)] * epochs
    return [jax.tree.map(lambda x, s=s: x[s : s + (size or rows)], data) for s in starts]


def optax_path(loss, params, batches, optimizer):
    """The params at each step from the start on, stacked, and the last optimizer state."""
    optimizer = optax.with_extra_args_support(optimizer)

    @jax.jit
    def step(params, state, batch):
        def value_fn(params):
            return loss(params, batch)

        value, grads = jax.value_and_grad(value_fn)(params)
        extras = {"value": value, "grad": grads, "value_fn": value_fn}
        extras |= {"obj_fn": value_fn} if "Sophia" in str(jax.tree.structure(state)) else {}
        updates, state = optimizer.update(grads, state, params, **extras)
        return optax.apply_updates(params, updates), state

    path = [jax.tree.map(jnp.asarray, params)]
    state = optimizer.init(path[0])
    for batch in batches:
        params, state = step(path[-1], state, batch)
        path.append(params)
    return jax.tree.map(lambda *steps: np.stack(steps), *path), state


@contextlib.contextmanager
def compilations():
    """A list that gains an entry each time that XLA compiles or JAX lowers something."""
    seen = []

    def listener(event, *_, **__):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def start_python(code, *args, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def library(name):
    """Flax lags behind the newest JAX at times, and then cannot be imported."""
    return pytest.importorskip(name, exc_type=ImportError)
