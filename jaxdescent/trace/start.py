"""Splits the caller's params and state into the arrays that lanes train, carry and leave alone."""

import numbers
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.keys import key_impl, raw_bits
from jaxdescent.core.layout import Layout, Slot, path_names
from jaxdescent.core.rows import narrow, owned
from jaxdescent.core.state import Leaves
from jaxdescent.core.traced import array_digest, is_transformed
from jaxdescent.trace.config import Config, Tree
from jaxdescent.trace.data import is_typed_out
from jaxdescent.trace.frameworks import Linen, Nnx, is_equinox, unpack

_ARRAY = (np.ndarray, np.generic, jax.Array)


class Start(NamedTuple):
    """`params` and `state` have a leading axis: of seeds, or of 1 if all seeds start alike."""

    layout: Layout
    params: Leaves
    state: Leaves

    @property
    def dtype(self) -> Any:
        """Of rates and losses: as precise as the most precise param."""
        return np.dtype(jnp.finfo(np.result_type(*(p.dtype for p in self.params))).dtype)


# Which of a start's trained leaves the loss reads, or with True, has a gradient in. It raises if
# the loss cannot be traced.
Reads = Callable[[Start, bool], list[bool]]


def _kind(leaf: Any) -> str:
    if key_impl(leaf) or not isinstance(leaf, (*_ARRAY, numbers.Number)):
        return "other"
    dtype = leaf.dtype if isinstance(leaf, _ARRAY) else np.dtype(type(leaf))
    if jnp.issubdtype(dtype, jnp.inexact):
        return "float"
    return "integer" if jnp.issubdtype(dtype, jnp.integer) else "other"


def _marks(weights: chex.ArrayTree, trainable: Tree) -> list[bool | None]:
    """For each leaf of the weights: False if it is frozen, True if it is itself marked to train."""
    paths = [path_names(path) for path, _ in jax.tree.leaves_with_path(weights)]
    if trainable is None:
        return [None] * len(paths)
    flags = {path_names(path): flag for path, flag in jax.tree.leaves_with_path(trainable)}
    marks: list[bool | None] = []
    for path in paths:
        # Matching by name lets a dict stand for a module, and the other way round.
        found = [flags[path[:n]] for n in range(len(path) + 1) if path[:n] in flags]
        if not found or not isinstance(found[0], bool | np.bool_):
            raise ValueError(
                f"trainable gives {found[0] if found else 'nothing'!r} for the param "
                f"{'/'.join(path)!r}; give True or False for it, or for a part that contains it"
            )
        marks.append(None if found[0] and path not in flags else bool(found[0]))
    return marks


def _in_equinox(weights: chex.ArrayTree) -> list[bool]:
    nodes = jax.tree.leaves(weights, is_leaf=is_equinox)
    return [is_equinox(node) for node in nodes for _ in jax.tree.leaves(node)]


def _stack(values: Sequence[Any], name: str, as_float: bool = False) -> Any:
    xp: ModuleType = jnp if is_transformed() else np
    arrays = [xp.asarray(raw_bits(value)) for value in values]
    if len({array.shape for array in arrays}) > 1:
        raise ValueError(f"{name} has a different shape for each seed; return the same shapes")
    stacked = xp.stack(arrays)
    return narrow(stacked.astype(float) if as_float else stacked, name)


def _same(values: Sequence[Any]) -> bool:
    first = values[0]
    if all(value is first for value in values):
        return True
    if isinstance(first, _ARRAY):
        return len(set(map(array_digest, values))) == 1
    return not isinstance(first, numbers.Number) or len(set(values)) == 1


def _split(models: Sequence[Any], state: Any, trained: set[int]) -> Start:
    """`trained` holds the places, among the weights' leaves, of those to train."""
    packaging, weights, inner = unpack(models[0])
    paths, tree = jax.tree.flatten_with_path((weights, inner, state))
    columns = [[leaf for _, leaf in paths]]
    columns += [jax.tree.leaves((*unpack(model)[1:], state)) for model in models[1:]]
    if any(len(column) != len(paths) for column in columns):
        raise ValueError("params returned a different structure for each seed; return the same one")
    params: Leaves = []
    carried: Leaves = []
    slots = []
    for place, ((path, leaf), *values) in enumerate(zip(paths, *columns, strict=True)):
        name = ("state" if path[0].idx == 2 else "params") + jax.tree_util.keystr(path[1:])
        numeric = isinstance(leaf, (*_ARRAY, numbers.Number))
        if place in trained:
            stacked = _stack(values, name, as_float=_kind(leaf) == "integer")
            if not is_transformed() and not np.isfinite(stacked).all():
                bad = stacked[~np.isfinite(stacked)][0]
                raise ValueError(
                    f"{name} holds {bad}; start from finite values, or freeze it with `trainable`"
                )
            slots.append(Slot("trained", len(params), np.dtype(stacked.dtype)))
            # Small updates are lost in half precision, so the optimizer works on float32 copies.
            params.append(stacked.astype(np.float32) if stacked.dtype.itemsize < 4 else stacked)
        elif numeric and (path[0].idx > 0 or not _same(values)):
            slots.append(Slot("carried", len(carried), key_impl=key_impl(leaf)))
            carried.append(_stack(values, name))
        else:
            slots.append(Slot("constant", value=owned(leaf)))
    return Start(Layout(tree, tuple(slots), packaging), params, carried)


def _used_as_numbers(
    reads: Callable[[set[int]], list[bool]], floats: set[int], integers: set[int]
) -> set[int] | None:
    """The integers that the loss can take as floats, and reads. None if it can take none."""

    def read_among(candidates: set[int]) -> set[int] | None:
        places = sorted(floats | candidates)
        try:
            used = reads(set(places))
        except Exception:  # it needs an integer there, as an index or a size
            return None
        return {place for place, use in zip(places, used, strict=True) if use} & candidates

    if (together := read_among(integers)) is not None or len(integers) == 1:
        return together
    alone = [found for place in integers if (found := read_among({place})) is not None]
    return set().union(*alone) if alone else None


def split_start(models: Sequence[Any], state: Any, trainable: Tree, reads: Reads | None) -> Start:
    """`models` holds the start of each seed, or the one start of them all."""
    packaging, weights, _ = unpack(models[0])
    leaves = jax.tree.leaves(weights)
    marks = _marks(weights, trainable)
    in_modules = _in_equinox(weights)
    # A Python number in an Equinox module is a setting, such as a dropout probability.
    kinds = [
        "other" if setting and not isinstance(leaf, _ARRAY) else _kind(leaf)
        for leaf, setting in zip(leaves, in_modules, strict=True)
    ]
    float_leaves = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == "float"]

    def typed_by_hand(leaf: Any) -> bool:
        if not isinstance(leaf, _ARRAY) or not float_leaves or getattr(leaf, "weak_type", False):
            return True
        return leaf.ndim > 0 and not any(isinstance(other, _ARRAY) for other in float_leaves)

    def among(floats: set[int], integers: set[int], by_gradient: bool) -> set[int] | None:
        assert reads is not None
        return _used_as_numbers(
            lambda t: reads(_split(models, state, t), by_gradient), floats, integers
        )

    floats, whole = (
        {place for place, kind in enumerate(kinds) if kind == wanted and marks[place] is not False}
        for wanted in ("float", "integer")
    )
    integers = {place for place in whole if typed_by_hand(leaves[place])}
    # A framework's integer arrays are its counters and tables.
    is_plain = not isinstance(packaging, Nnx | Linen)
    arrays = {place for place in whole - integers if is_plain and not in_modules[place]}
    if integers and reads is not None and len(floats | integers) > 1:
        found = among(floats, integers, False) or set()
        integers = found if found or floats else integers
    if arrays and reads is not None:
        for place in sorted(among(floats | integers, arrays, True) or ()):
            if not marks[place]:
                path = jax.tree.leaves_with_path(weights)[place][0]
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} is an array of {leaves[place].dtype} that "
                    "the loss uses as numbers, so it could be meant to train or to stay; give "
                    "it as floats to train it, or mark that leaf True or False in `trainable`"
                )
            integers.add(place)
    if not floats | integers:
        raise ValueError(
            f"params, a {type(models[0]).__name__}, has nothing to train; give a pytree with "
            "floating-point arrays" + ("" if trainable is None else " that `trainable` marks True")
        )
    return _split(models, state, floats | integers)


def _drawn(function: Any, seeds: np.ndarray, memory: int) -> list[Any]:
    first = function(jax.random.key(seeds[0]))
    # Each start is held as the caller's object, as a row of a stack, and by its run.
    size = sum(3 * getattr(leaf, "nbytes", 8) + 1024 for leaf in jax.tree.leaves(first))
    if len(seeds) > 1 and len(seeds) * size > memory:
        raise MemoryError(
            f"the starts of {len(seeds):,} seeds would take {len(seeds) * size:,} bytes, but the "
            f"budget is {memory:,}; give fewer seeds, or raise `memory`"
        )
    return [first, *(function(jax.random.key(seed)) for seed in seeds[1:])]


def is_drawn(params: Tree) -> bool:
    """Whether this is a function of a key, and not a model that can be called."""
    is_function = callable(params) and jax.tree.structure(params).num_nodes == 1
    return is_function and unpack(params)[1] is params and not is_equinox(params)


def read_start(config: Config, reads: Reads, memory: int) -> Start:
    params, state, trainable = config.params, config.state, config.trainable
    models = _drawn(params, config.seeds, memory) if is_drawn(params) else [params]
    models = [np.asarray(model) if hasattr(model, "to_numpy") else model for model in models]
    start = split_start(models, state, trainable, reads)
    all_numbers = all(isinstance(leaf, numbers.Number) for leaf in jax.tree.leaves(models[0]))
    if all_numbers and is_typed_out(models[0]) and trainable is None:
        try:
            reads(start, False)
        except (TypeError, AttributeError):  # the loss treats [1, 3] as the vector it looks like
            start = split_start([np.asarray(model) for model in models], state, None, None)
    return start
