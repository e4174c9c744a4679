"""A traced program as one list of operations, and which of its inputs each result depends on."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxdescent.core.traced import Traced, array_digest, describe_operation, once_for_each

# Opening these loses their derivative rules, so a flat program is run but never differentiated.
_CALLS = {
    "jit",
    "call",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
}


class Operation(NamedTuple):
    """Values are known by number."""

    eqn: core.JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def opened(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A program, and the arrays that it closed over."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind(eqn: Any, operands: Sequence[Any], params: Any) -> Sequence[Any]:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def scan_counts(eqn: Any) -> tuple[int, int]:
    """Where a scan's carried inputs begin, and where its stacked ones do."""
    body = opened(eqn.params["jaxpr"])[0]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    end = unstacked(eqn.invars, body.invars)
    return end - unstacked(eqn.outvars, body.outvars), end


class Flat:
    """Calls are opened, and a choice that is made by a constant is replaced by what it chooses."""

    def __init__(self, jaxpr: core.Jaxpr):
        self.operations: list[Operation] = []
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.uniform: dict[int, Any] = {}  # the one number that fills a value
        self.counters: dict[int, dict[int | None, int]] = {}  # see `_note_counters`
        self.inputs = [self._new(v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)]
        self.outputs = self._add(jaxpr, self.inputs)

    def _new(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        number = self._new(aval)
        self.constants[number] = value
        return number

    def _call(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr, arrays = opened(closed)
        held = [self._constant(v.aval, x) for v, x in zip(jaxpr.constvars, arrays, strict=True)]
        return self._add(jaxpr, [*held, *inputs])

    def _add(self, jaxpr: core.Jaxpr, inputs: Sequence[int]) -> list[int]:
        numbers = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return numbers[atom]
            number = self._constant(atom.aval, atom.val)
            if not self.types[number].shape and isinstance(self.types[number].dtype, np.dtype):
                self.uniform[number] = np.asarray(atom.val)
            return number

        for eqn in jaxpr.eqns:
            results = self._results(eqn, tuple(map(read, eqn.invars)))
            numbers.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn: core.JaxprEqn, inputs: tuple[int, ...]) -> Sequence[int]:
        name, first = eqn.primitive.name, self.uniform.get(inputs[0]) if inputs else None
        if name in _CALLS:
            return self._call(eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], inputs)
        if name == "cond" and first is not None:
            return self._call(eqn.params["branches"][int(first)], inputs[1:])
        if name == "select_n" and first is not None:
            return [inputs[1 + int(first)]]
        outputs = tuple(self._new(v.aval) for v in eqn.outvars)
        self.operations.append(Operation(eqn, inputs, outputs))
        if first is not None and name in ("broadcast_in_dim", "convert_element_type"):
            self.uniform[outputs[0]] = first.astype(self.types[outputs[0]].dtype)
        self._note_counters(eqn, inputs, outputs)
        return outputs

    def _note_counters(self, eqn: Any, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> None:
        """Follow `arange(n)` into an index, to tell that `x[arange(n), labels]` keeps to its row.

        A counter maps a column of the last axis, or None for all of them, to the axis along which
        it counts 0, 1, 2 and so on.
        """
        name, params = eqn.primitive.name, eqn.params
        axes = [self.counters.get(number, {}).get(None) for number in inputs]
        if name == "iota" and params["dtype"].kind in "iu" and params["dtype"].itemsize >= 4:
            self.counters[outputs[0]] = {None: params["dimension"]}
        elif name == "concatenate" and params["dimension"] == eqn.outvars[0].aval.ndim - 1:
            if all(v.aval.shape[-1] == 1 for v in eqn.invars):
                self.counters[outputs[0]] = {n: a for n, a in enumerate(axes) if a is not None}
        elif not axes or axes[0] is None:
            return
        elif name == "lt" and self.uniform.get(inputs[1]) == 0:  # the test for a negative index
            self.uniform[outputs[0]] = np.asarray(False)
        elif name == "convert_element_type" and params["new_dtype"].name in ("int32", "int64"):
            self.counters[outputs[0]] = {None: axes[0]}
        elif name == "broadcast_in_dim":
            axis = params["broadcast_dimensions"][axes[0]]
            if params["shape"][axis] == eqn.invars[0].aval.shape[axes[0]]:
                self.counters[outputs[0]] = {None: axis}

    def is_zeroed(self, operation: Operation) -> bool:
        is_product = operation.eqn.primitive.name == "mul"
        return is_product and any(self.uniform.get(number) == 0 for number in operation.inputs)

    def feeding_outputs(self) -> set[int]:
        """All the values that the results depend on. A factor of 0 cuts the link."""
        needed = set(self.outputs)
        for operation in reversed(self.operations):
            if needed.intersection(operation.outputs) and not self.is_zeroed(operation):
                needed.update(operation.inputs)
        return needed


flatten = once_for_each(Flat)


def arguments_read(function: Traced) -> list[bool]:
    """For each leaf of the arguments, whether the results depend on it."""
    jaxpr = function.codes[0].jaxpr
    flat = flatten(jaxpr)
    needed = flat.feeding_outputs()
    return [number in needed for number in flat.inputs[len(jaxpr.constvars) :]]


def drifting_state(gradient: Traced, params: int, state: int) -> list[bool]:
    """For each leaf of a step's state, whether the params have no hand in it, as in a counter."""
    if not state:
        return []
    flat, held = flatten(gradient.codes[0].jaxpr), len(gradient.closed_over[0])
    before, after = flat.inputs[held + params :][:state], flat.outputs[1 : 1 + state]
    following, count = set(flat.inputs[held : held + params]), 0
    while count < (count := len(following)):
        for _, inputs, outputs in flat.operations:
            following.update(outputs if following.intersection(inputs) else ())
        following.update(old for old, new in zip(before, after, strict=True) if new in following)
    return [old not in following for old in before]


def always_zero(function: Traced) -> list[bool]:
    """For each leaf of the results, whether it is 0 whatever the arguments."""
    flat = flatten(function.codes[0].jaxpr)
    return [bool(flat.uniform.get(number) == 0) for number in flat.outputs]


def live_digest(function: Traced) -> str:
    """A digest of what the results are computed from, and of nothing else."""
    flat, closed_over = flatten(function.codes[0].jaxpr), function.closed_over[0]
    needed = flat.feeding_outputs()
    arrays = flat.constants | dict(zip(flat.inputs, closed_over, strict=False))
    names = {n: str(place) for place, n in enumerate(flat.inputs[len(closed_over) :])}
    names |= {number: array_digest(x) for number, x in arrays.items() if number in needed}
    for operation in flat.operations:
        if needed.intersection(operation.outputs):
            read = [] if flat.is_zeroed(operation) else [names[n] for n in operation.inputs]
            text = hashlib.sha256(f"{describe_operation(operation.eqn)}{read}".encode()).hexdigest()
            names |= {number: f"{text}{place}" for place, number in enumerate(operation.outputs)}
    return str([names[number] for number in flat.outputs])
