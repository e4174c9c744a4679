"""How the flat arrays of a lane make up the caller's params and state."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp

from jaxdescent.core.keys import from_bits, raw_bits
from jaxdescent.core.state import Leaves


class Packaging:
    """Joins weights and a model's inner state into what the loss takes. Pytrees need nothing."""

    def join(self, weights: chex.ArrayTree, inner: chex.ArrayTree) -> Any:
        return weights

    def for_evaluation(self, model: Any) -> Any:
        return model

    def call(
        self, function: Any, model: Any, inner: chex.ArrayTree, /, *args: Any, **named: Any
    ) -> Any:
        """What the function returns, and the inner state after it."""
        return function(model, *args, **named), inner


@dataclass(frozen=True, eq=False)
class Slot:
    """Where one leaf comes from."""

    role: Literal["trained", "carried", "constant"]
    index: int = 0
    dtype: Any = None  # of a trained leaf, as the caller holds it
    key_impl: str | None = None  # of a carried PRNG key, which lanes hold as raw bits
    value: Any = None  # of a constant
    part: tuple[int, tuple[int, ...]] | None = None  # its offset and shape in a carried vector

    def fill(self, params: Leaves, state: Leaves) -> Any:
        if self.role == "constant":
            return self.value
        if self.role == "trained":
            return params[self.index].astype(self.dtype)
        if self.part is not None:
            offset, shape = self.part
            return state[self.index][offset : offset + math.prod(shape)].reshape(shape)
        return from_bits(state[self.index], self.key_impl)


def path_names(path: Any) -> tuple[str, ...]:
    """A leaf's path, the same whether it leads through a dict or through an object."""
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


@dataclass(frozen=True, eq=False)
class Layout:
    """`tree` is the structure of (weights, the model's inner state, the caller's state)."""

    tree: Any
    slots: tuple[Slot, ...]
    packaging: Packaging

    def parts(self, params: Leaves, state: Leaves) -> tuple[Any, Any, Any]:
        return self.tree.unflatten([slot.fill(params, state) for slot in self.slots])

    def rebuild(self, params: Leaves, state: Leaves) -> tuple[Any, Any]:
        """The params and the state, as the caller gave them."""
        weights, inner, outer = self.parts(params, state)
        return self.packaging.join(weights, inner), outer

    @property
    def trained_names(self) -> list[str]:
        paths = jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.slots))))
        names = ["params" + jax.tree_util.keystr(path[1:]) for path, _ in paths]
        return [name for name, s in zip(names, self.slots, strict=True) if s.role == "trained"]

    def trained_tree(self, params: Leaves, others: Any = None) -> Any:
        """The weights' structure, with `others` where nothing is trained."""
        weights = self.tree.children()[0]
        slots = self.slots[: weights.num_leaves]
        return weights.unflatten(
            [params[s.index] if s.role == "trained" else others for s in slots]
        )

    def carried(
        self, weights: chex.ArrayTree, inner: chex.ArrayTree, outer: chex.ArrayTree
    ) -> Leaves:
        """The lane's state, read back from these parts."""
        leaves, tree = jax.tree.flatten((weights, inner, outer))
        if tree != self.tree:
            raise ValueError(
                f"loss returned a state shaped {tree.children()[1:]}, but was given one shaped "
                f"{self.tree.children()[1:]}; return the new state in the same structure"
            )
        return [
            jnp.asarray(raw_bits(leaf))
            for leaf, slot in zip(leaves, self.slots, strict=True)
            if slot.role == "carried"
        ]
