"""Reads the caller's data into `Rows`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.lane.rows import Rows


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


def _array(leaf: Any, name: str) -> Any:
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
            raise TypeError(f"{name} is not an array of numbers ({error}); convert it") from None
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


def read_rows(data: Any, argument: str) -> Rows:
    if data is None:
        return Rows([], [], None)
    found, tree = jax.tree.flatten_with_path(data, is_leaf=is_typed_out)
    names = [argument + jax.tree_util.keystr(path) for path, _ in found]
    leaves = [_array(leaf, name) for (_, leaf), name in zip(found, names, strict=True)]
    for leaf, name in zip(leaves, names, strict=True):
        if len(leaf) != len(leaves[0]):
            raise ValueError(
                f"{names[0]} has {len(leaves[0])} rows but {name} has {len(leaf)}; all arrays in "
                f"{argument} must have the same number of rows"
            )
    if not leaves or not len(leaves[0]):
        raise ValueError(f"{argument} has no rows; give at least one")
    return Rows(leaves, names, tree)


def read_validation(validation: Any, data: Rows) -> Rows:
    rows = read_rows(validation, "validation")
    if validation is None:
        return rows
    # A list and a tuple of the same arrays are the same thing to a loss.
    if [name.removeprefix("validation") for name in rows.names] != [
        name.removeprefix("data") for name in data.names
    ]:
        raise ValueError(
            f"validation holds {', '.join(rows.names)} but data holds {', '.join(data.names)}; "
            "give them the same structure"
        )
    return rows
