"""Rewrites a program over all the rows as passes over blocks of them, with the same results.

The row axis is followed from the data through each operation. Where it is reduced, the blocks'
parts are combined; where rows are coupled in any other way, the value is put together whole. What
needs such a result back at the rows, as a variance needs the mean, runs in a later pass.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdescent.core.flat import Flat, Operation, bind, flatten, opened, scan_counts
from jaxdescent.core.splits import Form, Signature, Split, resized, splits

Values = dict[tuple[int, Form], Any]


class Block(NamedTuple):
    """`size` rows from `start` on, out of `rows`."""

    start: Any
    size: int
    rows: int

    def extent(self, whole: int) -> int:
        return whole // self.rows * self.size

    def offset(self, whole: int) -> Any:
        return whole // self.rows * self.start

    def part_of(self, value: Any, form: Form) -> Any:
        if not isinstance(form, int):  # of a sum, the first block takes all
            return jnp.where(self.start == 0, value, jnp.zeros_like(value))
        whole = value.shape[form]
        return jax.lax.dynamic_slice_in_dim(
            value, self.offset(whole), self.extent(whole), form, allow_negative_indices=False
        )


class _CoupledError(Exception):
    """The body of a scan needs more than one pass, so the scan must be done whole."""


class Step(NamedTuple):
    operation: Operation
    split: Split
    body: "Passes | None" = None  # of a scan


def _shifted(forms: Sequence[Form], by: int) -> list[Form]:
    return [form + by if isinstance(form, int) else form for form in forms]


class Passes:
    """`forms` are those of the inputs. Passes are numbered down to 0, which is the last."""

    def __init__(self, flat: Flat, forms: Sequence[Form], rows: int, is_body: bool = False):
        self.flat, self.rows, self.is_body = flat, rows, is_body
        self.forms: dict[int, Form] = defaultdict(
            lambda: None, zip(flat.inputs, forms, strict=True)
        )
        self._by_rows: dict[int, Step] = {}  # by the operation's place
        # In each pass: what runs on a block, what it makes whole, and what then runs once.
        self.steps: dict[int, list[Step]] = defaultdict(list)
        self.collected: dict[int, list[int]] = defaultdict(list)
        self.after: dict[int, list[Operation]] = defaultdict(list)
        self.inputs_read: dict[int, list[int]] = defaultdict(list)
        live = self._live()
        for place, operation in enumerate(flat.operations):
            if place in live and (step := self._following_rows(operation)):
                self._by_rows[place] = step
                self.forms.update(zip(operation.outputs, step.split.outputs, strict=True))

    def _live(self) -> set[int]:
        needed, places = set(self.flat.outputs), set()
        for place, (eqn, inputs, outputs) in reversed(list(enumerate(self.flat.operations))):
            if eqn.effects or needed.intersection(outputs):
                needed.update(inputs)
                places.add(place)
        return places

    def _splits(self, operation: Operation) -> Iterator[Split]:
        eqn, inputs, outputs = operation
        types, counters = self.flat.types, self.flat.counters
        before, after = (
            [getattr(types[n], "shape", ()) for n in side] for side in (inputs, outputs)
        )
        of_indices = counters.get(inputs[1], {}) if len(inputs) > 1 else {}
        return splits(
            eqn.primitive.name, Signature(eqn.params, before, after, of_indices), self.rows
        )

    def _following_rows(self, operation: Operation) -> Step | None:
        """How to run an operation on the blocks that reach it; None if it is done whole."""
        forms = [self.forms[number] for number in operation.inputs]
        if not self.is_body:  # a reduction is completed before anything reads it
            forms = [form if isinstance(form, int) else None for form in forms]
        if all(form is None for form in forms) or operation.eqn.effects:
            return None
        if operation.eqn.primitive.name == "scan":
            try:
                return self._scan(operation, forms)
            except _CoupledError:
                return None
        for split in self._splits(operation):
            if all(
                form in (None, wanted) for form, wanted in zip(forms, split.inputs, strict=True)
            ):
                return Step(operation, split)
        return None

    def _scan(self, operation: Operation, forms: list[Form]) -> Step:
        (begin, end), jaxpr = scan_counts(operation.eqn), opened(operation.eqn.params["jaxpr"])[0]
        flat, held = flatten(jaxpr), [None] * len(jaxpr.constvars)
        if 0 in forms[end:]:  # it runs along the rows, as lax.map does
            if begin < end or any(form is not None for form in forms[:end]):
                raise _CoupledError
            if any(form not in (0, None) for form in forms[end:]):
                raise _CoupledError
            inputs = (*forms[:end], *[0] * len(forms[end:]))
            body = Passes(flat, [None] * len(flat.inputs), self.rows, is_body=True)
            body.schedule([None] * len(flat.outputs))
            return Step(operation, Split(inputs, (0,) * len(flat.outputs)), body)
        while True:
            body = Passes(flat, [*held, *forms[:end], *_shifted(forms[end:], -1)], self.rows, True)
            made = [body.forms[number] for number in flat.outputs]
            carried = [
                new if old is None else old
                for old, new in zip(forms[begin:end], made, strict=False)
            ]
            if any(isinstance(form, str) and form != "sum" for form in carried):
                raise _CoupledError
            if carried == forms[begin:end]:
                break
            forms[begin:end] = carried
        body.schedule([*carried, *made[len(carried) :]])
        return Step(
            operation, Split(tuple(forms), (*carried, *_shifted(made[len(carried) :], 1))), body
        )

    def schedule(self, output_forms: Sequence[Form]) -> "Passes":
        """Put each operation in the last pass that can have it, so that little is done twice."""
        self.output_forms = output_forms
        # For each value and form, the passes that read it. For a whole value: that must end first.
        wanted: dict[int, dict[Form, set[int]]] = defaultdict(lambda: defaultdict(set))
        for number, form in zip(self.flat.outputs, output_forms, strict=True):
            wanted[number][form].add(0)

        def add(step: Step, passes: set[int]) -> None:
            for turn in passes:
                self.steps[turn].insert(0, step)
                for number, form in zip(step.operation.inputs, step.split.inputs, strict=True):
                    wanted[number][form].add(turn + (form is None))

        def whole_by(number: int) -> int | None:
            """The pass by whose end it must be whole, to serve the forms that are still wanted."""
            forms = wanted[number].items()
            return max((max(turns) + (f is not None) for f, turns in forms if turns), default=None)

        def passes_making(number: int) -> set[int]:
            form = self.forms[number]
            # Outside a scan, a reduction that is wanted as part of another is completed first.
            is_passed_on = isinstance(form, int) or (self.is_body and form is not None)
            passes = wanted[number].pop(form, set()) if is_passed_on else set()
            if (turn := whole_by(number)) is None:
                return passes
            if self.is_body:
                raise _CoupledError
            self.collected[turn].append(number)
            return passes | {turn}

        for place, operation in reversed(list(enumerate(self.flat.operations))):
            if step := self._by_rows.get(place):
                add(step, set().union(*map(passes_making, operation.outputs)))
                continue
            # What does not come from the rows, such as a broadcast constant, is made in blocks too.
            if len(operation.outputs) == 1 and all(
                not isinstance(self.forms[number], int) for number in operation.inputs
            ):
                asked = wanted[operation.outputs[0]]
                for split in self._splits(operation) if set(asked) - {None} else ():
                    if isinstance(split.outputs[0], int) and split.outputs[0] in asked:
                        add(Step(operation, split), asked.pop(split.outputs[0]))
            turns = [turn for turn in map(whole_by, operation.outputs) if turn is not None]
            if turns or operation.eqn.effects:
                self.after[max(turns, default=0)].insert(0, operation)
                for number in operation.inputs:
                    wanted[number][None].add(max(turns, default=0))
        for number in self.flat.inputs:
            for turn in passes_making(number) if self.forms[number] is not None else ():
                self.inputs_read[turn].append(number)
        self.count = 1 + max([*self.steps, *self.collected, *self.after], default=0)
        return self

    def read(self, values: Values, number: int, form: Form, block: Block) -> Any:
        if (number, form) not in values:
            values[number, form] = block.part_of(values[number, None], form)
        return values[number, form]

    def given(self, inputs: Sequence[Any]) -> Values:
        pairs = zip(self.flat.inputs, inputs, strict=True)
        constants: Values = {(number, None): x for number, x in self.flat.constants.items()}
        return constants | {(number, self.forms[number]): x for number, x in pairs}

    def run_whole(self, turn: int, values: Values) -> None:
        for eqn, inputs, outputs in self.after.get(turn, ()):
            results = bind(eqn, [values[number, None] for number in inputs], eqn.params)
            values.update({(n, None): x for n, x in zip(outputs, results, strict=True)})

    def run_block(self, turn: int, values: Values, block: Block) -> None:
        for step in self.steps.get(turn, ()):
            _, inputs, outputs = step.operation
            pairs = zip(inputs, step.split.inputs, strict=True)
            operands = [self.read(values, number, form, block) for number, form in pairs]
            results = (_scan_block if step.body else _operation_block)(step, operands, block)
            values.update(zip(zip(outputs, step.split.outputs, strict=True), results, strict=True))


def _operation_block(step: Step, operands: list[Any], block: Block) -> Sequence[Any]:
    eqn, split = step.operation.eqn, step.split
    name, axis = eqn.primitive.name, split.outputs[0]
    if not isinstance(axis, int):
        return bind(eqn, operands, eqn.params)
    whole = eqn.outvars[0].aval.shape[axis]  # type: ignore[attr-defined]
    if split.counter is not None:
        indices = operands[1]
        is_counter = jnp.arange(indices.shape[-1]) == split.counter
        operands[1] = indices - (is_counter * block.offset(whole)).astype(indices.dtype)
    results = bind(eqn, operands, resized(name, eqn.params, split, block.extent(whole)))
    if name == "iota" and eqn.params["dimension"] == axis:
        return [results[0] + jnp.asarray(block.offset(whole)).astype(results[0].dtype)]
    return results


def _scan_block(step: Step, operands: list[Any], block: Block) -> Sequence[Any]:
    eqn, body = step.operation.eqn, step.body
    (begin, end), held = scan_counts(eqn), opened(eqn.params["jaxpr"])[1]
    assert body is not None

    def one_turn(carry: list[Any], entries: list[Any]) -> Any:
        values = body.given([*held, *operands[:begin], *carry, *entries])
        for turn in reversed(range(body.count)):
            body.run_whole(turn, values)
        body.run_block(0, values, block)
        pairs = zip(body.flat.outputs, body.output_forms, strict=True)
        results = [body.read(values, number, form, block) for number, form in pairs]
        return results[: end - begin], results[end - begin :]

    length = None if operands[end:] else eqn.params["length"]
    carry, stacked = jax.lax.scan(
        one_turn, operands[begin:end], operands[end:], length, reverse=eqn.params["reverse"]
    )
    return [*carry, *stacked]
