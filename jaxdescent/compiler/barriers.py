"""Orders a block's work so that its threads wait for each other as seldom as they can.

Indices are worked out for every thread, which shows just which warps touch each element. Where
only one does, the warp need only wait for itself.
"""

import math
from typing import Literal

import numpy as np

from jaxdescent.compiler.emitter import dense_strides, flat_index
from jaxdescent.compiler.expressions import TRUE, Expr, variable
from jaxdescent.compiler.loops import Block, Buffer, Loop, Nest, Wait, fill
from jaxdescent.compiler.ranges import is_static, tabulate
from jaxdescent.compiler.threads import WARP, Shared, in_two_stages, shared_out, thread_of

MOST_TABULATED = 2**19  # accesses by one load or store
# For a buffer: the warps, as bits, that read each element, and those that write it.
Touches = dict[Buffer, np.ndarray]


def is_fetch(statement: Nest | Loop) -> bool:
    """Whether it only copies words of the inputs to scratch space, as a card can unattended."""
    if isinstance(statement, Loop) or len(statement.stores) != 1:
        return False
    buffer, _, value, combiner, when = statement.stores[0]
    is_copy = value.op == "load" and value.attribute.role == "input" and combiner == "set"
    is_word = np.dtype(buffer.dtype).itemsize == 4 and buffer.role == "scratch"
    return is_copy and is_word and not statement.serial and when is TRUE


def with_fetches_first(block: Block) -> Block:
    """What a loop fetches for its next turn goes to a second buffer, so it can set out early."""
    result, read = Block(), set[Buffer]()
    for statement in block:
        if isinstance(statement, Loop):
            statement = Loop(statement.flag, with_fetches_first(statement.body))
        elif is_fetch(statement) and statement.fills and statement.writes <= read:
            target, _, value, _, _ = statement.stores[0]
            spare = Buffer(target.shape, target.dtype, varying=target.varying)
            makers = [n for n, other in enumerate(result) if other.writes & statement.reads]
            result.insert(max(makers, default=-1) + 1, fill(spare, value))
            statement = fill(target, spare.load(spare.axes))
        result.append(statement)
        read |= statement.reads
    return result


def _warps_at(nest: Shared, buffer: Buffer, index: tuple[Expr, ...], thread: Expr) -> np.ndarray:
    # An index that depends on data may be anywhere along its axis.
    known = (i if is_static(i) else variable(n) for i, n in zip(index, buffer.shape, strict=True))
    place = flat_index(list(known), dense_strides(buffer))
    extents = {thread: nest.warps * WARP} | {v: v.extent for v in place.free - {thread}}
    if math.prod(extents.values()) > MOST_TABULATED:
        return np.full(buffer.size, 2**nest.warps - 1, np.uint32)
    grids = np.ix_(*map(np.arange, extents.values()))
    places = tabulate(place, dict(zip(extents, grids, strict=True)))
    warps = np.zeros(buffer.size, np.uint32)
    for warp, own in enumerate(np.split(places + 0 * grids[0], nest.warps)):
        warps[own] |= np.uint32(1 << warp)
    return warps


def _touches(nest: Shared, thread: Expr) -> Touches:
    found: Touches = {}
    loads = [(load.attribute, load.args, 0) for load in nest.loads]
    for buffer, index, row in loads + [(s.buffer, s.at, 1) for s in nest.stores]:
        if buffer.role in ("scratch", "output") and not buffer.is_private:
            both = found.setdefault(buffer, np.zeros((2, buffer.size), np.uint32))
            both[row] |= _warps_at(nest, buffer, index, thread)
    return found


def _conflict(before: Touches, after: Touches) -> Literal["block", "warp"] | None:
    found: Literal["warp"] | None = None
    for buffer in before.keys() & after.keys():
        (read, written), (reading, writing) = before[buffer], after[buffer]
        for first, second in (written, reading | writing), (read, writing):
            if len(warps := (first | second)[(first != 0) & (second != 0)]):
                if (warps & (warps - 1)).any():
                    return "block"
                found = "warp"
    return found


class _Ordering:
    def __init__(self, block: Block, threads: int):
        self.result, self.thread = Block(), thread_of(threads)
        left = Block()
        for s in block:
            if isinstance(s, Loop):
                left.append(Loop(s.flag, _Ordering(s.body, threads).result))
            else:
                left += [shared_out(nest, threads) for nest in in_two_stages(s, threads)]
        self.touches: dict[Nest, Touches] = {
            s: _touches(s, self.thread) for s in left if isinstance(s, Shared)
        }
        self.recent: Touches = {}  # since the last barrier
        self.fetching: Touches = {}
        self.stopped: set[Nest | Loop] = set()  # by the need for a barrier
        needs = {
            s: {o for o in left[:n] if o.writes & (s.reads | s.writes) or o.reads & s.writes}
            for n, s in enumerate(left)
        }
        while needs:
            chosen = min((s for s, earlier in needs.items() if not earlier), key=self._reluctance)
            self._add(chosen)
            del needs[chosen]
            for earlier in needs.values():
                earlier.discard(chosen)
        self._wait_for_everything()

    def _needs_a_fetch(self, statement: Nest | Loop) -> bool:
        return not (statement.reads | statement.writes).isdisjoint(self.fetching)

    def _reluctance(self, statement: Nest | Loop) -> int:
        if isinstance(statement, Loop):
            return 4
        if self._needs_a_fetch(statement):
            return 3
        if statement in self.stopped or _conflict(self.recent, self.touches[statement]) == "block":
            self.stopped.add(statement)
            return 2
        return int(not is_fetch(statement))

    def _note(self, touches: Touches) -> None:
        for buffer, warps in touches.items():
            self.recent[buffer] = self.recent.get(buffer, 0) | warps

    def _wait(self, scope: Literal["block", "warp", "fetches"] | None) -> None:
        if scope == "fetches":
            self._note(self.fetching)
            self.fetching = {}
        elif scope == "block":
            self.recent, self.stopped = {}, set()
        self.result += [Wait((), (), scope=scope)] if scope else []

    def _wait_for_everything(self) -> None:
        self._wait("fetches" if self.fetching else None)
        self._wait("block" if self.recent else None)

    def _add(self, statement: Nest | Loop) -> None:
        if isinstance(statement, Loop):
            self._wait_for_everything()
        else:
            touches = self.touches[statement]
            self._wait("fetches" if self._needs_a_fetch(statement) else None)
            self._wait(_conflict(self.recent, touches))
            self._note(touches)
            if is_fetch(statement):
                self.fetching |= {b: touches[b] for b in statement.writes if b in touches}
        self.result.append(statement)


def with_barriers(body: Block, threads: int) -> Block:
    """Each nest as a thread runs it, with a `Wait` wherever one is needed."""
    return _Ordering(body, threads).result
