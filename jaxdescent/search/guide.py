"""What a search should expect of each rate, from its own runs and from its finalists' seeds."""

import math

import numpy as np

from jaxdescent.results.noise import negligible
from jaxdescent.search.rounds import Rounds

NEAR = 0.6  # decades within which one rate's noise speaks for another's


def decades_from(rounds: Rounds, setting: int) -> np.ndarray:
    """To the rate of each setting; NaN for those that differ in another way too."""
    powers = np.log10(rounds.tried.learning_rates)
    row, point = divmod(setting, points := rounds.tried.means.size // len(powers))
    return np.where(np.arange(points) == point, powers[:, None] - powers[row], np.nan).ravel()


def _near(rounds: Rounds, setting: int) -> np.ndarray:
    return np.abs(decades_from(rounds, setting)) <= NEAR


def _is_past_a_valley(rounds: Rounds, setting: int) -> bool:
    """Whether a lower rate does nearly as well, and one in between does clearly worse."""
    decades, own = decades_from(rounds, setting), rounds.tried.means.ravel()
    lower = np.flatnonzero((decades < 0) & np.isfinite(own))
    scores = own[lower[np.argsort(decades[lower])]]
    humps = np.maximum.accumulate(scores[::-1])[::-1]
    valleys = scores[humps > scores + 2 * rounds.noise(setting)]
    return bool((valleys < own[setting] + rounds.gain(setting) / 2).any())


def expected_merit(rounds: Rounds) -> np.ndarray:
    """What each setting is expected to score, in terms that compare with the caller's own seeds."""
    own, noise = rounds.tried.means.ravel(), np.zeros(len(rounds.unrest))
    steady = list(filter(rounds.is_steady, rounds.others))
    for setting in rounds.others:  # a higher rate will hardly be steadier
        is_higher = decades_from(rounds, setting) > 0
        np.maximum(noise, rounds.noise(setting), out=noise, where=is_higher)
    guide = own + rounds.unrest + noise / 2
    for setting in steady:
        guide = np.where(_near(rounds, setting), own, guide)
    for setting in rounds.others:  # past a valley, even three good seeds may be luck
        doubt = 1.5 * rounds.noise(setting) if _is_past_a_valley(rounds, setting) else 0
        guide[setting] = rounds.cautious(setting) + doubt
    if steady:  # some seeds are simply kinder than others, to all rates alike
        guide[steady] -= (guide[steady] - own[steady]).mean()
    return guide


def least_gap(rounds: Rounds, leader: int) -> float:
    """The least gap to it that is worth refining for; infinite if that is not known."""
    mean, dtype = rounds.tried.means.ravel()[leader], rounds.tried.final_scores.dtype
    if not rounds.tried.is_random:
        return 4 * negligible(mean, rounds.gain(leader), dtype)
    measured = [leader, *(n for n in rounds.others if _near(rounds, leader)[n])]
    noises = [rounds.noise(n) for n in measured if rounds.is_steady(n)]
    return 4 * (min(noises, default=math.inf) + negligible(mean, 0, dtype))
