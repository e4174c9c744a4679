"""Shares out a nest's points among the threads of a block.

Each warp takes a run of neighbouring points, so a row of the batch stays with one warp from nest to
nest. A reduction may be shared by several threads of a warp, which then add up their parts.
"""

import itertools
import math
from dataclasses import dataclass

from jaxdescent.compiler.blocking import reduction_work
from jaxdescent.compiler.expressions import (
    TRUE,
    ZERO,
    Expr,
    reduce,
    rewriter,
    substitute,
    variable,
    walk,
)
from jaxdescent.compiler.loops import Buffer, Nest, fill
from jaxdescent.compiler.schedule import (
    LANE,
    Schedule,
    Scheduled,
    across,
    at_point,
    partial_reduction,
    spread,
    unrolled,
)

WARP = 32
MOST_SUMS = 32  # that a thread holds in registers
# In cycles: to wait for shared memory or a shuffle, and for a barrier.
LATENCY, BARRIER = 25, 80


@dataclass(frozen=True, eq=False)
class Shared(Scheduled):
    """A nest as one thread runs it. Its indices are valid for idle threads too."""

    warps: int = 0  # that take part
    active: Expr = TRUE  # whether this thread has a point to store


def thread_of(threads: int) -> Expr:
    return variable(threads, "thread")


def _longest(reduction: Expr) -> Expr:
    return max(reversed(reduction.attribute[1]), key=lambda v: v.extent)


def _part(reduction: Expr, parts: int, which: Expr, along: dict[Expr, Expr]) -> Expr:
    """Every `parts`-th term from `which` on. `along` lets a nest's reductions share their loop."""
    axis = _longest(reduction)
    along[axis], place, inside = spread(axis, parts, which, along.get(axis))
    place = place if inside is TRUE else place.apply("minimum", axis.extent - 1)
    return partial_reduction(
        reduction, substitute(reduction.args[0], {axis: place}), axis, along[axis], inside
    )


def _across(nest: Nest, ways: int, way: Expr) -> Nest:
    along: dict[Expr, Expr] = {}

    def rule(expr: Expr) -> Expr:
        return (
            across(_part(expr, ways, way, along), expr.attribute[0], ways)
            if expr.op == "reduce"
            else expr
        )

    return nest.rewritten(rewriter(rule, lambda expr: expr.depth > 0)) if ways > 1 else nest


def _points_of_a_warp(extents: list[int], warps: int) -> int:
    """Whole rows, unless that would leave much of the block idle."""
    even = -(-math.prod(extents) // warps)
    rows = -(-extents[0] // warps) * math.prod(extents[1:]) if extents else 1
    return rows if rows <= max(1.2 * even, WARP) else even


def _best_split(nest: Nest, warps: int) -> tuple[dict[Expr, int], int]:
    """How many points of each axis a thread takes at once, and how many threads share a sum."""
    reduction = nest.reductions[0]
    (loads, operations), longest = reduction_work(reduction), _longest(reduction).extent
    depth = math.prod(v.extent for v in reduction.attribute[1])
    after = sum(
        bool(part.buffers) for part in walk(nest.exprs, lambda e: e.op not in ("reduce", "load"))
    )

    def cycles(choice: tuple[dict[Expr, int], int]) -> float:
        factors, ways = choice
        sums = math.prod(factors.values())
        extents = [a.extent // factors.get(a, 1) for a in nest.axes]
        if sums > 1 and (sums > MOST_SUMS or sums * (operations + after) > 512):
            return math.inf
        reads = sum(math.prod(n for a, n in factors.items() if a in load.free) for load in loads)
        share, terms = _points_of_a_warp(extents, warps), depth // longest * -(-longest // ways)
        busy, levels = -(-math.prod(extents) // share), math.log2(ways)
        traffic = terms * reads + sums * (levels + after / 4)
        issued = traffic + sums * (terms * operations + levels + after)
        # Shared memory serves one warp a cycle, and four warps issue at a time.
        each = max(traffic * busy, issued * max(1.5, busy / 4), terms * 8) + LATENCY * (2 + levels)
        keeps_rows = not nest.axes or extents[0] >= min(warps, nest.axes[0].extent)
        return -(-share * ways // WARP) * each + BARRIER * (not keeps_rows)

    axes = nest.axes[:1] + nest.axes[1:][-1:] if nest.fills else ()
    sizes = ([n for n in range(1, 9) if axis.extent % n == 0] for axis in axes)
    blocks = [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*sizes)]
    return min(
        itertools.product(blocks, [2**n for n in range(6) if 2**n < 2 * longest]), key=cycles
    )


def in_two_stages(nest: Nest, threads: int) -> list[Nest]:
    """One long reduction, as a part for each warp and then the sum of the parts."""
    warps = threads // WARP
    if nest.axes or len(nest.reductions) != 1 or warps == 1:
        return [nest]
    (reduction,) = nest.reductions
    if math.prod(v.extent for v in reduction.attribute[1]) < 32 * WARP:
        return [nest]
    parts, place = Buffer((warps,), reduction.dtype, varying=True), variable(warps)
    total = reduce(reduction.attribute[0], [place], parts.load([place]))
    rewrite = rewriter(lambda expr: total if expr is reduction else expr, lambda _: True)
    return [fill(parts, _part(reduction, warps, parts.axes[0], {})), nest.rewritten(rewrite)]


def _schedule(nest: Nest, warps: int) -> Schedule:
    """Blocks take lanes and threads take points. The vector is the threads that share a sum."""
    is_for_each = all(buffer.is_private for buffer in nest.writes)
    parallel = (LANE, *(() if is_for_each else nest.axes[: len(nest.axes) - nest.serial]))
    if not nest.reductions or nest.serial:
        return Schedule(parallel)
    factors, ways = _best_split(nest, warps)
    return Schedule(parallel, _longest(nest.reductions[0]) if ways > 1 else None, ways, factors)


def shared_out(nest: Nest, threads: int) -> Shared:
    thread, warps = thread_of(threads), threads // WARP
    schedule, warp, lane = _schedule(nest, warps), thread / WARP, thread % WARP
    ways = schedule.width
    way = lane % ways if ways > 1 else ZERO
    if all(buffer.is_private for buffer in nest.writes):
        return Shared(nest.axes, _across(nest, ways, way).stores, nest.serial, schedule, warps)
    parallel = schedule.shared
    if math.prod(schedule.unrolled.values()) > 1:
        nest = unrolled(nest, schedule)
        parallel = nest.axes
    total = math.prod(axis.extent for axis in parallel)
    share = _points_of_a_warp([axis.extent for axis in parallel], warps)
    busy, at_once = -(-total // share), WARP // ways
    turn = variable(-(-share // at_once))
    place, active = turn * at_once + lane / ways, TRUE if ways == 1 else way < 1
    if share % at_once:
        place, active = place.apply("minimum", share - 1), active & (place < share)
    point = warp * share + place if busy > 1 else place
    if total % share:
        point, active = point.apply("minimum", total - 1), active & (point < total)
    nest = at_point(_across(nest, ways, way), parallel, point)
    axes = (*([] if turn is ZERO else [turn]), *nest.axes[len(parallel) :])
    return Shared(axes, nest.stores, nest.serial, schedule, busy, active)
