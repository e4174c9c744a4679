"""Whether two traces compute the same thing, once some of their arguments are known.

Tracing a number in place of passing it changes only where its arithmetic is done, unless the code
tested its type.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxdescent.core.flat import Flat, Operation, bind, opened, scan_counts
from jaxdescent.core.keys import from_bits, raw_bits
from jaxdescent.core.traced import Traced, describe_operation

TOLERANCE = 2e-3  # Python's arithmetic is in float64, and 1 - 0.9999 is not that close in float32
_LOOPS = ("scan", "while")


class Unfolded(Flat):
    """Loops and branches are opened too, since a plain number is written into their bodies."""

    def __init__(self, function: Traced, known: Mapping[int, Any]):
        code = function.codes[0]
        super().__init__(code.jaxpr)
        held = len(code.key_impls)
        closed_over = map(from_bits, function.closed_over[0], code.key_impls)
        self.constants |= zip(self.inputs, closed_over, strict=False)
        for place, value in known.items():
            number = self.inputs[held + place]
            self.constants[number] = np.asarray(value, self.types[number].dtype)
        self.arguments = [number for number in self.inputs if number not in self.constants]
        self.maker = {number: op for op in self.operations for number in op.outputs}
        self.varying = set(self.arguments)
        for eqn, inputs, outputs in self.operations:
            if eqn.primitive.name in _LOOPS or eqn.effects or self.varying.intersection(inputs):
                self.varying.update(outputs)

    def _through(
        self, eqn: core.JaxprEqn, inputs: Sequence[int], variables: Sequence[Any]
    ) -> list[int]:
        outputs = [self._new(variable.aval) for variable in variables]
        self.operations.append(Operation(eqn, tuple(inputs), tuple(outputs)))
        return outputs

    def _results(self, eqn: core.JaxprEqn, inputs: tuple[int, ...]) -> Sequence[int]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            branches = [self._call(branch, inputs[1:]) for branch in params["branches"]]
            choices = zip(eqn.outvars, *branches, strict=True)
            return [self._through(eqn, [inputs[0], *among], [v])[0] for v, *among in choices]
        if name == "scan":
            fixed, bodies = scan_counts(eqn)[0], [params["jaxpr"]]
            constants = [inputs[:fixed]]
        elif name == "while":
            cut = params["cond_nconsts"]
            fixed = cut + params["body_nconsts"]
            bodies = [params["cond_jaxpr"], params["body_jaxpr"]]
            constants = [inputs[:cut], inputs[cut:fixed]]
        else:
            return super()._results(eqn, inputs)
        turn = self._through(eqn, inputs[fixed:], opened(bodies[0])[0].invars[len(constants[0]) :])
        ends = [
            self._call(body, [*own, *turn]) for body, own in zip(bodies, constants, strict=True)
        ]
        return self._through(eqn, [*turn, *(n for end in ends for n in end)], eqn.outvars)

    def value(self, number: int) -> Any:
        """Of a value that is not varying."""
        if number not in self.constants:
            eqn, inputs, outputs = self.maker[number]
            if eqn.primitive.name == "cond":
                return self.value(inputs[1 + int(self.value(inputs[0]))])
            with jax.ensure_compile_time_eval():
                results = bind(eqn, list(map(self.value, inputs)), eqn.params)
            self.constants |= zip(outputs, results, strict=True)
        return self.constants[number]

    def source(self, number: int) -> int:
        """Past what JAX adds for an array and not for a number, and past choices that are known."""
        while number in self.varying and number in self.maker:
            eqn, (first, *others), _ = self.maker[number]
            name = eqn.primitive.name
            if name == "convert_element_type" and self._kind(number) == self._kind(first):
                number = first
            elif name in ("select_n", "cond") and first not in self.varying:
                if np.ptp(choice := np.asarray(self.value(first), int)):
                    break
                number = others[choice.flat[0]]
            else:
                break
        return number

    def _kind(self, number: int) -> bool:
        return jax.dtypes.issubdtype(self.types[number].dtype, np.inexact)

    def origin(self, number: int) -> tuple[Any, Sequence[int]]:
        """What made a value, and from which others."""
        if number not in self.maker:
            return self.arguments.index(number) if number in self.varying else None, ()
        eqn, inputs, outputs = self.maker[number]
        what = describe_operation(eqn)
        if eqn.primitive.name == "convert_element_type":  # beside a number, JAX makes it weak
            what = str(eqn.params["new_dtype"])
        elif eqn.primitive.name in (*_LOOPS, "cond"):
            what = f"{eqn.primitive.name}{eqn.params.get('length')}{eqn.params.get('reverse')}"
        return (what.split("callback")[0], outputs.index(number), len(inputs)), inputs


def _are_equal(first: Unfolded, a: int, second: Unfolded, b: int) -> bool:
    """Of two constants. Those that are made alike need not be worked out."""
    (ours, our_parts), (theirs, their_parts) = first.origin(a), second.origin(b)
    pairs = zip(our_parts, their_parts, strict=False)
    if ours and ours == theirs and all(_are_equal(first, x, second, y) for x, y in pairs):
        return True
    x, y = first.value(a), second.value(b)
    if x is y:
        return True
    x, y = (np.asarray(raw_bits(value)) for value in (x, y))
    if x.shape != y.shape and x.ndim and y.ndim:
        return False
    tolerance = TOLERANCE * (first._kind(a) or second._kind(b))
    return bool(np.allclose(x.astype(complex), y.astype(complex), tolerance, 0, equal_nan=True))


def compute_alike(
    one: Traced, known_to_one: Mapping[int, Any], other: Traced, known_to_other: Mapping[int, Any]
) -> bool:
    """Arguments are known by their place among the leaves; the rest are matched in order."""
    first, second = Unfolded(one, known_to_one), Unfolded(other, known_to_other)
    if len(first.outputs) != len(second.outputs):
        return False
    pending = list(zip(first.outputs, second.outputs, strict=True))
    seen = set()
    while pending:
        a, b = pending.pop()
        if (pair := (first.source(a), second.source(b))) in seen:
            continue
        seen.add(pair)
        a, b = pair
        if a not in first.varying and b not in second.varying:
            if not _are_equal(first, a, second, b):
                return False
            continue
        (ours, our_parts), (theirs, their_parts) = first.origin(a), second.origin(b)
        if ours != theirs:
            return False
        pending += zip(our_parts, their_parts, strict=True)
    return True
