"""The rounds of `tune`: brackets the best rate, refines it, and has it confirmed."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxdescent.results.curves import Curves
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime.checkpoint import calls_in
from jaxdescent.runtime.identity import OtherCallError
from jaxdescent.search.confirmation import confirmed
from jaxdescent.search.running import Search
from jaxdescent.search.trials import read_grid
from jaxdescent.trace.checks import whole_number
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import merge

MOST_RATES = 32
# Powers of ten for the first round: close together where the best rate usually is, with
# outposts that catch a problem at any other scale.
_OPENING = (-9, -7.5, -6, -5, -4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 1, 4, 8)
_WIDENING = 2.5  # decades added past an edge
_LOWEST = -24  # the power of ten below which no search goes on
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
        progress=(),  # its rounds could not be told apart again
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


def _lowest_does_harm(tried: Sweep) -> bool:
    with np.errstate(all="ignore"):
        return bool(Curves(tried).direction()[0] > 0)


def _next_rates(tried: Sweep, left: int) -> Iterator[np.ndarray]:
    """Our choice, then all that a checkpoint of format version 1 might hold in its place."""
    lowest = np.log10(tried.learning_rates[0])
    if not tried.fault and lowest > _LOWEST and _lowest_does_harm(tried):
        # Even the lowest rate does harm, so any good score above it may be a lucky landing.
        yield 10.0 ** (lowest - 2 * np.arange(1, min(4, (left + 1) // 2) + 1))
    else:
        yield _refined(tried, _promising(tried), left)
    yield from (_refined(tried, [place], left) for place in range(len(tried)))


def _run_round(search: Search, choices: Iterator[np.ndarray], name: str) -> Sweep:
    refusals = []
    for rates in choices:
        try:
            return search.run(search.trials.at_rates(rates), name)
        except OtherCallError as refusal:
            if refusal.different != ["learning_rates"]:
                raise
            refusals.append(refusal)
    raise refusals[0]


def prepare_search(config: Config, grid: Any, max_rates: int) -> Search:
    """Its trials are those of the first round."""
    if config.keep == "state":
        raise ValueError(
            "keep is 'state', but a search cannot be resumed; give 'all' or 'best', or pass the "
            "winning rate to jd.sweep with keep='state'"
        )
    most = whole_number("max_rates", max_rates, 8)
    spread = np.linspace(0, len(_OPENING) - 1, (most + 1) // 2)
    trials = read_grid(10.0 ** np.interp(spread, range(len(_OPENING)), _OPENING), grid)
    return Search(config, trials, most * math.prod(trials.shape[1:]))


def run_search(search: Search, max_rates: int, name: str) -> Sweep:
    choices = iter([search.trials.rates])
    parts: list[Sweep] = []
    while True:
        label = f"{name}-round{len(parts) + 1}"
        try:
            parts.append(_run_round(search, choices, label))
        except Interrupted as stop:
            raise Interrupted(_combined([*parts, stop.partial])) from None
        tried = _combined(parts)
        if len(tried) >= max_rates:
            break
        choices = _next_rates(tried, int(max_rates) - len(tried))
    # A search that format version 1 finished keeps its winner: later work may rest on it.
    saved = calls_in(search.config.checkpoint, label) if search.config.checkpoint else {}
    if any("began_as" not in call for call in saved.values()):
        return tried
    try:
        return confirmed(search.config, tried, name)
    except Interrupted:
        raise Interrupted(tried) from None
