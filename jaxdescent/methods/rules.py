"""Our update rules. Each is written for one array and follows optax's protocol.

In the equations, g is the gradient, lr the learning rate and t the step, from 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxdescent.methods.groups import group_means

type Optimizer = optax.GradientTransformation
type Rate = optax.ScalarOrSchedule


class RuleState(NamedTuple):
    """Steps taken, if the rule counts them, and its moments, each shaped like the params."""

    steps: Array | None
    moments: tuple[Any, ...]


def _lift(
    rule: Callable[..., tuple[Array, ...]],
    *moments: tuple[ArrayLike, DTypeLike | None],
    counts: bool = False,
) -> Optimizer:
    """Lift `(t, g, *moments) -> (direction, *moments)` to pytrees; a moment is (fill, dtype)."""

    def init(params: optax.Params) -> RuleState:
        return RuleState(
            jnp.zeros((), jnp.int32) if counts else None,
            tuple(optax.tree.full_like(params, fill, dtype) for fill, dtype in moments),
        )

    def update(
        grads: optax.Updates, state: RuleState, params: optax.Params = None
    ) -> tuple[Any, RuleState]:
        steps = None if state.steps is None else state.steps + 1
        leaves, tree = jax.tree.flatten(grads)
        results = []
        for g, *old in zip(leaves, *map(tree.flatten_up_to, state.moments), strict=True):
            direction, *new = rule(steps, g, *old)
            results.append([direction, *(n.astype(o.dtype) for n, o in zip(new, old, strict=True))])
        directions, *updated = (
            tree.unflatten([result[i] for result in results]) for i in range(len(moments) + 1)
        )
        return directions, RuleState(steps, tuple(updated))

    return optax.GradientTransformation(init, update)


def _square(g: Array) -> Array:
    return (g * g.conj()).real if jnp.iscomplexobj(g) else g * g


@jax.custom_jvp
def _root(s: Array) -> Array:
    return jnp.sqrt(s)


@_root.defjvp
def _root_flat_at_zero(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # Else a param whose gradient is always 0 would make every hypergradient NaN.
    def masked(s: Array) -> Array:
        return jnp.where(s == 0, 0, jnp.sqrt(jnp.where(s == 0, 1, s)))

    return jax.jvp(masked, primals, tangents)


def _average(mean: Array, value: Array, decay: chex.Numeric) -> Array:
    return (1 - decay) * value + decay * mean


def _unbias(mean: Array, decay: chex.Numeric, t: Array) -> Array:
    # One division for the whole array: dividing each element is several times slower.
    return mean * (1 / (1 - decay**t)).astype(mean.dtype)


def _velocity(decay: chex.Numeric, nesterov: bool, dtype: DTypeLike | None = None) -> Optimizer:
    if decay is None:
        return optax.identity()

    def rule(_: None, g: Array, v: Array) -> tuple[Array, Array]:
        v = g + decay * v
        return (g + decay * v if nesterov else v), v

    return _lift(rule, (0, dtype))


def sgd(
    learning_rate: Rate,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Optimizer:
    """Gradient descent (Cauchy, 1847; Robbins and Monro, 1951).

        w <- w - lr * g

    Given `momentum`, it is `jd.momentum`.

    >>> jd.minimize(lambda w: w**2 / 2, 1.0, optimizer=jd.sgd, learning_rate=0.5, steps=2).params
    Array(0.25, dtype=float32)
    """
    return optax.chain(
        _velocity(momentum, nesterov, accumulator_dtype),
        optax.scale_by_learning_rate(learning_rate),
    )


def momentum(
    learning_rate: Rate,
    momentum: ArrayLike = 0.9,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> Optimizer:
    """Heavy-ball momentum (Polyak, 1964), or Nesterov's (Sutskever et al., 2013).

        v <- momentum * v + g
        w <- w - lr * v                     plain
        w <- w - lr * (g + momentum * v)    nesterov=True

    >>> optimizer = jd.momentum(0.5, momentum=0.25)
    >>> jd.minimize(lambda w: w**2 / 2, 1.0, optimizer=optimizer, steps=2).params
    Array(0.125, dtype=float32)
    """
    return sgd(learning_rate, momentum, nesterov, accumulator_dtype)


def adagrad(
    learning_rate: Rate, initial_accumulator_value: ArrayLike = 0.1, eps: ArrayLike = 1e-7
) -> Optimizer:
    """Adagrad (Duchi, Hazan and Singer, 2011).

        s <- s + g^2
        w <- w - lr * g / sqrt(s + eps)

    >>> run = jd.minimize(lambda w: 0.1 * w, 0.0, optimizer=jd.adagrad(0.1), steps=1)
    >>> print(f"{run.params:.6f}")
    -0.030151
    """

    def rule(_: None, g: Array, s: Array) -> tuple[Array, Array]:
        s = s + _square(g)
        return g * jnp.where(s.real > 0, jax.lax.rsqrt(s.real + eps), 0), s

    return optax.chain(
        _lift(rule, (initial_accumulator_value, None)), optax.scale_by_learning_rate(learning_rate)
    )


def rmsprop(
    learning_rate: Rate,
    decay: ArrayLike = 0.9,
    eps: ArrayLike = 1e-8,
    initial_scale: ArrayLike = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Optimizer:
    """RMSprop (Tieleman and Hinton, 2012).

        s <- decay * s + (1 - decay) * g^2
        w <- w - lr * g / sqrt(s + eps)

    `centered` takes the squared running mean of g from s; `momentum` applies to the whole step.

    >>> run = jd.minimize(lambda w: 1e-4 * w, 0.0, optimizer=jd.rmsprop(0.1), steps=1)
    >>> print(f"{run.params:.6f}")
    -0.095346
    """

    def rule(t: Array, g: Array, s: Array, m: Array | None = None) -> tuple[Array, ...]:
        moments = [_average(s, _square(g), decay)]
        if m is not None:
            moments.append(_average(m, g, decay))
        spread, *mean = [_unbias(x, decay, t) for x in moments] if bias_correction else moments
        if mean:
            spread = spread - _square(mean[0])
        if eps_in_sqrt:
            return g * jax.lax.rsqrt(spread + eps), *moments
        return g / (_root(spread) + eps), *moments

    starts = [(initial_scale, None), (0.0, None)][: 2 if centered else 1]
    return optax.chain(
        _lift(rule, *starts, counts=bias_correction),
        optax.scale_by_learning_rate(learning_rate),
        _velocity(momentum, nesterov),
    )


def _adam_direction(
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any,
    mu_dtype: DTypeLike | None,
    nesterov: bool,
    shared_scale: Any = False,
) -> Optimizer:
    def lifted(square: Callable[[Array], Array]) -> Optimizer:
        def rule(t: Array, g: Array, m: Array, s: Array) -> tuple[Array, Array, Array]:
            m, s = _average(m, g, b1), _average(s, square(g), b2)
            if nesterov:
                mean = _average(_unbias(m, b1, t + 1), _unbias(g, b1, t), b1)
            else:
                mean = _unbias(m, b1, t)
            return mean / (_root(_unbias(s, b2, t) + eps_root) + eps), m, s

        return _lift(rule, (0, mu_dtype), (0, None), counts=True)

    def means(grads: optax.Updates) -> list[Array]:
        leaves = jax.tree.leaves(grads)
        groups = [0] * len(leaves) if shared_scale is True else jax.tree.leaves(shared_scale)
        return group_means(list(map(_square, leaves)), groups)

    def init(params: optax.Params) -> RuleState:
        steps, (first, _) = plain.init(params)
        second = jax.tree.structure(params).unflatten(map(jnp.zeros_like, means(params)))
        return RuleState(steps, (first, second))

    def update(grads: optax.Updates, state: Any, _: Any = None) -> Any:
        in_turn = iter(means(grads))  # the rule takes the leaves in this order
        return lifted(lambda _: next(in_turn)).update(grads, state)

    plain: Any = lifted(_square)
    return optax.GradientTransformation(init, update) if shared_scale else plain  # type: ignore[arg-type]


def adam(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    shared_scale: Any = False,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015).

        m <- b1 * m + (1 - b1) * g
        s <- b2 * s + (1 - b2) * g^2
        w <- w - lr * (m / (1 - b1^t)) / (sqrt(s / (1 - b2^t) + eps_root) + eps)

    `shared_scale=True` puts the mean of g^2 over all the params in place of each one's own. A step
    then keeps the direction of m, as a projection on a simplex or a ball needs. A list with an
    array of group numbers for each leaf takes that mean within each group.

    >>> run = jd.minimize(lambda w: 1000 * w, 0.0, optimizer=jd.adam(0.1), steps=1)
    >>> print(f"{run.params:.4f}")
    -0.1000
    """
    return optax.chain(
        _adam_direction(b1, b2, eps, eps_root, mu_dtype, nesterov, shared_scale),
        optax.scale_by_learning_rate(learning_rate),
    )


def adamw(
    learning_rate: Rate,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

        w <- w - lr * (d + weight_decay * w),  where d is Adam's direction

    `mask` is a pytree of booleans, or a function of the params giving one: True decays.

    >>> jd.minimize(lambda w: 0 * w, 1.0, optimizer=jd.adamw(0.5, weight_decay=0.5), steps=1).params
    Array(0.75, dtype=float32)
    """
    return optax.chain(
        _adam_direction(b1, b2, eps, eps_root, mu_dtype, nesterov),
        optax.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(learning_rate),
    )


RULES: dict[str, Callable[..., Optimizer]] = {
    "sgd": sgd,
    "momentum": momentum,
    "adagrad": adagrad,
    "rmsprop": rmsprop,
    "adam": adam,
    "adamw": adamw,
}
