"""Reads a loader's batches as arrays, and checks each against the first."""

from typing import Any

import jax
import numpy as np

from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Leaves
from jaxdescent.trace.data import as_array, in_order_of, read_rows


def nbytes(batch: Leaves) -> int:
    return sum(leaf.nbytes + 128 for leaf in batch)


def copied(batch: Leaves) -> Leaves:
    """A loader may write its next batch over the last."""
    return list(map(np.array, batch))


class BatchReader:
    """Data frames get the order of columns that they have in `like`, or else in the example."""

    def __init__(self, example: Any, argument: str, like: list[Any] | None = None):
        rows, self.example, self._argument = read_rows(example, argument), example, argument
        self.first, self._originals = rows, rows.tree.flatten_up_to(example)
        self._originals = like if like and len(like) == len(rows.leaves) else self._originals
        self._kinds = [(leaf.shape, leaf.dtype) for leaf in rows.leaves]
        self.first = Rows(copied(self(example, 1)), rows.names, rows.tree)

    def __call__(self, batch: Any, number: int) -> Leaves:
        try:
            found = self.first.tree.flatten_up_to(batch)
        except ValueError:
            raise ValueError(
                f"batch {number:,} of {self._argument} is {jax.tree.structure(batch)}, but the "
                f"first is {self.first.tree}; give every batch the same structure"
            ) from None
        leaves = [
            x
            if type(x) is np.ndarray
            else np.asarray(as_array(in_order_of(x, name, own, "data"), name))
            for x, name, own in zip(found, self.first.names, self._originals, strict=True)
        ]
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != self._kinds:
            self._check_unlike(leaves, number)
        return leaves

    def _check_unlike(self, leaves: Leaves, number: int) -> None:
        rows = leaves[0].shape[0] if leaves[0].ndim else 0
        for leaf, own, name in zip(leaves, self.first.leaves, self.first.names, strict=True):
            fits = np.can_cast(
                leaf.dtype, own.dtype, "same_kind" if own.dtype.kind == "f" else "safe"
            )
            if not (fits and 0 < rows <= len(own) and leaf.shape == (rows, *own.shape[1:])):
                raise ValueError(
                    f"{name} is {leaf.dtype}{list(leaf.shape)} in batch {number:,}, but "
                    f"{own.dtype}{list(own.shape)} in the first; a batch may differ only in having "
                    f"from 1 to {len(own)} rows, so pad, cast or skip it"
                )
