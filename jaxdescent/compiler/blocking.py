"""Blocks matmuls and other reductions in registers, so that each load serves several sums.

A blocked nest stores several neighbouring points at once. Its reductions have the same variables,
and emitters run such reductions in one loop.
"""

import functools
import itertools
import math
from dataclasses import replace

from jaxdescent.compiler.expressions import (
    ZERO,
    Expr,
    apply,
    make,
    reduce,
    substitute,
    variable,
    walk,
)
from jaxdescent.compiler.loops import Block, Nest, map_blocks
from jaxdescent.compiler.schedule import LANE, Schedule, Scheduled, tagged, unrolled

CHAINS = 8  # independent sums that it takes to hide the latency of an addition
PANEL_DEPTH = 128
MOST_OPERATIONS = 64  # in the body of a blocked loop


def reduction_work(reduction: Expr) -> tuple[list[Expr], int]:
    """The loads in a reduction's loop, and the number of other operations there."""
    inside = set(reduction.attribute[1])
    parts = [p for p in walk(reduction.args, lambda e: e.op != "load") if p.free & inside]
    loads = [part for part in parts if part.op == "load"]
    return loads, max(1, len(parts) - len(loads))


def _best_factors(nest: Nest, registers: int) -> dict[Expr, int]:
    loads, operations = reduction_work(nest.reductions[0])

    def cost(factors: dict[Expr, int]) -> float:
        sums = math.prod(factors.values())
        counts = [
            math.prod(n for axis, n in factors.items() if axis in load.free) for load in loads
        ]
        held = min(counts) + 1 if len(counts) > 1 else 1
        if sums > 1 and (sums + held > registers or sums * operations > MOST_OPERATIONS):
            return math.inf
        blocks = math.prod(-(-axis.extent // factors.get(axis, 1)) for axis in nest.axes)
        # Loads overlap with arithmetic, but are not quite free.
        return blocks * (max(sums * operations, sum(counts), CHAINS) + 0.3 * sum(counts) + 1)

    choices = [
        dict(zip(axes, sizes, strict=True))
        for axes in itertools.combinations(nest.axes, min(2, len(nest.axes)))
        for sizes in itertools.product(*(range(1, min(axis.extent, 12) + 1) for axis in axes))
    ]
    return min(choices, key=cost)


def _footprint(axis: Expr, loads: list[Expr], lanes: int = 8) -> int:
    """How much memory moves with this axis. A buffer that lanes share counts for little."""
    return sum(
        math.prod(v.extent for v in load.free) * (lanes if load.attribute.varying else 1)
        for load in loads
        if axis in load.free
    )


def _split_sum(reduction: Expr, registers: int) -> Expr:
    """One long chain of additions, as several that run side by side."""
    combiner, (*outer, last) = reduction.attribute
    most = min(4, registers // 2, MOST_OPERATIONS // (4 * reduction_work(reduction)[1]))
    ways = next((n for n in range(most, 1, -1) if last.extent % n == 0 and last.extent > n), 1)
    turn = variable(last.extent // ways)
    bodies = [substitute(reduction.args[0], {last: turn * ways + way}) for way in range(ways)]
    parts = [make("reduce", reduction.dtype, (b,), (combiner, (*outer, turn))) for b in bodies]
    return functools.reduce(functools.partial(apply, combiner), parts)


def _over(reduction: Expr, start: Expr, length: int) -> Expr:
    """The part of a reduction over one variable that begins at `start`."""
    combiner, (depth,) = reduction.attribute
    turn = variable(length)
    return reduce(combiner, [turn], substitute(reduction.args[0], {depth: turn + start}))


def _in_panels(nest: Nest, schedule: Schedule, order: list[Expr]) -> list[Scheduled]:
    """A deep matmul goes a panel at a time, to stay in the cache. The first takes the odd part."""
    store = nest.stores[0]
    combiner, (depth,) = store.value.attribute
    panels = (depth.extent - 1) // PANEL_DEPTH
    panel, lead = variable(panels), depth.extent - panels * PANEL_DEPTH
    first = store._replace(value=_over(store.value, ZERO, lead))
    rest = store._replace(
        value=_over(store.value, panel * PANEL_DEPTH + lead, PANEL_DEPTH), combiner=combiner
    )
    opening, adding = (unrolled(Nest(nest.axes, (s,)), schedule, order) for s in (first, rest))
    axes = adding.axes if panel is ZERO else (panel, *adding.axes)
    return [opening, replace(adding, axes=axes, serial=len(axes))]


def _across_lanes(nest: Nest, schedule: Schedule, registers: int) -> list[Scheduled]:
    store = nest.stores[0]
    if not nest.fills or len(nest.stores) > 1 or nest.reductions != [store.value]:
        return [tagged(nest, schedule)]
    if not nest.axes:
        split = store._replace(value=_split_sum(store.value, registers))
        return [Scheduled((), (split,), 0, schedule)]
    schedule = schedule._replace(unrolled=_best_factors(nest, registers))
    # The larger operand goes outermost, so that it is read through only once.
    loads, (depth, *others) = reduction_work(store.value)[0], store.value.attribute[1]
    order = sorted(nest.axes, key=lambda axis: -_footprint(axis, loads))
    if others or depth.extent <= 1.6 * PANEL_DEPTH or len(nest.axes) < 2:
        return [unrolled(nest, schedule, order)]
    return _in_panels(nest, schedule, order)


def with_vectors_across(body: Block, pack: int, registers: int) -> Block:
    """The lane is the vector axis. `registers` is how many packs the target can hold at once."""
    schedule = Schedule(vector=LANE, width=pack)

    def scheduled(block: Block) -> Block:
        parts = (
            _across_lanes(s, schedule, registers) if isinstance(s, Nest) else [s] for s in block
        )
        return [statement for part in parts for statement in part]

    return map_blocks(scheduled, body)


def in_register_blocks(nest: Nest, schedule: Schedule, registers: int) -> Scheduled:
    """For a nest whose points are independent, and whose vectors have been laid out."""
    if len(nest.reductions) != 1 or not nest.axes:
        return tagged(nest, schedule)
    (reduction,), points = nest.reductions, math.prod(axis.extent for axis in nest.axes)
    if points * math.prod(v.extent for v in reduction.attribute[1]) < 64:
        return tagged(nest, schedule)
    loads = reduction_work(reduction)[0]
    order = sorted(nest.axes, key=lambda axis: -_footprint(axis, loads, 1))
    return unrolled(nest, schedule._replace(unrolled=_best_factors(nest, registers)), order)


def interleaved(nest: Nest, ways: int) -> Nest:
    """An elementwise nest, several points at a time, so that long chains of latency overlap."""
    for factor, axis in itertools.product(range(ways, 1, -1), reversed(nest.axes)):
        if axis.extent % factor == 0:
            return unrolled(nest, Schedule(unrolled={axis: factor}))
    return nest
