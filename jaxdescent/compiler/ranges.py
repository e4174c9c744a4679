"""What values an index can take: as bounds, or one by one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdescent.compiler.expressions import INDEX, Expr, is_float, walk

_MONOTONE: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = _MONOTONE | {
    "divide": lambda a, b: np.sign(a) * (np.abs(a) // b),
    "remainder": np.fmod,
}


@functools.lru_cache(4096)
def bounds(expr: Expr) -> tuple[float, float]:
    """The least and the most that an integer can be."""
    op, args = expr.op, expr.args
    if is_float(expr.dtype):
        return -math.inf, math.inf
    low, high = (
        (0, 1) if expr.dtype == "bool" else (np.iinfo(expr.dtype).min, np.iinfo(expr.dtype).max)
    )
    ends: list[float] = [low, high]
    if op == "constant":
        ends = [expr.attribute]
    elif op == "variable":
        ends = [0, expr.extent - 1]
    elif op == "convert":
        ends = list(bounds(args[0]))
    elif op in _MONOTONE:
        corners = itertools.product(*(map(float, bounds(arg)) for arg in args))
        ends = [float(_MONOTONE[op](a, b)) for a, b in corners]
    elif op in ("divide", "remainder") and args[1].op == "constant" and args[1].attribute > 0:
        least, most = bounds(args[0])
        divisor = args[1].attribute
        ends = (
            [least / divisor, most // divisor]
            if op == "divide"
            else [max(least, -divisor), divisor - 1]
        )
        ends[0] = min(0, math.floor(ends[0]))
    return (min(ends), max(ends)) if low <= min(ends) and max(ends) <= high else (low, high)


def coefficient(index: Expr, axis: Expr) -> int | None:
    """By how much the index grows with each step along the axis; None if that varies."""
    if index is axis or axis not in index.free:
        return int(index is axis)
    if index.op not in ("add", "subtract", "multiply") or index.dtype != INDEX:
        return None
    first, second = (coefficient(arg, axis) for arg in index.args)
    if first is None or second is None:
        return None
    if index.op == "multiply":
        return first * index.args[1].attribute if index.args[1].op == "constant" else None
    return _MONOTONE[index.op](first, second)


def is_static(index: Expr) -> bool:
    """Whether it is plain arithmetic on loop variables."""
    plain = {"variable", "constant", *_ON_ARRAYS}
    return all(part.op in plain and part.dtype == INDEX for part in walk([index]))


def tabulate(index: Expr, variables: Mapping[Expr, np.ndarray]) -> np.ndarray:
    """A static index, at these values of its variables."""
    if not index.args:
        return variables[index] if index.op == "variable" else np.asarray(index.attribute)
    return _ON_ARRAYS[index.op](*(tabulate(arg, variables) for arg in index.args))
