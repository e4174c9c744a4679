"""Gradient descent in JAX: which learning rate, which optimizer, and how sure can I be?"""

from jaxdescent.api.compare import compare
from jaxdescent.api.fit import fit, minimize
from jaxdescent.api.step import make_step
from jaxdescent.api.sweep import sweep
from jaxdescent.api.tune import tune
from jaxdescent.methods import losses
from jaxdescent.methods.rules import adagrad, adam, adamw, momentum, rmsprop, sgd
from jaxdescent.results.comparison import Comparison
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.loading import load
from jaxdescent.results.run import Run
from jaxdescent.results.sweep import Sweep

__all__ = [
    "Comparison",
    "Interrupted",
    "Run",
    "Sweep",
    "adagrad",
    "adam",
    "adamw",
    "compare",
    "fit",
    "load",
    "losses",
    "make_step",
    "minimize",
    "momentum",
    "rmsprop",
    "sgd",
    "sweep",
    "tune",
]
