"""Passes that save memory: updating in place, and sharing space between scratch buffers."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from jaxdescent.compiler.expressions import Expr, rewriter
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, statements


def _copied(statement: Nest | Loop) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if the statement only copies one buffer to another."""
    if isinstance(statement, Loop) or len(statement.stores) > 1 or not statement.fills:
        return None
    target, value = statement.stores[0].buffer, statement.stores[0].value
    if (
        value.op == "load"
        and value.args == statement.axes
        and value.attribute.shape == target.shape
    ):
        return value.attribute, target
    return None


class _Merger:
    def __init__(self) -> None:
        self.merged_into: dict[Buffer, Buffer] = {}

    def find(self, buffer: Buffer) -> Buffer:
        while buffer in self.merged_into:
            buffer = self.merged_into[buffer]
        return buffer

    def _overwrites_safely(self, statement: Nest | Loop, target: Buffer) -> bool:
        """Whether it reads the target only at the point that it is about to write."""
        if isinstance(statement, Loop) or not statement.fills or statement.reductions:
            return False
        loads = [load for load in statement.loads if self.find(load.attribute) is target]
        return all(load.args == statement.axes for load in loads)

    def merge_copies(self, block: Block, outer: frozenset[Buffer]) -> None:
        """Make the source of a copy be its target, wherever nothing could tell the difference."""
        defined = set(outer)
        for statement in block:
            if isinstance(statement, Loop):
                self.merge_copies(statement.body, frozenset(defined))
            else:
                defined |= statement.writes
        reads = [set(map(self.find, s.reads)) for s in block]
        writes = [set(map(self.find, s.writes)) for s in block]
        for place in reversed(range(len(block))):
            if not (pair := _copied(block[place])):
                continue
            source, target = map(self.find, pair)
            if source is not target:
                if source in outer or not source.role == target.role == "scratch":
                    continue
                first = next(n for n, written in enumerate(writes) if source in written)
                between, after = range(first + 1, place), range(place + 1, len(block))
                last_read = max((n for n in after if source in reads[n]), default=place)
                if (
                    source.varying != target.varying
                    or target in writes[first]
                    or (
                        target in reads[first] and not self._overwrites_safely(block[first], target)
                    )
                    or any(target in reads[n] or target in writes[n] for n in between)
                    or any(source in writes[n] for n in after)
                    or any(target in writes[n] for n in range(place + 1, last_read + 1))
                ):
                    continue
                self.merged_into[source] = target
                for accessed in (*reads, *writes):
                    if source in accessed:
                        accessed.remove(source)
                        accessed.add(target)
            reads[place], writes[place] = set(), set()

    def renamed(self, block: Block) -> Block:
        def rule(expr: Expr) -> Expr:
            return self.find(expr.attribute).load(expr.args) if expr.op == "load" else expr

        rewrite = rewriter(rule, lambda e: not e.buffers.isdisjoint(self.merged_into.keys()))
        result = Block()
        for statement in block:
            if isinstance(statement, Loop):
                result.append(Loop(self.find(statement.flag), self.renamed(statement.body)))
                continue
            nest = statement.rewritten(rewrite)
            stores = tuple(s._replace(buffer=self.find(s.buffer)) for s in nest.stores)
            nest = replace(nest, stores=stores)
            if (pair := _copied(nest)) is None or pair[0] is not pair[1]:
                result.append(nest)
        return result


def update_in_place(body: Block) -> Block:
    merger = _Merger()
    merger.merge_copies(body, frozenset())
    return merger.renamed(body)


def allocate(
    body: Block,
    size_of: Callable[[Buffer], int],
    ends_phase: Callable[[Nest | Loop], bool] = lambda _: True,
) -> tuple[dict[Buffer, int], int]:
    """An offset for each scratch buffer whose `size_of` is not 0, and the space that they take.

    Buffers that are used in the same phase do not share space.
    """
    order = list(statements(body))
    times = list(itertools.accumulate(map(ends_phase, order), initial=0))
    spans: dict[Buffer, list[int]] = {}
    for place, (statement, time) in enumerate(zip(order, times, strict=False)):
        if isinstance(statement, Nest):
            for buffer in statement.buffers:
                span = spans.setdefault(buffer, [time, time])
                span[1] = max(span[1], time)
        else:  # what a loop takes from outside must last through all its turns
            end = times[place + sum(1 for _ in statements(statement.body))]
            for buffer in (statement.reads | statement.writes) & spans.keys():
                spans[buffer][1] = max(spans[buffer][1], end)
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []  # offset, end, last time
    total = 0
    for buffer, (first, last) in spans.items():
        if buffer.role == "scratch" and (size := size_of(buffer)):
            alive, offset = sorted(entry for entry in alive if entry[2] >= first), 0
            for start, end, _ in alive:
                if offset + size <= start:
                    break
                offset = end
            offsets[buffer], total = offset, max(total, offset + size)
            alive.append((offset, offset + size, last))
    return offsets, total
