"""What values an index can take: as bounds, or one by one."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxdescent.compiler.expressions import Expr, is_float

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


def tabulate(expr: Expr, variables: Mapping[Expr, np.ndarray]) -> np.ndarray | None:
    """An index at these values of its variables; None if it depends on data."""
    if expr.op == "variable":
        return variables[expr]
    if expr.op == "constant":
        return np.asarray(expr.attribute)
    if expr.op not in _ON_ARRAYS or is_float(expr.dtype):
        return None
    first, second = (tabulate(arg, variables) for arg in expr.args)
    return None if first is None or second is None else _ON_ARRAYS[expr.op](first, second)
