"""Shares one large lane among several cores, which all go through the same kernel.

Each works out the scalars for itself and takes its part of every heavy nest. The first does the
light ones. They wait for each other only where one reads or overwrites another's work.
"""

import math
from dataclasses import replace

from jaxdescent.compiler.expressions import Expr, variable, walk
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Wait
from jaxdescent.compiler.schedule import LANE, Scheduled, at_point

LEAST_WORK = 8000  # operations in a nest that are worth waiting for the others


def _work(nest: Nest) -> int:
    def points(variables: tuple[Expr, ...]) -> int:
        return math.prod(v.extent for v in variables)

    terms = sum(points(reduction.attribute[1]) for reduction in nest.reductions)
    return points(nest.axes) * (terms + len(list(walk(nest.exprs))))


def is_for_each_core(nest: Nest) -> bool:
    return all(buffer.is_private for buffer in nest.writes)


def _is_for_the_first(nest: Scheduled) -> bool:
    return not (nest.schedule.shared or is_for_each_core(nest))


def _shared_out(nest: Scheduled) -> Scheduled:
    """With its first axis parallel, if it is heavy."""
    free = nest.axes[: len(nest.axes) - nest.serial][:2]
    if is_for_each_core(nest) or not free or _work(nest) < LEAST_WORK:
        return nest
    if len(free) == 2 and free[0].extent < 32:  # too few to share out evenly
        both = variable(free[0].extent * free[1].extent)
        nest = replace(nest, axes=(both, *nest.axes[2:]), stores=at_point(nest, free, both).stores)
    return replace(nest, schedule=nest.schedule._replace(parallel=(LANE, nest.axes[0])))


def in_a_team(block: Block) -> Block:
    result, recent = Block(), list[Scheduled]()

    def wait() -> None:
        result.extend([Wait((), ())] * bool(recent))
        recent.clear()

    def clash(first: Scheduled, second: Scheduled) -> bool:
        common: frozenset[Buffer] = first.writes & (second.reads | second.writes)
        common |= first.reads & second.writes
        return not (_is_for_the_first(first) and _is_for_the_first(second)) and any(
            not b.is_private for b in common
        )

    for statement in block:
        if isinstance(statement, Loop):
            wait()
            result.append(Loop(statement.flag, in_a_team(statement.body)))
            continue
        assert isinstance(statement, Scheduled)
        task = _shared_out(statement)
        if any(clash(earlier, task) for earlier in recent):
            wait()
        if any(
            b.role in ("scratch", "output") and not b.is_private for b in task.reads | task.writes
        ):
            recent.append(task)
        result.append(task)
    wait()
    return result
