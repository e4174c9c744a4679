"""Passes that keep values out of memory: inlining, fusing nests, and dropping dead stores.

They run before `reuse`, while a buffer that is written once holds one value for good. So a nest
that fills such buffers can move down, and they touch no other.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import TypeGuard

from jaxdescent.compiler.expressions import Expr, rewriter, substitute, walk
from jaxdescent.compiler.loops import (
    Block,
    Buffer,
    Loop,
    Nest,
    Store,
    is_varying,
    map_blocks,
    nests,
    statements,
)

DEEPEST = 48  # of an expression: the emitters recurse


def mark_varying(body: Block) -> None:
    """Find what differs between lanes. All other work is done once, for all the lanes."""
    stores = [store for nest in nests(body) for store in nest.stores]
    while stores != (rest := [s for s in stores if not _spreads(s)]):
        stores = rest


def _spreads(store: Store) -> bool:
    store.buffer.varying = store.buffer.varying or is_varying(*store.exprs)
    return store.buffer.varying


def drop_dead_stores(body: Block) -> Block:
    live = {s.flag for s in statements(body) if isinstance(s, Loop)}
    stores = [store for nest in nests(body) for store in nest.stores][::-1]
    live |= {store.buffer for store in stores if store.buffer.role == "output"}
    count = -1
    while count < (count := len(live)):
        for store in stores:
            if store.buffer in live:
                live.update(*(expr.buffers for expr in store.exprs))

    def pruned(block: Block) -> Block:
        return [
            s if isinstance(s, Loop) or s.writes <= live
            else replace(s, stores=tuple(store for store in s.stores if store.buffer in live))
            for s in block
            if s.writes & live
        ]  # fmt: skip

    return map_blocks(pruned, body)


def _written_once(body: Block) -> set[Buffer]:
    counts = Counter(buffer for nest in nests(body) for buffer in nest.writes)
    return {buffer for buffer, count in counts.items() if count == 1}


def _readers(body: Block) -> dict[Buffer, list[tuple[Nest, Expr]]]:
    readers = defaultdict(list)
    for nest in nests(body):
        for load in nest.loads:
            readers[load.attribute].append((nest, load))
    return readers


def _evaluations(nest: Nest, load: Expr) -> int:
    """How often the nest reaches this load, at most."""
    inner = [r for r in nest.reductions if load in walk(r.args)]
    variables = [*nest.axes, *(v for reduction in inner for v in reduction.attribute[1])]
    return math.prod(v.extent for v in variables)


def inline(body: Block) -> Block:
    """Compute a buffer where it is read, if that is in one place and no element is read twice."""
    once, readers = _written_once(body), _readers(body)

    def inline_block(block: Block) -> Block:
        inlined: dict[Buffer, Expr] = {}

        def rule(expr: Expr) -> Expr:
            if expr.op != "load" or expr.attribute not in inlined:
                return expr
            point = dict(zip(expr.attribute.axes, expr.args, strict=True))
            return substitute(inlined[expr.attribute], point)

        here, result = set(block), Block()
        for statement in block:
            if isinstance(statement, Loop):
                result.append(statement)
                continue
            nest = statement.rewritten(rewriter(rule, lambda e: not e.buffers.isdisjoint(inlined)))
            buffer, value = nest.stores[0].buffer, nest.stores[0].value
            if len(readers[buffer]) == 1 and buffer in once and not nest.reductions:
                reader, load = readers[buffer][0]
                movable = reader in here and reader.writes <= once and value.depth < DEEPEST
                if movable and _evaluations(reader, load) <= buffer.size:
                    inlined[buffer] = value
                    continue
            result.append(nest)
        return result

    return map_blocks(inline_block, body)


def with_epilogues(body: Block, too_long: Collection[str] = ()) -> Block:
    """Compute a reduction in the elementwise nest that reads it, so that it is never stored.

    This runs after `reuse`, so it must see that nothing on the way changes what is summed. A nest
    with one of the operations `too_long` stays apart.
    """
    once, readers = _written_once(body), _readers(body)

    def merged(block: Block) -> Block:
        result = list(block)
        for nest in (s for s in block if isinstance(s, Nest) and s.fills and s.axes):
            buffer, _, value, _, _ = nest.stores[0]
            if nest.reductions != [value] or buffer not in once or len(readers[buffer]) != 1:
                continue
            reader, load = readers[buffer][0]
            if reader not in result or reader.reductions or not reader.fills:
                continue
            if any(part.op in too_long and part.free for part in walk(reader.exprs)):
                continue
            start, end = result.index(nest), result.index(reader)
            is_unchanged = not any(s.writes & nest.reads for s in result[start : end + 1])
            if is_unchanged and Counter(load.args) == Counter(reader.axes):
                result[end] = _replaced(reader, load, value, nest.axes)
                del result[start]
        return result

    return map_blocks(merged, body)


def _replaced(nest: Nest, load: Expr, value: Expr, axes: tuple[Expr, ...]) -> Nest:
    there = substitute(value, dict(zip(axes, load.args, strict=True)))
    return nest.rewritten(rewriter(lambda e: there if e is load else e, lambda e: bool(e.buffers)))


def _joined(first: Nest, second: Nest) -> Nest | None:
    values = {store.buffer: store.value for store in first.stores}
    if first.axes != second.axes or any(
        load.args != second.axes for load in second.loads if load.attribute in values
    ):
        return None

    def forward(expr: Expr) -> Expr:
        return values.get(expr.attribute, expr) if expr.op == "load" else expr

    second = second.rewritten(rewriter(forward, lambda e: not e.buffers.isdisjoint(values)))
    if max(expr.depth for expr in second.exprs) > 2 * DEEPEST:
        return None
    return Nest(first.axes, first.stores + second.stores)


def fuse(body: Block) -> Block:
    """Merge a nest into the first one that reads it, if that reads it point for point."""
    once = _written_once(body)

    def is_plain(statement: Nest | Loop | None) -> TypeGuard[Nest]:
        if not isinstance(statement, Nest) or not statement.axes:
            return False
        return statement.fills and statement.writes <= once and not statement.reductions

    def fuse_block(block: Block) -> Block:
        later = Block()
        for statement in reversed(block):
            readers = (other for other in later if other.reads & statement.writes)
            reader = next(readers, None) if is_plain(statement) else None
            if is_plain(statement) and is_plain(reader) and (joined := _joined(statement, reader)):
                later[later.index(reader)] = joined
            else:
                later.insert(0, statement)
        return later

    return map_blocks(fuse_block, body)
