"""Scalar expressions over loop variables. Equal expressions are the same object.

Operations keep StableHLO's names, and comparisons are "EQ", "LT" and so on. Beside them:

    constant   attribute: the value
    variable   attribute: (name, extent)
    load       attribute: the buffer; arguments: an index for each of its axes
    reduce     attribute: (combiner, variables); argument: what is combined
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

INDEX = "int64"
COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_names = itertools.count()


class Expr:
    __slots__ = ("__weakref__", "args", "attribute", "buffers", "depth", "dtype", "free", "op")
    op: str
    dtype: str
    args: tuple["Expr", ...]
    attribute: Any
    free: frozenset["Expr"]  # the variables it depends on
    buffers: frozenset[Any]  # that it loads from
    depth: int

    @property
    def extent(self) -> int:
        return self.attribute[1]

    def like(self, value: Any) -> "Expr":
        return value if isinstance(value, Expr) else constant(value, self.dtype)

    def apply(self, op: str, *others: Any) -> "Expr":
        return apply(op, self, *map(self.like, others))

    def to(self, dtype: str) -> "Expr":
        return self if dtype == self.dtype else make("convert", dtype, (self,))

    def bits_as(self, dtype: str) -> "Expr":
        return make("bitcast_convert", dtype, (self,))

    def where(self, then: Any, otherwise: Any) -> "Expr":
        typed = then if isinstance(then, Expr) else otherwise
        if self.op == "constant":
            return typed.like(then if self.attribute else otherwise)
        return make("select", typed.dtype, (self, typed.like(then), typed.like(otherwise)))

    def clip(self, low: Any, high: Any) -> "Expr":
        return self.apply("maximum", low).apply("minimum", high)

    def __add__(self, other: Any) -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Expr":
        return self.apply("subtract", other)

    def __mul__(self, other: Any) -> "Expr":
        return self.apply("multiply", other)

    def __truediv__(self, other: Any) -> "Expr":
        return self.apply("divide", other)

    def __mod__(self, other: Any) -> "Expr":
        return self.apply("remainder", other)

    def __and__(self, other: Any) -> "Expr":
        return self.apply("and", other)

    def __or__(self, other: Any) -> "Expr":
        return self.apply("or", other)

    def __lt__(self, other: Any) -> "Expr":
        return self.apply("LT", other)

    def __gt__(self, other: Any) -> "Expr":
        return self.apply("GT", other)

    def __neg__(self) -> "Expr":
        return self.apply("negate")

    def __abs__(self) -> "Expr":
        return self.apply("abs")

    def __invert__(self) -> "Expr":
        return self.apply("xor", True if self.dtype == "bool" else -1)


_interned: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()
_NOTHING: frozenset[Any] = frozenset()


def make(op: str, dtype: str, args: tuple[Expr, ...] = (), attribute: Any = None) -> Expr:
    # The text of a constant tells 0.0 from -0.0, and makes NaN equal to itself.
    key = op, dtype, args, repr(attribute) if op == "constant" else attribute
    found = _interned.get(key)
    if found is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.args, new.attribute = op, dtype, args, attribute
    new.free, new.buffers, new.depth = _NOTHING, _NOTHING, 0
    for arg in args:
        new.free, new.buffers = new.free | arg.free, new.buffers | arg.buffers
        new.depth = max(new.depth, arg.depth + 1)
    if op == "variable":
        new.free = frozenset([new])
    elif op == "load":
        new.buffers |= {attribute}
    elif op == "reduce":
        new.free -= set(attribute[1])
    return _interned.setdefault(key, new)


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


@functools.lru_cache(4096)
def _whole(value: int, dtype: str) -> Expr:
    return make("constant", dtype, attribute=np.uint64(value % 2**64).astype(dtype).item())


def constant(value: Any, dtype: str = INDEX) -> Expr:
    if not is_float(dtype):
        return _whole(int(value), dtype)
    return make("constant", dtype, attribute=np.array(value, float).astype(dtype).item())


ZERO, TRUE = constant(0), constant(True, "bool")
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": max,
    "minimum": min,
}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def apply(op: str, *args: Expr) -> Expr:
    first, last = args[0], args[-1]
    if first.dtype == INDEX and last.op == "constant":
        if first.op == "constant" and op in _FOLDS:
            return constant(_FOLDS[op](first.attribute, last.attribute))
        if _NEUTRAL.get(op) == last.attribute:
            return first
    if (op == "add" and first is ZERO) or (op == "and" and first is TRUE):
        return last
    if op == "and" and last is TRUE:
        return first
    return make(op, "bool" if op in COMPARISONS else first.dtype, args)


def variable(extent: int, name: Any = None) -> Expr:
    """A loop variable. With no name it is a fresh one; with an extent of 1 it is simply 0."""
    if extent == 1:
        return ZERO
    return make("variable", INDEX, attribute=(f"k{next(_names)}" if name is None else name, extent))


def identity_of(combiner: str, dtype: str) -> Expr:
    if combiner in ("add", "or"):
        return constant(0, dtype)
    if combiner in ("multiply", "and"):
        return constant(-1 if combiner == "and" else 1, dtype)
    if is_float(dtype):
        return constant(-math.inf if combiner == "maximum" else math.inf, dtype)
    if dtype == "bool":
        return constant(combiner == "minimum", dtype)
    limits = np.iinfo(dtype)
    return constant(limits.min if combiner == "maximum" else limits.max, dtype)


def reduce(combiner: str, variables: Iterable[Expr], body: Expr) -> Expr:
    variables = tuple(v for v in variables if v is not ZERO)
    points = math.prod(v.extent for v in variables)
    if points > 4:
        return make("reduce", body.dtype, (body,), (combiner, variables))
    # So few terms are plain elementwise work, which fuses with its neighbours.
    total = identity_of(combiner, body.dtype)
    for number, point in enumerate(itertools.product(*(range(v.extent) for v in variables))):
        term = substitute(body, dict(zip(variables, map(constant, point), strict=True)))
        total = apply(combiner, total, term) if number else term
    return total


def rebuilt(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == expr.args:
        return expr
    return (
        apply(expr.op, *args)
        if expr.op in _FOLDS
        else make(expr.op, expr.dtype, args, expr.attribute)
    )


def rewriter(
    rule: Callable[[Expr], Expr], concerns: Callable[[Expr], bool]
) -> Callable[[Expr], Expr]:
    """Applies `rule` from the leaves up, in the parts of an expression that it `concerns`."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        if expr not in done:
            done[expr] = (
                rule(rebuilt(expr, tuple(map(rewrite, expr.args)))) if concerns(expr) else expr
            )
        return done[expr]

    return rewrite


def substitution(values: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    changed = {v for v, value in values.items() if v is not value}

    def rule(part: Expr) -> Expr:
        return values.get(part, part) if part.op == "variable" else part

    return rewriter(rule, lambda part: not changed.isdisjoint(part.free))


def substitute(expr: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return substitution(values)(expr)


def walk(roots: Iterable[Expr], into: Callable[[Expr], bool] = lambda _: True) -> Iterator[Expr]:
    """Each distinct part of the roots. It looks inside a part only if `into(part)`."""
    seen, stack = set(), list(roots)[::-1]
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            if into(expr):
                stack += expr.args[::-1]
