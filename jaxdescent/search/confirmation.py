"""Runs a search's finalists on other seeds, so that none wins by luck."""

import dataclasses
import math

import jax
import numpy as np

from jaxdescent.results.noise import Confirmation, cautious_means, is_settled
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.running import Search
from jaxdescent.search.trials import Trials, at_one_point
from jaxdescent.trace.config import Config

SEEDS = (5, 9)  # that a finalist has run on after each stage, the caller's own included
FIRST_SEED = 10**6  # far from those that people try next, which thus stay fresh
MOST_FINALISTS, MOST_GRID_POINTS = 16, 3


def _finalists(means: np.ndarray, count: int) -> np.ndarray:
    """The best of these rising rates, and as many lower ones, since luck favours high rates."""
    order = np.argsort(means, kind="stable")[: np.isfinite(means).sum()]
    listed = [*order[: count // 2], *order[order < order[0]], *order]
    return np.sort(list(dict.fromkeys(listed))[:count])


def _trials_at(tried: Sweep, rates: np.ndarray, point: int) -> Trials:
    """The rates with these places, at the point of the grid with this number."""
    places = np.unravel_index(point, tried.shape[1:-1]) if tried.grid else ()
    values = {name: axis[i] for (name, axis), i in zip(tried.grid.items(), places, strict=True)}
    return at_one_point(tried.learning_rates[rates], values)


def _holding(config: Config, tried: Sweep, setting: int, name: str) -> Sweep:
    """With the params of this setting, which `keep="best"` may have let go."""
    seeds, outcome = len(tried.seeds), tried.outcome
    lanes = setting * seeds + np.arange(seeds)
    if np.isin(lanes, outcome.kept_lanes).all():
        return tried
    rate, point = divmod(setting, math.prod(tried.shape[1:-1]))
    trials = _trials_at(tried, np.array([rate]), point)
    whole = dataclasses.replace(config, halvings=0, keep="all")
    search = Search(whole, trials, math.prod(tried.shape[:-1]))
    again = search.run(trials, f"{name}-winner", scores_only=True).outcome
    for stored, new in zip(*map(jax.tree.leaves, (outcome[:-2], again[:-2])), strict=True):
        stored[lanes] = new
    return dataclasses.replace(tried, outcome=outcome._replace(kept=again.kept, kept_lanes=lanes))


def confirmed(config: Config, tried: Sweep, name: str) -> Sweep:
    """The search's result, with a `best` that other seeds have borne out."""
    own, flags = len(tried.seeds), tried.verdict.flags
    if not tried.is_random or own >= SEEDS[-1] or "no_progress" in flags:
        return tried
    merit = tried.merit.reshape(len(tried), -1, own)
    means, count = merit.mean(axis=-1), min(MOST_FINALISTS, (len(tried) + 1) // 2)
    points = np.argsort(means.min(axis=0), kind="stable")[
        : 1 if tried.unranked else MOST_GRID_POINTS
    ]
    places = {p: _finalists(means[:, p], count) for p in points if np.isfinite(means[:, p]).any()}
    settings = np.concatenate([rates * means.shape[1] + p for p, rates in places.items()])
    results = {point: merit[rates, point] for point, rates in places.items()}
    # Searches from different seeds must not all meet the same luck here.
    first = FIRST_SEED + int(tried.seeds[0]) % 2**24 * 32
    others = np.setdiff1d(np.arange(first, first + 2 * SEEDS[-1], dtype=np.uint32), tried.seeds)
    used = 0
    seconds = tried.seconds
    for stage, total in enumerate(SEEDS, 1):
        seeds = others[used : max(used + 2, total - own)]
        used += len(seeds)
        lean = dataclasses.replace(
            config, seeds=seeds, halvings=0, keep="best", record_params=False
        )
        for point, rates in places.items():
            trials = _trials_at(tried, rates, point)
            runs = Search(lean, trials).run(
                trials, f"{name}-confirm{stage}at{point}", scores_only=True
            )
            results[point] = np.hstack([results[point], runs.merit.reshape(len(rates), -1)])
            seconds += runs.seconds
        powers = np.log10(tried.learning_rates)
        cautious = np.concatenate([cautious_means(powers[places[p]], results[p]) for p in places])
        pooled, winner = np.vstack(list(results.values())), int(np.argmin(cautious))
        if is_settled(pooled, winner) or own + used >= SEEDS[-1]:
            break
    if not np.isfinite(cautious[winner]):  # each failed somewhere, so take the safest of them
        winner = int(np.argmin((~np.isfinite(pooled)).sum(axis=1)))
    confirmation = Confirmation(settings, others[:used], pooled[:, own:], int(settings[winner]))
    tried = _holding(config, tried, confirmation.winner, name)
    return dataclasses.replace(tried, confirmation=confirmation, seconds=seconds)
