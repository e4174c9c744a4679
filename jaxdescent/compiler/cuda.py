"""Writes a routine as CUDA C: a block of threads for each lane, or one thread for a tiny lane.

Every thread works out the scalars for itself, so all of a block's threads take the same turns of
each loop, and meet at every barrier.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxdescent.compiler.barriers import is_fetch
from jaxdescent.compiler.elementwise import FUNCTIONS
from jaxdescent.compiler.emitter import Emitter, dense_strides, flat_index, simplified
from jaxdescent.compiler.expressions import INDEX, TRUE, Expr, is_float, make, walk
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Routine, Store, Wait, statements
from jaxdescent.compiler.ranges import bounds
from jaxdescent.compiler.reuse import allocate
from jaxdescent.compiler.schedule import LANE, leading_schedule
from jaxdescent.compiler.targets import for_a_gpu
from jaxdescent.compiler.threads import WARP, Shared, thread_of
from jaxdescent.core.errors import UnsupportedError

LANES_IN_A_BLOCK = 32  # when each has one thread
PRIVATE_ELEMENTS = 64  # a lone thread keeps a buffer up to this size in registers
MOST_PARAMETERS = 500  # a launch takes 4 KB of them
_TYPES = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{prefix}int{bits}": f"{sign} {name}"
    for prefix, sign in (("", "signed"), ("u", "unsigned"))
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}
_SIGNS = {"divide": "/", "remainder": "%", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_WAITS = {"block": "__syncthreads();", "warp": "__syncwarp();", "fetches": "wait_for_fetches();"}
_PRELUDE = """\
template <class To, class From> static __device__ To bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
extern __shared__ __align__(16) unsigned char shared[];
#ifdef __CUDA_ARCH__
static __device__ __forceinline__ void fetch(void* to, const void* from) {
  const unsigned place = (unsigned)__cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(place), "l"(from) : "memory");
}
static __device__ __forceinline__ void wait_for_fetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#endif
"""


class CudaSource(NamedTuple):
    """`kernel(lanes, workspace, *parameters)`. A varying parameter is laid out (lanes, *shape)."""

    text: str
    threads: int  # of a lane
    shared_bytes: int  # of a block
    workspace_bytes: int  # of a lane, in device memory
    barriers: int  # in a training step

    def launch_shape(self, lanes: int) -> tuple[int, int]:
        """The number of blocks, and of threads in each."""
        return (
            (lanes, self.threads)
            if self.threads > 1
            else (-(-lanes // LANES_IN_A_BLOCK), LANES_IN_A_BLOCK)
        )


def _suffix(dtype: str) -> str:
    return "f" * (dtype == "float32")


def _literal(expr: Expr) -> str:
    value = expr.attribute
    if is_float(expr.dtype) and math.isfinite(value):
        return f"({value.hex()}{_suffix(expr.dtype)})"
    if is_float(expr.dtype):
        return f"({_TYPES[expr.dtype]})bits<float>({np.float32(value).view(np.uint32)}u)"
    return f"(({_TYPES[expr.dtype]}){int(value) % 2**64}ull)"


def _cast(dtype: str, sign: str, text: str) -> str:
    return f"({_TYPES[sign + dtype.removeprefix('u')]}){text}"


def _is_short(expr: Expr) -> bool:
    """Whether this is an index that 32 bits can hold. A GPU takes several steps over 64."""
    return (
        expr.dtype == INDEX
        and expr.op != "bitcast_convert"
        and max(map(abs, bounds(expr))) < 2**31 - 1
    )


def _is_barrier(statement: Nest | Loop) -> bool:
    return isinstance(statement, Wait) and statement.scope == "block"


def _barriers_in_a_step(body: Block) -> int:
    """A chunk is a loop over segments, whose first inner loop over floats takes the steps."""
    for segments in (s for s in body if isinstance(s, Loop)):
        for loop in (s for s in segments.body if isinstance(s, Loop)):
            if any(is_float(buffer.dtype) for buffer in loop.writes):
                return sum(map(_is_barrier, statements(loop.body)))
    return sum(map(_is_barrier, statements(body)))


class _Cuda(Emitter[str]):
    def __init__(self, routine: Routine, threads: int, shared_limit: int):
        super().__init__()
        self.routine, self.threads = routine, threads
        self.names = {buffer: f"p{n}" for n, buffer in enumerate(routine.parameters)}
        self.declarations: list[str] = []
        self.unroll = 1
        self.body = routine.body
        self.has_a_block = leading_schedule(self.body).tag_of(LANE) == "parallel"  # for each lane

        # The largest buffers go to device memory until the rest fit. They are mostly evaluation's.
        written = {buffer for s in self.body for buffer in s.writes}
        sizes = {self._bytes(b) for b in written if b.role == "scratch" and not self._is_private(b)}
        for largest in [*sorted(sizes, reverse=True), 0] if self.has_a_block else [0]:
            self.in_shared, self.shared_bytes = self._place(0, largest)
            if self.shared_bytes <= shared_limit:
                break
        self.in_workspace, self.workspace_bytes = self._place(largest, math.inf)

    def _is_private(self, buffer: Buffer) -> bool:
        is_small = buffer.role == "scratch" and buffer.size <= PRIVATE_ELEMENTS
        return buffer.is_private if self.has_a_block else is_small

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

        return allocate(self.body, size_of, _is_barrier if self.has_a_block else lambda _: True)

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
        if (
            not (_is_short(expr) or dtype == "bool") or op == "bitcast_convert"
        ):  # it needs all 64 bits
            args = [
                _cast(INDEX, "", a) if _is_short(e) else a
                for a, e in zip(args, expr.args, strict=True)
            ]
        if op in FUNCTIONS or op == "abs" or (op == "remainder" and is_float(dtype)):
            name = FUNCTIONS.get(op) or ("fabs" if op == "abs" else "fmod")
            return f"{name}{_suffix(dtype)}({', '.join(args)})"
        if op in _WRAPPING and not is_float(dtype):  # signed overflow is undefined in C
            if _is_short(expr) and all(map(_is_short, expr.args)):
                return f" {_WRAPPING[op]} ".join(args)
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
            return f"({expr.attribute})" if _is_short(expr) else _literal(expr)
        if expr.op == "given":
            return expr.attribute
        if expr.op == "across":
            return self._across(expr)
        if simpler := simplified(expr):
            return self.value(simpler)
        text, name = self._text(expr), f"v{self.fresh()}"
        self.lines.append(
            f"const {'int' if _is_short(expr) else _TYPES[expr.dtype]} {name} = {text};"
        )
        return name

    def _across(self, expr: Expr) -> str:
        """Neighbouring threads combine their parts, and each gets the whole."""
        (combiner, ways), total = expr.attribute, self.value(expr.args[0])
        for level in range(int(math.log2(ways))):
            name, kind = f"v{self.fresh()}", _TYPES[expr.dtype]
            self.lines.append(f"const {kind} {name} = __shfl_xor_sync(~0u, {total}, {1 << level});")
            own, other = (make("given", expr.dtype, attribute=text) for text in (total, name))
            total = self.value(own.apply(combiner, other))
        return total

    def loop(self, variable: Expr, body: Callable[[], None]) -> None:
        self.known[variable] = name = f"i{self.fresh()}"
        # Registers cannot be indexed, so a lone thread's loops over them must be unrolled.
        is_whole = not self.has_a_block and variable.extent <= PRIVATE_ELEMENTS
        self.lines.append("#pragma unroll" if is_whole else f"#pragma unroll {self.unroll}")
        self.lines.append(f"for (int {name} = 0; {name} < {variable.extent}; ++{name}) {{")
        body()
        self.lines.append("}")

    def accumulator(self, reduction: Expr, start: Expr) -> Expr:
        name = f"a{self.fresh()}"
        self.lines.append(f"{_TYPES[reduction.dtype]} {name} = {self.value(start)};")
        return make("given", reduction.dtype, attribute=name)

    def assign(self, accumulator: Expr, value: Expr) -> None:
        self.lines.append(f"{accumulator.attribute} = {self.value(value)};")

    def _guarded(self, when: Expr, body: Callable[[], None]) -> None:
        self.lines.append("{" if when is TRUE else f"if ({self.value(when)}) {{")
        self.scoped(body)
        self.lines.append("}")

    def _store(self, stores: tuple[Store, ...]) -> None:
        ready = [
            (s, self._element(s.buffer, s.at), self.value(s.value), self.value(s.when))
            for s in stores
        ]
        for store, place, value, when in ready:
            if store.combiner != "set":
                old, new = (make("given", store.value.dtype, attribute=x) for x in (place, value))
                value = self.value(old.apply(store.combiner, new))
            self.lines.append(
                ("" if store.when is TRUE else f"if ({when}) ") + f"{place} = {value};"
            )

    def _fetch(self, store: Store) -> None:
        source = self._element(store.value.attribute, store.value.args)
        self.lines.append(f"fetch(&{self._element(store.buffer, store.at)}, &{source});")

    def _nest(self, nest: Nest) -> None:
        self.begin_nest(nest)
        self.known[thread := thread_of(self.threads)] = "thread" if self.has_a_block else "0"
        parts = list(walk(nest.exprs))
        self.unroll = 4 if len(parts) < 400 else 2
        warps, active = (nest.warps, nest.active) if isinstance(nest, Shared) else (1, TRUE)

        def point() -> None:
            for part in parts:  # every thread of a warp must come to a shuffle
                if part.op == "across":
                    self.value(part)
            if is_fetch(nest) and nest.stores[0].buffer in self.in_shared:
                self._guarded(active, lambda: self._fetch(nest.stores[0]))
            else:
                self._guarded(active, lambda: self._store(nest.stores))

        is_busy = thread < warps * WARP if warps * WARP < self.threads else TRUE
        self._guarded(is_busy, lambda: self.loops(nest.axes, nest.exprs, point))

    def block(self, block: Block) -> None:
        for statement in block:
            if isinstance(statement, Loop):
                self.lines.append(f"while ({self._name(statement.flag)}[0]) {{")
                self.block(statement.body)
                self.lines.append("}")
            elif isinstance(statement, Wait):
                self.lines.append(_WAITS[statement.scope])
            else:
                self._nest(statement)

    def source(self, blocks: int) -> CudaSource:
        self.block(self.body)
        parameters, moves = ["const long long lanes", "unsigned char* workspace"], []
        for buffer in self.routine.parameters:
            kind = "const " * (buffer.role != "output") + _TYPES[buffer.dtype]
            name = self.names[buffer]
            parameters.append(f"{kind}* __restrict__ {name}")
            moves += [f"{name} += lane * {buffer.size};"] * buffer.varying
        place = "const long long lane = blockIdx.x; const int thread = threadIdx.x;"
        if not self.has_a_block:
            place = f"const long long lane = blockIdx.x * {LANES_IN_A_BLOCK}ll + threadIdx.x;"
        limits = f"__launch_bounds__({max(self.threads, LANES_IN_A_BLOCK)}, {blocks})"
        lines = [
            f'{_PRELUDE}extern "C" __global__ void {limits} kernel({", ".join(parameters)}) {{',
            place,
            "if (lane >= lanes) return;",
            f"workspace += lane * {self.workspace_bytes};",
            *moves,
            *self.declarations,
            *self.lines,
            "}\n",
        ]
        sizes = self.threads, self.shared_bytes, self.workspace_bytes
        return CudaSource("\n".join(lines), *sizes, _barriers_in_a_step(self.body))


def emit_cuda(routine: Routine, threads: int, shared_limit: int, blocks: int = 1) -> CudaSource:
    """`blocks` is how many should fit on a multiprocessor, which bounds their registers."""
    if len(routine.parameters) > MOST_PARAMETERS:
        raise UnsupportedError(f"a model of {len(routine.parameters)} arrays, on a GPU")
    return _Cuda(for_a_gpu(routine, threads), threads, shared_limit).source(blocks)
