"""How a nest runs, apart from what it computes: each axis is parallel, vector, unrolled or serial.

Each target has a cost model that chooses a `Schedule` for every nest. The rewrites that carry one
out are here, and the emitters read only what they leave.
"""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

from jaxdescent.compiler.expressions import (
    TRUE,
    ZERO,
    Expr,
    identity_of,
    make,
    substitution,
    variable,
)
from jaxdescent.compiler.loops import Block, Nest, nests

# Every nest that differs between lanes has this axis too. Their number is known only at launch.
LANE = make("variable", "int64", attribute=("lane", 0))


class Schedule(NamedTuple):
    """An axis that it does not name is serial."""

    parallel: tuple[Expr, ...] = (LANE,)  # shared out among cores, or among blocks and threads
    vector: Expr | None = None  # the lane, an axis, or a variable that is reduced
    width: int = 1  # of a register, or in threads of a warp
    unrolled: Mapping[Expr, int] = MappingProxyType({})  # so many points of each at a time

    def tag_of(self, axis: Expr) -> Literal["parallel", "vector", "unrolled", "serial"]:
        """Of its innermost part: what is left of a vector or unrolled axis is a loop again."""
        if axis is self.vector:
            return "vector"
        if self.unrolled.get(axis, 1) > 1:
            return "unrolled"
        return "parallel" if axis in self.parallel else "serial"

    @property
    def shared(self) -> tuple[Expr, ...]:
        """The parallel axes within a lane."""
        return tuple(axis for axis in self.parallel if axis is not LANE)


_ALL_SERIAL = Schedule()


@dataclass(frozen=True, eq=False)
class Scheduled(Nest):
    """A nest as one core or thread runs it."""

    schedule: Schedule = _ALL_SERIAL


def tagged(nest: Nest, schedule: Schedule) -> Scheduled:
    return Scheduled(nest.axes, nest.stores, nest.serial, schedule)


def leading_schedule(body: Block) -> Schedule:
    """One with the widest vectors. The lane has the same tag in all, as it sets the layout."""
    schedules = (nest.schedule for nest in nests(body) if isinstance(nest, Scheduled))
    return max(schedules, key=lambda schedule: schedule.width, default=_ALL_SERIAL)


def spread(
    axis: Expr, width: int, place: Expr, turn: Expr | None = None
) -> tuple[Expr, Expr, Expr]:
    """For an axis that vectors run along: their turn, a place's point, and if that is inside."""
    turn = variable(-(-axis.extent // width)) if turn is None else turn
    point = turn * width + place
    return turn, point, point < axis.extent if axis.extent % width else TRUE


def partial_reduction(reduction: Expr, body: Expr, axis: Expr, turn: Expr, inside: Expr) -> Expr:
    """What one place of a vector reduces, when `body` is its term at each `turn` along `axis`."""
    combiner, variables = reduction.attribute
    body = body if inside is TRUE else inside.where(body, identity_of(combiner, body.dtype))
    rest = (*(v for v in variables if v is not axis), *[turn] * (turn is not ZERO))
    return make("reduce", body.dtype, (body,), (combiner, rest)) if rest else body


def across(part: Expr, combiner: str, width: int) -> Expr:
    """The parts of a whole vector, combined."""
    return make("across", part.dtype, (part,), (combiner, width))


def at_point(nest: Nest, axes: Sequence[Expr], point: Expr) -> Nest:
    """With these axes read from one number, by which workers share them out."""
    places, stride = {}, 1
    for axis in reversed(axes):
        places[axis] = point / stride if axis is axes[0] else point / stride % axis.extent
        stride *= axis.extent
    return nest.rewritten(substitution(places))


def unrolled(nest: Nest, schedule: Schedule, order: Sequence[Expr] = ()) -> Scheduled:
    """Each store once for each point of a block, with the loops over blocks in this order."""
    order, factors = order or nest.axes, schedule.unrolled
    turns, places = [], {}
    for axis in order:
        factor = factors.get(axis, 1)
        turns.append(variable(-(-axis.extent // factor)))
        first = wanted = turns[-1] * factor
        if axis.extent % factor:  # the last block overlaps the one before, instead of being short
            first = first.apply("minimum", axis.extent - factor)
        places[axis] = [
            (first + n, TRUE if n >= -axis.extent % factor else (first + n).apply("GE", wanted))
            for n in range(factor)
        ]
    # The operands along the narrower side are the ones that stay in registers, so it goes last.
    sides = sorted(order, key=lambda axis: -factors.get(axis, 1))
    stores = []
    for choice in itertools.product(*(places[axis] for axis in sides)):
        point = {axis: place for axis, (place, _) in zip(sides, choice, strict=True)}
        is_new = functools.reduce(
            operator.and_, (new for _, new in choice if new is not TRUE), TRUE
        )
        for store in nest.rewritten(substitution(point)).stores:
            is_update = store.combiner != "set" or not nest.writes.isdisjoint(nest.reads)
            stores.append(
                store._replace(when=is_new & store.when)
                if is_update and is_new is not TRUE
                else store
            )
    return Scheduled(tuple(turn for turn in turns if turn is not ZERO), tuple(stores), 0, schedule)
