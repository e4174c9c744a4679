"""`tune`: finds the best rate with no grid."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from jaxdescent.api.arguments import Training, refuse_rates, whole_number
from jaxdescent.api.confirmation import confirmed
from jaxdescent.api.grid import read_grid
from jaxdescent.api.study import Study
from jaxdescent.api.sweep import Sweeper
from jaxdescent.driver.checkpoint import OtherCallError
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
        fault=parts[0].fault if all(part.fault for part in parts) else "",
        outcome=merge([part.outcome for part in parts], [share.reshape(-1) for share in shares]),
    )


def _promising(tried: Sweep) -> list[int]:
    """The places of the rates to refine around."""
    if tried.fault:  # no rate can help, so there is no reason to go further afield
        return [len(tried) // 2]
    if tried.best_index is None:
        return [0]
    means, best = tried.along_rates(tried.merit).mean(axis=1), tried.best_index[0]
    if "no_progress" in tried.verdict.flags:
        # Rates that changed nothing are too small, so the answer lies above the last of them.
        start = tried.ranking.sign * tried.outcome.start_scores[:, tried.ranking.column]
        start = tried.along_rates(start.reshape(tried.shape)).mean(axis=1)
        unmoved = np.isclose(means, start, rtol=1e-5, atol=0)
        return [max(0, int(np.argmin(np.append(unmoved, False))) - 1)]
    # Past the first valley, a better score may be luck.
    halfway = (means[np.isfinite(means)][0] + means[best]) / 2
    valleys = np.flatnonzero((means[:best] < means[1 : best + 1]) & (means[:best] < halfway))
    return [int(valleys[0]), best] if len(valleys) and tried.is_random else [best]


def _refined(tried: Sweep, places: list[int], left: int) -> np.ndarray:
    powers = np.log10(tried.learning_rates)
    bounds = np.concatenate([[powers[0] - _WIDENING], powers, [powers[-1] + _WIDENING]])
    found = []
    for place, share in zip(places, np.array_split(np.arange(left), len(places)), strict=True):
        low, middle, high = bounds[place : place + 3]
        count = len(share) if high - low <= _NARROW or len(share) < 4 else len(share) // 2
        below = round(count * (middle - low) / (high - low))
        sides = np.linspace(low, middle, below + 2), np.linspace(middle, high, count - below + 2)
        found += [side[1:-1] for side in sides]
    return 10.0 ** np.concatenate(found)


def _next_rates(tried: Sweep, left: int) -> Iterator[np.ndarray]:
    """Our choice, then all that a checkpoint of format version 1 might hold in its place."""
    yield _refined(tried, _promising(tried), left)
    yield from (_refined(tried, [place], left) for place in range(len(tried)))


def _run_round(
    sweeper: Sweeper, choices: Iterator[np.ndarray], name: str, most_rates: int
) -> Sweep:
    refusals = []
    for rates in choices:
        try:
            return sweeper.run(rates, name, most_rates)
        except OtherCallError as refusal:
            if refusal.different != ["learning_rates"]:
                raise
            refusals.append(refusal)
    raise refusals[0]


def search(sweeper: Sweeper, most_rates: int, name: str) -> Sweep:
    spread = np.linspace(0, len(_OPENING) - 1, (most_rates + 1) // 2)
    choices = iter([10.0 ** np.interp(spread, range(len(_OPENING)), _OPENING)])
    parts: list[Sweep] = []
    while True:
        label = f"{name}-round{len(parts) + 1}"
        try:
            parts.append(_run_round(sweeper, choices, label, most_rates))
        except Interrupted as stop:
            raise Interrupted(_combined([*parts, stop.partial])) from None
        tried = _combined(parts)
        if len(tried) >= most_rates:
            break
        choices = _next_rates(tried, most_rates - len(tried))
    # A search that format version 1 finished keeps its winner: later work may rest on it.
    place = sweeper.study.place
    return (
        tried if place and place.part(label, 0).has_version_1 else confirmed(sweeper, tried, name)
    )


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
    Where seeds matter, the finalists then run on other seeds, which decide the best. The result is
    a `Sweep` of all the rates that were tried.

    >>> result = jd.tune(lambda w: 5e4 * w**2, 1.0, optimizer=jd.sgd, steps=3)
    >>> print(f"{result.best.learning_rate:.0e}")
    1e-05
    """
    refuse_rates(training, "tune")
    most_rates = whole_number("max_rates", max_rates, 8)
    study = Study(loss, params, data, training, seeds, read_grid(grid))
    return search(Sweeper(study, prune, keep), most_rates, "tune")
