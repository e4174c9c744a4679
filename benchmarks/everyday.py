"""Jobs that people run besides many rates of a small model: seeds, few runs, and other models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import (
    Workload,
    class_data,
    classifier,
    cross_entropy,
    digits,
    factorization,
    forward,
    layers,
    logistic,
    transformer,
)


def network(rows, *sizes):
    return lambda: classifier(class_data(rows, sizes[0], sizes[-1]), *sizes)


def variational():
    def loss(params, batch, key):
        mean, log_scale = jnp.split(forward(params[:2], batch, jnp.tanh), 2, axis=-1)
        z = mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape)
        error = optax.losses.sigmoid_binary_cross_entropy(forward(params[2:], z, jnp.tanh), batch)
        divergence = (mean**2 + jnp.exp(2 * log_scale) - 1) / 2 - log_scale
        return jnp.mean(error.sum(-1) + divergence.sum(-1))

    return loss, layers(64, 32, 8) + layers(4, 32, 64), digits()[0]


def recurrent(width=16):
    def loss(params, batch):
        def cell(h, x):
            gates = jax.nn.sigmoid(forward(params[:1], jnp.hstack([h, x]), None))
            reset, keep = jnp.split(gates, 2, axis=-1)
            new = jnp.tanh(forward(params[1:2], jnp.hstack([reset * h, x]), None))
            return keep * h + (1 - keep) * new, None

        lines = batch[0].reshape(-1, 16, 4).swapaxes(0, 1)
        h = jax.lax.scan(cell, jnp.zeros((len(batch[1]), width)), lines)[0]
        return cross_entropy(forward(params[2:], h, None), batch[1]).mean()

    return (
        loss,
        layers(width + 4, 2 * width) + layers(width + 4, width) + layers(width, 10),
        digits(),
    )


def pooled():
    def loss(params, batch):
        (w, b), window = params[0], (1, 1, 2, 2)
        x = jax.lax.conv(batch[0].reshape(-1, 1, 8, 8), w.T.reshape(-1, 1, 3, 3), (1, 1), "SAME")
        x = jax.lax.reduce_window(
            x + b[:, None, None], -jnp.inf, jax.lax.max, window, window, "VALID"
        )
        features = jax.nn.relu(x).reshape(len(x), -1)
        return cross_entropy(forward(params[1:], features, None), batch[1]).mean()

    return loss, layers(9, 8) + layers(128, 10), digits()


def decays():
    def loss(p, batch):
        return jnp.mean((jnp.exp(-jnp.outer(batch[0], p["speed"])) @ p["size"] - batch[1]) ** 2)

    t = np.linspace(0, 4, 200)
    start = {"speed": np.array([0.5, 2.0]), "size": np.ones(2)}
    return loss, start, (t, 2 * np.exp(-t) + np.exp(-3 * t))


def in_float64(build):
    def widened():
        loss, *arrays = build()
        return loss, *jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, arrays)

    return widened


def poisson():
    def loss(params, x):
        def u(x):
            return x * (1 - x) * forward(params, x[None], jnp.tanh)[0]

        return jnp.mean((jax.vmap(jax.grad(jax.grad(u)))(x) + np.pi**2 * jnp.sin(np.pi * x)) ** 2)

    return loss, layers(1, 16, 16, 1), np.linspace(0, 1, 512, dtype=np.float32)


def gaussian_process():
    def loss(p, batch):
        x, y = batch
        K = jnp.exp(p[0] - (x[:, None] - x) ** 2 * jnp.exp(p[1]))
        L = jnp.linalg.cholesky(K + (0.01 + jnp.exp(p[2])) * jnp.eye(len(x)))
        return y @ jax.scipy.linalg.cho_solve((L, True), y) / 2 + jnp.log(L.diagonal()).sum()

    x = np.linspace(0, 5, 40, dtype=np.float32)
    return loss, np.zeros(3, np.float32), (x, np.sin(x))


W = Workload
# fmt: off
SEEDS = [
    W("MLP 30-48-4, 5 x 3 seeds", "seeds", network(2000, 30, 48, 4), 32, 5, optax.adam, (1e-4, 1e-2), seeds=3),
    W("MLP 20-32-5, 4 x 40 seeds", "seeds", network(1500, 20, 32, 5), 32, 4, optax.adam, (1e-4, 1e-2), seeds=40),
    W("MLP 12-24-3, 1 x 300 seeds", "seeds", network(1000, 12, 24, 3), 25, 1, optax.adam, (3e-3, 3e-3), seeds=300),
    W("logistic 20, 2 x 500 seeds", "seeds", lambda: logistic(2000, 20), 32, 2, optax.sgd, (1e-2, 1e-1), seeds=500),
]
FEW = [
    W("one fit: MLP 100-64-64-5", "few", network(4096, 100, 64, 64, 5), 64, 1, optax.adam, (1e-3, 1e-3)),
    W("one fit: MLP 400-256-256-10", "few", network(4096, 400, 256, 256, 10), 128, 1, optax.adam, (1e-4, 1e-4)),
    W("MLP 200-128-10, 4 rates", "few", network(4096, 200, 128, 10), 64, 4, optax.adam, (1e-4, 3e-3)),
    W("MLP 300-256-160-8, 12 rates", "few", network(4096, 300, 256, 160, 8), 64, 12, optax.adam, (1e-5, 1e-3)),
]
MODELS = [
    W("VAE", "models", variational, 64, 16, optax.adam, (1e-4, 3e-3)),
    W("GRU", "models", recurrent, 32, 16, optax.adam, (1e-4, 1e-2)),
    W("convolution, max pooling", "models", pooled, 32, 16, optax.adam, (1e-4, 1e-2)),
    W("transformer", "models", transformer, 32, 8, optax.adam, (1e-4, 3e-3)),
    W("float64 curve fit", "models", decays, None, 64, optax.adam, (1e-4, 1e-2), is_wide=True),
    W("float64 MLP 20-32-5", "models", in_float64(network(1500, 20, 32, 5)), 32, 32, optax.adam, (1e-4, 1e-2), is_wide=True),
    W("PINN, second derivatives", "models", poisson, 64, 32, optax.adam, (1e-4, 3e-3)),
    W("matrix factorization, Adam", "models", factorization, 64, 32, optax.adam, (1e-4, 3e-2)),
    W("Gaussian process", "models", gaussian_process, None, 32, optax.adam, (1e-4, 1e-2)),
]
# fmt: on
