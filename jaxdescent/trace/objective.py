"""Calls the caller's loss and metrics with what they ask for, and checks what they return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxdescent.core.descent import apply_optimizer, value_and_ascent
from jaxdescent.core.layout import Layout
from jaxdescent.core.state import Leaves, Point
from jaxdescent.trace.returns import as_scalar, without_aux
from jaxdescent.trace.signatures import asks_for_step, given_its_settings, needs, requests

KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class NeedsLossError(Exception):
    """The optimizer called the loss, so its update must be traced with a batch."""


@dataclass(frozen=True)
class Axes:
    """A lane's hyperparameters: those that lanes carry after the rate, and those fixed in code."""

    traced: tuple[str, ...]
    fixed: Mapping[str, Any]
    integers: frozenset[str] = frozenset()  # among the traced, which lanes all carry as floats

    def values(self, hyper: Leaves) -> dict[str, Any]:
        pairs = zip(self.traced, hyper[1:], strict=True)
        return {**{n: x.astype(int) if n in self.integers else x for n, x in pairs}, **self.fixed}


@dataclass(frozen=True)
class Objective:
    loss: Callable[..., Any]
    metrics: Mapping[str, Callable[..., Any]]
    layout: Layout
    axes: Axes
    data_tree: Any  # None when there is no data
    dtype: DTypeLike  # of losses and metrics
    schedule: Callable[..., Any] | None = None  # if it reads a traced setting
    projection: Callable[..., Any] | None = None
    has_aux: bool = False
    counts_steps: bool = False  # in the last leaf of the state
    repeats_loss: bool = False  # as a first metric, for the host to put a mean in its place
    # The names of the aux in training (True) and in evaluation, once each has been traced.
    aux_names: dict[bool, tuple[str, ...]] = field(default_factory=dict)

    def reads(self, name: str) -> bool:
        """Whether the loss or a metric asks for this."""
        functions = (self.loss, *self.metrics.values())
        return any(name in requests(f, self.data_tree is not None) for f in functions)

    @property
    def key_shape(self) -> Any:
        """None unless the loss or a metric asks for a key."""
        return KEY if self.reads("key") else None

    def _call(
        self,
        function: Any,
        name: str,
        point: Point,
        batch: Leaves,
        key: chex.PRNGKey | None,
        training: bool,
    ) -> tuple[Leaves, Leaves]:
        """The value with any aux, and the state after it."""
        packaging = self.layout.packaging
        weights, inner, outer = jax.tree.map(
            # A NumPy table cannot be indexed by a traced batch.
            lambda x: (
                jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "biufc" else x
            ),
            self.layout.parts(point.params, point.state),
        )
        model = packaging.join(weights, inner)
        if not training:
            model = packaging.for_evaluation(model)
        wanted = requests(function, self.data_tree is not None)
        offered = {**self.axes.values(point.hyper), "training": training}
        if outer is not None:
            offered["state"] = outer
        if self.counts_steps and asks_for_step(function, self.data_tree is not None, name):
            offered["step"] = point.state[-1]
        if "key" in wanted:
            assert key is not None
            offered["key"] = jax.random.wrap_key_data(key, impl="threefry2x32")
        named = {word: value for word, value in offered.items() if word in wanted}
        args = () if self.data_tree is None else (self.data_tree.unflatten(batch),)
        if "state" in wanted and outer is None and inner is None and needs(function, "state"):
            raise TypeError(f"{name} takes `state`, but none was given; pass its start as state=")
        aux: dict[str, Any] = {}
        if has_aux := self.has_aux and name == "loss":
            function = without_aux(function, inner, aux)
        value, inner = packaging.call(function, model, inner, *args, **named)
        if "state" in named and isinstance(value, tuple) and len(value) == 2:
            value, outer = value
        elif "state" in named and training:
            raise TypeError(
                f"{name} takes `state`, but its result has no place for it; "
                f"return (value, new_state{', aux' * has_aux})"
            )
        if has_aux:
            self.aux_names[training] = tuple(aux)
        state = point.state
        if training:
            counter = [point.state[-1] + 1] if self.counts_steps else []
            state = self.layout.carried(weights, inner, outer) + counter
        return [as_scalar(x, name).astype(self.dtype) for x in (value, *aux.values())], state

    def train(
        self, point: Point, batch: Leaves, key: chex.PRNGKey | None
    ) -> tuple[jax.Array, tuple[Leaves, Leaves]]:
        """The loss in training mode; and the state after it, with the aux."""
        (value, *aux), state = self._call(self.loss, "loss", point, batch, key, training=True)
        return value, (state, aux)

    def gradient(self, point: Point, batch: Leaves, key: chex.PRNGKey | None) -> tuple[Any, ...]:
        """The loss in training mode, the state after it, the steepest ascent, and each aux."""

        def loss(params: Leaves) -> Any:
            return self.train(point._replace(params=params), batch, key)

        (value, (state, aux)), grads = value_and_ascent(loss, point.params)
        return value, list(map(_following, point.state, state)), grads, *aux

    def factor(self, point: Point, step: jax.Array) -> jax.Array:
        assert self.schedule is not None
        bound = given_its_settings(self.schedule, self.axes.values(point.hyper))
        return as_scalar(bound(step), "schedule").astype(self.dtype)

    def update(
        self,
        optimizer: optax.GradientTransformation,
        point: Point,
        opt_state: optax.OptState,
        value: jax.Array,
        grads: Leaves,
        loss_inputs: tuple[Leaves, Any] | None,
    ) -> tuple[Leaves, optax.OptState]:
        """The new params and optimizer's state. Some optimizers call the loss on `loss_inputs`."""

        def value_fn(params: optax.Params) -> jax.Array:
            if loss_inputs is None:
                raise NeedsLossError
            return self.train(point._replace(params=jax.tree.leaves(params)), *loss_inputs)[0]

        trees = self.layout.trained_tree(grads), opt_state, self.layout.trained_tree(point.params)
        params, opt_state = apply_optimizer(optimizer, *trees, value, value_fn)
        return jax.tree.leaves(params), opt_state

    def measure(
        self, point: Point, batch: Leaves, key: chex.PRNGKey | None, *, metrics: bool
    ) -> Leaves:
        """The loss in evaluation mode, then each metric if asked, and then the aux."""
        value, *aux = self._call(self.loss, "loss", point, batch, key, False)[0]
        functions = {f"metrics[{name!r}]": f for name, f in self.metrics.items() if metrics}
        scores = [
            self._call(f, name, point, batch, key, False)[0][0] for name, f in functions.items()
        ]
        return [value, *[value] * (metrics and self.repeats_loss), *scores, *aux]


def _following(old: jax.Array, new: jax.Array) -> jax.Array:
    """The new value of a state's leaf, in a type that holds the old one too."""
    if old.shape != new.shape:
        raise ValueError(
            f"state holds an array of shape {old.shape} but loss returned one of shape "
            f"{new.shape} for it; start it in the shape that it keeps"
        )
    return new.astype(jnp.result_type(old, new))
