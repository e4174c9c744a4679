"""Runs vectors inside one lane: chooses each nest's vector axis, and each buffer's layout.

The heaviest nests choose first, and fix the layouts of what they touch. A nest that finds a buffer
laid out otherwise gathers from it or gets a transposed copy, whichever is cheaper.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from jaxdescent.compiler.blocking import in_register_blocks
from jaxdescent.compiler.expressions import (
    TRUE,
    ZERO,
    Expr,
    constant,
    make,
    substitute,
    variable,
    walk,
)
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Store, nests
from jaxdescent.compiler.ranges import coefficient
from jaxdescent.compiler.schedule import (
    Schedule,
    Scheduled,
    across,
    partial_reduction,
    spread,
    tagged,
)
from jaxdescent.compiler.vector_math import EXPANSIONS

LARGEST_COPY = 2**20  # elements of an input
TURNS = 16  # that a loop inside another is taken to make
# In cycles: an operation, an element of a gather, and adding up a vector.
OPERATION, GATHER, ACROSS = 0.4, 1.0, 7.0
_SLOW = dict.fromkeys(EXPANSIONS, 25) | {"divide": 8, "sqrt": 10}
Copies = dict[tuple[Buffer, int], Buffer]


def vector_of(width: int) -> Expr:
    """The place in a vector, which is an axis like any other."""
    return variable(width, "vector")


def moving_axis(index: tuple[Expr, ...], axis: Expr) -> int | None:
    """The one place of the index that goes up by 1 with the axis, while no other moves."""
    moving = [place for place, position in enumerate(index) if axis in position.free]
    return moving[0] if len(moving) == 1 and coefficient(index[moving[0]], axis) == 1 else None


def _unclamped(load: Expr, axis: Expr) -> tuple[tuple[Expr, ...], dict[str, int]]:
    """Its index without the limits that padding puts on it along the axis, and those limits."""
    index, limits = list(load.args), dict[str, int]()
    for place in [place for place, i in enumerate(index) if axis in i.free]:
        while index[place].op in {"minimum", "maximum"} - limits.keys():
            inner, limit = index[place].args
            if limit.op != "constant" or not 0 <= limit.attribute < load.attribute.shape[place]:
                break
            limits[index[place].op], index[place] = limit.attribute, inner
    is_a_range = limits.get("maximum", 0) <= limits.get("minimum", math.inf)
    return (tuple(index), limits) if is_a_range else (load.args, {})


def _read_along(load: Expr, axis: Expr) -> int | None:
    return moving_axis(_unclamped(load, axis)[0], axis)


def _held_at(limits: dict[str, int], buffer: Buffer, index: list[Expr], inside: Expr) -> Expr:
    """A masked load, with the edge's element beyond each limit. A gather would be far slower."""
    minor, beyond = buffer.minor_axis, []
    for op, limit in limits.items():
        inside &= index[minor].apply("GE" if op == "maximum" else "LE", limit)
        edge = buffer.load([*index[:minor], constant(limit), *index[minor + 1 :]])
        beyond.append((index[minor].apply("LT" if op == "maximum" else "GT", limit), edge))
    value = buffer.load([*index, inside])
    for is_beyond, edge in beyond:
        value = is_beyond.where(edge, value)
    return value


class Option(NamedTuple):
    """For the vector axis of a nest."""

    cycles: float
    vector: Expr | None  # one of its axes, or a variable of its reduction
    layouts: list[tuple[Buffer, int]]  # the axis along which it reads or writes each buffer


def _weight(roots: list[Expr]) -> float:
    """Of the operations outside any reduction."""
    parts = walk(roots, lambda e: e.op not in ("reduce", "load"))
    return OPERATION * sum(_SLOW.get(p.op, 1) for p in parts if p.buffers and p.op != "reduce")


class _Scheduler:
    def __init__(self, width: int, registers: int):
        self.width, self.registers, self.vector = width, registers, vector_of(width)
        self.settled: set[Buffer] = set()
        self.copied: set[tuple[Buffer, int]] = set()
        self.chosen: dict[Nest, Option] = {}
        self.depth = 0  # of the loops around the nests that are choosing

    def _turns(self, extent: int) -> int:
        return -(-extent // self.width)

    def _to_lay_out(self, buffer: Buffer, minor: int) -> float:
        """The cycles that it takes to have the buffer along this axis."""
        if minor == buffer.minor_axis or (buffer, minor) in self.copied:
            return 0
        if buffer.role != "scratch" and buffer.size > LARGEST_COPY:
            return math.inf
        sides = buffer.shape[minor], buffer.shape[buffer.minor_axis]
        blocks = buffer.size / math.prod(sides) * math.prod(map(self._turns, sides))
        cycles = blocks * (self.width + sum(min(side, self.width) for side in sides))
        if buffer.role == "input":  # it never changes, so one copy serves all the loops
            return cycles / TURNS ** max(0, self.depth - 1)
        # A buffer that is still free was probably made along its last axis.
        return cycles * (0.7 if buffer.role == "scratch" and buffer not in self.settled else 1)

    def _option(self, nest: Nest, vector: Expr | None) -> Option:
        def count(variables: tuple[Expr, ...]) -> int:
            return math.prod(self._turns(v.extent) if v is vector else v.extent for v in variables)

        points, layouts = count(nest.axes), []
        cycles, inner = points * (_weight(nest.exprs) + 1), dict[Expr, int]()
        for reduction in nest.reductions:
            variables = reduction.attribute[1]
            terms = points * count(variables)
            cycles += terms * _weight(list(reduction.args)) / 2 + points * ACROSS * (
                vector in variables
            )
            inner |= dict.fromkeys(walk(reduction.args), terms)
        if vector is None:
            return Option(cycles, None, [])
        for load in (load for load in nest.loads if vector in load.free):
            minor = _read_along(load, vector)
            gathering = inner.get(load, points) * self.width * GATHER
            copying = math.inf if minor is None else self._to_lay_out(load.attribute, minor)
            cycles += min(gathering, copying) * ((load.attribute, minor) not in layouts)
            layouts += (
                [(load.attribute, minor)] if minor is not None and copying <= gathering else []
            )
        for store in nest.stores if vector in nest.axes else ():
            minor = moving_axis(store.at, vector)
            is_fixed = store.buffer.role != "scratch" or store.buffer in self.settled
            if minor is None or (is_fixed and minor != store.buffer.minor_axis and not nest.fills):
                return Option(math.inf, vector, [])
            cycles += self._to_lay_out(store.buffer, minor)
            layouts.insert(0, (store.buffer, minor))
        return Option(cycles, vector, layouts)

    def choose(self, block: Block, depth: int = 0) -> None:
        """What is in a loop weighs more than what is around it, and the first loop most."""
        for loop in (s for s in block if isinstance(s, Loop)):
            self.choose(loop.body, depth + 1)
        self.depth = depth
        own = [s for s in block if isinstance(s, Nest)]
        for nest in sorted(own, key=lambda nest: -self._option(nest, None).cycles):
            axes = [*reversed(nest.axes[: len(nest.axes) - nest.serial])]
            axes += nest.reductions[0].attribute[1] if len(nest.reductions) == 1 else ()
            options = (self._option(nest, vector) for vector in (None, *axes))
            self.chosen[nest] = best = min(options, key=lambda option: option.cycles)
            for buffer, minor in best.layouts:
                if buffer.role == "scratch" and buffer not in self.settled:
                    buffer.minor = minor
                    self.settled.add(buffer)
                self.copied.add((buffer, minor))

    def _load(self, buffer: Buffer, index: list[Expr], inside: Expr) -> Expr:
        """Scratch space has room to spare. For any other buffer, a last argument is the mask."""
        return buffer.load(index + [inside] * (buffer.role != "scratch" and inside is not TRUE))

    def _shuffle(self, first: Expr, second: Expr, order: list[int]) -> Expr:
        return make("shuffle", first.dtype, (first, second), tuple(order))

    def _transposition(self, source: Buffer, target: Buffer) -> Nest:
        """A square of vectors at a time. Past the end, rows repeat the last one."""
        a, b, width = source.minor_axis, target.minor_axis, self.width
        turns = [variable(extent) for extent in source.shape]
        (turns[a], along_a, in_a), (turns[b], along_b, in_b) = (
            spread(source.axes[n], width, self.vector) for n in (a, b)
        )

        def index(axis: int, offset: int, other: int, along: Expr) -> list[Expr]:
            place = turns[axis] * width + offset
            place = (
                place.apply("minimum", source.shape[axis] - 1)
                if source.shape[axis] % width
                else place
            )
            return [{axis: place, other: along}.get(n, turn) for n, turn in enumerate(turns)]

        rows = [self._load(source, index(b, n, a, along_a), in_a) for n in range(width)]
        zips = [[n // 2 + half + n % 2 * width for n in range(width)] for half in (0, width // 2)]
        for _ in range(int(math.log2(width))):
            pairs = zip(rows, rows[width // 2 :], strict=False)
            rows = [self._shuffle(*pair, order) for pair in pairs for order in zips]
        when = TRUE if target.role == "scratch" else in_b
        columns = reversed(range(min(width, source.shape[a])))  # so that the true last row wins
        stores = (
            Store(target, tuple(index(a, n, b, along_b)), rows[n], when=when) for n in columns
        )
        schedule = Schedule(vector=source.axes[a], width=width, unrolled={source.axes[b]: width})
        return Scheduled(
            tuple(turn for turn in turns if turn is not ZERO), tuple(stores), 0, schedule
        )

    def _vectorized(self, nest: Nest, axis: Expr, copies: Copies) -> Nest:
        turn, place, inside = spread(axis, self.width, self.vector)
        clamped = place if inside is TRUE else place.apply("minimum", axis.extent - 1)

        @functools.cache
        def rewrite(expr: Expr) -> Expr:
            if expr.op == "reduce" and axis in expr.attribute[1]:
                part = partial_reduction(expr, rewrite(expr.args[0]), axis, turn, inside)
                return across(part, expr.attribute[0], self.width)
            if expr is axis:
                return clamped
            if expr.op == "load" and (minor := _read_along(expr, axis)) is not None:
                buffer = copies.get((expr.attribute, minor), expr.attribute)
                if buffer.minor_axis == minor:
                    index, limits = _unclamped(expr, axis)
                    placed = [substitute(i, {axis: place}) for i in index]
                    if limits:
                        return _held_at(limits, buffer, placed, inside)
                    return self._load(buffer, placed, inside)
            return (
                make(expr.op, expr.dtype, tuple(map(rewrite, expr.args)), expr.attribute)
                if expr.args
                else expr
            )

        def rewritten(store: Store) -> Store:
            at, when = tuple(substitute(i, {axis: place}) for i in store.at), rewrite(store.when)
            minor = store.buffer.minor_axis
            is_whole = store.buffer.role == "scratch" and store.at[minor:][:1] == (axis,)
            if (
                axis in nest.axes
                and inside is not TRUE
                and not (is_whole and store.buffer.shape[minor] == axis.extent)
            ):
                when &= inside
            return store._replace(at=at, value=rewrite(store.value), when=when)

        # Innermost, so that memory is gone through in order.
        free = len(nest.axes) - nest.serial
        axes = [
            *(a for a in nest.axes[:free] if a is not axis),
            *[turn] * (axis in nest.axes),
            *nest.axes[free:],
        ]
        return Nest(
            tuple(a for a in axes if a is not ZERO), tuple(map(rewritten, nest.stores)), nest.serial
        )

    def _copy(self, buffer: Buffer, minor: int, copies: Copies) -> Block:
        if minor == buffer.minor_axis or (buffer, minor) in copies:
            return []
        copies[buffer, minor] = Buffer(buffer.shape, buffer.dtype, minor=minor)
        return [self._transposition(buffer, copies[buffer, minor])]

    def _reading(self, nest: Nest) -> list[tuple[Buffer, int]]:
        vector, layouts = self.chosen[nest][1:]
        read = {(load.attribute, _read_along(load, vector)) for load in nest.loads if vector}
        return [layout for layout in layouts if layout in read]

    def _scheduled(self, nest: Nest, copies: Copies) -> Block:
        vector, is_plain = self.chosen[nest].vector, nest.fills
        before = [step for layout in self._reading(nest) for step in self._copy(*layout, copies)]
        stand_ins: Copies = {}
        for buffer, at, *_ in nest.stores if vector in nest.axes else ():
            if (minor := at.index(vector) if is_plain else buffer.minor_axis) != buffer.minor_axis:
                stand_ins[buffer, minor] = Buffer(buffer.shape, buffer.dtype, minor=minor)
        written = {buffer: stand_in for (buffer, _), stand_in in stand_ins.items()}
        result = replace(
            nest,
            stores=tuple(s._replace(buffer=written.get(s.buffer, s.buffer)) for s in nest.stores),
        )
        result = self._vectorized(result, vector, copies) if vector else result
        schedule = Schedule(vector=vector, width=self.width)
        result = (
            in_register_blocks(result, schedule, self.registers)
            if is_plain
            else tagged(result, schedule)
        )
        for key in [key for key in copies if key[0] in nest.writes]:
            del copies[key]
        copies |= stand_ins
        return [*before, result, *(self._transposition(new, old) for old, new in written.items())]

    def apply(self, block: Block, copies: Copies) -> Block:
        result = Block()
        for statement in block:
            if isinstance(statement, Nest):
                result += self._scheduled(statement, copies)
                continue
            copies = {key: copy for key, copy in copies.items() if key[0] not in statement.writes}
            for layout in (
                layout for nest in nests(statement.body) for layout in self._reading(nest)
            ):
                if layout[0] not in statement.writes:  # so one copy serves every turn
                    result += self._copy(*layout, copies)
            result.append(Loop(statement.flag, self.apply(statement.body, dict(copies))))
        return result


def with_vectors_inside(body: Block, width: int, registers: int) -> Block:
    scheduler = _Scheduler(width, registers)
    scheduler.choose(body)
    return scheduler.apply(body, {})
