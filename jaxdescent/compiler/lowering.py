"""Turns a tensor program into loops: one nest for each operation, for the passes to improve."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxdescent.compiler import indexing
from jaxdescent.compiler.elementwise import ELEMENTWISE, FUNCTIONS, convert, operation_on
from jaxdescent.compiler.expressions import (
    TRUE,
    ZERO,
    Expr,
    apply,
    constant,
    identity_of,
    is_float,
    reduce,
    variable,
)
from jaxdescent.compiler.graph import Node, Region
from jaxdescent.compiler.indexing import Value
from jaxdescent.compiler.loops import Block, Buffer, Index, Loop, Nest, Routine, Store, fill
from jaxdescent.core.errors import UnsupportedError


def _buffer(node: Node, **details: object) -> Buffer:
    return Buffer(tuple(n for n in node.shape if n != 1), node.dtype, **details)  # type: ignore[arg-type]


def _squeezed(index: Index, shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(i for i, extent in zip(index, shape, strict=True) if extent != 1)


def _reader(buffer: Buffer, shape: Sequence[int]) -> Value:
    if not buffer.size:
        return lambda _: constant(0, buffer.dtype)
    return lambda index: buffer.load(_squeezed(index, shape))


def _point(buffer: Buffer, shape: Sequence[int]) -> Index:
    """The buffer's loop variables, as an index into a tensor of this shape."""
    axes = iter(buffer.axes)
    return [ZERO if extent == 1 else next(axes) for extent in shape]


def _with_axes(index: Index, placed: dict[int, Expr]) -> Index:
    """An index with `placed` on its axes, and `index` on all the others."""
    rest = iter(index)
    return [placed[a] if a in placed else next(rest) for a in range(len(index) + len(placed))]


def _reduced_axes(node: Node) -> dict[int, Expr]:
    return {a: variable(node.operands[0].shape[a]) for a in sorted(node.attributes["dimensions"])}


def _reduction(node: Node, variables: Sequence[Expr], body: Expr, start: Expr) -> Expr:
    combiner = operation_on(node.attributes["combiner"], node.dtype)
    if combiner == "set":
        raise UnsupportedError(f"{node.op} with a custom combiner")
    total = reduce(combiner, variables, body)
    return total if start is identity_of(combiner, node.dtype) else apply(combiner, start, total)


def _reduce(node: Node, index: Index, x: Value, start: Value) -> Expr:
    axes = _reduced_axes(node)
    return _reduction(node, list(axes.values()), x(_with_axes(index, axes)), start(()))


def _reduce_window(node: Node, index: Index, x: Value, start: Value) -> Expr:
    a, ones = node.attributes, (1,) * len(index)
    low, high = a["padding"].T.tolist() if "padding" in a else [(0,) * len(index)] * 2
    gaps = [dilation - 1 for dilation in a.get("base_dilations", ones)]
    source = indexing.padded(x, node.operands[0].shape, start(()), low, high, gaps)
    window = [variable(extent) for extent in a["window_dimensions"]]
    steps = zip(
        index, a.get("window_strides", ones), window, a.get("window_dilations", ones), strict=True
    )
    return _reduction(node, window, source([i * s + k * d for i, s, k, d in steps]), start(()))


def _position(node: Node, index: Index, x: Value, extreme: Value) -> Expr:
    """Where the extreme value first occurs. If it is NaN, so does the first NaN."""
    axes = _reduced_axes(node)
    (place,), value = axes.values(), x(_with_axes(index, axes))
    found = value.apply("EQ", extreme(index)) | value.apply("NE", value)
    return reduce("minimum", [place], found.where(place.to(node.dtype), np.iinfo(node.dtype).max))


def _dot(node: Node, index: Index, *sides: Value) -> Expr:
    a, factors = node.attributes, []
    depth = [variable(node.operands[0].shape[axis]) for axis in a["lhs_contracting_dimensions"]]
    batch = len(a["lhs_batching_dimensions"])
    free = list(index[batch:])
    for name, side, operand in zip(("lhs", "rhs"), sides, node.operands, strict=True):
        placed = dict(zip(a[f"{name}_batching_dimensions"], index, strict=False))
        placed |= zip(a[f"{name}_contracting_dimensions"], depth, strict=True)
        own = [free.pop(0) for _ in range(len(operand.shape) - len(placed))]
        factors.append(convert(side(_with_axes(own, placed)), node.dtype))
    return reduce(operation_on("add", node.dtype), depth, ELEMENTWISE["multiply"](*factors))


def _case(node: Node, index: Index, which: Value, *branches: Value) -> Expr:
    result = branches[-1](index)
    for number, branch in enumerate(branches[:-1]):
        result = which(()).apply("EQ", number).where(branch(index), result)
    return result


_COMPUTED: dict[str, Callable[..., Expr]] = indexing.SELECTIONS | {
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "position": _position,
    "dot_general": _dot,
    "case": _case,
}


def _elementwise(node: Node, index: Index, *operands: Value) -> Expr:
    pairs = zip(operands, node.operands, strict=True)
    args = [value(index if operand.shape else ()) for value, operand in pairs]
    if node.op == "compare":
        return apply(node.attributes["direction"], *args)
    if node.op == "convert":
        return convert(args[0], node.dtype)
    if node.op == "bitcast_convert" and node.shape == node.operands[0].shape:
        return args[0].bits_as(node.dtype)
    if node.op not in ELEMENTWISE or (node.op in FUNCTIONS and not is_float(node.dtype)):
        raise UnsupportedError(f"{node.op} (on {node.operands[0].dtype})" if args else node.op)
    return ELEMENTWISE[node.op](*args)


class _Lowering:
    def __init__(self) -> None:
        self.values: dict[Node, Value] = {}
        self.constants: list[Buffer] = []
        self.block: Block = []

    def write(self, buffer: Buffer, node: Node, value: Value) -> Value:
        if buffer.size:
            self.block.append(fill(buffer, value(_point(buffer, node.shape))))
        return _reader(buffer, node.shape)

    def stored(self, node: Node, value: Value) -> Value:
        return self.write(_buffer(node), node, value)

    def region(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self.values.update(zip(region.arguments, arguments, strict=True))
        for node in region.nodes:
            operands = [self.values[operand] for operand in node.operands]
            if node.op == "while":
                self._while(node, operands)
            elif math.prod(node.shape):
                self.values[node] = self._value(node, operands)
            else:
                self.values[node] = _reader(_buffer(node), node.shape)
        return [self.values[result] for result in region.results]

    def _value(self, node: Node, operands: list[Value]) -> Value:
        if node.op in indexing.VIEWS:
            return lambda index: indexing.VIEWS[node.op](node, index, *operands)
        if node.op == "constant":
            return self._constant(node)
        if node.op in ("dynamic_update_slice", "scatter"):
            return self._update(node, *operands)
        if node.op == "concatenate" and len(operands) > 8:
            return self._joined(node, operands)
        if node.op == "convolution":
            return self._convolution(node, *operands)
        if node.op == "divide" and is_float(node.dtype) and (product := self._by_reciprocal(node)):
            return product
        build = _COMPUTED.get(node.op, _elementwise)
        if (
            not node.shape
            and (scalar := build(node, (), *operands)).depth < 3
            and not scalar.buffers
        ):
            return lambda _: scalar  # a constant, or nearly
        return self.stored(node, lambda index: build(node, index, *operands))

    def _constant(self, node: Node) -> Value:
        contents = node.attributes["value"]
        if not any(contents.strides) or contents.size == 1:
            only = constant(contents.flat[0], node.dtype)
            return lambda _: only
        self.constants.append(
            _buffer(node, role="constant", contents=np.ascontiguousarray(contents))
        )
        return _reader(self.constants[-1], node.shape)

    def _by_reciprocal(self, node: Node) -> Value | None:
        """Division is slow: where many elements share a divisor, it is inverted once."""
        top, spread = node.operands
        if spread.op != "broadcast_in_dim":
            return None
        source = spread.operands[0]
        divisor = self.values[source]
        if math.prod(node.shape) < 4 * math.prod(source.shape) or source.op == "constant":
            return None
        # The reciprocal of a huge divisor would flush to 0, so both sides are scaled down first.
        scale = self.stored(
            source, lambda i: (abs(divisor(i)) > 2.0**64).where(2.0**-32, constant(1, node.dtype))
        )
        inverse = self.stored(source, lambda i: constant(1, node.dtype) / (divisor(i) * scale(i)))

        def product(index: Index) -> Expr:
            first, second = (indexing.VIEWS[spread.op](spread, index, v) for v in (scale, inverse))
            return self.values[top](index) * first * second

        return self.stored(node, product)

    def _joined(self, node: Node, parts: list[Value]) -> Value:
        """Each part is copied to its place. Choosing among so many for each element is slow."""
        buffer, axis, start = _buffer(node), node.attributes["dimension"], 0
        for operand, part in zip(node.operands, parts, strict=True):
            point = [variable(extent) for extent in operand.shape]
            target = [i + start if a == axis else i for a, i in enumerate(point)]
            store = Store(buffer, _squeezed(target, node.shape), part(point))
            if operand.shape[axis]:
                self.block.append(Nest(_squeezed(point, operand.shape), (store,)))
            start += operand.shape[axis]
        return _reader(buffer, node.shape)

    def _update(self, node: Node, base: Value, *rest: Value) -> Value:
        buffer = _buffer(node)
        result = self.write(buffer, node, base)
        colliding: set[Expr] = set()
        if node.op == "scatter":
            point, target, inside, colliding = indexing.scatter_points(node, rest[0])
            combiner = operation_on(node.attributes["combiner"], node.dtype)
            store = Store(buffer, _squeezed(target, node.shape), rest[1](point), combiner, inside)
        else:
            part = node.operands[1].shape
            point = [variable(extent) for extent in part]
            target = indexing.shifted(point, rest[1:], part, node.shape)
            store = Store(buffer, _squeezed(target, node.shape), rest[0](point))
        axes = sorted((v for v in point if v is not ZERO), key=colliding.__contains__)
        if all(axis.extent for axis in axes):
            self.block.append(Nest(tuple(axes), (store,), len(colliding)))
        return result

    def _convolution(self, node: Node, image: Value, kernel: Value) -> Value:
        a, (source, weights) = node.attributes, node.operands
        if any(a.get("window_reversal", ())):
            raise UnsupportedError("convolution with a reversed window")
        spatial, ones = a["input_spatial_dimensions"], (1,) * len(source.shape)
        paddings = np.zeros((3, len(source.shape)), int)
        if "padding" in a:
            paddings[:2, spatial] = a["padding"].T
        paddings[2, spatial] = np.array(a.get("lhs_dilation", ones)[: len(spatial)]) - 1
        if paddings.any():  # padded once, so that the inner loop has no tests
            shape = (
                source.shape + paddings[:2].sum(axis=0) + (np.array(source.shape) - 1) * paddings[2]
            )
            wide = indexing.padded(
                image, source.shape, constant(0, source.dtype), *paddings.tolist()
            )
            image = self.stored(Node("pad", tuple(shape.tolist()), source.dtype), wide)

        def at(index: Index) -> Expr:
            window = [variable(weights.shape[axis]) for axis in a["kernel_spatial_dimensions"]]
            channel = variable(weights.shape[a["kernel_input_feature_dimension"]])
            here = {a["input_batch_dimension"]: index[a["output_batch_dimension"]]}
            here[a["input_feature_dimension"]] = channel
            # Each group of the result's features reads its own part of the channels or the batch.
            feature = a["output_feature_dimension"]
            for kind in ("feature", "batch"):
                if (groups := a[f"{kind}_group_count"]) > 1:
                    axis = a[f"input_{kind}_dimension"]
                    group = index[feature] / (node.shape[feature] // groups)
                    here[axis] = group * (source.shape[axis] // groups) + here[axis]
            for n, axis in enumerate(spatial):
                stride, dilation = (
                    a.get(name, ones)[n] for name in ("window_strides", "rhs_dilation")
                )
                here[axis] = (
                    index[a["output_spatial_dimensions"][n]] * stride + window[n] * dilation
                )
            tap = dict(zip(a["kernel_spatial_dimensions"], window, strict=True))
            tap[a["kernel_input_feature_dimension"]] = channel
            tap[a["kernel_output_feature_dimension"]] = index[a["output_feature_dimension"]]
            term = image(_with_axes((), here)).to(node.dtype) * kernel(_with_axes((), tap)).to(
                node.dtype
            )
            return reduce(
                "add", sorted([*window, channel], key=lambda v: v is not ZERO and v.extent), term
            )

        return self.stored(node, at)

    def _while(self, node: Node, starts: list[Value]) -> None:
        test, body, ends = (node.attributes[name] for name in ("test", "body", "ends"))
        is_reached = TRUE
        for which, number in node.attributes["branches"]:
            is_reached &= self.values[which](()).apply("EQ", number)
        shapes, carries = [*ends, node], [*map(_buffer, ends), _buffer(node)]

        def carry(values: list[Value]) -> list[Value]:
            # All are read before any is written, since one may be made from another.
            (is_due,) = self.region(test, values)
            values = [*values, lambda index: is_due(index) & is_reached]
            held = list(map(self.stored, shapes, values))
            return list(map(self.write, carries, shapes, held))[:-1]

        current = carry(starts)
        outer, self.block = self.block, []
        carry(self.region(body, current))
        self.block, inner = outer, self.block
        self.block.append(Loop(carries[-1], inner))
        self.values.update(zip(ends, current, strict=True))


def lower(program: Region, lane_inputs: int) -> Routine:
    """The first `lane_inputs` arguments and all the results have a value for each lane."""
    lowering = _Lowering()
    arguments = list(enumerate(program.arguments))
    inputs = [_buffer(node, role="input", varying=n < lane_inputs) for n, node in arguments]
    results = lowering.region(program, [_reader(inputs[n], node.shape) for n, node in arguments])
    outputs = [_buffer(node, role="output", varying=True) for node in program.results]
    for output, node, value in zip(outputs, program.results, results, strict=True):
        lowering.write(output, node, value)
    return Routine(inputs, lowering.constants, outputs, lowering.block)
