"""Reads the caller's data into `Rows`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.rows import Rows, flattened_column


def is_typed_out(node: Any) -> bool:
    """Whether this is an array written as a list, such as `[1, 2]` or `[[1, 2], [3, 4]]`."""
    if type(node) not in (list, tuple):
        return False
    if not node:
        return type(node) is list
    first = node[0]
    return isinstance(first, numbers.Number | np.generic | str) or (
        type(node) is list and is_typed_out(first)
    )


def as_array(leaf: Any, name: str) -> Any:
    if isinstance(leaf, jax.Array):
        array: Any = leaf
    elif isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        array = np.ma.filled(leaf.astype(np.result_type(leaf.dtype, np.float32)), np.nan)
    else:
        try:
            array = np.asarray(leaf)
            if array.dtype == object and hasattr(leaf, "to_numpy"):  # mixed or nullable columns
                array = leaf.astype("Float64").to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            kinds = getattr(leaf, "dtypes", None) if _labels(leaf) else None
            odd = [] if kinds is None else [n for n, t in kinds.items() if t.kind not in "biuf"]
            cause = f"see the columns {odd}" if odd else error
            raise TypeError(f"{name} is not an array of numbers ({cause}); convert it") from None
    if (
        not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool)
        or array.dtype.kind == "m"
    ):
        raise TypeError(
            f"{name} is a {type(leaf).__name__} of dtype {array.dtype}; give a dense array of "
            "numbers, with any text labels encoded as integers"
        )
    if array.ndim == 0:
        raise ValueError(f"{name} is a single value; give an array with one entry for each row")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _labels(leaf: Any) -> list[Any] | None:
    """The names of a data frame's columns."""
    return list(leaf.columns) if hasattr(leaf, "columns") and hasattr(leaf, "to_numpy") else None


def _check_spread(array: Any, name: str, labels: list[Any] | None) -> None:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if isinstance(array, np.ndarray) and (place := flattened_column(array, dtype)) is not None:
        column = np.moveaxis(array, 0, -1)[place]
        label = repr(labels[place[0]]) if labels else ", ".join(map(str, place))
        raise ValueError(
            f"{f'column {label} of ' * bool(place)}{name} runs from {np.nanmin(column)} to "
            f"{np.nanmax(column)}, and {dtype} would round away much of that spread; subtract its "
            "mean and rescale it, or turn on 64-bit types with "
            "jax.config.update('jax_enable_x64', True)"
        )


def _rows(argument: str, found: list[Any], names: list[str], tree: Any) -> Rows:
    leaves = list(map(as_array, found, names))
    for leaf, name in zip(leaves, names, strict=True):
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{names[0]} has {len(leaves[0])} rows but {name} has {len(leaf)}; all arrays in "
                f"{argument} must have the same number of rows"
            )
    if not len(leaves[0]):
        raise ValueError(f"{argument} has no rows; give at least one")
    for given, leaf, name in zip(found, leaves, names, strict=True):
        _check_spread(leaf, name, _labels(given))
    return Rows(leaves, names, tree)


def _flattened(data: Any, argument: str) -> tuple[list[Any], list[str], Any]:
    found, tree = jax.tree.flatten_with_path(data, is_leaf=is_typed_out)
    if not found:
        raise ValueError(f"{argument} has no rows; give at least one")
    return [leaf for _, leaf in found], [argument + jax.tree_util.keystr(p) for p, _ in found], tree


def read_rows(data: Any, argument: str = "data") -> Rows:
    return Rows([], [], None) if data is None else _rows(argument, *_flattened(data, argument))


def in_order_of(frame: Any, name: str, original: Any, original_name: str) -> Any:
    """With its columns in the order of the original's."""
    ours, theirs = _labels(frame), _labels(original)
    if ours is None or theirs is None or ours == theirs:
        return frame
    if set(ours) != set(theirs) or not len(ours) == len(theirs) == len(set(ours)):
        raise ValueError(
            f"{name} has the columns {ours} but {original_name} has {theirs}; give them the same "
            "names, each once, or pass arrays to have them read by position"
        )
    return frame[theirs]


def read_held_out(held_out: Any, argument: str, data: Any) -> Rows:
    """Rows that must be laid out as those of `data` are."""
    if held_out is None:
        return Rows([], [], None)
    (found, names, tree) = _flattened(held_out, argument)
    (originals, own, _) = _flattened(data, "data")
    # A list and a tuple of the same arrays are the same thing to a loss.
    if [name.removeprefix(argument) for name in names] != [n.removeprefix("data") for n in own]:
        raise ValueError(
            f"{argument} holds {', '.join(names)} but data holds {', '.join(own)}; "
            "give them the same structure"
        )
    return _rows(argument, list(map(in_order_of, found, names, originals, own)), names, tree)
