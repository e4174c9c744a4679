"""What the emitters share: the order of evaluation, with work hoisted out of the loops."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxdescent.compiler.expressions import ZERO, Expr, identity_of, is_float, walk
from jaxdescent.compiler.loops import Buffer, Index, Nest

Code = TypeVar("Code")


def flat_index(index: Index, strides: Sequence[int]) -> Expr:
    """Constant parts come last, where they fold into the address."""
    total, fixed = ZERO, 0
    for position, stride in zip(index, strides, strict=True):
        if position.op == "add" and position.args[1].op == "constant":
            position, fixed = position.args[0], fixed + position.args[1].attribute * stride
        total = total + position * stride
    return total + fixed


def dense_strides(buffer: Buffer) -> list[int]:
    strides = [1] * len(buffer.shape)
    for axis in reversed(range(1, len(strides))):
        strides[axis - 1] = strides[axis] * buffer.shape[axis]
    return strides


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    """NaN wins. Against a constant that takes a single instruction."""
    if a.op == "constant":
        a, b = b, a
    loses = a.apply("LT" if op == "maximum" else "GT", b)
    if is_float(a.dtype) and (b.op != "constant" or b.attribute != b.attribute):
        return b.apply("NE", b).where(b, loses.where(b, a))
    return loses.where(b, a)


def simplified(expr: Expr) -> Expr | None:
    """The same by compare and select, where a target's own instruction would not do."""
    op, args = expr.op, expr.args
    if op in ("maximum", "minimum"):
        return _extremum(op, *args)
    if op in ("negate", "abs") and not is_float(expr.dtype):
        negated = args[0].like(0) - args[0]
        return negated if op == "negate" else (args[0] < 0).where(negated, args[0])
    return None


class Emitter[Code]:
    """Evaluates each expression once, in the outermost loop that has all its variables."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: dict[Expr, Code] = {}
        self._reductions: list[Expr] = []
        self._names = 0

    def operation(self, expr: Expr) -> Code:
        """Emit anything but a variable or a reduction."""
        raise NotImplementedError

    def loop(self, variable: Expr, body: Callable[[], None]) -> None:
        """Emit a loop. It puts the variable in `known` before it calls `body`."""
        raise NotImplementedError

    def accumulator(self, reduction: Expr, start: Expr) -> Expr:
        """Declare a running total. The result reads it, wherever it is next evaluated."""
        raise NotImplementedError

    def assign(self, accumulator: Expr, value: Expr) -> None:
        raise NotImplementedError

    def fresh(self) -> int:
        self._names += 1
        return self._names

    def value(self, expr: Expr) -> Code:
        if expr not in self.known:
            if expr.op == "reduce":
                self._reduce(expr)
            else:
                self.known[expr] = self.operation(expr)
        return self.known[expr]

    def scoped(self, body: Callable[[], None]) -> None:
        outer, self.known = self.known, self.known.copy()
        body()
        self.known = outer

    def loops(
        self, variables: Sequence[Expr], roots: Sequence[Expr], body: Callable[[], None]
    ) -> None:
        """Run `body`, which evaluates `roots`, at each point of the variables."""
        if not variables:
            return body()

        def is_ready(expr: Expr) -> bool:
            return self.known.keys() >= expr.free

        for part in walk(roots, lambda expr: not is_ready(expr)):
            if is_ready(part):
                self.value(part)
        inner = variables[1:]
        self.scoped(lambda: self.loop(variables[0], lambda: self.loops(inner, roots, body)))

    def begin_nest(self, nest: Nest) -> None:
        self.known, self._reductions = {}, nest.reductions

    def _reduce(self, expr: Expr) -> None:
        combiner, variables = expr.attribute
        group = [
            other
            for other in self._reductions
            if other.attribute == expr.attribute
            and other.free == expr.free
            and other not in self.known
        ]
        totals = [self.accumulator(r, identity_of(combiner, r.dtype)) for r in group]

        def add_terms() -> None:
            for total, reduction in zip(totals, group, strict=True):
                self.assign(total, total.apply(combiner, reduction.args[0]))

        self.loops(variables, [reduction.args[0] for reduction in group], add_terms)
        for total, reduction in zip(totals, group, strict=True):
            self.known[reduction] = self.value(total)
