"""Checks of single values, with errors that name the argument, what came and the fix."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import numpy as np


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Accepts 1e4 and NumPy's integers, as people write them."""
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; give a whole number, {least} or more")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} is {value!r}; give a whole number, {least} or more")
    return value if isinstance(value, int) else int(float(value))


def one_of(name: str, value: Any, choices: Collection[Any], otherwise: str = "") -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} is {value!r}; give one of {listed}{otherwise}")
    return value


def non_negative(name: str, values: Any, ndim: int) -> Any:
    """A finite number of 0 or more, or with `ndim=1` a list of them."""
    wanted = "a list of numbers" if ndim else "one number"
    if isinstance(values, jax.core.Tracer) and values.ndim == ndim:
        return values
    if callable(values):
        raise TypeError(f"{name} is a function; give {wanted}, and pass the function as `schedule`")
    try:
        array = np.array(values, np.float64, ndmin=ndim)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {values!r}; give {wanted}") from None
    if array.ndim != ndim or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; give {wanted}")
    if (bad := ~(np.isfinite(array) & (array >= 0))).any():
        raise ValueError(f"{name} holds {array[bad].flat[0]}; give {wanted}, finite and 0 or more")
    return array
