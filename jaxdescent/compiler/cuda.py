"""Writes a routine as CUDA C: a block of threads for each lane, or one thread for a tiny lane.

Threads share out the points of each nest. Every thread works out the scalars for itself, so all
of a block's threads take the same turns of each loop, and meet at every barrier.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxdescent.compiler.blocking import in_squares
from jaxdescent.compiler.elementwise import FUNCTIONS
from jaxdescent.compiler.emitter import Emitter, dense_strides, flat_index, simplified
from jaxdescent.compiler.expressions import (
    TRUE,
    ZERO,
    Expr,
    is_float,
    make,
    substitute,
    variable,
)
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Routine
from jaxdescent.compiler.reuse import allocate
from jaxdescent.core.errors import UnsupportedError

LANES_IN_A_BLOCK = 32  # when each has one thread
PRIVATE_ELEMENTS = 64  # a lone thread keeps a buffer up to this size in registers
MOST_PARAMETERS = 500  # a launch takes 4 KB of them
_TYPES = {"float32": "float", "bool": "bool"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}
_SIGNS = {"divide": "/", "remainder": "%", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_PRELUDE = """\
template <class To, class From> static __device__ To bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
extern __shared__ __align__(16) unsigned char shared[];
"""


class CudaSource(NamedTuple):
    """`kernel(lanes, workspace, *parameters)`. A varying parameter is laid out (lanes, *shape)."""

    text: str
    threads: int  # of a lane
    shared_bytes: int  # of a block
    workspace_bytes: int  # of a lane, in device memory

    def launch_shape(self, lanes: int) -> tuple[int, int]:
        """The number of blocks, and of threads in each."""
        return (
            (lanes, self.threads)
            if self.threads > 1
            else (-(-lanes // LANES_IN_A_BLOCK), LANES_IN_A_BLOCK)
        )


def _literal(expr: Expr) -> str:
    value = expr.attribute
    if is_float(expr.dtype):
        return (
            f"({value.hex()}f)"
            if math.isfinite(value)
            else f"bits<float>({np.float32(value).view(np.uint32)}u)"
        )
    return f"(({_TYPES[expr.dtype]}){int(value) % 2**64}ull)"


def _cast(dtype: str, sign: str, text: str) -> str:
    return f"({_TYPES[sign + dtype.removeprefix('u')]}){text}"


class _Cuda(Emitter[str]):
    def __init__(self, routine: Routine, threads: int, shared_limit: int):
        super().__init__()
        self.routine, self.threads = routine, threads
        self.names = {buffer: f"p{n}" for n, buffer in enumerate(routine.parameters)}
        self.declarations: list[str] = []
        self.shared_out: Expr | None = None  # the variable whose turns the threads share
        self.unsynced: list[
            tuple[Buffer, bool]
        ] = []  # accesses since the last barrier; True writes

        # The largest buffers go to device memory until the rest fit. They are mostly evaluation's.
        written = {buffer for s in routine.body for buffer in s.writes}
        sizes = {self._bytes(b) for b in written if b.role == "scratch" and not self._is_private(b)}
        for largest in [*sorted(sizes, reverse=True), 0] if threads > 1 else [0]:
            self.in_shared, self.shared_bytes = self._place(0, largest)
            if self.shared_bytes <= shared_limit:
                break
        self.in_workspace, self.workspace_bytes = self._place(largest, math.inf)

    def _is_private(self, buffer: Buffer) -> bool:
        return buffer.role == "scratch" and buffer.size <= (
            PRIVATE_ELEMENTS if self.threads == 1 else 1
        )

    def _strides(self, buffer: Buffer) -> list[int]:
        if buffer.role == "scratch" and len(buffer.shape) > 1 and not self._is_private(buffer):
            # An odd row length spreads a column over all the banks of shared memory.
            buffer = replace(buffer, shape=(*buffer.shape[:-1], buffer.shape[-1] | 1))
        return dense_strides(buffer)

    def _bytes(self, buffer: Buffer) -> int:
        return (
            -(-self._strides(buffer)[0] * buffer.shape[0] * np.dtype(buffer.dtype).itemsize // 16)
            * 16
        )

    def _place(self, above: float, most: float) -> tuple[dict[Buffer, int], int]:
        def size_of(buffer: Buffer) -> int:
            size = 0 if self._is_private(buffer) else self._bytes(buffer)
            return size if above < size <= most else 0

        return allocate(self.routine.body, size_of)

    def _name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            self.names[buffer] = name = f"b{self.fresh()}"
            kind = _TYPES[buffer.dtype]
            if self._is_private(buffer):
                self.declarations.append(f"{kind} {name}[{buffer.size}];")
            else:
                space, offset = self._location(buffer)
                self.declarations.append(f"{kind}* const {name} = ({kind}*)({space} + {offset});")
        return self.names[buffer]

    def _location(self, buffer: Buffer) -> tuple[str, int]:
        if buffer in self.in_shared:
            return "shared", self.in_shared[buffer]
        return "workspace", self.in_workspace[buffer]

    def _element(self, buffer: Buffer, index: tuple[Expr, ...]) -> str:
        return f"{self._name(buffer)}[{self.value(flat_index(index, self._strides(buffer)))}]"

    def _text(self, expr: Expr) -> str:
        op, dtype = expr.op, expr.dtype
        if op == "load":
            return self._element(expr.attribute, expr.args)
        args = [self.value(arg) for arg in expr.args]
        if op in FUNCTIONS or op == "abs" or (op == "remainder" and is_float(dtype)):
            name = FUNCTIONS.get(op) or ("fabs" if op == "abs" else "fmod")
            return f"{name}f({', '.join(args)})"
        if op in _WRAPPING and not is_float(dtype):  # signed overflow is undefined in C
            wide = "uint64" if dtype.endswith("64") else "uint32"
            return f" {_WRAPPING[op]} ".join(_cast(wide, "u", arg) for arg in args)
        if op.startswith("shift_right"):
            return f"{_cast(dtype, 'u' if op.endswith('logical') else '', args[0])} >> {args[1]}"
        forms = {"select": "{} ? {} : {}", "negate": "-{}", "convert": "{}"}
        forms["bitcast_convert"] = f"bits<{_TYPES[dtype]}>({{}})"
        return (
            forms[op].format(*args) if op in forms else f" {(_SIGNS | _WRAPPING)[op]} ".join(args)
        )

    def operation(self, expr: Expr) -> str:
        if expr.op == "constant":
            return _literal(expr)
        if expr.op == "given":
            return expr.attribute
        if simpler := simplified(expr):
            return self.value(simpler)
        text, name = self._text(expr), f"v{self.fresh()}"
        self.lines.append(f"const {_TYPES[expr.dtype]} {name} = {text};")
        return name

    def loop(self, variable: Expr, body: Callable[[], None]) -> None:
        self.known[variable] = name = f"i{self.fresh()}"
        first, step = ("thread", self.threads) if variable is self.shared_out else (0, 1)
        # Registers cannot be indexed, so a lone thread's loops over them must be unrolled.
        if self.threads == 1 and variable.extent <= PRIVATE_ELEMENTS:
            self.lines.append("#pragma unroll")
        else:
            self.lines.append(f"#pragma unroll {1 if step > 1 else 4}")
        self.lines.append(
            f"for (int {name} = {first}; {name} < {variable.extent}; {name} += {step}) {{"
        )
        body()
        self.lines.append("}")

    def accumulator(self, reduction: Expr, start: Expr) -> Expr:
        name = f"a{self.fresh()}"
        self.lines.append(f"{_TYPES[reduction.dtype]} {name} = {self.value(start)};")
        return make("given", reduction.dtype, attribute=name)

    def assign(self, accumulator: Expr, value: Expr) -> None:
        self.lines.append(f"{accumulator.attribute} = {self.value(value)};")

    def _overlap(self, a: Buffer, b: Buffer) -> bool:
        if a.role != "scratch" or b.role != "scratch":
            return a is b
        (space, start), (other_space, other_start) = self._location(a), self._location(b)
        return (
            space == other_space
            and start < other_start + self._bytes(b)
            and other_start < start + self._bytes(a)
        )

    def _barrier(self) -> None:
        if self.unsynced:
            self.lines.append("__syncthreads();")
            self.unsynced = []

    def _wait_for_others(self, nest: Nest) -> None:
        """A barrier, if the nest touches memory that another thread may still be busy with."""
        accesses = [
            (buffer, buffer in nest.writes)
            for buffer in nest.reads | nest.writes
            if buffer.role in ("scratch", "output") and not self._is_private(buffer)
        ]
        if any((w or v) and self._overlap(a, b) for a, w in accesses for b, v in self.unsynced):
            self._barrier()
        self.unsynced += accesses

    def _shared_out(self, nest: Nest) -> Nest:
        """The nest with all its parallel axes as one, which is None if there is only one point."""
        parallel = nest.axes[: len(nest.axes) - nest.serial]
        point, stride = variable(math.prod(axis.extent for axis in parallel)), 1
        places = {}
        for axis in reversed(parallel):
            places[axis] = point / stride if axis is parallel[0] else point / stride % axis.extent
            stride *= axis.extent
        self.shared_out = None if point is ZERO else point
        axes = (*([point] if parallel else []), *nest.axes[len(parallel) :])
        return replace(nest.rewritten(lambda expr: substitute(expr, places)), axes=axes)

    def _nest(self, nest: Nest) -> None:
        opening, self.shared_out = "{", None
        if self.threads > 1:
            self._wait_for_others(nest)
            if not all(map(self._is_private, nest.writes)):
                nest = self._shared_out(in_squares(nest, self.threads))
                opening = "if (thread == 0) {" if self.shared_out is None else "{"

        def stores() -> None:
            ready = [
                (s, self._element(s.buffer, s.at), self.value(s.value), self.value(s.when))
                for s in nest.stores
            ]
            for store, place, value, when in ready:
                if store.combiner != "set":
                    old, new = (
                        make("given", store.value.dtype, attribute=text) for text in (place, value)
                    )
                    value = self.value(old.apply(store.combiner, new))
                self.lines.append(
                    ("" if store.when is TRUE else f"if ({when}) ") + f"{place} = {value};"
                )

        self.begin_nest(nest)
        self.lines.append(opening)
        self.loops(nest.axes, nest.exprs, stores)
        self.lines.append("}")

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Loop):
                self._barrier()
                self.lines.append(f"while ({self._name(statement.flag)}[0]) {{")
                self.block(statement.body)
                self._barrier()
                self.lines.append("}")
            else:
                self._nest(statement)

    def source(self) -> CudaSource:
        self.block(self.routine.body)
        parameters, moves = ["const long long lanes", "unsigned char* workspace"], []
        for buffer in self.routine.parameters:
            kind, name = (
                "const " * (buffer.role != "output") + _TYPES[buffer.dtype],
                self.names[buffer],
            )
            parameters.append(f"{kind}* __restrict__ {name}")
            moves += [f"{name} += lane * {buffer.size};"] * buffer.varying
        place = "const long long lane = blockIdx.x; const int thread = threadIdx.x;"
        if self.threads == 1:
            place = f"const long long lane = blockIdx.x * {LANES_IN_A_BLOCK}ll + threadIdx.x;"
        bounds = f"__launch_bounds__({max(self.threads, LANES_IN_A_BLOCK)}, 1)"
        lines = [
            f'{_PRELUDE}extern "C" __global__ void {bounds} kernel({", ".join(parameters)}) {{',
            place,
            "if (lane >= lanes) return;",
            f"workspace += lane * {self.workspace_bytes};",
            *moves,
            *self.declarations,
            *self.lines,
            "}\n",
        ]
        return CudaSource("\n".join(lines), self.threads, self.shared_bytes, self.workspace_bytes)


def emit_cuda(routine: Routine, threads: int, shared_limit: int) -> CudaSource:
    if len(routine.parameters) > MOST_PARAMETERS:
        raise UnsupportedError(f"a model of {len(routine.parameters)} arrays, on a GPU")
    return _Cuda(routine, threads, shared_limit).source()
