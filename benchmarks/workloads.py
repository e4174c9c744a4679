"""The problems that are timed. Losses are plain JAX and optax, and both sides get the same one."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

OPTAX = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "adam": optax.adam,
    "adamw": optax.adamw,
    "rmsprop": optax.rmsprop,
    "adagrad": optax.adagrad,
}
cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    build: Callable[[], tuple[Callable, Any, Any]]  # gives the loss, the params and the data
    batch_size: int | None
    lanes: int
    optimizer: Any  # an optax factory or its name, for both sides
    rate_range: tuple[float, float]
    validates: bool = False
    is_nnx: bool = False
    seeds: int = 1  # for each rate
    is_wide: bool = False  # in float64

    @property
    def factory(self):
        return OPTAX.get(self.optimizer, self.optimizer)


def regression_data(rows, features):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, features), np.float32)
    noise = 0.1 * rng.standard_normal(rows, np.float32)
    return X, X @ rng.standard_normal(features, np.float32) + noise


def class_data(rows, features, classes):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((rows, features), np.float32)
    scores = X @ rng.standard_normal((features, classes), np.float32)
    return X, (scores + rng.gumbel(size=scores.shape) * features**0.5 / 4).argmax(1).astype(
        np.int32
    )


def digits():
    X, y = load_digits(return_X_y=True)
    return (X / 16).astype(np.float32), y.astype(np.int32)


def rings():
    X = np.random.default_rng(0).standard_normal((1024, 2), np.float32)
    return X, (np.hypot(*X.T) > 1.2).astype(np.int32)


def layers(*sizes):
    rng = np.random.default_rng(1)
    return [
        (rng.standard_normal((m, n), np.float32) / np.float32(m**0.5), np.zeros(n, np.float32))
        for m, n in itertools.pairwise(sizes)
    ]


def forward(params, x, activation):
    for w, b in params[:-1]:
        x = activation(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def linear(rows, features, penalty=lambda error: error**2 / 2):
    def loss(params, batch):
        return jnp.mean(penalty(batch[0] @ params["w"] + params["b"] - batch[1]))

    start = {"w": np.zeros(features, np.float32), "b": np.float32(0)}
    return loss, start, regression_data(rows, features)


def classifier(data, *sizes, activation=jax.nn.relu):
    def loss(params, batch):
        return cross_entropy(forward(params, batch[0], activation), batch[1]).mean()

    return loss, layers(*sizes), data


def rosenbrock(dimensions):
    def f(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return f, np.zeros(dimensions, np.float32), None


def convolutional():
    def loss(params, batch):
        x = batch[0].reshape(-1, 8, 8, 1)
        for w, b in params[:2]:
            kernel, layout = w.reshape(3, 3, -1, len(b)), ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout) + b
            )
        return cross_entropy(x.reshape(len(x), -1) @ params[2][0] + params[2][1], batch[1]).mean()

    return loss, layers(9, 8) + layers(72, 16) + layers(1024, 10), digits()


def nnx_net():
    from examples import nnx_digits

    return nnx_digits.loss, nnx_digits.Net(nnx_digits.nnx.Rngs(0)), digits()


def transformer():
    from examples import equinox_transformer as example

    # The hand-written loop can only carry the model's arrays.
    arrays, rest = example.eqx.partition(
        example.Transformer(jax.random.key(0)), example.eqx.is_array
    )

    def loss(params, batch):
        return example.loss(example.eqx.combine(params, rest), batch)

    return loss, arrays, example.sequences(1024, 0)


def logistic(rows, features):
    def loss(w, batch):
        fit = optax.losses.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean()
        return fit + 1e-3 * w @ w

    X, y = class_data(rows, features, 2)
    return loss, np.zeros(features, np.float32), (X, y.astype(np.float32))


def autoencoder():
    def loss(params, x):
        return jnp.mean((forward(params, x, jax.nn.sigmoid) - x) ** 2)

    return loss, layers(64, 12, 64), digits()[0]


def sine_fit():
    def loss(params, batch):
        return jnp.mean((forward(params, batch[0], jnp.sin)[:, 0] - batch[1]) ** 2)

    x = np.linspace(-3, 3, 500, dtype=np.float32)
    return loss, layers(1, 24, 24, 1), (x[:, None], np.sin(2 * x) * x)


def factorization():
    def loss(params, batch):
        user, item, rating = batch
        return jnp.mean((jnp.sum(params[0][user] * params[1][item], -1) - rating) ** 2)

    rng = np.random.default_rng(0)
    user, item = rng.integers(60, size=(2, 5000), dtype=np.int32)
    truth, start = rng.standard_normal((2, 2, 60, 6), np.float32)
    return loss, list(start / 3), (user, item, (truth[0][user] * truth[1][item]).sum(-1))


def mixture():
    def loss(params, x):
        z = (x[:, None] - params["mean"]) * jnp.exp(-params["log_scale"])
        joint = jax.nn.log_softmax(params["weight"]) - (z**2 / 2 + params["log_scale"]).sum(-1)
        return -jax.nn.logsumexp(joint, axis=-1).mean()

    rng = np.random.default_rng(0)
    mean = rng.standard_normal((5, 3), np.float32)
    X = rng.standard_normal((3000, 3), np.float32) + 3 * mean[rng.integers(5, size=3000)]
    return loss, {"mean": mean, "log_scale": 0 * mean, "weight": np.zeros(5, np.float32)}, X


def normalized():
    def activation(x):
        return jax.nn.gelu(jax.nn.standardize(x))

    return classifier(class_data(4000, 20, 5), 20, 48, 48, 5, activation=activation)


def rastrigin():
    def f(x):
        return jnp.sum(x**2 + 10 - 10 * jnp.cos(2 * jnp.pi * x))

    return f, np.linspace(-4, 4, 30, dtype=np.float32), None


def clipped(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))


W = Workload
# fmt: off
SUITE = [
    W("linear 16, batch 1", "small", lambda: linear(20_000, 16), 1, 64, "sgd", (1e-5, 1e-2)),
    W("linear 32", "small", lambda: linear(100_000, 32), 32, 256, "sgd", (1e-5, 1e-1)),
    W("softmax digits", "small", lambda: classifier(digits(), 64, 10), 32, 256, "adam", (1e-5, 1e-2)),
    W("MLP 64-32-10", "small", lambda: classifier(digits(), 64, 32, 10), 32, 128, "adam", (1e-5, 1e-2)),
    W("MLP 2-16-16-2", "small", lambda: classifier(rings(), 2, 16, 16, 2, activation=jnp.tanh), 32, 512, "adam", (1e-5, 1e-2)),
    W("Rosenbrock 10", "small", lambda: rosenbrock(10), None, 4096, "momentum", (1e-7, 3e-4)),
    W("softmax 784-10", "large", lambda: classifier(class_data(20_480, 784, 10), 784, 10), 64, 64, "adam", (1e-5, 1e-2)),
    W("softmax digits, all rows", "large", lambda: classifier(digits(), 64, 10), None, 64, "sgd", (1e-3, 1)),
    W("MLP 784-128-10", "large", lambda: classifier(class_data(8192, 784, 10), 784, 128, 10), 128, 32, "adam", (1e-5, 1e-3)),
    W("convolutional digits", "large", convolutional, 64, 16, "momentum", (1e-4, 1e-2)),
]
RESEARCH = [
    W("NNX net, BatchNorm, dropout", "research", nnx_net, 64, 8, "adam", (1e-4, 3e-3), is_nnx=True),
    W("Equinox transformer", "research", transformer, 32, 8, "adam", (1e-4, 3e-3)),
    W("MLP 64-32-10, validation", "research", lambda: classifier(digits(), 64, 32, 10), 32, 128, "adam", (1e-5, 1e-2), validates=True),
]
# Other shapes, losses and optimizers, as a check that the suite's rows were not what was tuned.
OTHERS = [
    W("logistic 100, L2", "other", lambda: logistic(10_000, 100), 16, 100, "adagrad", (1e-3, 0.3)),
    W("Huber 7", "other", lambda: linear(5000, 7, optax.losses.huber_loss), 50, 300, "rmsprop", (1e-5, 1e-2)),
    W("autoencoder 64-12-64", "other", autoencoder, 20, 48, optax.adamw, (1e-4, 1e-2)),
    W("sine net 1-24-24-1", "other", sine_fit, None, 40, optax.adam, (1e-5, 3e-3)),
    W("matrix factorization", "other", factorization, 64, 64, optax.lion, (1e-5, 3e-3)),
    W("Gaussian mixture", "other", mixture, 100, 128, clipped, (1e-4, 1e-1)),
    W("GELU MLP, layer norm", "other", normalized, 64, 32, optax.adamw, (1e-5, 3e-3)),
    W("Rastrigin 30", "other", rastrigin, None, 1000, optax.nadam, (1e-5, 1e-2)),
    W("MLP 64-100-10, 5 rates", "other", lambda: classifier(digits(), 64, 100, 10), 16, 5, "momentum", (1e-4, 1e-2)),
    W("MLP 200-64-64-3", "other", lambda: classifier(class_data(6000, 200, 3), 200, 64, 64, 3, activation=jax.nn.silu), 256, 24, "sgd", (1e-3, 0.1)),
]
SINGLE = [
    W("one fit: linear 16, batch 1", "single", lambda: linear(20_000, 16), 1, 1, "sgd", (1e-3, 1e-3)),
    W("one fit: MLP 64-32-10", "single", lambda: classifier(digits(), 64, 32, 10), 32, 1, "adam", (1e-3, 1e-3)),
    W("one fit: MLP 784-128-10", "single", lambda: classifier(class_data(8192, 784, 10), 784, 128, 10), 128, 1, "adam", (1e-3, 1e-3)),
    W("one fit: Rosenbrock 10", "single", lambda: rosenbrock(10), None, 1, "momentum", (1e-5, 1e-5)),
]
# fmt: on
