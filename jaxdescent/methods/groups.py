"""Means over groups of params, which may span several arrays."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike


def _shrunk(numbers: np.ndarray) -> np.ndarray:
    """With one entry along each axis on which they do not change."""
    for axis in range(numbers.ndim) if numbers.size else ():
        first = numbers.take([0], axis)
        numbers = first if (numbers == first).all() else numbers
    return numbers


def group_means(leaves: Sequence[Array], groups: Sequence[ArrayLike]) -> list[Array]:
    """For each element, the mean over its group, in shapes that broadcast to the leaves."""
    pairs = zip(groups, leaves, strict=True)
    whole = [np.broadcast_to(numbers, leaf.shape) for numbers, leaf in pairs]
    parts = list(map(_shrunk, whole))
    sizes, uses = (np.bincount(np.concatenate([x.ravel() for x in xs])) for xs in (whole, parts))
    sums = [
        leaf.sum(tuple(a for a, n in enumerate(part.shape) if n == 1), keepdims=True)
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    # Sums along axes do most of the work, since a scatter is slow.
    if spanning := [n for n, part in enumerate(parts) if (uses[part] > 1).any()]:
        totals = jnp.zeros(len(sizes), jnp.result_type(*sums))
        for n in spanning:
            totals = totals.at[parts[n]].add(sums[n])
        sums = [totals[parts[n]] if n in spanning else own for n, own in enumerate(sums)]
    counts = (_shrunk(np.asarray(sizes[part])) for part in parts)
    return [(s / n).astype(x.dtype) for s, n, x in zip(sums, counts, leaves, strict=True)]
