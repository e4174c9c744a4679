"""`tune`: finds the best rate with no grid."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from jaxdescent.api.arguments import Training, whole_number
from jaxdescent.api.grid import read_grid
from jaxdescent.api.study import Study
from jaxdescent.api.sweep import Sweeper
from jaxdescent.lane.job import merge
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep

MOST_RATES = 32
# Powers of ten for the first round: close together where the best rate usually is, with
# outposts that catch a problem at any other scale.
_OPENING = (-9, -7.5, -6, -5, -4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 1, 4, 8)
_WIDENING = 2.5  # decades added past an edge
_NARROW = 1.6  # decades that one round can refine well enough


def _combined(parts: list[Sweep]) -> Sweep:
    """The rounds as one sweep, by rising rate."""
    rates = np.concatenate([part.learning_rates for part in parts])
    per_rate = math.prod(parts[0].shape[1:])
    lanes = np.argsort(np.argsort(rates))[:, None] * per_rate + np.arange(per_rate)
    shares = np.split(lanes, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
    return dataclasses.replace(
        parts[-1],
        learning_rates=np.sort(rates),
        seconds=sum(part.seconds for part in parts),
        outcome=merge([part.outcome for part in parts], [share.reshape(-1) for share in shares]),
    )


def _bracket(tried: Sweep) -> tuple[float, float, float]:
    """The powers of ten of the most promising rate, and of the bounds on either side of it."""
    powers = np.log10(tried.learning_rates)
    bounds = np.concatenate([[powers[0] - _WIDENING], powers, [powers[-1] + _WIDENING]])
    place = 0 if tried.best_index is None else tried.best_index[0]
    if tried.best_index is not None and "no_progress" in tried.verdict.flags:
        # Rates that changed nothing are too small, so the answer lies above the last of them.
        means = tried.along_rates(tried.merit).mean(axis=1)
        place = int(np.flatnonzero(np.isclose(means, means[place], rtol=1e-5, atol=0))[-1])
    return bounds[place], bounds[place + 1], bounds[place + 2]


def _refined(tried: Sweep, left: int) -> np.ndarray:
    low, middle, high = _bracket(tried)
    count = left if high - low <= _NARROW or left < 4 else left // 2
    below = round(count * (middle - low) / (high - low))
    sides = np.linspace(low, middle, below + 2), np.linspace(middle, high, count - below + 2)
    return 10.0 ** np.concatenate([side[1:-1] for side in sides])


def search(sweeper: Sweeper, most_rates: int, name: str) -> Sweep:
    count = (most_rates + 1) // 2
    rates = 10.0 ** np.interp(
        np.linspace(0, len(_OPENING) - 1, count), range(len(_OPENING)), _OPENING
    )
    parts: list[Sweep] = []
    while True:
        try:
            parts.append(sweeper.run(rates, f"{name}-round{len(parts) + 1}", most_rates))
        except Interrupted as stop:
            raise Interrupted(_combined([*parts, stop.partial])) from None
        tried = _combined(parts)
        if len(tried) >= most_rates:
            return tried
        rates = _refined(tried, most_rates - len(tried))


def tune(
    loss: Callable[..., Any],
    params: Any,
    data: Any = None,
    *,
    max_rates: int = MOST_RATES,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
    keep: Literal["all", "best"] = "all",
    **training: Unpack[Training],
) -> Sweep:
    """Find the best rate, anywhere from 1e-9 to 1e9. It takes `sweep`'s arguments, but no rates.

    Half of `max_rates` bracket the best, and the rest refine it. Every run gets the full budget.
    The result is a `Sweep` of all that were tried.

    >>> result = jd.tune(lambda w: 5e4 * w**2, 1.0, optimizer=jd.sgd, steps=3)
    >>> print(f"{result.best.learning_rate:.0e}")
    1e-05
    """
    most_rates = whole_number("max_rates", max_rates, 8)
    study = Study(loss, params, data, training, seeds, read_grid(grid))
    return search(Sweeper(study, prune, keep), most_rates, "tune")
