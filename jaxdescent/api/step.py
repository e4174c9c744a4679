"""`make_step`: the pure pieces, for people who write their own loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdescent.core.descent import apply_optimizer, value_and_ascent
from jaxdescent.core.layout import Layout
from jaxdescent.core.state import Leaves
from jaxdescent.trace.objective import as_scalar
from jaxdescent.trace.optimizers import read_single
from jaxdescent.trace.start import split_start


class StepState(NamedTuple):
    opt_state: Any
    masters: Leaves  # a float32 copy of each half-precision param, and None for the others


class Stepper(NamedTuple):
    init: Callable[[Any], StepState]
    step: Callable[..., tuple[Any, StepState, jax.Array]]


def _split(params: Any) -> tuple[Layout, Leaves, Leaves]:
    layout, *arrays = split_start([params], None, None, None)[:3]
    trained, carried = jax.tree.map(lambda stacked: jnp.asarray(stacked[0]), arrays)
    return layout, trained, carried


def _masters(layout: Layout, trained: Leaves) -> Leaves:
    slots = [slot for slot in layout.slots if slot.role == "trained"]
    return [None if p.dtype == slot.dtype else p for p, slot in zip(trained, slots, strict=True)]


def make_step(loss: Callable[..., Any], optimizer: Any, *, learning_rate: Any = None) -> Stepper:
    """The pure `init(params) -> state` and `step(params, state, *args) -> params, state, loss`.

    `step` passes its further arguments on to `loss`, and returns the loss before the update.

    >>> init, step = jd.make_step(lambda w, x: jnp.mean((w - x)**2) / 2, jd.sgd(0.5))
    >>> w, state, value = jax.jit(step)(0.0, init(0.0), jnp.array([2.0, 6.0]))
    >>> float(w), float(value)
    (2.0, 10.0)
    """
    factory, rate = read_single(optimizer, learning_rate)
    built = (
        factory.source
        if factory.is_built
        else factory(rate if isinstance(rate, jax.Array) else float(rate), {})
    )

    def init(params: Any) -> StepState:
        layout, trained, _ = _split(params)
        return StepState(built.init(layout.trained_tree(trained)), _masters(layout, trained))

    def step(params: Any, state: StepState, /, *args: Any, **named: Any) -> Any:
        layout, trained, carried = _split(params)
        trained = [
            p if master is None else master
            for p, master in zip(trained, state.masters, strict=True)
        ]

        def loss_at(tree: Any) -> tuple[Any, Leaves]:
            weights, inner, _ = layout.parts(jax.tree.leaves(tree), carried)
            model = layout.packaging.join(weights, inner)
            value, inner = layout.packaging.call(loss, model, inner, *args, **named)
            return as_scalar(value, "loss"), layout.carried(weights, inner, None)

        tree = layout.trained_tree(trained)
        (value, after), grads = value_and_ascent(loss_at, tree)
        tree, opt_state = apply_optimizer(
            built, grads, state.opt_state, tree, value, lambda at: loss_at(at)[0]
        )
        trained = jax.tree.leaves(tree)
        return (
            layout.rebuild(trained, after)[0],
            StepState(opt_state, _masters(layout, trained)),
            value,
        )

    return Stepper(init, step)
