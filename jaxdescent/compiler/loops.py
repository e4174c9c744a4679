"""The loop-level IR: one lane's program, as nests of loops over buffers.

It says nothing of vectors or threads. A buffer is either `varying`, with a value for each lane,
or the same for all lanes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from jaxdescent.compiler.expressions import TRUE, Expr, make, variable, walk

Index = Sequence[Expr]


@dataclass(eq=False)
class Buffer:
    shape: tuple[int, ...]  # with no axis of extent 1
    dtype: str
    role: Literal["input", "output", "constant", "scratch"] = "scratch"
    varying: bool = False
    contents: Any = field(default=None, repr=False)  # of a constant
    minor: int | None = None  # the axis whose elements lie side by side, if not the last

    @property
    def minor_axis(self) -> int:
        return len(self.shape) - 1 if self.minor is None else self.minor

    @property
    def is_private(self) -> bool:
        """Where threads share a lane, each works out a scalar for itself."""
        return self.role == "scratch" and not self.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[Expr, ...]:
        """Its loop variables. Buffers of one shape share them, so their nests line up."""
        return tuple(variable(extent, f"i{axis}") for axis, extent in enumerate(self.shape))

    def load(self, index: Index) -> Expr:
        return make("load", self.dtype, tuple(index), self)


def is_varying(*exprs: Expr) -> bool:
    return any(buffer.varying for expr in exprs for buffer in expr.buffers)


class Store(NamedTuple):
    """`if when: buffer[index] = combiner(buffer[index], value)`; "set" just takes the value."""

    buffer: Buffer
    at: tuple[Expr, ...]
    value: Expr
    combiner: str = "set"
    when: Expr = TRUE

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (*self.at, self.value, self.when)


@dataclass(frozen=True, eq=False)
class Nest:
    """At each point of `axes`, computes all its values and then stores them.

    The points may run in any order or at once, except along the last `serial` axes.
    """

    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    serial: int = 0

    @cached_property
    def exprs(self) -> list[Expr]:
        return [expr for store in self.stores for expr in store.exprs]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset().union(*(expr.buffers for expr in self.exprs))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)

    @cached_property
    def loads(self) -> list[Expr]:
        return [part for part in walk(self.exprs, lambda e: bool(e.buffers)) if part.op == "load"]

    @property
    def buffers(self) -> list[Buffer]:
        """In the order of their use, with repeats."""
        return [*(load.attribute for load in self.loads), *(s.buffer for s in self.stores)]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [part for part in walk(self.exprs) if part.op == "reduce"]

    @cached_property
    def fills(self) -> bool:
        """Whether it sets every element of its buffers, each at the nest's own point."""
        return all(
            s.at == self.axes == s.buffer.axes and s.combiner == "set" and s.when is TRUE
            for s in self.stores
        )

    @property
    def is_elementwise(self) -> bool:
        return not (self.serial or self.reductions) and all(
            s.combiner == "set" for s in self.stores
        )

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> "Nest":
        stores = (
            s._replace(at=tuple(map(rewrite, s.at)), value=rewrite(s.value), when=rewrite(s.when))
            for s in self.stores
        )
        return replace(self, stores=tuple(stores))


@dataclass(frozen=True, eq=False)
class Wait(Nest):
    """For the other threads of the "block" or the "warp", or for this one's "fetches"."""

    scope: Literal["block", "warp", "fetches"] = "block"


def fill(buffer: Buffer, value: Expr) -> Nest:
    return Nest(buffer.axes, (Store(buffer, buffer.axes, value),))


@dataclass(frozen=True, eq=False)
class Loop:
    """`while flag: body`."""

    flag: Buffer
    body: list["Nest | Loop"]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset([self.flag]).union(*(statement.reads for statement in self.body))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset().union(*(statement.writes for statement in self.body))


Block = list[Nest | Loop]


class Routine(NamedTuple):
    inputs: list[Buffer]
    constants: list[Buffer]
    outputs: list[Buffer]
    body: Block

    @property
    def parameters(self) -> list[Buffer]:
        return self.inputs + self.constants + self.outputs

    @property
    def float_words(self) -> int:
        """2 if most of what differs between lanes is float64, and otherwise 1."""
        sizes = [
            b.size * {"float64": 1, "float32": -1}.get(b.dtype, 0) for b in self.inputs if b.varying
        ]
        return 1 + (sum(sizes) > 0)


def statements(block: Block) -> Iterator[Nest | Loop]:
    """All of them, in order; a loop comes before its body."""
    for statement in block:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def nests(block: Block) -> Iterator[Nest]:
    return (statement for statement in statements(block) if isinstance(statement, Nest))


def map_blocks(function: Callable[[Block], Block], block: Block) -> Block:
    """Apply `function` to each block, the innermost first."""
    return function(
        [Loop(s.flag, map_blocks(function, s.body)) if isinstance(s, Loop) else s for s in block]
    )
