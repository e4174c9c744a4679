"""Flax and Equinox models. A library is used only if the caller has already imported it."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import chex
import jax

from jaxdescent.core.layout import Packaging
from jaxdescent.trace.config import Tree
from jaxdescent.trace.signatures import keywords

_LINEN_COLLECTIONS = {"batch_stats", "cache", "constants", "intermediates", "perturbations"}


def _modules(tree: chex.ArrayTree, library: str) -> list[Any]:
    if library not in sys.modules:
        return []
    kind = sys.modules[library].Module
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def is_equinox(node: Any) -> bool:
    return "equinox" in sys.modules and isinstance(node, sys.modules["equinox"].Module)


class Equinox(Packaging):
    def for_evaluation(self, model: Tree) -> Any:
        # Equinox's own inference_mode fails on a model that has been through eqx.partition.
        def switched(path: Any, leaf: Any) -> Any:
            return True if getattr(path[-1], "name", "") == "inference" else leaf

        return jax.tree.map_with_path(switched, model)


@dataclass(frozen=True)
class Nnx(Packaging):
    """`nnx.Param`s are the weights; statistics and random streams are the inner state."""

    graph: Any

    def join(self, weights: chex.ArrayTree, inner: chex.ArrayTree) -> Any:
        return sys.modules["flax.nnx"].merge(self.graph, weights, inner)

    def for_evaluation(self, model: Tree) -> Any:
        for module in _modules(model, "flax.nnx"):
            module.eval()
        return model

    def call(
        self, function: Any, model: Tree, inner: chex.ArrayTree, /, *args: Any, **named: Any
    ) -> Any:
        value = function(model, *args, **named)
        # Looked up by path, since the call may have added variables, such as sown values.
        after = dict(jax.tree.leaves_with_path(sys.modules["flax.nnx"].state(model)))
        return value, jax.tree.map_with_path(after.get, inner)


@dataclass(frozen=True)
class Linen(Packaging):
    """The collections beside "params" are the inner state; the loss returns their updates."""

    container: type
    updates_expected: bool

    def join(self, weights: chex.ArrayTree, inner: chex.ArrayTree) -> Any:
        return self.container({**weights, **inner})

    def call(
        self, function: Any, model: Tree, inner: chex.ArrayTree, /, *args: Any, **named: Any
    ) -> Any:
        if "state" in named:
            return function(model, *args, **named), inner
        if "state" in keywords(function, 1 + len(args)):
            named["state"] = inner
        value = function(model, *args, **named)
        if not (isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)):
            if self.updates_expected and named.get("training"):
                raise TypeError(
                    "params holds 'batch_stats' but the loss returns no updates, so they would "
                    "stand still; return (value, updates) from apply(..., "
                    "mutable=['batch_stats']), or (value, {}) to keep them frozen"
                )
            return value, inner
        value, updates = value
        if updates and not inner.keys() & updates.keys():
            raise ValueError(
                f"loss returned updates named {sorted(updates)}; return a dict with the "
                f"collections {sorted(inner)}, as apply(..., mutable=...) gives it"
            )
        updated = jax.tree.leaves({name: updates.get(name, old) for name, old in inner.items()})
        return value, jax.tree.structure(inner).unflatten(updated)


def unpack(model: Tree) -> tuple[Packaging, Any, Any]:
    """How the model is put together, its weights, and its inner state."""
    if _modules(model, "flax.nnx"):
        nnx = sys.modules["flax.nnx"]
        graph, weights, inner = nnx.split(model, nnx.Param, ...)
        return Nnx(graph), weights, inner
    if isinstance(model, Mapping) and "params" in model and _LINEN_COLLECTIONS & model.keys():
        inner = {name: value for name, value in model.items() if name != "params"}
        return Linen(type(model), "batch_stats" in inner), {"params": model["params"]}, inner
    return Equinox() if _modules(model, "equinox") else Packaging(), model, None
