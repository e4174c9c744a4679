"""Elementwise operations as expressions, with XLA's results where C and LLVM leave them open."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from jaxdescent.compiler.expressions import Expr, apply, is_float

# Each emitter provides these for floats. The values are their names in C, for float64.
FUNCTIONS = {
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "power": "pow",
    "round_nearest_even": "rint",
    "round_nearest_afz": "round",
    "next_after": "nextafter",
} | {
    name: name
    for name in [
        "log",
        "sqrt",
        "cbrt",
        "floor",
        "ceil",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "erf",
        "erfc",
        "log2",
        "lgamma",
        "fma",
    ]
}
_PLAIN = ["add", "subtract", "multiply", "maximum", "minimum", "and", "or", "xor", "negate", "abs"]
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def operation_on(op: str, dtype: str) -> str:
    return _ON_BOOLEANS.get(op, op) if dtype == "bool" else op


def convert(x: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return x if x.dtype == "bool" else x.apply("NE", 0)
    if is_float(dtype) or not is_float(x.dtype):
        return x.to(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    inside = ((x > low) & (x < high + 1)).where(x, 0).to(dtype)  # NaN becomes 0
    return x.apply("GE", high + 1).where(high, x.apply("LE", low).where(low, inside))


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    if is_float(a.dtype):
        if op == "divide" and b.op == "constant" and 1e-30 < abs(b.attribute) < 1e30:
            return a * (1 / b.attribute)
        return apply(op, a, b)
    if b.op == "constant" and b.attribute > 0:
        return apply(op, a, b)
    by_zero = b.apply("EQ", 0)
    unsafe = by_zero
    if a.dtype.startswith("int"):
        unsafe = unsafe | (a.apply("EQ", np.iinfo(a.dtype).min) & b.apply("EQ", -1))
    return by_zero.where(-1 if op == "divide" else a, apply(op, a, unsafe.where(1, b)))


def _shift(op: str, x: Expr, count: Expr) -> Expr:
    bits = 8 * np.dtype(x.dtype).itemsize
    too_far = (count < 0) | (count > bits - 1)
    shifted = apply(op, x, too_far.where(bits - 1, count))
    return shifted if op == "shift_right_arithmetic" else too_far.where(0, shifted)


@functools.cache
def _erf_inv_piece(low: float, high: float, degree: int) -> list[float]:
    """A middle, a scale, and the series of erf_inv(x) / x in sqrt(-log(1 - x**2)), so scaled."""

    def ratio(t: np.ndarray) -> np.ndarray:
        power = -((low + (t + 1) / 2 * (high - low)) ** 2)
        x = np.sqrt(-np.expm1(power))
        return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(power) / (1 + x))) / x

    series = chebyshev.cheb2poly(chebyshev.Chebyshev.interpolate(ratio, degree).coef)
    return [(low + high) / 2, 2 / (high - low), *series.tolist()]


def _erf_inv(x: Expr) -> Expr:
    """It is here, since JAX's gamma sampler brings it in after the decompositions."""
    edges, degree = ((0, 1.2, 2.3, 4), 8) if x.dtype == "float32" else ((0, 1, 2, 3, 4.3, 6.1), 17)
    root = (-((x.like(1) - x) * (x + 1)).apply("log")).apply("sqrt")
    root = (abs(x) < 0.01).where(abs(x) * ((x * x * (13 / 96) + 0.25) * x * x + 1), root)
    chosen = list(map(x.like, _erf_inv_piece(0, edges[1], degree)))
    for low, high in itertools.pairwise(edges[1:]):
        pairs = zip(chosen, _erf_inv_piece(low, high, degree), strict=True)
        chosen = [(root < low).where(old, new) for old, new in pairs]
    place = (root - chosen[0]) * chosen[1]
    ratio = functools.reduce(lambda total, c: total * place + c, reversed(chosen[2:]))
    return x * abs(x).apply("EQ", 1).where(np.inf, ratio)


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "erf_inv": _erf_inv,
    "not": lambda x: ~x,
    "exp2": lambda x: x.like(2).apply("power", x),
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.like(1) / x.apply("sqrt"),
    "logistic": lambda x: x.like(1) / ((-x).apply("exponential") + 1),
    "sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "is_finite": lambda x: abs(x) < np.inf,
    "select": lambda when, then, otherwise: when.where(then, otherwise),
    "clamp": lambda low, x, high: x.clip(low, high),
}


def _register(ops: list[str], build: Callable[..., Expr]) -> None:
    for op in ops:
        ELEMENTWISE[op] = lambda *args, op=op: build(op, *args)


_register([*FUNCTIONS, *_PLAIN], lambda op, *args: apply(operation_on(op, args[0].dtype), *args))
_register(["divide", "remainder"], _divide)
_register(["shift_left", "shift_right_logical", "shift_right_arithmetic"], _shift)
