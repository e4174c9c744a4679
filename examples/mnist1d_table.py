"""The MNIST-1D table, with tuned rates, five seeds, and test rows that choose nothing.

`python -m examples.mnist1d_table` needs the `mnist1d` package, which generates the data. The data,
the models' shapes and the published figures are from Sam Greydanus's MNIST-1D project.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from mnist1d.data import make_dataset

import jaxdescent as jd


def layers(*shapes):
    """A function from a key to weights and biases, uniform within 1 / sqrt(fan-in)."""

    def layer(key, shape):
        bound, (first, second) = np.prod(shape[:-1]) ** -0.5, jax.random.split(key)
        w, b = (
            jax.random.uniform(*each, minval=-1) for each in ((first, shape), (second, shape[-1:]))
        )
        return bound * w, bound * b

    return jax.jit(lambda key: list(map(layer, jax.random.split(key, len(shapes)), shapes)))


def dense(layer, x):
    return x @ layer[0] + layer[1]


def logistic(params, x):
    return dense(params[0], x)


def mlp(params, x):
    hidden = jax.nn.relu(dense(params[0], x))
    return dense(params[2], hidden + jax.nn.relu(dense(params[1], hidden)))


def cnn(params, x):
    x = x[..., None]
    for w, b in params[:-1]:
        axes = "NWC", "WIO", "NWC"
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, [2], [(1, 1)], None, None, axes) + b)
    return dense(params[-1], x.reshape(len(x), -1))


def gru(params, x):
    def states(of_input, of_state, reverse):
        def cell(state, value):
            new, old = (
                jnp.split(dense(of_input, value[:, None]), 3, -1),
                jnp.split(dense(of_state, state), 3, -1),
            )
            reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
            state = keep * state + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
            return state, state

        return jax.lax.scan(cell, jnp.zeros((len(x), 6)), x.T, reverse=reverse)[1]

    both = jnp.concatenate([states(*params[:2], False), states(*params[2:4], True)])
    return dense(params[4], both.swapaxes(0, 1).reshape(len(x), -1))


MODELS = {  # with the published accuracy
    "logistic": (logistic, layers((40, 10)), 32),
    "MLP": (mlp, layers((40, 100), (100, 100), (100, 10)), 68),
    "CNN": (cnn, layers((5, 1, 25), (3, 25, 25), (3, 25, 25), (125, 10)), 94),
    "GRU": (gru, layers(*[(1, 18), (6, 18)] * 2, (480, 10)), 91),
}


def study(model, start, rows, steps):
    def loss(params, batch):
        logits = model(params, batch[0])
        accuracy = jd.losses.accuracy(logits, batch[1])
        return jd.losses.softmax_cross_entropy(logits, batch[1]), {"accuracy": accuracy}

    options = {"has_aux": True, "batch_size": 100, "steps": steps, "eval_every": 250}
    options |= {"restore_best": True, "select": "accuracy", "mode": "max"} | rows
    rate = jd.tune(loss, start, **options).best.learning_rate
    fresh = jd.sweep(loss, start, learning_rates=[rate], seeds=range(1, 6), **options)
    percent = 100 * fresh.test_metrics["accuracy"]
    return {"rate": rate, "accuracy": percent.mean(), "deviation": percent.std(ddof=1)}


def main(names=tuple(MODELS), steps=6000):
    made = make_dataset()
    x, y = made["x"], made["y"]
    rows = {"data": (x[400:], y[400:]), "validation": (x[:400], y[:400])}
    rows["test"] = made["x_test"], made["y_test"]
    table = [study(*MODELS[n][:2], rows, steps) | {"published": MODELS[n][2]} for n in names]
    return pd.DataFrame(table, names)


if __name__ == "__main__":
    print(main().to_string(float_format="{:.3g}".format))
