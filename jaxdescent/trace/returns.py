"""Checks and takes apart what the caller's functions return."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.layout import path_names

_NUMBER = jax.Array | np.ndarray | np.generic | float | int


def as_scalar(value: Any, name: str) -> jax.Array:
    if not isinstance(value, _NUMBER):
        hint = ", or pass has_aux=True if it returns (value, aux)" * (name == "loss")
        raise TypeError(
            f"{name} returned a {type(value).__name__}; return one number{hint} (only a loss with "
            "a `state` parameter returns (value, new_state))"
        )
    value = jnp.asarray(value)
    if value.size != 1:
        raise ValueError(
            f"{name} returned an array of shape {value.shape}; return one number, such as its mean"
        )
    if jnp.iscomplexobj(value):
        raise TypeError(f"{name} returned {value.dtype}; return a real number, such as abs(z)**2")
    return value.reshape(())


def _is_figure(leaf: Any) -> bool:
    if not isinstance(leaf, _NUMBER) or np.ndim(leaf):
        return False
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, np.bool_))


def without_aux(loss: Callable[..., Any], inner: Any, found: dict[str, Any]) -> Callable[..., Any]:
    """The loss less its last result, whose real scalars go into `found` under their paths.

    `inner` is the model's own state, which must not end up there unnoticed.
    """

    @functools.wraps(loss)
    def peeled(*args: Any, **named: Any) -> Any:
        result = loss(*args, **named)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3):
            got = f"{len(result)} values" if isinstance(result, tuple | list) else "one value"
            raise TypeError(
                f"has_aux is True but loss returned {got}; return (value, aux), with aux a dict "
                "such as {'accuracy': ...}, or leave has_aux out"
            )
        *rest, aux = result
        for path, leaf in jax.tree.leaves_with_path(aux):
            names = path_names(path)
            if len(rest) == 1 and type(inner) is dict and "batch_stats" in inner.keys() & names:
                raise TypeError(
                    "loss returned 'batch_stats' in its aux, where they would not be carried on; "
                    "return (value, updates, aux)"
                )
            if _is_figure(leaf):
                is_named = isinstance(aux, Mapping) or (names and not names[0].isdigit())
                found["/".join(names if is_named else ("aux", *names))] = leaf
        return rest[0] if len(rest) == 1 else tuple(rest)

    return peeled
