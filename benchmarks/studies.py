"""Small studies on which `tune`'s pick is judged. In most, high rates are erratic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

from benchmarks import workloads as w


def study(problem, optimizer, batch_size, epochs, held_out=0):
    """The arguments of `tune` and `sweep`."""
    loss, params, data = problem
    arguments = {"loss": loss, "params": params, "data": data, "optimizer": optimizer}
    if held_out:
        order = np.random.default_rng(0).permutation(len(jax.tree.leaves(data)[0]))
        for name, rows in (("data", order[held_out:]), ("validation", order[:held_out])):
            arguments[name] = jax.tree.map(lambda x, rows=rows: x[rows], data)
    return arguments | {"batch_size": batch_size, "epochs": epochs, "progress": False}


def standardized(load):
    X, y = load(return_X_y=True)
    return ((X - X.mean(axis=0)) / X.std(axis=0)).astype(np.float32), y


def softmax():
    return w.classifier(w.digits(), 64, 10)


def network():
    return w.classifier(w.digits(), 64, 32, 10)


def rings():
    return w.classifier(w.rings(), 2, 16, 16, 2, activation=jnp.tanh)


def wine():
    return w.classifier(standardized(datasets.load_wine), 13, 16, 3)


def cancer():
    return w.classifier(standardized(datasets.load_breast_cancer), 30, 2)


def random_starts():
    def start(key):
        return [
            (jax.random.normal(part, (m, n)) / m**0.5, jnp.zeros(n))
            for part, m, n in zip(jax.random.split(key, 3), (1, 24, 24), (24, 24, 1), strict=True)
        ]

    loss, _, data = w.sine_fit()
    return loss, start, data


STUDIES = {
    "softmax digits, Adam": lambda: study(softmax(), "adam", 32, 60),
    "softmax digits, RMSprop": lambda: study(softmax(), "rmsprop", 32, 30),
    "softmax digits, momentum": lambda: study(softmax(), "momentum", 32, 40),
    "softmax digits, validation": lambda: study(softmax(), "adam", 32, 20, 300),
    "MLP 64-32-10, Adam": lambda: study(network(), "adam", 32, 20),
    "MLP 64-32-10, SGD, validation": lambda: study(network(), "sgd", 32, 15, 300),
    "MLP 2-16-16-2": lambda: study(rings(), "adam", 32, 30),
    "wine MLP, validation": lambda: study(wine(), "adam", 16, 30, 50),
    "breast cancer, logistic": lambda: study(cancer(), "momentum", 16, 40),
    "linear 32": lambda: study(w.linear(10_000, 32), "sgd", 32, 5),
    "logistic 100, L2": lambda: study(w.logistic(5000, 100), "adagrad", 16, 5),
    "autoencoder 64-12-64": lambda: study(w.autoencoder(), optax.adamw, 20, 15),
    "matrix factorization": lambda: study(w.factorization(), optax.lion, 64, 15),
    "Gaussian mixture": lambda: study(w.mixture(), w.clipped, 100, 20),
    "sine net, random starts": lambda: study(random_starts(), "adam", 50, 60),
}
