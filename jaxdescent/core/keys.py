"""PRNG keys as raw bits, which NumPy, kernels and files can hold."""

from typing import Any

import jax


def key_impl(leaf: Any) -> str | None:
    """The name of a typed key's generator; None for anything else."""
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(jax.random.key_impl(leaf))
    return None


def raw_bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if key_impl(leaf) else leaf


def from_bits(leaf: Any, impl: str | None) -> Any:
    return jax.random.wrap_key_data(leaf, impl=impl) if impl else leaf
