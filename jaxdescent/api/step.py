"""`make_step`: the pure pieces, for people who write their own loop."""

from __future__ import annotations  # so that help() shows the aliases by name

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from jaxdescent.core.clock import key_data
from jaxdescent.core.descent import descend
from jaxdescent.core.layout import Layout
from jaxdescent.core.state import Leaves, Point
from jaxdescent.core.traced import full_precision
from jaxdescent.trace.config import Figure, Optimizer, Tree
from jaxdescent.trace.objective import Axes, Objective
from jaxdescent.trace.optimizers import read_single
from jaxdescent.trace.signatures import asks_for_step, requests
from jaxdescent.trace.start import Start, split_start


class StepState(NamedTuple):
    opt_state: optax.OptState
    masters: Leaves  # a float32 copy of each half-precision param, and None for the others
    state: Any  # what the loss carries
    seed: jax.Array
    steps: jax.Array


class Stepper(NamedTuple):
    init: Callable[..., StepState]
    step: Callable[..., tuple[Any, StepState, Any]]


def _split(params: Tree, state: Tree | None) -> Start:
    """With no axis of seeds."""
    start = split_start([params], state, None, None)
    trained, carried = jax.tree.map(lambda stacked: jnp.asarray(stacked[0]), start[1:3])
    return start._replace(params=trained, state=carried)


def _masters(layout: Layout, trained: Leaves) -> Leaves:
    slots = [slot for slot in layout.slots if slot.role == "trained"]
    return [None if p.dtype == slot.dtype else p for p, slot in zip(trained, slots, strict=True)]


def _bound(loss: Figure, args: tuple[Any, ...], named: Mapping[str, Any]) -> Figure:
    """The loss with these arguments, which now names only what is left for us to give."""

    def bound(params: Tree, **offered: Any) -> Any:
        return loss(params, *args, **named, **offered)

    left = requests(loss, len(args)) - named.keys()
    own = inspect.signature(loss).parameters
    parameters = [own[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in left]
    bound.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return bound


def make_step(
    loss: Figure,
    optimizer: Optimizer,
    *,
    learning_rate: chex.Numeric | None = None,
    has_aux: bool = False,
) -> Stepper:
    """The step that `fit` takes, as two pure functions.

    Args:
        loss: `(params, *args) -> one number`. As in `fit`, it may name `key`, `training` and
            `step`, which it gets unless you pass them yourself, and the `state` that `init` got.
        optimizer, learning_rate, has_aux: As for `fit`.

    Returns:
        `init(params, state=None, seed=0) -> carry`, and
        `step(params, carry, *args) -> params, carry, loss`, with the loss before the update. With
        `has_aux`, that is `(loss, a dict of the aux's scalars)`.

    >>> init, step = jd.make_step(lambda w, x: jnp.mean((w - x)**2) / 2, jd.sgd(0.5))
    >>> w, carry, value = jax.jit(step)(0.0, init(0.0), jnp.array([2.0, 6.0]))
    >>> float(w), float(value)
    (2.0, 10.0)
    """
    factory, rate = read_single(optimizer, learning_rate)
    rate = rate if isinstance(rate, jax.Array) else float(rate)
    built = factory.source if factory.is_built else factory(rate, {})

    def init(params: Tree, state: Tree | None = None, seed: chex.Numeric = 0) -> StepState:
        layout, trained, carried = _split(params, state)
        opt_state = built.init(layout.trained_tree(trained))
        outer = layout.parts(trained, carried)[2]
        clock = jnp.asarray(seed, jnp.uint32), jnp.zeros((), jnp.int32)
        return StepState(opt_state, _masters(layout, trained), outer, *clock)

    def step(params: Tree, carry: StepState, /, *args: Any, **named: Any) -> Any:
        start = _split(params, carry.state)
        layout, pairs = start.layout, zip(start.params, carry.masters, strict=True)
        counts = "step" not in named and asks_for_step(loss, len(args), "loss")
        state = start.state + [carry.steps] * counts
        now = Point([p if master is None else master for p, master in pairs], state, [])
        shapes = layout, Axes((), {}), None, start.dtype
        objective = Objective(_bound(loss, args, named), {}, *shapes, None, None, has_aux, counts)
        key = key_data(carry.seed, carry.steps) if objective.reads("key") else None

        def update(
            point: Point, opt_state: optax.OptState, value: Any, grads: Leaves, *_: Any
        ) -> Any:
            return objective.update(built, point, opt_state, value, grads, ([], key))

        with full_precision():
            now, opt_state, (value, *aux), _ = descend(
                objective.gradient, update, now, carry.opt_state, [], key
            )
        params, outer = layout.rebuild(now.params, now.state)
        masters = _masters(layout, now.params)
        if has_aux:
            value = value, dict(zip(objective.aux_names[True], aux, strict=True))
        return params, StepState(opt_state, masters, outer, carry.seed, carry.steps + 1), value

    return Stepper(init, step)
