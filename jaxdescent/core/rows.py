"""A data set: arrays that share their first axis, on the device or left on the host."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxdescent.core.state import Leaves
from jaxdescent.core.traced import shape_of

_HOSTED: "weakref.WeakValueDictionary[int, Rows]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def narrow(array: chex.Array, name: str) -> Any:
    """The array in the dtype that JAX will use, or an error if a value would not survive."""
    dtype: Any = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    lost = narrowed != array if dtype.kind in "iu" else np.isinf(narrowed)
    if lost.any() and (lost := lost & np.isfinite(array)).any():
        raise ValueError(
            f"{name} holds {array[lost].flat[0]}, which does not fit in {dtype}; rescale it, or "
            "turn on 64-bit types with jax.config.update('jax_enable_x64', True)"
        )
    return narrowed


def flattened_column(array: np.ndarray, dtype: DTypeLike) -> tuple[int, ...] | None:
    """The first column, if any, that would lose over a hundredth of its range in this type."""
    if array.dtype.kind != "f" or array.dtype.itemsize <= np.dtype(dtype).itemsize:
        return None
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(array), np.fmax.reduce(array)
        size, spread = np.maximum(np.abs(low), np.abs(high)), high - low
        # Differences that are themselves rounding mean nothing, nor do tails that underflow.
        suspect = (spread < 100 * np.finfo(dtype).eps * size) & (spread > 64 * np.spacing(size))
        suspect &= size >= np.finfo(dtype).tiny
        suspect |= (spread > 0) & (np.fmax.reduce(size, None, initial=0) < np.finfo(dtype).tiny)
        for place in map(tuple, np.argwhere(suspect).tolist()):
            column = np.moveaxis(array, 0, -1)[place]
            if np.fmax.reduce(np.abs(column.astype(dtype) - column)) > spread[place] / 100:
                return place
    return None


def owned(tree: Any) -> Any:
    """With copies of its NumPy arrays, which the caller could change. JAX's cannot be."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, tree)


class Rows:
    """The caller's data as they hold it. Nothing is copied or converted until it is read.

    With `chosen`, it is only the rows with those numbers in `source`.
    """

    def __init__(self, leaves: Leaves, names: list[str], tree: Any):
        self.leaves, self.names, self.tree = leaves, names, tree
        self.count: int = leaves[0].shape[0] if leaves else 0
        self.dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]
        self.is_ordered = True  # false of a loader's, which may come in another order next time
        self.source: Rows | None = None
        self.chosen: np.ndarray | None = None

    def subset(self, chosen: np.ndarray) -> "Rows":
        rows = Rows(self.leaves, self.names, self.tree)
        rows.source, rows.chosen, rows.count = self, chosen, len(chosen)
        return rows

    def shapes(self, rows: int) -> Leaves:
        return [
            jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype)
            for leaf, dtype in zip(self.leaves, self.dtypes, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.shapes(self.count))

    @cached_property
    def _narrowed(self) -> Leaves:
        return list(map(narrow, self.leaves, self.names))

    def whole(self) -> Leaves:
        return self._narrowed if self.chosen is None else self.read(slice(None))

    def read(self, index: Any, columns: Sequence[int] | None = None) -> Leaves:
        """Some rows of all the arrays, or of those with these numbers, as NumPy arrays."""
        index = index if self.chosen is None else self.chosen[index]
        return [
            narrow(np.asarray(self.leaves[n])[index], self.names[n])
            for n in (range(len(self.leaves)) if columns is None else columns)
        ]

    def pieces(self) -> list[slice]:
        """Slices of about 16 MB that cover all the rows."""
        size = max(1, self.count * 2**24 // max(1, self.nbytes))
        return [slice(start, start + size) for start in range(0, self.count, size)]

    def hosted(self) -> "Hosted":
        for piece in self.pieces():
            self.read(piece)  # a value that does not fit must fail now, not in mid-run
        handle = next(_handles)
        _HOSTED[handle] = self
        return Hosted(np.asarray(handle, np.int32), tuple(self.shapes(self.count)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hosted:
    """Rows too many for the device. Compiled code fetches them a block at a time."""

    handle: Any
    shapes: tuple[Any, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sample:
    """Some blocks of rows that stand for all of them, in an estimate."""

    leaves: Leaves
    starts: Any  # where each block lies among all the rows
    shapes: tuple[Any, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Subsets:
    """The rows of several folds, for a tile whose lanes each read their own."""

    leaves: Leaves
    numbers: Any  # of each fold's rows, one fold after another
    fold: Any
    shapes: tuple[Any, ...] = field(metadata={"static": True})


Data = Leaves | Hosted | Sample | Subsets


def subsets_of(folds: Sequence[Rows]) -> Subsets:
    first = folds[0]
    assert first.source is not None
    numbers = np.concatenate([fold.chosen for fold in folds])  # type: ignore[misc]
    return Subsets(first.source.whole(), numbers, None, tuple(first.shapes(first.count)))


def in_fold(data: Data, fold: chex.Array | None) -> Data:
    return replace(data, fold=fold) if isinstance(data, Subsets) else data


def row_shapes(data: Data) -> Leaves:
    """The shapes and types of the whole data set."""
    return shape_of(data) if isinstance(data, list) else list(data.shapes)


def block_of(data: Data, start: Any, size: int, columns: Sequence[int]) -> Leaves:
    """`size` consecutive rows of the arrays with these numbers."""
    if isinstance(data, Subsets):
        rows = batch_of(data, (start + jnp.arange(size)).astype(jnp.int32))
        return [rows[n] for n in columns]
    if not isinstance(data, Hosted):
        leaves = data if isinstance(data, list) else data.leaves
        return [jax.lax.dynamic_slice_in_dim(leaves[n], start, size) for n in columns]

    def fetch(handle: Any, start: Any) -> Leaves:
        return _HOSTED[int(handle)].read(slice(int(start), int(start) + size), columns)

    shapes = [data.shapes[n].update(shape=(size, *data.shapes[n].shape[1:])) for n in columns]
    return jax.pure_callback(fetch, shapes, data.handle, start)


def all_rows(data: Data) -> Leaves:
    if isinstance(data, Subsets):
        return block_of(data, 0, data.shapes[0].shape[0], range(len(data.leaves)))
    assert isinstance(data, list)
    return data


def batch_of(data: Leaves | Subsets, rows: Any) -> Leaves:
    """The rows with these numbers, which the clock has kept in bounds."""
    if isinstance(data, Subsets):
        (numbers,) = batch_of([data.numbers], data.fold * data.shapes[0].shape[0] + rows)
        return batch_of(data.leaves, numbers)
    if rows.shape == (1,):
        return [
            jax.lax.dynamic_slice_in_dim(leaf, rows[0], 1, allow_negative_indices=False)
            for leaf in data
        ]
    return [
        leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False) for leaf in data
    ]
