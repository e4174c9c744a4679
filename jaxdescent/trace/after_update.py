"""What follows the optimizer's update in a step: a projection, and an average of the weights."""

import warnings
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdescent.core.layout import path_names
from jaxdescent.core.state import Leaves, Point
from jaxdescent.core.traced import Traced, trace, trace_each
from jaxdescent.trace.coupling import scales_each_param
from jaxdescent.trace.frameworks import unpack
from jaxdescent.trace.objective import Objective
from jaxdescent.trace.optimizers import Parts
from jaxdescent.trace.signatures import given_its_settings, needs, settings_named_by


class _Untrained:
    """A pytree with no leaves, which can be passed on but not used. None would pass as a bound."""

    def _refuse(self, *_: Any) -> Any:
        raise TypeError("this leaf is not trained")

    __bool__ = __eq__ = __index__ = _refuse
    __hash__ = object.__hash__


jax.tree_util.register_pytree_node(_Untrained, lambda _: ((), None), lambda *_: _Untrained())


def projected(objective: Objective, point: Point) -> Leaves:
    """The trained leaves after the caller's projection.

    It first sees only those, so that a model's statistics and keys stay out of any norm.
    """
    layout = objective.layout
    project = given_its_settings(objective.projection, objective.axes.values(point.hyper))
    if missing := [n for n in settings_named_by(project) if needs(project, n)]:
        raise TypeError(f"projection takes {min(missing)!r}, which is no setting; give it as one")
    own = layout.trained_tree(point.params, _Untrained())
    try:
        result = project(own)
    except (TypeError, ValueError, AttributeError, LookupError):  # it reads the rest of them too
        # In half precision it would round away the small updates that the float32 copies keep.
        slots = [
            replace(s, dtype=point.params[s.index].dtype) if s.role == "trained" else s
            for s in layout.slots
        ]
        result = project(replace(layout, slots=tuple(slots)).rebuild(point.params, point.state)[0])
    found = {path_names(path): x for path, x in jax.tree.leaves_with_path(unpack(result)[1])}
    paths = [path_names(path) for path, _ in jax.tree.leaves_with_path(own)]
    if not found.keys() >= set(paths):
        raise TypeError(
            f"projection returned {jax.tree.structure(result)}, but the params are "
            f"{jax.tree.structure(own)}; return them in the same structure"
        )
    trained = [jnp.asarray(found[path]) for path in paths]
    for name, new, old in zip(layout.trained_names, trained, point.params, strict=True):
        if new.shape != old.shape:
            raise ValueError(
                f"projection returned shape {new.shape} for {name}, which has shape {old.shape}; "
                "keep each shape"
            )
    return [new.astype(old.dtype) for new, old in zip(trained, point.params, strict=True)]


def warn_if_unsuited(optimizer: Parts, ties_params: bool, point: Point) -> None:
    """One that the caller names runs as it would in optax."""
    _, update, _, calls_loss, _ = optimizer
    if calls_loss or (ties_params and scales_each_param(update, point.params)):
        why = "ties params to one another, and optimizer scales each on its own"
        why = "is hidden from optimizer's search along a line" if calls_loss else why
        warnings.warn(
            f"projection {why}, so the run may come to rest beside the constrained minimum. Leave "
            "optimizer out, or use sgd or momentum",
            stacklevel=2,
        )


def _running_mean(decay: float) -> optax.GradientTransformation:
    """The debiased `optax.ema`, whose own rounding would move params that stand still."""

    def update(params: optax.Params, state: Any, _: Any = None) -> Any:
        weight = decay * state[0] + 1
        mean = jax.tree.map(lambda new, old: old + (new - old) / weight, params, state[1])
        return mean, (weight, mean)

    return optax.GradientTransformation(lambda params: (jnp.zeros(()), params), update)  # type: ignore[arg-type]


def read_average(average: Any) -> optax.GradientTransformation | None:
    if average is None or isinstance(average, optax.GradientTransformation):
        return average
    if isinstance(average, str) and average.lower() == "polyak":
        return _running_mean(1)
    if np.ndim(average) == 0 and np.asarray(average).dtype.kind == "f" and 0 < float(average) < 1:
        return _running_mean(float(average))
    raise ValueError(
        f"average is {average!r}; give a decay between 0 and 1 such as 0.99, 'polyak' for the mean "
        "over all the steps, or a transformation such as optax.ema(0.99)"
    )


def extended(
    parts: Parts,
    project: Traced | None,
    average: optax.GradientTransformation | None,
    point: Point,
    factor: Any,
    loss_inputs: list[Any],
) -> Parts:
    """The optimizer's parts with both. The average and its state follow the optimizer's state."""
    if project is None and average is None:
        return parts
    own_init, own_update, own_evaluate, calls_loss, slots = parts
    if project and own_evaluate:
        raise ValueError(
            "projection was given with a schedule-free optimizer, whose own iterates it cannot "
            "reach; use another optimizer, with average= if you like"
        )
    own = len(own_init.outputs)
    averages = average and jax.eval_shape(lambda p: (p, average.init(p)), point.params)
    tree = jax.tree.structure(averages)

    def init(point: Point) -> Leaves:
        if average is None:
            return own_init(point)
        return own_init(point) + jax.tree.leaves((point.params, average.init(point.params)))

    def update(point: Point, opt_state: Leaves, *rest: Any) -> tuple[Leaves, Leaves]:
        params, state = own_update(point, opt_state[:own], *rest)
        params = project(point._replace(params=params)) if project else params
        if average is None:
            return params, state
        latest = own_evaluate(params, state) if own_evaluate else params
        after = jax.tree.leaves(average.update(latest, tree.unflatten(opt_state[own:])[1], params))
        return params, state + [
            x.astype(old.dtype) for x, old in zip(after, opt_state[own:], strict=True)
        ]

    first = trace(init, point)
    args = point, first.outputs, point.hyper[0], point.params, factor
    step = trace_each(
        update, [(*args, inputs) for inputs in (loss_inputs if calls_loss else [None])]
    )
    if average is None:
        return first, step, own_evaluate, calls_loss, slots
    mean = trace(lambda _, state: tree.unflatten(state[own:])[0], point.params, first.outputs)
    return first, step, mean, calls_loss, slots
