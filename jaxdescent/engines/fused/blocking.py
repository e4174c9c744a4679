"""Blocks matmuls and other reductions in registers, so that each load serves several sums.

A blocked nest stores several neighbouring points at once. Its reductions have the same variables,
and emitters run such reductions in one loop.
"""

import functools
import itertools
import math

from jaxdescent.engines.fused.expressions import Expr, apply, make, substitute, variable, walk
from jaxdescent.engines.fused.loops import Block, Nest, map_nests

CHAINS = 8  # independent sums that it takes to hide the latency of an addition
MOST_OPERATIONS = 64  # in the body of a blocked loop


def _work(reduction: Expr) -> tuple[list[Expr], int]:
    """The loads in a reduction's loop, and the number of other operations there."""
    inside = set(reduction.attribute[1])
    parts = [p for p in walk(reduction.args, lambda e: e.op != "load") if p.free & inside]
    loads = [part for part in parts if part.op == "load"]
    return loads, max(1, len(parts) - len(loads))


def _best_factors(nest: Nest, registers: int) -> dict[Expr, int]:
    loads, operations = _work(nest.reductions[0])

    def cost(factors: dict[Expr, int]) -> float:
        sums = math.prod(factors.values())
        counts = [math.prod(n for axis, n in factors.items() if axis in load.free) for load in loads]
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


def _footprint(axis: Expr, loads: list[Expr]) -> int:
    """How much memory moves with this axis. A buffer that lanes share counts for little."""
    buffers = [load.attribute for load in loads if axis in load.free]
    return sum(buffer.size * (8 if buffer.varying else 1) for buffer in buffers)


def _split_sum(reduction: Expr, registers: int) -> Expr:
    """One long chain of additions, as several that run side by side."""
    combiner, (*outer, last) = reduction.attribute
    most = min(4, registers // 2, MOST_OPERATIONS // (4 * _work(reduction)[1]))
    ways = next((n for n in range(most, 1, -1) if last.extent % n == 0 and last.extent > n), 1)
    turn = variable(last.extent // ways)
    bodies = [substitute(reduction.args[0], {last: turn * ways + way}) for way in range(ways)]
    parts = [make("reduce", reduction.dtype, (b,), (combiner, (*outer, turn))) for b in bodies]
    return functools.reduce(functools.partial(apply, combiner), parts)


def _blocked(nest: Nest, registers: int) -> Nest:
    store = nest.stores[0]
    if not nest.fills or len(nest.stores) > 1 or nest.reductions != [store.value]:
        return nest
    if not nest.axes:
        return Nest((), (store._replace(value=_split_sum(store.value, registers)),))
    factors, loads = _best_factors(nest, registers), _work(store.value)[0]
    # The larger operand goes outermost, so that it is read through only once.
    order = sorted(nest.axes, key=lambda axis: -_footprint(axis, loads))
    turns, places = [], []
    for axis in order:
        factor = factors.get(axis, 1)
        turns.append(variable(-(-axis.extent // factor)))
        first = turns[-1] * factor
        if axis.extent % factor:  # the last block overlaps the one before, instead of being short
            first = first.apply("minimum", axis.extent - factor)
        places.append([first + offset for offset in range(factor)])
    stores = []
    for place in itertools.product(*places):
        point = dict(zip(order, place, strict=True))
        at = tuple(point[axis] for axis in nest.axes)
        stores.append(store._replace(at=at, value=substitute(store.value, point)))
    return Nest(tuple(turn for turn in turns if turn.op == "variable"), tuple(stores))


def block_reductions(body: Block, registers: int) -> Block:
    """`registers` is how many values the target can hold at once."""
    return map_nests(lambda nest: _blocked(nest, registers), body)
