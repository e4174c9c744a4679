"""Reads the `optimizer` argument, and traces the optimizer's part of a step."""

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdescent.core.alike import compute_alike
from jaxdescent.core.descent import evaluation_params, states_of_type
from jaxdescent.core.keys import from_bits, key_impl, raw_bits
from jaxdescent.core.layout import Slot
from jaxdescent.core.state import Leaves, Point
from jaxdescent.core.traced import Traced, is_transformed, trace, trace_each
from jaxdescent.methods.rules import RULES, Optimizer, adam, adamw
from jaxdescent.trace.bundling import bundled, is_worth_bundling, unbundled_slots
from jaxdescent.trace.cache import cached
from jaxdescent.trace.checks import non_negative, one_of
from jaxdescent.trace.objective import NeedsLossError, Objective
from jaxdescent.trace.signatures import keywords

# These close over nothing and never call the loss, so tracing them again would show nothing new.
_UNCHANGING = [*RULES.values(), *(getattr(optax, name, None) for name in RULES)]


class NeedsNumberError(TypeError):
    """The optimizer failed on a traced rate. It may yet take a plain number."""


def _is_built(optimizer: Any) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


@dataclass(frozen=True)
class Factory:
    """Makes the optimizer for a rate. For one that came built, the rate scales its updates."""

    source: Any
    axes: frozenset[str] = frozenset()  # the settings that it takes
    number: float | None = None  # the rate, where it must be known; lanes then scale the updates
    has_own_rate: bool = False  # it is given none, and lanes scale the updates
    may_bundle: bool = True  # a checkpoint of format version 1 has a state for each leaf
    is_default: bool = False  # the caller named none, so it may be fitted to a projection

    @property
    def is_built(self) -> bool:
        return _is_built(self.source)

    @property
    def traces_its_rate(self) -> bool:
        return not (self.is_built or self.has_own_rate or self.number is not None)

    @property
    def is_a_librarys(self) -> bool:
        """Ours and optax's treat a traced number as they do a plain one."""
        return getattr(_unwrapped(self.source), "__module__", "").startswith(
            ("optax.", "jaxdescent.methods")
        )

    @property
    def is_elementwise(self) -> bool:
        """Whether it is known to treat every element of every leaf alike, and on its own."""
        fixed = getattr(self.source, "keywords", {})
        is_known = _unwrapped(self.source) in _UNCHANGING and not getattr(self.source, "args", ())
        is_known = is_known and "shared_scale" not in {*self.axes, *fixed}
        numbers = all(isinstance(x, int | float) for x in fixed.values())
        return self.may_bundle and is_known and numbers

    def under(self, groups: list[np.ndarray] | None) -> "Factory":
        """Steps that are scaled param by param come to rest beside a tied set's minimum."""
        if self.is_default and groups:
            return dataclasses.replace(self, source=functools.partial(adam, shared_scale=groups))
        return self

    def at(self, number: float) -> "Factory":
        return dataclasses.replace(self, number=number)

    def names(self) -> set[str]:
        return (
            set()
            if self.is_built
            else keywords(self.source, int(not self.has_own_rate)) - {"learning_rate"}
        )

    def takes_any_name(self) -> bool:
        if self.is_built:
            return False
        parameters = inspect.signature(self.source).parameters.values()
        return any(p.kind is p.VAR_KEYWORD for p in parameters)

    def __call__(self, rate: chex.Numeric, values: dict[str, Any]) -> Optimizer:
        if self.is_built:
            return optax.chain(self.source, optax.scale(rate))
        named = {name: values[name] for name in self.axes}
        given = rate if self.number is None else self.number
        if self.has_own_rate:
            optimizer = self.source(**named)
        elif "learning_rate" in keywords(self.source, 0):
            optimizer = self.source(learning_rate=given, **named)
        else:
            optimizer = self.source(given, **named)
        if not _is_built(optimizer):
            raise TypeError(
                f"optimizer returned a {type(optimizer).__name__}; give a function from a "
                "learning rate to an optax.GradientTransformation"
            )
        is_scaled = self.has_own_rate or self.number is not None
        return optax.chain(optimizer, optax.scale(rate)) if is_scaled else optimizer


def _unwrapped(optimizer: Any) -> Any:
    return _unwrapped(optimizer.func) if isinstance(optimizer, functools.partial) else optimizer


def name_of(optimizer: Any) -> str:
    """As people would write it. Some of optax's factories are partials, which have no name."""
    if optimizer is None:
        return "adam"
    if isinstance(optimizer, functools.partial):
        listed = (n for m in (optax, optax.contrib) for n, f in vars(m).items() if f is optimizer)
        settings = ", ".join(
            f"{name}={getattr(value, '__name__', value)}"
            for name, value in optimizer.keywords.items()
        )
        return next(listed, f"{name_of(optimizer.func)}({settings})")
    return "built" if _is_built(optimizer) else getattr(optimizer, "__name__", str(optimizer))


def _refuse_parts(factory: Any) -> None:
    """optax's wrappers and bare transformations take no rate: they would climb, or misread it."""
    function = _unwrapped(factory)
    is_from_optax = inspect.isroutine(function) or inspect.isclass(function)
    is_from_optax = is_from_optax and (function.__module__ or "").startswith("optax")
    names = inspect.signature(factory).parameters
    if is_from_optax and not any("learning_rate" in name or name == "lr" for name in names):
        raise TypeError(
            f"optimizer is optax's {name_of(factory)}, which takes no learning rate; build it "
            "into a function of the rate, such as "
            "lambda rate: optax.chain(optax.scale_by_adam(), optax.sgd(rate))"
        )


def read_optimizer(optimizer: Any) -> Factory:
    if optimizer is None:
        return Factory(adam, is_default=True)
    if isinstance(optimizer, str):
        hint = ", or a factory such as optax.lion"
        return Factory(RULES[one_of("optimizer", optimizer.lower(), RULES, hint)])
    if not (callable(optimizer) or _is_built(optimizer)):
        raise TypeError(f"optimizer is {optimizer!r}; give a factory such as jd.adam or optax.lion")
    if not _is_built(optimizer):
        _refuse_parts(optimizer)
    return Factory(optimizer)


def read_single(optimizer: Any, learning_rate: Any) -> tuple[Factory, Any]:
    """The factory and rate of a single run."""
    factory = read_optimizer(optimizer)
    if learning_rate is not None:
        if factory.is_built:
            raise ValueError(
                f"learning_rate is {learning_rate!r} but optimizer is already built with its own; "
                "leave learning_rate out, or pass the factory, as in optimizer=optax.adam"
            )
        return factory, non_negative("learning_rate", learning_rate, 0)
    if factory.source in (adam, adamw):
        return factory, non_negative("learning_rate", 1e-3, 0)
    if _unwrapped(factory.source) in (optax.adadelta, optax.scale_by_learning_rate):
        # Left without a rate, these do not turn the gradient round.
        rate = inspect.signature(factory.source).parameters["learning_rate"].default
        return factory, non_negative("learning_rate", 1.0 if rate is None else rate, 0)
    if not factory.is_built:
        try:
            inspect.signature(factory.source).bind()
        except TypeError:
            raise ValueError("learning_rate is missing; give one, or let jd.tune find it") from None
        factory = Factory(factory.source, has_own_rate=True)
    return factory, non_negative("learning_rate", 1.0, 0)


# `Program`'s init, update and to_evaluate, whether the update calls the loss, and `Job.opt_state`.
Parts = tuple[Traced, Traced, Traced | None, bool, Any]


def trace_optimizer(
    factory: Factory,
    objective: Objective,
    point: Point,
    factor: chex.Array | None,
    loss_inputs: list[Any],
) -> Parts:
    """`loss_inputs` holds a (batch, key) for each shape of batch."""
    arguments = objective, point, factor, loss_inputs
    try:
        if factory.source in _UNCHANGING and not objective.axes.fixed and not is_transformed():
            what = factory, objective.axes.traced, objective.axes.integers
            shapes = objective.layout.trained_tree(point.params), point, factor
            return cached(what, shapes, lambda: trace_rule(factory, *arguments))
        parts = trace_rule(factory, *arguments)
    except Exception as error:
        if not factory.traces_its_rate:
            raise
        raise NeedsNumberError from error
    if (
        factory.traces_its_rate
        and not factory.is_a_librarys
        and not isinstance(point.hyper[0], jax.core.Tracer)
    ):
        _refuse_if_the_type_matters(factory, parts, arguments)
    return parts


def _refuse_if_the_type_matters(factory: Factory, parts: Parts, arguments: Any) -> None:
    """A factory may do something else with a plain number, as in `if isinstance(rate, float)`."""
    _, point, factor, _ = arguments
    rate = float(point.hyper[0]) or 1e-3

    def with_a_number(_: Any, **named: Any) -> Any:
        return factory(rate, named)

    try:
        plain = trace_rule(Factory(with_a_number, factory.axes), *arguments)
    except Exception:  # it wants an array, then
        return
    known = {len(point.params) + len(point.state): rate}
    # In an update, the schedule's factor follows the point, the state, the loss and the gradient.
    place = len(jax.tree.leaves((point, parts[0].outputs, 0, point.params)))
    stepping = known | ({} if factor is None else {place: 1})
    for ours, theirs, given in (parts[0], plain[0], known), (parts[1], plain[1], stepping):
        if not compute_alike(ours, given, theirs, given):
            raise NeedsNumberError


def trace_rule(
    factory: Factory,
    objective: Objective,
    point: Point,
    factor: chex.Array | None,
    loss_inputs: list[Any],
) -> Parts:
    layout, seen = objective.layout, dict[str, Any]()

    def built(point: Point, rate: jax.Array) -> Optimizer:
        optimizer = factory(rate, objective.axes.values(point.hyper))
        is_plain = factory.is_elementwise and not factory.axes & objective.axes.fixed.keys()
        return bundled(optimizer) if is_plain and is_worth_bundling(point.params) else optimizer

    def init(point: Point) -> Leaves:
        state = built(point, point.hyper[0]).init(layout.trained_tree(point.params))
        if states_of_type(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise ValueError(
                "optimizer needs a gradient for each row, and jaxdescent takes one for each "
                "batch; use an optimizer without differential privacy"
            )
        if states_of_type(state, optax.LookaheadState):
            raise ValueError(
                "optimizer is optax.lookahead, which needs two copies of the params, and "
                "jaxdescent holds one; use its inner optimizer, or optax.contrib.schedule_free"
            )
        leaves, seen["tree"] = jax.tree.flatten(state)
        seen["keys"] = list(map(key_impl, leaves))
        seen["evaluates_elsewhere"] = states_of_type(state, optax.contrib.ScheduleFreeState) != []
        return like_steady(leaves)

    def like_steady(leaves: Leaves) -> Leaves:
        arrays = [jnp.asarray(raw_bits(leaf)) for leaf in leaves]
        pairs = zip(arrays, seen.get("steady", arrays), strict=True)
        return [jnp.broadcast_to(x.astype(like.dtype), like.shape) for x, like in pairs]

    def unflatten(opt_state: Leaves) -> Any:
        return seen["tree"].unflatten(map(from_bits, opt_state, seen["keys"]))

    def update(point: Point, opt_state: Leaves, value: Any, grads: Leaves, *rest: Any) -> Any:
        factor, inputs = rest
        rate = point.hyper[0] if factor is None else point.hyper[0] * factor
        params, state = objective.update(
            built(point, rate), point, unflatten(opt_state), value, grads, inputs
        )
        return params, like_steady(jax.tree.leaves(state))

    def to_evaluate(params: Leaves, opt_state: Leaves) -> Leaves:
        return jax.tree.leaves(evaluation_params(unflatten(opt_state), layout.trained_tree(params)))

    def trace_both() -> tuple[Traced, Traced, bool]:
        first = trace(init, point)
        args = point, first.outputs, point.hyper[0], point.params, factor
        try:
            return first, trace(update, *args, None), False
        except NeedsLossError:
            return first, trace_each(update, [(*args, inputs) for inputs in loss_inputs]), True

    first, step, calls_loss = trace_both()
    if _types(step.outputs[1]) != _types(first.outputs):
        # A loop's state keeps its types, so start in those that an update gives.
        seen["steady"] = step.outputs[1]
        first, step, calls_loss = trace_both()
    elsewhere = (
        trace(to_evaluate, point.params, first.outputs) if seen["evaluates_elsewhere"] else None
    )
    offset = len(jax.tree.leaves(point))  # in a `Lane`, the optimizer's state follows the point
    slots = seen["tree"].unflatten(
        Slot("carried", n, key_impl=impl) for n, impl in enumerate(seen["keys"], offset)
    )
    slots = unbundled_slots(slots)
    return first, step, elsewhere, calls_loss, slots if factory.traces_its_rate else slots[0]


def _types(leaves: Leaves) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in leaves]
