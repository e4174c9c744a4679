"""Splits the caller's params and state into the arrays that lanes train, carry and leave alone."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.api.data import is_typed_out
from jaxdescent.lane.frameworks import is_equinox, unpack
from jaxdescent.lane.keys import key_impl, raw_bits
from jaxdescent.lane.layout import Layout, Slot, path_names
from jaxdescent.lane.rows import narrow
from jaxdescent.lane.state import Leaves
from jaxdescent.lane.traced import array_digest, is_transformed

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


# Which of a start's trained leaves the loss reads. It raises if the loss cannot be traced.
Reads = Callable[[Start], list[bool]]


def _kind(leaf: Any) -> str:
    if key_impl(leaf) or not isinstance(leaf, (*_ARRAY, numbers.Number)):
        return "other"
    dtype = leaf.dtype if isinstance(leaf, _ARRAY) else np.dtype(type(leaf))
    if jnp.issubdtype(dtype, jnp.inexact):
        return "float"
    return "integer" if jnp.issubdtype(dtype, jnp.integer) else "other"


def _unfrozen(weights: Any, trainable: Any) -> list[bool]:
    """For each leaf of the weights, whether `trainable` lets it move."""
    paths = [path_names(path) for path, _ in jax.tree.leaves_with_path(weights)]
    if trainable is None:
        return [True] * len(paths)
    flags = {path_names(path): flag for path, flag in jax.tree.leaves_with_path(trainable)}
    allowed = []
    for path in paths:
        # Matching by name lets a dict stand for a module, and the other way round.
        found = [flags[path[:n]] for n in range(len(path) + 1) if path[:n] in flags]
        if not found or not isinstance(found[0], bool | np.bool_):
            raise ValueError(
                f"trainable gives {found[0] if found else 'nothing'!r} for the param "
                f"{'/'.join(path)!r}; give True or False for it, or for a part that contains it"
            )
        allowed.append(bool(found[0]))
    return allowed


def _in_equinox(weights: Any) -> list[bool]:
    nodes = jax.tree.leaves(weights, is_leaf=is_equinox)
    return [is_equinox(node) for node in nodes for _ in jax.tree.leaves(node)]


def _stack(values: Sequence[Any], name: str, as_float: bool = False) -> Any:
    xp: Any = jnp if is_transformed() else np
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
            slots.append(Slot("constant", value=leaf))
    return Start(Layout(tree, tuple(slots), packaging), params, carried)


def _integers_to_train(
    split: Callable[[set[int]], Start], floats: set[int], integers: set[int], reads: Reads
) -> set[int]:
    """Those that the loss uses as plain numbers, and not as an index or a size."""

    def read_among(candidates: set[int]) -> set[int] | None:
        places = sorted(floats | candidates)
        try:
            used = reads(split(set(places)))
        except (TypeError, IndexError, ValueError):
            return None
        return {place for place, use in zip(places, used, strict=True) if use} & candidates

    together = read_among(integers)
    if together is not None:
        return together
    alone = [read_among({place}) for place in integers]
    if not floats and all(found is None for found in alone):
        return integers  # the loss fails whatever we do, and its own error says why
    return set().union(*(found or set() for found in alone))


def split_start(models: Sequence[Any], state: Any, trainable: Any, reads: Reads | None) -> Start:
    """`models` holds the start of each seed, or the one start of them all."""
    weights = unpack(models[0])[1]
    leaves, unfrozen = jax.tree.leaves(weights), _unfrozen(weights, trainable)
    # A Python number in an Equinox module is a setting, such as a dropout probability.
    kinds = [
        "other" if setting and not isinstance(leaf, _ARRAY) else _kind(leaf)
        for leaf, setting in zip(leaves, _in_equinox(weights), strict=True)
    ]
    float_leaves = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == "float"]

    def typed_by_hand(leaf: Any) -> bool:
        if not isinstance(leaf, _ARRAY) or not float_leaves or getattr(leaf, "weak_type", False):
            return True
        return leaf.ndim > 0 and not any(isinstance(other, _ARRAY) for other in float_leaves)

    floats = {place for place, kind in enumerate(kinds) if kind == "float" and unfrozen[place]}
    integers = {
        place
        for place, kind in enumerate(kinds)
        if kind == "integer" and unfrozen[place] and typed_by_hand(leaves[place])
    }
    if integers and reads is not None and len(floats | integers) > 1:
        found = _integers_to_train(lambda t: _split(models, state, t), floats, integers, reads)
        integers = found if found or floats else integers
    if not floats | integers:
        raise ValueError(
            f"params, a {type(models[0]).__name__}, has nothing to train; give a pytree with "
            "floating-point arrays" + ("" if trainable is None else " that `trainable` marks True")
        )
    return _split(models, state, floats | integers)


def read_start(params: Any, state: Any, trainable: Any, seeds: Any, reads: Reads) -> Start:
    is_function = callable(params) and jax.tree.structure(params).num_nodes == 1
    if is_function and unpack(params)[1] is params and not is_equinox(params):
        models = [params(jax.random.key(seed)) for seed in seeds]
    else:
        models = [params]
    models = [np.asarray(model) if hasattr(model, "to_numpy") else model for model in models]
    start = split_start(models, state, trainable, reads)
    all_numbers = all(isinstance(leaf, numbers.Number) for leaf in jax.tree.leaves(models[0]))
    if all_numbers and is_typed_out(models[0]) and trainable is None:
        try:
            reads(start)
        except (TypeError, AttributeError):  # the loss treats [1, 3] as the vector it looks like
            return split_start([np.asarray(model) for model in models], state, None, None)
    return start
