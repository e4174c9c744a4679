"""Calls the caller's loss and metrics with what they ask for, and checks what they return."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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

KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class NeedsLossError(Exception):
    """The optimizer called the loss, so its update must be traced with a batch."""


def keywords(function: Callable[..., Any], positional: int) -> set[str]:
    """The parameters that can be passed by name, after the first `positional` ones."""
    parameters = list(inspect.signature(function).parameters.values())
    return {
        p.name
        for place, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and place >= positional)
    }


def settings_named_by(function: Any) -> set[str]:
    """Of a schedule, or of a function from a key to params. Anything else names none."""
    try:
        return keywords(function, 1)
    except (TypeError, ValueError):  # it is no function, or one that is built in
        return set()


def given_its_settings(function: Any, values: Mapping[str, Any]) -> Any:
    named = {name: values[name] for name in sorted(settings_named_by(function) & values.keys())}
    return functools.partial(function, **named) if named else function


def requests(function: Callable[..., Any], arguments: int) -> set[str]:
    """What a loss or metric names after the params and so many other arguments.

    A `partial` that has fixed `key` or `training` keeps its own.
    """
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    return keywords(function, 1 + arguments) - ({"key", "training"} & set(fixed))


def _needs(function: Callable[..., Any], name: str) -> bool:
    return inspect.signature(function).parameters[name].default is inspect.Parameter.empty


def as_scalar(value: Any, name: str) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(
            f"{name} returned a {type(value).__name__}; return one number (only a loss with a "
            "`state` parameter returns (value, new_state); other outputs belong in `metrics`)"
        )
    value = jnp.asarray(value)
    if value.size != 1:
        raise ValueError(
            f"{name} returned an array of shape {value.shape}; return one number, such as its mean"
        )
    if jnp.iscomplexobj(value):
        raise TypeError(f"{name} returned {value.dtype}; return a real number, such as abs(z)**2")
    return value.reshape(())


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
    ) -> tuple[jax.Array, Leaves]:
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
        if "key" in wanted:
            assert key is not None
            offered["key"] = jax.random.wrap_key_data(key, impl="threefry2x32")
        named = {word: value for word, value in offered.items() if word in wanted}
        args = () if self.data_tree is None else (self.data_tree.unflatten(batch),)
        if "state" in wanted and outer is None and inner is None and _needs(function, "state"):
            raise TypeError(f"{name} takes `state`, but none was given; pass its start as state=")
        value, inner = packaging.call(function, model, inner, *args, **named)
        if "state" in named and isinstance(value, tuple) and len(value) == 2:
            value, outer = value
        elif "state" in named and training:
            raise TypeError(
                f"{name} takes `state` but returned a {type(value).__name__}; "
                "return (value, new_state)"
            )
        state = self.layout.carried(weights, inner, outer) if training else point.state
        return as_scalar(value, name).astype(self.dtype), state

    def train(
        self, point: Point, batch: Leaves, key: chex.PRNGKey | None
    ) -> tuple[jax.Array, Leaves]:
        """The loss in training mode, and the state after it."""
        return self._call(self.loss, "loss", point, batch, key, training=True)

    def gradient(
        self, point: Point, batch: Leaves, key: chex.PRNGKey | None
    ) -> tuple[jax.Array, Leaves, Leaves]:
        """The loss in training mode, the state after it, and the direction of steepest ascent."""

        def loss(params: Leaves) -> Any:
            return self.train(point._replace(params=params), batch, key)

        (value, state), grads = value_and_ascent(loss, point.params)
        return value, list(map(_following, point.state, state)), grads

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
        """The loss in evaluation mode, then each metric if asked."""
        functions = {"loss": self.loss}
        if metrics:
            functions |= {f"metrics[{name!r}]": f for name, f in self.metrics.items()}
        return [self._call(f, name, point, batch, key, False)[0] for name, f in functions.items()]


def _following(old: jax.Array, new: jax.Array) -> jax.Array:
    """The new value of a state's leaf, in a type that holds the old one too."""
    if old.shape != new.shape:
        raise ValueError(
            f"state holds an array of shape {old.shape} but loss returned one of shape "
            f"{new.shape} for it; start it in the shape that it keeps"
        )
    return new.astype(jnp.result_type(old, new))
