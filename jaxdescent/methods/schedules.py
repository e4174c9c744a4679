"""Named schedules. Each takes the budget in steps and gives `step -> factor` on the rate."""

from collections.abc import Callable

import optax


def cosine(steps: int) -> optax.Schedule:
    """Half a cosine, from 1 at the first step towards 0 after the last."""
    return optax.cosine_decay_schedule(1.0, steps)


def linear(steps: int) -> optax.Schedule:
    """A line, from 1 at the first step towards 0 after the last."""
    return optax.linear_schedule(1.0, 0.0, steps)


def inverse_time(steps: int) -> optax.Schedule:
    """`1 / (1 + 9 * step / steps)`: from 1 towards a tenth."""
    return lambda step: 1 / (1 + step * (9 / steps))


def warmup_cosine(steps: int) -> optax.Schedule:
    """A ramp over the first tenth of the budget, then `cosine`. No step has factor 0."""
    warmup = steps // 10
    return optax.warmup_cosine_decay_schedule(1 / (warmup + 1), 1.0, warmup, steps)


SCHEDULES: dict[str, Callable[[int], optax.Schedule]] = {
    schedule.__name__: schedule for schedule in (cosine, linear, inverse_time, warmup_cosine)
}
