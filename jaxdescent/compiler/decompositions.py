"""Operations that the compiler lacks, written in JAX from those that it has.

Each takes the primitive's operands and parameters. It gives None if it does not cover the case.
An operand that is known to be one number comes as a NumPy array.
They stand in after differentiation, so none needs a gradient.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

LONGEST_SORT, LARGEST_MATRIX, LARGEST_WINDOW = 128, 64, 25


def _polynomial(x: Array, coefficients: Sequence[Any]) -> Array:
    """From the constant term up."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _shifted_up(x: Array) -> tuple[Array, list[Array], list[float]]:
    """For Stirling's series: a large argument, those passed on the way, and Bernoulli's numbers."""
    shift, terms = (4, 4) if x.dtype.itemsize < 8 else (12, 7)
    start = jnp.where(x < 0, 1 - x, x)
    return (
        start + shift,
        [start + n for n in range(shift)],
        special.bernoulli(2 * terms)[2::2].tolist(),
    )


def _turn(x: Array) -> Array:
    """An angle with the sine and tangent of pi * x, up to the sine's sign, and no rounding."""
    return (x - lax.round(x)) * math.pi


def _lgamma(x: Array) -> Array:
    z, passed, numbers = _shifted_up(x)
    series = _polynomial(1 / z**2, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(numbers, 1)])
    # Each factor is divided by z, so that the product cannot overflow.
    product = math.prod((p / z for p in passed[1:]), start=passed[0] / z)
    value = (passed[0] - 0.5) * jnp.log(z) - jnp.log(product) - z + series / z
    value += math.log(2 * math.pi) / 2
    reflected = math.log(math.pi) - jnp.log(jnp.abs(jnp.sin(_turn(x)))) - value
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(x < 0, reflected, value))


def _digamma(x: Array) -> Array:
    z, passed, numbers = _shifted_up(x)
    series = _polynomial(1 / z**2, [0, *(b / (2 * k) for k, b in enumerate(numbers, 1))])
    value = jnp.log(z) - 0.5 / z - series - sum(1 / p for p in passed)
    value = jnp.where(x < 0, value - math.pi / jnp.tan(_turn(x)), value)
    return jnp.where((x <= 0) & (x == jnp.floor(x)), jnp.nan, value)


def _trigamma(order: Array, x: Array) -> Array | None:
    if not (isinstance(order, np.ndarray) and (order == 1).all()):
        return None
    z, passed, numbers = _shifted_up(jnp.asarray(x))
    value = (_polynomial(1 / z**2, [1, *numbers]) + 0.5 / z) / z + sum(1 / p**2 for p in passed)
    return jnp.where(x < 0, (math.pi / jnp.sin(_turn(x))) ** 2 - value, value)


def _cumlogsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(jnp.logaddexp, x, reverse, axis)


def _as_ordered(x: Array) -> Array:
    """Integers in the order of the floats, with -0 before 0 and NaN at the ends."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.uint8) if x.dtype == bool else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _in_total_order(compare: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda a, b: compare(_as_ordered(a), _as_ordered(b))


def _order(keys: Sequence[Array], count: int) -> Array:
    """The places of the first entries in a stable sort along the last axis, by counting."""
    places = jnp.arange(keys[0].shape[-1], dtype=np.int32)
    precedes = places < places[:, None]
    for key in reversed(keys):
        own, other = key[..., :, None], key[..., None, :]
        precedes = (other < own) | ((other == own) & precedes)
    rank = precedes.sum(-1, dtype=np.int32)
    return jnp.where(rank[..., None, :] == places[:count, None], places, 0).sum(-1, dtype=np.int32)


def _taken(x: Array, order: Array, axis: int) -> Array:
    taken = jnp.take_along_axis(jnp.moveaxis(x, axis, -1), order, -1, mode="promise_in_bounds")
    return jnp.moveaxis(taken, -1, axis)


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array] | None:
    if (length := operands[0].shape[dimension]) > LONGEST_SORT:
        return None
    keys = [jnp.moveaxis(x, dimension, -1) for x in operands[:num_keys]]
    keys = [
        x if x.dtype.kind != "f" else jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x))
        for x in keys
    ]
    order = _order(list(map(_as_ordered, keys)), length)
    return [_taken(x, order, dimension) for x in operands]


def _top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array] | None:
    if x.shape[axis] > LONGEST_SORT:
        return None
    order = _order([~_as_ordered(jnp.moveaxis(x, axis, -1))], k)
    return [_taken(x, order, axis), jnp.moveaxis(order, -1, axis)]


def _line(x: Array, j: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(x, j, x.ndim + axis, allow_negative_indices=False)


def _with(x: Array, line: Array, j: Array, axis: int) -> Array:
    return lax.dynamic_update_index_in_dim(x, line, j, x.ndim + axis, allow_negative_indices=False)


def _cholesky(a: Array, unroll: bool = False) -> Array | None:
    if (n := a.shape[-1]) > LARGEST_MATRIX or a.dtype.kind != "f":
        return None
    rows = jnp.arange(n)[:, None]

    def add_column(j: Array, lower: Array) -> Array:
        column = _line(a, j, -1) - (lower * _line(lower, j, -2)).sum(-1, keepdims=True)
        column = jnp.where(rows >= j, column / jnp.sqrt(_line(column, j, -2)), 0)
        return _with(lower, column, j, -1)

    lower = lax.fori_loop(0, n, add_column, jnp.zeros_like(a), unroll=unroll)
    return jnp.where(jnp.isfinite(lower).all((-2, -1), keepdims=True), lower, np.nan)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array | None:
    if (n := a.shape[-1]) > LARGEST_MATRIX or a.dtype.kind != "f":
        return None
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    known, b = (jnp.tril(a, -1) if lower else jnp.triu(a, 1)), (b if left_side else b.mT)

    def add_row(turn: Array, solved: Array) -> Array:
        j = turn if lower else n - 1 - turn
        row = _line(b, j, -2) - (_line(known, j, -2).mT * solved).sum(-2, keepdims=True)
        return _with(solved, row if unit_diagonal else row / _line(_line(a, j, -1), j, -2), j, -2)

    solved = lax.fori_loop(0, n, add_row, jnp.zeros_like(b))
    return solved if left_side else solved.mT


def _solve_by_inverse(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Array | None:
    """Inverts diagonal blocks that double in size, so it takes few operations in a row."""
    if (n := a.shape[-1]) > LARGEST_MATRIX or a.dtype.kind != "f":
        return None
    (rows, columns), times = np.indices((n, n)), functools.partial(jnp.matmul, precision="highest")
    inverse = jnp.where(rows == columns, jnp.ones_like(a) if unit_diagonal else 1 / a, 0)
    for level in range((n - 1).bit_length()):
        joining = ((rows ^ columns) >> level == 1) & ((rows > columns) == lower)
        inverse -= times(times(inverse, jnp.where(joining, a, 0)), inverse)
    inverse = inverse.mT if transpose_a else inverse
    return times(inverse, b) if left_side else times(b, inverse)


def _pooling_gradient(
    source: Array, x: Array, *, select_prim: Any, window_dimensions: Sequence[int],
    window_strides: Sequence[int], padding: Sequence[tuple[int, int]],
) -> Array | None:  # fmt: skip
    """Each window's share goes to the first of its best entries."""
    if math.prod(window_dimensions) > LARGEST_WINDOW:
        return None
    worst = np.array(-np.inf if select_prim.name == "ge" else np.inf, x.dtype)
    wide = lax.pad(x, worst, [(*ends, 0) for ends in padding])
    corners: Any = np.array(list(np.ndindex(*window_dimensions)))
    span = (np.array(source.shape) - 1) * window_strides + 1
    taps = [lax.slice(wide, c.tolist(), (c + span).tolist(), window_strides) for c in corners]
    best, chosen = taps[0], jnp.zeros(source.shape, np.int32)
    for number, tap in enumerate(taps[1:], 1):
        stays = select_prim.bind(best, tap)
        best, chosen = jnp.where(stays, best, tap), jnp.where(stays, chosen, number)
    total, low = jnp.zeros_like(x), np.array(padding)[:, 0]
    for number, corner in enumerate(corners):
        ends = corner - low, x.shape - (corner - low) - span, np.array(window_strides) - 1
        share = jnp.where(chosen == number, source, 0)
        total += lax.pad(
            share, np.zeros((), x.dtype), list(map(tuple, np.transpose(ends).tolist()))
        )
    return total


Decomposition = Callable[..., Array | list[Array] | None]
DECOMPOSITIONS: dict[str, Decomposition] = {
    "lgamma": _lgamma,
    "digamma": _digamma,
    "polygamma": _trigamma,
    "cumlogsumexp": _cumlogsumexp,
    "lt_to": _in_total_order(lax.lt),
    "le_to": _in_total_order(lax.le),
    "eq_to": _in_total_order(lax.eq),
    "sort": _sort,
    "top_k": _top_k,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "select_and_scatter_add": _pooling_gradient,
}
# A CUDA graph cannot hold the library's solvers, so a loop around one would wait for the host.
FOR_GRAPHS: dict[str, Decomposition] = {
    "cholesky": functools.partial(_cholesky, unroll=True),
    "triangular_solve": _solve_by_inverse,
}
