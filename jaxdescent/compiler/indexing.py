"""Operations that move elements about. Every index that depends on data is clamped here."""

import math
from collections.abc import Callable, Sequence

from jaxdescent.compiler.expressions import INDEX, TRUE, ZERO, Expr, constant, variable
from jaxdescent.compiler.graph import Node
from jaxdescent.compiler.loops import Index

# A tensor, as the expression for its element at any index.
Value = Callable[[Index], Expr]


def _clamped(position: Expr, highest: int) -> Expr:
    if not highest:
        return ZERO
    if position.dtype == "uint64":
        position = position.apply("minimum", highest)
    return position.to(INDEX).clip(0, highest)


def _reshape(node: Node, index: Index, x: Value) -> Expr:
    source, result = node.operands[0].shape, list[Expr]()
    ours = [(i, n) for i, n in zip(index, node.shape, strict=True) if n != 1]
    flat, span = ZERO, 1  # over the axes taken from `ours` and not yet given out
    for extent in source:
        while span % extent:
            position, size = ours.pop(0)
            flat, span = flat * size + position, span * size
        span //= extent
        result.append(ZERO if extent == 1 else flat / span)
        if extent != 1:
            flat = ZERO if span == 1 else flat % span
    return x(result)


def _broadcast(node: Node, index: Index, x: Value) -> Expr:
    axes = zip(node.attributes["broadcast_dimensions"], node.operands[0].shape, strict=True)
    return x([ZERO if extent == 1 else index[axis] for axis, extent in axes])


def _transpose(node: Node, index: Index, x: Value) -> Expr:
    order = node.attributes["permutation"]
    return x([index[order.index(axis)] for axis in range(len(order))])


def _slice(node: Node, index: Index, x: Value) -> Expr:
    steps = zip(index, node.attributes["strides"], node.attributes["start_indices"], strict=True)
    return x([i * stride + start for i, stride, start in steps])


def _reverse(node: Node, index: Index, x: Value) -> Expr:
    flipped = node.attributes["dimensions"]
    return x([constant(node.shape[a] - 1) - i if a in flipped else i for a, i in enumerate(index)])


def shifted(
    index: Index, starts: Sequence[Value], part: Sequence[int], whole: Sequence[int]
) -> Index:
    """An index into a part, as an index into the whole."""
    axes = zip(index, starts, part, whole, strict=True)
    return [i + _clamped(start(()), size - extent) for i, start, extent, size in axes]


def _dynamic_slice(node: Node, index: Index, x: Value, *starts: Value) -> Expr:
    return x(shifted(index, starts, node.shape, node.operands[0].shape))


# These cost nothing but index arithmetic, so they never get a buffer of their own.
VIEWS: dict[str, Callable[..., Expr]] = {
    "alias": lambda node, index, x: x(index),
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "reverse": _reverse,
    "dynamic_slice": _dynamic_slice,
    "iota": lambda node, index: index[node.attributes["iota_dimension"]].to(node.dtype),
}


def _concatenate(node: Node, index: Index, *parts: Value) -> Expr:
    axis, start, result = node.attributes["dimension"], 0, None
    for operand, part in zip(node.operands, parts, strict=True):
        if length := operand.shape[axis]:
            place = _clamped(index[axis] - start, length - 1)
            value = part([*index[:axis], place, *index[axis + 1 :]])
            result = value if result is None else (index[axis] < start).where(result, value)
            start += length
    assert result is not None
    return result


def padded(x: Value, shape: Sequence[int], filler: Expr, *paddings: Sequence[int]) -> Value:
    """`paddings` are the low, high and interior padding of each axis."""

    def at(index: Index) -> Expr:
        inside, source = TRUE, []
        for i, extent, low, high, interior in zip(index, shape, *paddings, strict=True):
            place, last = i - low, (extent - 1) * (interior + 1)
            if low > 0:
                inside = inside & (place > -1)
            if high > 0:
                inside = inside & (place < last + 1)
            if interior:
                inside = inside & (place % (interior + 1)).apply("EQ", 0)
            source.append(
                (_clamped(place, last) if low > 0 or high > 0 else place) / (interior + 1)
            )
        return inside.where(x(source), filler) if math.prod(shape) else filler

    return at


def _pad(node: Node, index: Index, x: Value, filler: Value) -> Expr:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    return padded(x, node.operands[0].shape, filler(()), *(node.attributes[n] for n in names))(
        index
    )


def _starts(node: Node, batch: Index, indices: Value, targets: Sequence[int]) -> dict[int, Expr]:
    """The start that the indices give, unclamped, on each of the operand's axes in `targets`."""
    axis = node.attributes["index_vector_dim"]
    if axis == len(node.operands[1].shape):
        return {targets[0]: indices(batch)}
    return {t: indices([*batch[:axis], constant(n), *batch[axis:]]) for n, t in enumerate(targets)}


def _paired(node: Node, ours: Sequence[int], theirs: Sequence[int]) -> dict[int, int]:
    """For each batching axis of the operand, its place among the indices' batch axes."""
    vector = node.attributes["index_vector_dim"]
    return {a: b - (b > vector) for a, b in zip(ours, theirs, strict=True)}


def _gather(node: Node, index: Index, x: Value, indices: Value) -> Expr:
    a, shape = node.attributes, node.operands[0].shape
    batch = [i for axis, i in enumerate(index) if axis not in a["offset_dims"]]
    offsets = iter(index[axis] for axis in a["offset_dims"])
    starts = _starts(node, batch, indices, a["start_index_map"])
    paired = _paired(node, a["operand_batching_dims"], a["start_indices_batching_dims"])
    source = []
    for axis, extent in enumerate(shape):
        start = _clamped(starts.get(axis, ZERO), extent - a["slice_sizes"][axis])
        if axis in paired:
            source.append(batch[paired[axis]])
        else:
            source.append(start if axis in a["collapsed_slice_dims"] else start + next(offsets))
    return x(source)


SELECTIONS: dict[str, Callable[..., Expr]] = {
    "concatenate": _concatenate,
    "pad": _pad,
    "gather": _gather,
}


def scatter_points(node: Node, indices: Value) -> tuple[Index, Index, Expr, set[Expr]]:
    """A point of the updates, where it goes, whether it is in bounds, and the variables along
    which two updates may land on one element.
    """
    a, sizes = node.attributes, node.operands[2].shape
    point = [variable(extent) for extent in sizes]
    batch = [i for axis, i in enumerate(point) if axis not in a["update_window_dims"]]
    window = iter((point[axis], sizes[axis]) for axis in a["update_window_dims"])
    starts = _starts(node, batch, indices, a["scattered_dims_to_operand_dims"])
    paired = _paired(node, a["input_batching_dims"], a["scatter_indices_batching_dims"])
    colliding = set(batch) - {batch[place] for place in paired.values()}
    target, inside = [], TRUE
    for axis, extent in enumerate(node.shape):
        if axis in paired:
            target.append(batch[paired[axis]])
            continue
        offset, size = (ZERO, 1) if axis in a["inserted_window_dims"] else next(window)
        if axis in starts:
            start = _clamped(starts[axis], extent - size)
            inside = inside & start.apply("EQ", starts[axis].to(INDEX))
            colliding.add(offset)
            offset = start + offset
        target.append(offset)
    return point, target, inside, colliding - {ZERO}
