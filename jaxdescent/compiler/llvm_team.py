"""Writes a routine of one lane as LLVM IR that each core of a team runs."""

import functools
from collections.abc import Callable

from jaxdescent.compiler.expressions import INDEX, Expr
from jaxdescent.compiler.llvm_inside import InsideALane
from jaxdescent.compiler.loops import Buffer, Nest, Routine, Wait
from jaxdescent.compiler.schedule import Scheduled
from jaxdescent.compiler.teams import is_for_each_core

# The count of arrivals only grows, so each meeting ends at the next multiple of the team's size.
# A core that has waited long gives way, in case the one that it waits for has no core.
_MEET = """\
declare i32 @sched_yield()
define internal void @meet(ptr %arrivals, i64 %size) noinline nounwind {
start:
  %before = atomicrmw add ptr %arrivals, i64 1 acq_rel
  %place = urem i64 %before, %size
  %begin = sub i64 %before, %place
  %goal = add i64 %begin, %size
  br label %look
look:
  %tries = phi i64 [0, %start], [%next, %wait], [%next, %yield]
  %now = load atomic i64, ptr %arrivals acquire, align 8
  %all = icmp uge i64 %now, %goal
  br i1 %all, label %done, label %wait
wait:
  %next = add i64 %tries, 1
  %long = icmp ugt i64 %next, 4000
  br i1 %long, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}"""


class InATeam(InsideALane):
    """It takes two more parameters, last: this core's number, and the count of arrivals."""

    def __init__(self, routine: Routine, width: int, size: int):
        self.size = size
        self.member = Buffer((), INDEX, "input")
        self.arrivals = Buffer((), INDEX, "output")
        self.shared_axis: Expr | None = None
        super().__init__(
            routine._replace(outputs=[*routine.outputs, self.member, self.arrivals]), width
        )
        self.declarations[_MEET] = None

    def ends_phase(self, statement: object) -> bool:
        return isinstance(statement, Wait)

    def has_only_its_own_memory(self) -> bool:
        return False

    def _buffers_of(self, nest: Nest) -> list[Buffer]:
        return [*super()._buffers_of(nest), self.member]

    def may_interleave(self, nest: Nest) -> bool:
        return self.shared_axis is None and nest.is_elementwise  # it would rename the axes

    def loop(
        self, variable: Expr, body: Callable[[], None], span: tuple[str, str] | None = None
    ) -> None:
        if variable is self.shared_axis:
            first, end = ((self.member.load(()) + n) * variable.extent / self.size for n in (0, 1))
            span = self.value(first).name, self.value(end).name
            self._if(first < end, functools.partial(super().loop, variable, body, span))
        else:
            super().loop(variable, body)

    def _if(self, when: Expr, body: Callable[[], None]) -> None:
        label, test = f"if{self.fresh()}", self.value(when)
        self.lines += [f"br {self.typed(test)}, label %{label}, label %{label}.end", f"{label}:"]
        body()
        self.lines += [f"br label %{label}.end", f"{label}.end:"]

    def nest(self, nest: Nest) -> None:
        if not isinstance(nest, Scheduled):
            self.lines.append(
                f"call void @meet(ptr {self.pointers[self.arrivals]}, i64 {self.size})"
            )
            return
        self.begin_nest(nest)
        self.shared_axis = next(iter(nest.schedule.shared), None)
        if self.shared_axis is None and not is_for_each_core(nest):
            self._if(self.member.load(()) < 1, functools.partial(super().nest, nest))
        else:
            super().nest(nest)
