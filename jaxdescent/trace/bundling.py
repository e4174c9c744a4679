"""Lets an elementwise optimizer work on many small leaves as on one array.

XLA's time to compile grows with the number of operations, and an optimizer has ten for each leaf.
"""

import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import numpy as np
import optax

from jaxdescent.core.layout import Slot
from jaxdescent.core.program import MANY_LEAVES, SMALL_LEAF


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundled:
    """A tree like the params. `shapes` has one for each leaf that is in `joined`, else None."""

    joined: Any
    others: list[Any]
    tree: Any = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...] | None, ...] = field(metadata={"static": True})

    @property
    def offsets(self) -> list[int]:
        sizes = [math.prod(shape) for shape in self.shapes if shape is not None]
        return list(itertools.accumulate(sizes[:-1], initial=0))

    def with_parts(self, parts: list[Any]) -> chex.ArrayTree:
        sources = iter(parts), iter(self.others)
        return self.tree.unflatten(next(sources[shape is None]) for shape in self.shapes)


def _small(leaves: list[jax.Array]) -> list[bool]:
    return [leaf.size <= SMALL_LEAF and leaf.dtype == leaves[0].dtype for leaf in leaves]


def is_worth_bundling(leaves: list[jax.Array]) -> bool:
    return sum(_small(leaves)) >= MANY_LEAVES


def _bundle(params: optax.Params) -> Bundled:
    leaves, tree = jax.tree.flatten(params)
    pairs = list(zip(leaves, _small(leaves), strict=True))
    joined = jax.lax.concatenate([leaf.ravel() for leaf, is_small in pairs if is_small], 0)
    others = [leaf for leaf, is_small in pairs if not is_small]
    return Bundled(joined, others, tree, tuple(x.shape if small else None for x, small in pairs))


def _unbundle(bundle: Bundled) -> optax.Params:
    # Hidden offsets make the slices of one shape the same kernel, which XLA compiles only once.
    offsets = jax.lax.optimization_barrier(list(map(np.uint32, bundle.offsets)))
    shapes = [shape for shape in bundle.shapes if shape is not None]
    parts = [
        jax.lax.dynamic_slice(bundle.joined, [offset], [math.prod(shape)]).reshape(shape)
        for offset, shape in zip(offsets, shapes, strict=True)
    ]
    return bundle.with_parts(parts)


def bundled(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: optax.Updates, state: optax.OptState, params: Any = None) -> Any:
        updates: Any
        updates, state = optimizer.update(_bundle(grads), state, _bundle(params))  # type: ignore[arg-type]
        return _unbundle(updates), state

    return optax.GradientTransformation(lambda params: optimizer.init(_bundle(params)), update)  # type: ignore[arg-type]


def unbundled_slots(slots: Any) -> Any:
    """An optimizer's state as it would be without bundling, with each leaf a part of an array."""

    def opened(node: Any) -> Any:
        if not isinstance(node, Bundled):
            return node
        shapes = (shape for shape in node.shapes if shape is not None)
        parts = zip(node.offsets, shapes, strict=True)
        return node.with_parts([dataclasses.replace(node.joined, part=part) for part in parts])

    return jax.tree.map(opened, slots, is_leaf=lambda node: isinstance(node, Bundled | Slot))
