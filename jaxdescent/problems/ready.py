"""The ready-made problems. The digits are the UCI handwritten digits that scikit-learn ships."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.methods import losses


def _on_digits(logits: Callable[[Any, Any], Any], params: Any) -> dict[str, Any]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=360, random_state=0, stratify=y)
    X, X_val, y, y_val = train_test_split(X, y, test_size=240, random_state=0, stratify=y)
    return {
        "loss": lambda p, batch: losses.softmax_cross_entropy(logits(p, batch[0]), batch[1]),
        "metrics": {"accuracy": lambda p, batch: losses.accuracy(logits(p, batch[0]), batch[1])},
        "params": params,
        "data": (X, y),
        "validation": (X_val, y_val),
        "test": (X_test, y_test),
        "batch_size": 32,
        "epochs": 30,
    }


def digits() -> dict[str, Any]:
    """Softmax regression."""
    return _on_digits(
        lambda p, x: x @ p["w"] + p["b"], {"w": np.zeros((64, 10)), "b": np.zeros(10)}
    )


def digits_mlp(width: int = 32) -> dict[str, Any]:
    """A network with one hidden layer, whose `width` can be a setting."""

    def start(key: jax.Array, width: int = width) -> dict[str, Any]:
        first, second = jax.random.split(key)
        return {
            "w1": jax.random.normal(first, (64, width)) / 8,
            "w2": jax.random.normal(second, (width, 10)) / width**0.5,
            "b1": np.zeros(width),
            "b2": np.zeros(10),
        }

    return _on_digits(lambda p, x: jax.nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"], start)


def rosenbrock() -> dict[str, Any]:
    def valley(x: jax.Array) -> jax.Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return {"loss": valley, "params": np.array([-1.2, 1.0]), "steps": 2000}
