"""A data set: arrays that share their first axis, on the device or left on the host."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxdescent.lane.state import Leaves

_HOSTED: "weakref.WeakValueDictionary[int, Rows]" = weakref.WeakValueDictionary()
_handles = itertools.count()


def narrow(array: Any, name: str) -> Any:
    """The array in the dtype that JAX will use, or an error if a value would not survive."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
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


class Rows:
    """The caller's data as they hold it. Nothing is copied or converted until it is read."""

    def __init__(self, leaves: Leaves, names: list[str], tree: Any):
        self.leaves, self.names, self.tree = leaves, names, tree
        self.count: int = leaves[0].shape[0] if leaves else 0
        self.dtypes = [jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in leaves]

    def shapes(self, rows: int) -> Leaves:
        return [
            jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype)
            for leaf, dtype in zip(self.leaves, self.dtypes, strict=True)
        ]

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.shapes(self.count))

    def whole(self) -> Leaves:
        return list(map(narrow, self.leaves, self.names))

    def read(self, index: Any) -> Leaves:
        """Some rows, as NumPy arrays."""
        return [
            narrow(np.asarray(leaf)[index], name).astype(dtype, copy=False)
            for leaf, name, dtype in zip(self.leaves, self.names, self.dtypes, strict=True)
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


Data = Leaves | Hosted


def row_count(data: Data) -> int:
    leaves = data.shapes if isinstance(data, Hosted) else data
    return leaves[0].shape[0] if leaves else 0


def block_of(data: Data, start: Any, size: int) -> Leaves:
    """`size` consecutive rows."""
    if not isinstance(data, Hosted):
        return [jax.lax.dynamic_slice_in_dim(leaf, start, size) for leaf in data]

    def fetch(handle: Any, start: Any) -> Leaves:
        return _HOSTED[int(handle)].read(slice(int(start), int(start) + size))

    shapes = [jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype) for leaf in data.shapes]
    return jax.pure_callback(fetch, shapes, data.handle, start)


def batch_of(data: Leaves, rows: Any) -> Leaves:
    """The rows with these numbers, which the clock has kept in bounds."""
    if rows.shape == (1,):
        return [
            jax.lax.dynamic_slice_in_dim(leaf, rows[0], 1, allow_negative_indices=False)
            for leaf in data
        ]
    return [
        leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False) for leaf in data
    ]
