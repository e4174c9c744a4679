"""Writes a routine as LLVM IR in which each varying scalar is a vector across a pack of lanes."""

import functools
import math
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxdescent.compiler.blocking import interleaved
from jaxdescent.compiler.elementwise import FUNCTIONS
from jaxdescent.compiler.emitter import Emitter, flat_index, simplified
from jaxdescent.compiler.expressions import COMPARISONS, TRUE, Expr, is_float, make, rewriter, walk
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Routine, Store, is_varying, nests
from jaxdescent.compiler.reuse import allocate
from jaxdescent.compiler.vector_math import EXPANSIONS, expand
from jaxdescent.core.errors import UnevenLoopError

ALIGNMENT = 64
# A nest with so many turns is worth a call. Among many nests, any loop is.
TURNS_APART, MANY_NESTS = 32, 100
# For floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd contract", "add", "add"),
    "subtract": ("fsub contract", "sub", "sub"),
    "multiply": ("fmul contract", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "shift_left": ("", "shl", "shl"),
    "shift_right_logical": ("", "lshr", "lshr"),
    "shift_right_arithmetic": ("", "ashr", "ashr"),
    "EQ": ("fcmp oeq", "icmp eq", "icmp eq"),
    "NE": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
    **{c.upper(): (f"fcmp o{c}", f"icmp s{c}", f"icmp u{c}") for c in ("lt", "le", "gt", "ge")},
}
_INTRINSICS = {"abs": "fabs"} | {
    op: name
    for op, name in FUNCTIONS.items()
    if name in ("sqrt", "floor", "ceil", "rint", "round", "fma")
}
# Denormals are slow, and XLA flushes them too. The caller's mode is put back on the way out.
_FLUSHING = {
    "x86_64": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        """%saved = alloca i32
        %wanted = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %saved)
        %mode = load i32, ptr %saved
        %flushing = or i32 %mode, 32832
        store i32 %flushing, ptr %wanted
        call void @llvm.x86.sse.ldmxcsr(ptr %wanted)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    ),
    "aarch64": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        """%mode = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %mode, 16777216
        call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}
ARCHITECTURES = tuple(_FLUSHING)


def _bits(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize


@functools.cache
def _scalar_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, f"i{_bits(dtype)}")


def stored_dtype(buffer: Buffer) -> str:
    if buffer.dtype != "bool":
        return buffer.dtype
    return "int32" if buffer.role == "scratch" else "uint8"  # a mask as wide as a float is fastest


def _conversion(source: str, target: str) -> str:
    signed, grows = source.startswith("int"), _bits(target) - _bits(source)
    if is_float(source) and is_float(target):
        return "fpext" if grows > 0 else "fptrunc"
    if is_float(source):
        return "fptosi" if target.startswith("int") else "fptoui"
    if is_float(target):
        return "sitofp" if signed else "uitofp"
    return "bitcast" if not grows else "trunc" if grows < 0 else "sext" if signed else "zext"


def _literal(expr: Expr) -> str:
    if is_float(expr.dtype):
        return f"0x{struct.pack('>d', expr.attribute).hex()}"
    return str(expr.attribute).lower()


def _turns(nest: Nest) -> int:
    """Of its innermost loop."""
    depths = (math.prod(v.extent for v in r.attribute[1]) for r in nest.reductions)
    return math.prod(axis.extent for axis in nest.axes) * max(depths, default=1)


class Value(NamedTuple):
    name: str
    dtype: str
    is_vector: bool


class AcrossLanes(Emitter[Value]):
    def __init__(self, routine: Routine, width: int):
        super().__init__()
        self.width, self.routine = width, routine
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.functions: dict[str, str] = {}  # the name of each, by its text
        self._turns_apart = 2 if len(list(nests(routine.body))) > MANY_NESTS else TURNS_APART
        self.pointers = {buffer: f"%p{n}" for n, buffer in enumerate(routine.parameters)}
        self.offsets, self.arena_bytes = allocate(
            routine.body, self._scratch_bytes, self.ends_phase
        )

    def ends_phase(self, statement: object) -> bool:
        return True

    def has_only_its_own_memory(self) -> bool:
        return True

    def _element_bytes(self, buffer: Buffer) -> int:
        return np.dtype(stored_dtype(buffer)).itemsize * (
            self.width if self._is_vector(buffer) else 1
        )

    def _extents(self, buffer: Buffer) -> tuple[list[int], list[int]]:
        """Its axes from the outermost in, and the room that each takes."""
        return list(range(len(buffer.shape))), list(buffer.shape)

    def _strides(self, buffer: Buffer) -> list[int]:
        (order, extents), element = self._extents(buffer), self._element_bytes(buffer)
        strides, stride = [0] * len(order), 1
        for axis in reversed(order):
            strides[axis], stride = stride, stride * extents[axis]
            # Rows a power of two apart would all fall into the same few sets of the cache.
            if buffer.role == "scratch" and stride * element % 512 == 0:
                stride += max(1, 64 // element)
        return strides

    def _scratch_bytes(self, buffer: Buffer) -> int:
        if not buffer.shape:
            return 0  # lives in a register
        (outermost, *_), extents = self._extents(buffer)
        size = self._strides(buffer)[outermost] * extents[outermost] * self._element_bytes(buffer)
        return -(-size // ALIGNMENT) * ALIGNMENT

    def type(self, dtype: str, is_vector: bool) -> str:
        return f"<{self.width} x {_scalar_type(dtype)}>" if is_vector else _scalar_type(dtype)

    def typed(self, value: Value) -> str:
        return f"{self.type(value.dtype, value.is_vector)} {value.name}"

    def emit(self, instruction: str, dtype: str = "", is_vector: bool = False) -> Value:
        name = f"%v{self.fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return Value(name, dtype, is_vector)

    def spread(self, value: Value, is_vector: bool = True) -> Value:
        if value.is_vector or not is_vector:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({self.typed(value)})", value.dtype, True)
        kind = self.type(value.dtype, True)
        first = self.emit(f"insertelement {kind} poison, {self.typed(value)}, i32 0").name
        mask = f"<{self.width} x i32> zeroinitializer"
        return self.emit(f"shufflevector {kind} {first}, {kind} poison, {mask}", value.dtype, True)

    def lane(self, value: Value, lane: int) -> Value:
        if not value.is_vector:
            return value
        return self.emit(f"extractelement {self.typed(value)}, i32 {lane}", value.dtype)

    def by_lane(self, compute: Callable[[int], Value]) -> Value:
        result = "poison"
        for lane in range(self.width):
            part = compute(lane)
            kind = self.type(part.dtype, True)
            result = self.emit(
                f"insertelement {kind} {result}, {self.typed(part)}, i32 {lane}"
            ).name
        return Value(result, part.dtype, True)

    def call(self, function: str, *args: Value, returns: str | None = None) -> Value:
        dtype, is_vector = returns or args[0].dtype, args[0].is_vector and not returns
        kind, kinds = self.type(dtype, is_vector), [self.type(a.dtype, a.is_vector) for a in args]
        self.declarations[f"declare {kind} @{function}({', '.join(kinds)})"] = None
        return self.emit(
            f"call {kind} @{function}({', '.join(map(self.typed, args))})", dtype, is_vector
        )

    def c_library(self, name: str, *args: Value) -> Value:
        name += "f" * (args[0].dtype == "float32")
        if not any(arg.is_vector for arg in args):
            return self.call(name, *args)
        return self.by_lane(lambda n: self.call(name, *(self.lane(arg, n) for arg in args)))

    def convert(self, value: Value, dtype: str, how: str | None = None) -> Value:
        if dtype == value.dtype:
            return value
        how, target = how or _conversion(value.dtype, dtype), self.type(dtype, value.is_vector)
        return self.emit(f"{how} {self.typed(value)} to {target}", dtype, value.is_vector)

    def _is_vector(self, buffer: Buffer) -> bool:
        return buffer.varying

    def _pointer(self, buffer: Buffer) -> str:
        if buffer not in self.pointers:
            self.pointers[buffer] = name = f"%b{self.fresh()}"
            if buffer in self.offsets:
                self.entry.append(
                    f"{name} = getelementptr i8, ptr %arena, i64 {self.offsets[buffer]}"
                )
            else:
                kind = self.type(stored_dtype(buffer), self._is_vector(buffer))
                self.entry.append(f"{name} = alloca {kind}")
        return self.pointers[buffer]

    def _address(self, buffer: Buffer, offset: Value, lane: int | None = None) -> str:
        dtype, is_vector = stored_dtype(buffer), self._is_vector(buffer)
        address, kind = self._pointer(buffer), self.type(dtype, is_vector)
        if offset.name != "0":
            address = self.emit(
                f"getelementptr inbounds {kind}, ptr {address}, {self.typed(offset)}"
            ).name
        if lane and is_vector:
            address = self.emit(
                f"getelementptr {_scalar_type(dtype)}, ptr {address}, i64 {lane}"
            ).name
        return f"ptr {address}, align {np.dtype(dtype).itemsize}"

    def _load(self, buffer: Buffer, offset: Value, lane: int | None = None) -> Value:
        if offset.is_vector:
            return self.by_lane(lambda n: self._load(buffer, self.lane(offset, n), n))
        dtype, is_vector = stored_dtype(buffer), self._is_vector(buffer) and lane is None
        kind = self.type(dtype, is_vector)
        value = self.emit(f"load {kind}, {self._address(buffer, offset, lane)}", dtype, is_vector)
        return self._as_held(buffer, value)

    def _as_held(self, buffer: Buffer, value: Value) -> Value:
        if buffer.dtype != "bool":
            return value
        test = "slt" if buffer.role == "scratch" else "ne"
        return self.emit(
            f"icmp {test} {self.typed(value)}, zeroinitializer", "bool", value.is_vector
        )

    def _as_stored(self, buffer: Buffer, value: Value) -> Value:
        return self.convert(
            value, stored_dtype(buffer), "sext" if buffer.role == "scratch" else "zext"
        )

    def _write(self, buffer: Buffer, offset: Value, value: Value, lane: int | None = None) -> None:
        value = self.spread(
            self._as_stored(buffer, value), self._is_vector(buffer) and lane is None
        )
        self.lines.append(f"store {self.typed(value)}, {self._address(buffer, offset, lane)}")

    def _given(self, value: Value) -> Expr:
        """An expression that stands for a value already emitted."""
        return make("given", value.dtype, attribute=value)

    def _store(
        self, store: Store, offset: Value, value: Value, when: Value, lane: int | None = None
    ) -> None:
        if offset.is_vector:
            for n in range(self.width):
                self._store(store, self.lane(offset, n), self.lane(value, n), self.lane(when, n), n)
            return
        if store.combiner != "set" or store.when is not TRUE:
            old, new = self._given(self._load(store.buffer, offset, lane)), self._given(value)
            new = new if store.combiner == "set" else old.apply(store.combiner, new)
            value = self.value(self._given(when).where(new, old))
        self._write(store.buffer, offset, value, lane)

    def _offset(self, buffer: Buffer, index: tuple[Expr, ...]) -> Value:
        return self.value(flat_index(index, self._strides(buffer)))

    def _rarely(self, expr: Expr) -> Value:
        """`when ? c_function(x) : usual`, which calls the function only if some lane needs it."""
        when, x, usual = map(self.value, expr.args)
        needed = when
        if when.is_vector:
            needed = self.call(f"llvm.vector.reduce.or.v{self.width}i1", when, returns="bool")
        label = f"rare{self.fresh()}"
        self.lines += [f"br label %{label}.test", f"{label}.test:"]
        self.lines += [f"br {self.typed(needed)}, label %{label}, label %{label}.end", f"{label}:"]
        exact = self.c_library(expr.attribute, x)
        mixed = self.emit(f"select {', '.join(map(self.typed, (when, exact, usual)))}").name
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        sources = f"[{usual.name}, %{label}.test], [{mixed}, %{label}]"
        return self.emit(f"phi {self.type(x.dtype, x.is_vector)} {sources}", x.dtype, x.is_vector)

    def operation(self, expr: Expr) -> Value:
        op = expr.op
        if op == "constant":
            return Value(_literal(expr), expr.dtype, False)
        if op == "given":
            return expr.attribute
        if op == "load":
            return self._load(expr.attribute, self._offset(expr.attribute, expr.args))
        if op == "rarely":
            return self._rarely(expr)
        if simpler := simplified(expr):
            return self.value(simpler)
        args = [self.value(arg) for arg in expr.args]
        if op in ("convert", "bitcast_convert"):
            return self.convert(args[0], expr.dtype, None if op == "convert" else "bitcast")
        if op in FUNCTIONS and op not in _INTRINSICS:
            return self.c_library(FUNCTIONS[op], *args)
        is_vector = any(arg.is_vector for arg in args)
        first, *others = (self.spread(arg, is_vector) for arg in args)
        if op in _INTRINSICS:
            suffix = f"v{self.width}" * is_vector + f"f{_bits(expr.dtype)}"
            return self.call(f"llvm.{_INTRINSICS[op]}.{suffix}", first, *others)
        if op in ("select", "negate"):
            operands = ", ".join(map(self.typed, (first, *others)))
            return self.emit(
                f"{'fneg' if op == 'negate' else op} {operands}", expr.dtype, is_vector
            )
        family = 0 if is_float(first.dtype) else 1 if first.dtype.startswith("int") else 2
        instruction = f"{_INSTRUCTIONS[op][family]} {self.typed(first)}, {others[0].name}"
        return self.emit(instruction, "bool" if op in COMPARISONS else expr.dtype, is_vector)

    def loop(
        self, variable: Expr, body: Callable[[], None], span: tuple[str, str] | None = None
    ) -> None:
        label, (first, end) = f"for{self.fresh()}", span or (0, variable.extent)
        self.lines += [
            f"br label %{label}.start",
            f"{label}.start:",
            f"br label %{label}",
            f"{label}:",
        ]
        turn = f"phi i64 [{first}, %{label}.start], [%{label}.next, %{label}.latch]"
        self.known[variable] = counter = self.emit(turn, variable.dtype)
        body()
        self.lines += [
            f"br label %{label}.latch",
            f"{label}.latch:",
            f"%{label}.next = add nuw nsw i64 {counter.name}, 1",
            f"%{label}.more = icmp ult i64 %{label}.next, {end}",
            f"br i1 %{label}.more, label %{label}, label %{label}.end",
            f"{label}.end:",
        ]

    def accumulator(self, reduction: Expr, start: Expr) -> Expr:
        total = Buffer((), reduction.dtype, varying=is_varying(reduction)).load(())
        self.assign(total, start)
        return total

    def assign(self, accumulator: Expr, value: Expr) -> None:
        self._write(
            accumulator.attribute, self._offset(accumulator.attribute, ()), self.value(value)
        )

    def store_all(self, stores: tuple[Store, ...]) -> None:
        ready = [
            (s, self._offset(s.buffer, s.at), self.value(s.value), self.value(s.when))
            for s in stores
        ]
        for store, offset, value, when in ready:
            self._store(store, offset, value, when)

    def may_interleave(self, nest: Nest) -> bool:
        return nest.is_elementwise

    def nest(self, nest: Nest) -> None:
        is_deep = nest.axes and any(
            part.op in EXPANSIONS and part.free for part in walk(nest.exprs)
        )
        nest = nest.rewritten(rewriter(expand, lambda part: part.depth > 0))
        if is_deep and self.may_interleave(nest) and len(list(walk(nest.exprs))) < 120:
            nest = interleaved(nest, 4)

        def stores() -> None:
            if is_deep and not nest.reductions:  # level by level, so that the chains alternate
                parts = walk(nest.exprs, lambda expr: expr not in self.known)
                for part in sorted(parts, key=lambda expr: expr.depth):
                    self.value(part)
            self.store_all(nest.stores)

        self.begin_nest(nest)
        self.loops(nest.axes, nest.exprs, stores)

    def _apart(self, nest: Nest) -> None:
        """As a function, which LLVM compiles sooner. Nests that are written alike share one."""
        buffers = list(dict.fromkeys(self._buffers_of(nest)))
        arguments = ", ".join(f"ptr {self._pointer(buffer)}" for buffer in buffers)
        outer = self.lines, self.entry, self.pointers, self._names
        self.lines, self.entry, self._names = [], [], 0
        self.pointers = {buffer: f"%p{n}" for n, buffer in enumerate(buffers)}
        signature = self._signature(self.pointers.values())
        self.nest(nest)
        text = "\n".join([f"({signature}) noinline nounwind #0 {{", *self.entry, *self.lines])
        name = self.functions.setdefault(text, f"@nest{len(self.functions)}")
        self.lines, self.entry, self.pointers, self._names = outer
        self.lines.append(f"call void {name}({arguments})")

    def _buffers_of(self, nest: Nest) -> list[Buffer]:
        return nest.buffers

    def _signature(self, names: Iterable[str]) -> str:
        kind = "ptr noalias" if self.has_only_its_own_memory() else "ptr"
        return ", ".join(f"{kind} {name}" for name in names)

    def block(self, block: Block) -> None:
        for statement in block:
            if not isinstance(statement, Loop):
                (self._apart if _turns(statement) >= self._turns_apart else self.nest)(statement)
                continue
            if self._is_vector(statement.flag):
                raise UnevenLoopError("while with a condition that differs between runs")
            label = f"while{self.fresh()}"
            self.lines += [f"br label %{label}", f"{label}:"]
            flag = self._load(statement.flag, Value("0", "int64", False))
            self.lines += [
                f"br i1 {flag.name}, label %{label}.body, label %{label}.end",
                f"{label}.body:",
            ]
            self.block(statement.body)
            self.lines += [f"br label %{label}", f"{label}.end:"]

    def module(self, architecture: str) -> str:
        """The text of `void kernel(void **parameters, int64 packs, void *arena)`.

        A varying parameter is laid out as (packs, *shape, lanes of a pack).
        """
        self.block(self.routine.body)
        names = [self.pointers[buffer] for buffer in self.routine.parameters]
        addresses = []
        for n, buffer in enumerate(self.routine.parameters):
            stride = buffer.varying * buffer.size * self._element_bytes(buffer)
            addresses += [
                f"%entry{n} = getelementptr ptr, ptr %table, i64 {n}",
                f"%base{n} = load ptr, ptr %entry{n}",
                f"%skip{n} = mul i64 %pack, {stride}",
                f"%p{n} = getelementptr i8, ptr %base{n}, i64 %skip{n}",
            ]
        signature = self._signature(["%arena", *names])
        declarations, flush, restore = _FLUSHING[architecture]
        lines = [
            declarations,
            *self.declarations,
            *(
                f"define internal void {n}{text}\nret void\n}}"
                for text, n in self.functions.items()
            ),
            f"define internal void @pack({signature}) noinline nounwind #0 {{",
            *self.entry,
            *self.lines,
            "ret void\n}",
            "define void @kernel(ptr %table, i64 %packs, ptr %arena) nounwind {\nstart:",
            flush,
            "br label %each\neach:\n%pack = phi i64 [0, %start], [%next, %each]",
            *addresses,
            f"call void @pack({signature})",
            "%next = add i64 %pack, 1\n%more = icmp ult i64 %next, %packs",
            "br i1 %more, label %each, label %done\ndone:",
            restore,
            "ret void\n}",
            f'attributes #0 = {{ "min-legal-vector-width"="{64 * self.width}" }}',
        ]
        return "\n".join(lines)
