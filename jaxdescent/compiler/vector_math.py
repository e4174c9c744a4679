"""Functions made of arithmetic alone, since LLVM would split its own into scalar calls.

NaN, infinities and signed zeros come out as in C. The bounds on their errors are in `ULP_BOUNDS`.
"""

import decimal
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxdescent.compiler.expressions import Expr, make

ULP_BOUNDS = {
    "exponential": 2,
    "exponential_minus_one": 2,
    "log": 2,
    "log_plus_one": 2,
    "tanh": 3,
    "sine": 2,
    "cosine": 2,
    "tan": 4,
    "power": 1,
    "erf": 1,
    "erfc": 1,
}
_FORMATS = {"float32": ("int32", 23, 127), "float64": ("int64", 52, 1023)}


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return series.convert(kind=Polynomial).coef.astype(float).tolist()


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _nearest(x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number, as a float and as an integer. Defined for NaN too."""
    integer, mantissa, _ = _FORMATS[x.dtype]
    magic = x.like(1.5 * 2.0**mantissa)
    shifted = x + magic
    return shifted - magic, shifted.bits_as(integer) - magic.bits_as(integer)


def _two_to(n: Expr, dtype: str) -> Expr:
    _, mantissa, bias = _FORMATS[dtype]
    return (n + bias).apply("shift_left", mantissa).bits_as(dtype)


def _with_sign_of(source: Expr, magnitude: Expr) -> Expr:
    integer = _FORMATS[source.dtype][0]
    sign = source.bits_as(integer) & np.iinfo(integer).min
    return (magnitude.bits_as(integer) | sign).bits_as(source.dtype)


def _exp_remainder(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(16))


def _exp_parts(x: Expr, is_rough: bool = False) -> tuple[Expr, Expr]:
    """n and q such that exp(x) = 2**n * (1 + q). A rough one need only serve float32."""
    whole, n = _nearest(x * (1 / math.log(2)))
    high = 355 / 512  # ln 2 in few bits, so that its product with n is exact
    r = x - whole * high - whole * float(decimal.Decimal(2).ln() - decimal.Decimal(high))
    remainder = [1 / math.factorial(k + 2) for k in range(12)]
    if x.dtype == "float32" or is_rough:
        remainder = _fit(_exp_remainder, -0.35, 0.35, 4 if x.dtype == "float32" else 8)
    return n, r * r * _polynomial(r, remainder) + r


def _scaled(x: Expr, n: Expr) -> Expr:
    """x * 2**n, in two halves so that it overflows and underflows when it should."""
    half = n.apply("shift_right_arithmetic", 1)
    return x * _two_to(half, x.dtype) * _two_to(n - half, x.dtype)


def _reach(x: Expr) -> int:
    """Beyond this, exp overflows or underflows."""
    return 110 if x.dtype == "float32" else 750


def _exp(x: Expr, is_rough: bool = False) -> Expr:
    n, q = _exp_parts(x.clip(-_reach(x), _reach(x)), is_rough)
    return _scaled(q + 1, n)


def _moderate_expm1(x: Expr) -> Expr:
    n, q = _exp_parts(x)
    scale = _two_to(n, x.dtype)
    return scale * q + (scale - 1)


def _expm1(x: Expr) -> Expr:
    n, q = _exp_parts(x.clip(-40, _reach(x)))
    scale = _two_to(n.apply("minimum", 64), x.dtype)
    result = (scale * q + (scale - 1)) * _two_to((n - 64).apply("maximum", 0), x.dtype)
    return (abs(x) < 1e-20).where(x, result)


def _tanh(x: Expr) -> Expr:
    grown = _moderate_expm1(abs(x).apply("minimum", 20) * 2)
    return _with_sign_of(x, grown / (grown + 2))


def _log(x: Expr) -> Expr:
    integer, mantissa, _ = _FORMATS[x.dtype]
    lowest = x.like(math.sqrt(0.5)).bits_as(integer)
    exponent = (x.bits_as(integer) - lowest).apply("shift_right_arithmetic", mantissa)
    f = (x.bits_as(integer) - exponent.apply("shift_left", mantissa)).bits_as(x.dtype) - 1
    # log(1 + f) = 2 atanh(s), arranged so that the exact f is the leading term.
    s = f / (f + 2)
    series = [2 / (2 * k + 3) for k in range(4 if x.dtype == "float32" else 10)]
    result = f - s * (f - s * s * _polynomial(s * s, series))
    result = exponent.to("int32").to(x.dtype) * math.log(2) + result
    special = x.apply("EQ", 0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, special)


def _log1p(x: Expr) -> Expr:
    u = x + 1
    lost = ((u > 0) & (u < 2.0**53)).where((x - (u - 1)) / u, 0)
    return u.apply("EQ", 1).where(x, _log(u) + lost)


def _power(x: Expr, y: Expr) -> Expr:
    # In float64: Adam's 1 - b2**t magnifies the last bit a thousandfold.
    size = _exp(y.to("float64") * _log(abs(x).to("float64")), True).to("float32")
    is_whole = y.apply("floor").apply("EQ", y)
    is_odd = is_whole & (y * 0.5).apply("floor").apply("NE", y * 0.5)
    size = abs(x).apply("EQ", 1).where(1, size)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).where(math.nan, size)
    return y.apply("EQ", 0).where(1, is_odd.where(_with_sign_of(x, size), result))


def _circle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The number of quarter turns in x, and the sine and cosine of what is left."""
    wide = x.to("float64")
    whole, quarters = _nearest(wide * (2 / math.pi))
    high = round(math.pi / 2 * 2**32) / 2**32
    low = (math.pi / 2 - high) + math.cos(math.pi / 2)  # the cosine is what float64's pi/2 lacks
    r = (wide - whole * high - whole * low).to("float32")
    sine, cosine = (
        _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in range(1, 6 - odd)])
        for odd in (1, 0)
    )
    sine = (abs(r) < 1e-6).where(x.apply("EQ", 0).where(x, r), r * (r * r) * sine + r)
    return quarters.to("int32"), sine, r * r * cosine + 1


def _unless_huge(name: str, x: Expr, usual: Expr) -> Expr:
    """Arguments that `_circle` cannot reduce go to the C library, behind a branch."""
    return make("rarely", x.dtype, (abs(x) > 1e6, x, usual), name)


def _wave(name: str, phase: int, x: Expr) -> Expr:
    quarters, sine, cosine = _circle(x)
    value = ((quarters + phase) & 1).apply("EQ", 0).where(sine, cosine)
    return _unless_huge(name, x, ((quarters + phase) & 2).apply("EQ", 0).where(value, -value))


def _tan(x: Expr) -> Expr:
    quarters, sine, cosine = _circle(x)
    even = (quarters & 1).apply("EQ", 0)
    return _unless_huge("tan", x, even.where(sine, -cosine) / even.where(cosine, sine))


def _scaled_erfc(t: float) -> float:
    x = 2 * (1 + t) / (1 - t)
    return math.erfc(x) * math.exp(x * x) * (x + 2)


def _wide_erfc(size: Expr) -> Expr:
    x = size.apply("minimum", 10.4).to("float64")
    inverse = x.like(1) / (x + 2)
    return (
        _polynomial((x - 2) * inverse, _fit(_scaled_erfc, -1, 0.68, 13))
        * inverse
        * _exp(-x * x, True)
    )


def _erfc(x: Expr) -> Expr:
    tail = _wide_erfc(abs(x))
    return (x < 0).where(-tail + 2, tail).to("float32")


def _erf(x: Expr) -> Expr:
    size = abs(x).to("float64")
    series = [
        (-1) ** k * 2 / math.sqrt(math.pi) / math.factorial(k) / (2 * k + 1) for k in range(7)
    ]
    result = (size < 0.4).where(size * _polynomial(size * size, series), -_wide_erfc(abs(x)) + 1)
    return _with_sign_of(x, result.to("float32"))


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exponential": _exp,
    "exponential_minus_one": _expm1,
    "log": _log,
    "log_plus_one": _log1p,
    "tanh": _tanh,
    "sine": functools.partial(_wave, "sin", 0),
    "cosine": functools.partial(_wave, "cos", 1),
    "tan": _tan,
    "power": _power,
    "erf": _erf,
    "erfc": _erfc,
}


# For the others, float64 goes to the C library.
IN_FLOAT64 = ("exponential", "exponential_minus_one", "log", "log_plus_one", "tanh")


def expand(expr: Expr) -> Expr:
    is_known = expr.op in (EXPANSIONS if expr.dtype == "float32" else IN_FLOAT64)
    return EXPANSIONS[expr.op](*expr.args) if is_known else expr
