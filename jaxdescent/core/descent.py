"""A descent step and its two halves: the gradient, and the optimizer's update."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdescent.core.state import Leaves, Point


def value_and_ascent(function: Callable[[Any], tuple[Any, Any]], params: optax.Params) -> Any:
    """`((value, aux), direction of steepest ascent)`. For complex params, JAX's is conjugated."""
    result, grads = jax.value_and_grad(function, has_aux=True)(params)
    return result, jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)


def apply_optimizer(
    optimizer: optax.GradientTransformation,
    grads: optax.Updates,
    opt_state: optax.OptState,
    params: optax.Params,
    value: jax.Array,
    value_fn: Callable[[optax.Params], jax.Array],
) -> tuple[optax.Params, optax.OptState]:
    """The new params and optimizer state. Line searches and the like get the loss they ask for."""
    usual = {"value": value, "grad": grads, "value_fn": value_fn}
    # optax has no way to say which an optimizer wants, and some refuse what they do not.
    offers = usual, usual | {"obj_fn": value_fn}, {"grad_fn": lambda at, _: jax.grad(value_fn)(at)}
    update, refusals = optax.with_extra_args_support(optimizer).update, []
    for offer in offers:
        try:
            updates, new_state = update(grads, opt_state, params, **offer)
            return optax.apply_updates(params, updates), new_state
        except (TypeError, ValueError) as refusal:
            refusals.append(refusal)
    raise refusals[0]


def descend(
    gradient: Callable[..., tuple[Any, ...]],
    update: Callable[..., tuple[Leaves, Any]],
    now: Point,
    opt_state: optax.OptState,
    batch: Any,
    key: jax.Array | None,
    factor: jax.Array | None = None,
) -> tuple[Point, Any, Leaves, Leaves]:
    """The next point and optimizer's state; and at this point, [loss, *aux] and the gradient."""
    value, state, grads, *aux = gradient(now, batch, key)
    params, opt_state = update(now, opt_state, value, grads, factor, (batch, key))
    return Point(params, state, now.hyper), opt_state, [value, *aux], grads


def states_of_type(opt_state: optax.OptState, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def evaluation_params(opt_state: optax.OptState, params: optax.Params) -> Any:
    """The params to evaluate and return. A schedule-free optimizer trains at other ones."""
    for state in states_of_type(opt_state, optax.contrib.ScheduleFreeState):
        params = optax.contrib.schedule_free_eval_params(state, params)
    return params


def norm(grads: Leaves) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.abs(g) ** 2) for g in grads))
