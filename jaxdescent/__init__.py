"""Gradient descent in JAX: which learning rate, which optimizer, and how sure can I be?"""

from jaxdescent.api.single import fit, minimize
from jaxdescent.api.step import make_step
from jaxdescent.api.sweep import sweep
from jaxdescent.methods import losses
from jaxdescent.methods.rules import adagrad, adam, adamw, momentum, rmsprop, sgd
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.run import Run
from jaxdescent.results.sweep import Sweep

__all__ = [
    "Interrupted",
    "Run",
    "Sweep",
    "adagrad",
    "adam",
    "adamw",
    "fit",
    "losses",
    "make_step",
    "minimize",
    "momentum",
    "rmsprop",
    "sgd",
    "sweep",
]
