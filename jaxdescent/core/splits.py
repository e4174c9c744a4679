"""The ways in which each of JAX's operations can be done one block of an axis at a time.

An operation with no entry here is done whole, which is always right and only costs memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

# What a block holds of a value: all of it (None), a stretch along an axis (the axis's number), or
# a part that the other blocks' parts complete (how they combine, such as "sum").
Form = int | str | None
Shape = tuple[int, ...]


class Split(NamedTuple):
    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]
    counter: int | None = None  # a column of indices that counts along the axis, and must restart


class Signature(NamedTuple):
    """An operation's parameters and shapes; `counters` is `Flat.counters` of its second input."""

    params: Mapping[str, Any]
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    counters: Mapping[int | None, int]


Rule = Callable[[Signature], Iterable[Split]]


def _others(shape: Shape, *taken: Iterable[int]) -> list[int]:
    return sorted(set(range(len(shape))).difference(*taken))


def _in_place(op: Signature, axes: Iterable[int]) -> Iterator[Split]:
    """Along axes that keep their number and extent. An input that lacks one is broadcast."""
    for axis in axes:
        extent = op.outputs[0][axis : axis + 1]
        inputs = tuple(axis if shape[axis : axis + 1] == extent else None for shape in op.inputs)
        yield Split(inputs, (axis,) * len(op.outputs))


def _all_but(name: str) -> Rule:
    """For an operation that works along the axis or axes in this parameter."""

    def rule(op: Signature) -> Iterable[Split]:
        rank, taken = len(op.outputs[0]), op.params.get(name, -1)
        axes = taken if isinstance(taken, tuple) else (taken,)
        return _in_place(op, _others(op.outputs[0], (axis % rank for axis in axes)))

    return rule


def _leading(own_axes: int) -> Rule:
    return lambda op: _in_place(op, range(len(op.inputs[0]) - own_axes))


def _elementwise(op: Signature) -> Iterable[Split]:
    return _in_place(op, range(len(op.outputs[0])))


def _uncut(op: Signature) -> Iterable[Split]:
    """Along axes of which a slice, an update or a tiling takes all, once."""
    shapes = [shape for shape in (*op.inputs, *op.outputs) if shape]
    return _in_place(op, (a for a in range(len(op.outputs[0])) if len({s[a] for s in shapes}) == 1))


def _pad(op: Signature) -> Iterable[Split]:
    return _in_place(op, (a for a, gaps in enumerate(op.params["padding_config"]) if not any(gaps)))


def _window(op: Signature) -> Iterable[Split]:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    steps = [op.params[name] for name in names if name in op.params]
    pads = enumerate(op.params["padding"])
    return _in_place(op, (a for a, pad in pads if not any(pad) and all(s[a] == 1 for s in steps)))


def _broadcast(op: Signature) -> Iterator[Split]:
    sources = {axis: source for source, axis in enumerate(op.params["broadcast_dimensions"])}
    for axis, extent in enumerate(op.outputs[0]):
        source = sources.get(axis)
        kept = source is not None and op.inputs[0][source] == extent
        yield Split((source if kept else None,), (axis,))


def _transpose(op: Signature) -> Iterable[Split]:
    return (Split((source,), (axis,)) for axis, source in enumerate(op.params["permutation"]))


def _reshape(op: Signature) -> Iterator[Split]:
    """An axis may merge with those after it, or be cut into several of which it is the first."""
    before, after = op.inputs[0], op.outputs[0]
    for source in range(len(before)) if op.params["dimensions"] is None else ():
        for axis in range(len(after)):
            if math.prod(before[:source]) == math.prod(after[:axis]):
                yield Split((source,), (axis,))


def _dropping(name: str, combiner: str | None = None) -> Rule:
    """For an operation that removes the axis or axes in this parameter."""

    def rule(op: Signature) -> Iterator[Split]:
        gone = op.params[name] if isinstance(op.params[name], tuple) else (op.params[name],)
        for axis, source in enumerate(_others(op.inputs[0], gone)):
            yield Split((source,), (axis,) * len(op.outputs))
        yield from (Split((source,), (combiner,)) for source in gone if combiner)

    return rule


def _stack(op: Signature) -> Iterator[Split]:
    for source, axis in enumerate(_others(op.outputs[0], [op.params["axis"]])):
        yield Split((source,) * len(op.inputs), (axis,))


def _dot(op: Signature) -> Iterator[Split]:
    summed, batch = op.params["dimension_numbers"]
    left, right = (_others(op.inputs[side], summed[side], batch[side]) for side in (0, 1))
    pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    yield from (Split(pair, (axis,)) for axis, pair in enumerate(pairs))
    yield from (Split(pair, ("sum",)) for pair in zip(*summed, strict=True))


def _convolution(op: Signature) -> Iterator[Split]:
    image, kernel, result = op.params["dimension_numbers"]
    if op.params["batch_group_count"] == 1:
        yield Split((image[0], None), (result[0],))
    if op.params["feature_group_count"] == 1:  # a kernel's gradient has the rows as its channels
        yield Split((image[1], kernel[1]), ("sum",))


def _triangular_solve(op: Signature) -> Iterator[Split]:
    yield from _leading(2)(op)
    free = len(op.inputs[1]) - (1 if op.params["left_side"] else 2)
    yield Split((None, free), (free,))


class _Link(NamedTuple):
    """Axes that go together in a gather or a scatter: of the table, the indices and the items."""

    table: int | None
    indices: int | None
    items: int
    counter: int | None = None


def _links(op: Signature, items: Shape) -> Iterator[_Link]:
    window, collapsed, indexed, table_batch, index_batch = op.params["dimension_numbers"]
    table, indices = op.inputs[:2]
    for source, axis in zip(_others(table, collapsed, table_batch), window, strict=True):
        if source not in indexed and table[source] == items[axis]:
            yield _Link(source, None, axis)
    for source, axis in enumerate(_others(items, window)):
        paired = dict(zip(index_batch, table_batch, strict=True)).get(source)
        for column, along in enumerate(indexed if paired is None else ()):
            counts = source in (op.counters.get(column), op.counters.get(None))
            if counts and along in collapsed and table[along] == indices[source]:
                yield _Link(along, source, axis, column)
        yield _Link(paired, source, axis)


def _gather(op: Signature) -> Iterator[Split]:
    for link in _links(op, op.outputs[0]):
        yield Split((link.table, link.indices), (link.items,), link.counter)


def _scatter(sums: bool) -> Rule:
    def rule(op: Signature) -> Iterator[Split]:
        for link in _links(op, op.inputs[2]):
            table = "sum" if link.table is None else link.table
            if sums or link.table is not None:
                yield Split((table, link.indices, link.items), (table,), link.counter)

    return rule


ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow iota is_finite le le_to lgamma log log1p log2 log2p1
    logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma
    population_count pow random_fold_in real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stop_gradient sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905
_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        " ".join(ELEMENTWISE): _elementwise,
        "cumlogsumexp cummax cummin cumprod cumsum split top_k": _all_but("axis"),
        "concatenate sort": _all_but("dimension"),
        "rev": _all_but("dimensions"),
        "slice dynamic_slice dynamic_update_slice tile": _uncut,
        "random_bits random_seed random_split random_unwrap": _leading(0),
        "random_wrap": _leading(1),
        "cholesky eigh lu qr svd": _leading(2),
        "fft": lambda op: _leading(len(op.params["fft_lengths"]))(op),
        "reduce_window_max reduce_window_min reduce_window_sum": _window,
        "select_and_gather_add select_and_scatter_add": _window,
        "pad": _pad,
        "broadcast_in_dim": _broadcast,
        "transpose": _transpose,
        "reshape": _reshape,
        "squeeze": _dropping("dimensions"),
        "unstack": _dropping("axis"),
        "argmax argmin": _dropping("axes"),
        "stack": _stack,
        "dot_general": _dot,
        "conv_general_dilated": _convolution,
        "triangular_solve": _triangular_solve,
        "gather": _gather,
        "scatter-add": _scatter(sums=True),
        "scatter scatter-max scatter-min scatter-mul": _scatter(sums=False),
    }.items()
    for name in names.split()
} | {f"reduce_{how}": _dropping("axes", how) for how in ("sum", "prod", "max", "min", "and", "or")}

# A scan adds up a gradient as it goes, so parts of a sum must get through what is linear.
_LINEAR = """
    add add_any broadcast_in_dim concatenate neg pad reduce_sum reshape rev slice squeeze stack sub
    transpose
"""


def splits(name: str, op: Signature, rows: int) -> Iterator[Split]:
    """Those along axes that hold the same number of entries for each of so many rows."""
    for *sides, counter in _RULES[name](op) if name in _RULES else ():
        inputs, outputs = (
            tuple(int(f) if isinstance(f, np.integer) else f for f in side) for side in sides
        )
        split = Split(inputs, outputs, counter)
        pairs = zip((*split.inputs, *split.outputs), (*op.inputs, *op.outputs), strict=True)
        if all(shape[form] % rows == 0 for form, shape in pairs if isinstance(form, int)):
            yield split
    if name in _LINEAR.split():
        yield Split(("sum",) * len(op.inputs), ("sum",))


_SIZES = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
}


def resized(name: str, params: Mapping[str, Any], split: Split, extent: int) -> Mapping[str, Any]:
    """The parameters for a block whose result has this extent along its axis."""
    key, axis = _SIZES.get(name), split.outputs[0]
    if name == "gather" and split.inputs[1] is None:
        key, axis = "slice_sizes", split.inputs[0]
    if key is None:
        return params
    return {**params, key: tuple(extent if a == axis else n for a, n in enumerate(params[key]))}
