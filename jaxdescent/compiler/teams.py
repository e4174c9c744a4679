"""Shares one large lane among several cores, which all go through the same kernel.

Each works out the scalars for itself and takes its part of every heavy nest. The first does the
light ones. They wait for each other only where one reads or overwrites another's work.
"""

import math
from dataclasses import dataclass
from typing import Literal

from jaxdescent.compiler.expressions import Expr, substitute, variable, walk
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Wait

LEAST_WORK = 20_000  # operations in a nest that are worth waiting for the others


@dataclass(frozen=True, eq=False)
class Task(Nest):
    """With "shared", the cores share out the first axis."""

    by: Literal["each", "first", "shared"] = "each"


def _work(nest: Nest) -> int:
    def points(variables: tuple[Expr, ...]) -> int:
        return math.prod(v.extent for v in variables)

    terms = sum(points(reduction.attribute[1]) for reduction in nest.reductions)
    return points(nest.axes) * (terms + len(list(walk(nest.exprs))))


def _task(nest: Nest) -> Task:
    parallel = nest.axes[: len(nest.axes) - nest.serial][:2]
    if all(buffer.is_private for buffer in nest.writes):
        return Task(nest.axes, nest.stores, nest.serial, "each")
    if not parallel or _work(nest) < LEAST_WORK:
        return Task(nest.axes, nest.stores, nest.serial, "first")
    if len(parallel) == 2 and parallel[0].extent < 32:  # too few to share out evenly
        both = variable(parallel[0].extent * parallel[1].extent)
        places = {parallel[0]: both / parallel[1].extent, parallel[1]: both % parallel[1].extent}
        stores = nest.rewritten(lambda expr: substitute(expr, places)).stores
        return Task((both, *nest.axes[2:]), stores, nest.serial, "shared")
    return Task(nest.axes, nest.stores, nest.serial, "shared")


def in_a_team(block: Block) -> Block:
    result, recent = Block(), list[Task]()

    def wait() -> None:
        result.extend([Wait((), ())] * bool(recent))
        recent.clear()

    def clash(first: Task, second: Task) -> bool:
        common: frozenset[Buffer] = first.writes & (second.reads | second.writes)
        common |= first.reads & second.writes
        return not first.by == second.by == "first" and any(not b.is_private for b in common)

    for statement in block:
        if isinstance(statement, Loop):
            wait()
            result.append(Loop(statement.flag, in_a_team(statement.body)))
            continue
        task = _task(statement)
        if any(clash(earlier, task) for earlier in recent):
            wait()
        if any(
            b.role in ("scratch", "output") and not b.is_private for b in task.reads | task.writes
        ):
            recent.append(task)
        result.append(task)
    wait()
    return result
