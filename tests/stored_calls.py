"""The calls behind the checkpoints in `format-1/checkpoints`. Like those, they never change."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxdescent as jd


def table(rows):
    """Eighths, so that every machine makes the same bits."""
    X = ((np.arange(rows)[:, None] * [3, 5, 7] % [17, 19, 23] - 9) / 8).astype(np.float32)
    return X, (X @ [1, 2, 3] + np.arange(rows) % 5 / 8).astype(np.float32)


def squared_error(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def fit(**more):
    def loss(w, batch, key, training, state):
        kept = jax.random.bernoulli(key, 0.9, batch[0].shape) if training else 0.9
        return squared_error(w, (batch[0] * kept, batch[1])), state + 1

    options = {"batch_size": 8, "epochs": 8, "schedule": "cosine", "patience": 3, "state": 0}
    return jd.fit(
        loss, np.zeros(3), table(50), learning_rate=0.1, validation=table(11), **options, **more
    )


def sweep(**more):
    return jd.sweep(
        squared_error,
        lambda key: jax.random.randint(key, (3,), -4, 4) / 4,
        table(50),
        optimizer="momentum",
        learning_rates=[0.003, 0.03, 1e9],
        grid={"momentum": [0.5, 0.9], "nesterov": [False, True]},
        seeds=2,
        batch_size=8,
        epochs=4,
        validation=table(11),
        metrics={"first": lambda w, _: w[0]},
        **more,
    )


def tune(**more):
    options = {"optimizer": "sgd", "batch_size": 8, "epochs": 4, "max_rates": 16}
    return jd.tune(squared_error, np.zeros(3), table(50), **options, **more)


def large_data(**more):
    """Both its gradient and its figures were taken in blocks."""
    options = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 8, "memory": 10**6}
    return jd.fit(squared_error, np.zeros(3), table(20_001), **options, **more)


def one_hot(**more):
    def loss(w, batch):
        return jd.losses.softmax_cross_entropy(batch[0] @ w, batch[1])

    X, y = table(50)
    data = X, np.eye(2, dtype=np.float32)[(y > 0).astype(int)]
    return jd.fit(loss, np.zeros((3, 2)), data, learning_rate=0.1, batch_size=8, epochs=4, **more)


def integer_axis(**more):
    """Its five integers ran in one pass, as floats."""
    options = {"optimizer": "sgd", "learning_rates": [0.01, 0.1], "steps": 16}
    return jd.sweep(lambda w, k: (w - k % 3) ** 2, 5.0, grid={"k": range(5)}, **options, **more)


CALLS = {call.__name__: call for call in (fit, sweep, tune, large_data, one_hot, integer_axis)}
