"""Writes a routine of one lane as LLVM IR, with the vectors that `vectors.py` has laid out."""

import math

import numpy as np

from jaxdescent.compiler.emitter import flat_index
from jaxdescent.compiler.expressions import INDEX, TRUE, ZERO, Expr, make, substitution
from jaxdescent.compiler.llvm import AcrossLanes, Value, stored_dtype
from jaxdescent.compiler.loops import Buffer, Nest, Routine, Store
from jaxdescent.compiler.vectors import moving_axis, vector_of


class InsideALane(AcrossLanes):
    def __init__(self, routine: Routine, width: int):
        self.vector, self.wide = vector_of(width), set[Buffer]()  # the totals that are vectors
        self._at_its_start = substitution({self.vector: ZERO})
        super().__init__(routine, width)
        self.arena_bytes += 8 * width  # a load may run over the end of its buffer

    def _is_vector(self, buffer: Buffer) -> bool:
        return buffer in self.wide

    def _extents(self, buffer: Buffer) -> tuple[list[int], list[int]]:
        if buffer.role != "scratch" or not buffer.shape:
            return super()._extents(buffer)
        minor, extents = buffer.minor_axis, list(buffer.shape)
        extents[minor] += -extents[minor] % self.width
        return [*(axis for axis in range(len(extents)) if axis != minor), minor], extents

    def begin_nest(self, nest: Nest) -> None:
        super().begin_nest(nest)
        places = ", ".join(f"i64 {place}" for place in range(self.width))
        self.known[self.vector] = Value(f"<{places}>", INDEX, True)

    def accumulator(self, reduction: Expr, start: Expr) -> Expr:
        total = Buffer((), reduction.dtype)
        self.wide.update([total] if self.vector in reduction.free else [])
        self.assign(total.load(()), start)
        return total.load(())

    def _first(self, buffer: Buffer, index: tuple[Expr, ...]) -> str:
        """The address of a vector's first element."""
        offset = self._offset(buffer, tuple(map(self._at_its_start, index)))
        kind = self.type(stored_dtype(buffer), False)
        return self.emit(
            f"getelementptr {kind}, ptr {self._pointer(buffer)}, {self.typed(offset)}"
        ).name

    def _masked(self, name: str, dtype: str, pointer: str, mask: Expr, other: str) -> str:
        """A call of llvm.masked.load, gather or store. `other` is the value, for a store."""
        kind, flags = self.type(dtype, True), self.typed(self.spread(self.value(mask)))
        size = np.dtype(dtype).itemsize
        suffix = f"v{self.width}{np.dtype(dtype).kind.replace('u', 'i')}{8 * size}."
        suffix += f"v{self.width}p0" if name == "gather" else "p0"
        operands = [pointer, f"i32 {size}", flags]
        operands.insert(0 if name == "store" else 3, f"{kind} {other}")
        head = f"{'void' if name == 'store' else kind} @llvm.masked.{name}.{suffix}"
        kinds = [
            text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in operands
        ]
        self.declarations[f"declare {head}({', '.join(kinds)})"] = None
        return f"call {head}({', '.join(operands)})"

    def _load_vector(self, buffer: Buffer, args: tuple[Expr, ...]) -> Value:
        index, (mask,) = args[: len(buffer.shape)], args[len(buffer.shape) :] or [TRUE]
        dtype = stored_dtype(buffer)
        if moving_axis(index, self.vector) != buffer.minor_axis:
            offsets = self.typed(self.spread(self.value(flat_index(index, self._strides(buffer)))))
            places = self.emit(
                f"getelementptr {self.type(dtype, False)}, ptr {self._pointer(buffer)}, {offsets}"
            )
            text = self._masked(
                "gather", dtype, f"<{self.width} x ptr> {places.name}", TRUE, "poison"
            )
        elif mask is TRUE:
            text = f"load {self.type(dtype, True)}, ptr {self._first(buffer, index)}, align 1"
        else:
            text = self._masked(
                "load", dtype, f"ptr {self._first(buffer, index)}", mask, "zeroinitializer"
            )
        return self._as_held(buffer, self.emit(text, dtype, True))

    def store_all(self, stores: tuple[Store, ...]) -> None:
        if not any(self.vector in i.free for i in stores[0].at):
            return super().store_all(stores)
        values = [
            self.value(
                s.value if s.combiner == "set" else s.buffer.load(s.at).apply(s.combiner, s.value)
            )
            for s in stores
        ]
        for store, value in zip(stores, values, strict=True):
            value = self.spread(self._as_stored(store.buffer, value))
            pointer = f"ptr {self._first(store.buffer, store.at)}"
            if store.when is TRUE:
                self.lines.append(f"store {self.typed(value)}, {pointer}, align 1")
            else:
                self.lines.append(
                    self._masked("store", value.dtype, pointer, store.when, value.name)
                )

    def _across(self, parts: Expr, combiner: str, width: int) -> Value:
        for level in reversed(range(int(math.log2(width)))):
            order = tuple(place ^ (1 << level) for place in range(width))
            parts = parts.apply(combiner, make("shuffle", parts.dtype, (parts, parts), order))
        return self.lane(self.value(parts), 0)

    def operation(self, expr: Expr) -> Value:
        if expr.op == "load" and any(self.vector in i.free for i in expr.args):
            return self._load_vector(expr.attribute, expr.args)
        if expr.op == "across":
            return self._across(expr.args[0], *expr.attribute)
        if expr.op != "shuffle":
            return super().operation(expr)
        operands = ", ".join(self.typed(self.spread(self.value(arg))) for arg in expr.args)
        order = ", ".join(f"i32 {place}" for place in expr.attribute)
        return self.emit(
            f"shufflevector {operands}, <{self.width} x i32> <{order}>", expr.dtype, True
        )
