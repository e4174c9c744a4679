"""The search for a rate: brackets the best one, and refines it while a difference can be told."""

import math
from collections.abc import Iterator

import numpy as np

from jaxdescent.core.state import Status
from jaxdescent.results.curves import Curves
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime.checkpoint import calls_in
from jaxdescent.runtime.identity import OtherCallError
from jaxdescent.search.guide import decades_from, expected_merit, least_gap
from jaxdescent.search.rounds import Rounds
from jaxdescent.search.trials import Trials

# Powers of ten for the first round: close together where the best rate usually is, with
# outposts that catch a problem at any other scale.
_OPENING = (-9, -7.5, -6, -5, -4, -3.5, -3, -2.5, -2, -1.5, -1, -0.5, 0, 1, 4, 8)
_WIDENING = 2.5  # decades added past an edge
_LOWEST = -24  # the power of ten below which no search goes on
_NARROW = 1.6  # decades that one round can refine well enough
COARSE, FINEST = 0.3, 0.07  # gaps in decades: always halved above the first, never below the second
MOST_POINTS, MOST_FINALISTS = 8, 12  # of a grid, that are each refined; and of a search


def opening_powers(most: int) -> np.ndarray:
    spread = np.linspace(0, len(_OPENING) - 1, (most + 1) // 2)
    return np.interp(spread, range(len(_OPENING)), _OPENING)


def rates_at(powers: np.ndarray) -> np.ndarray:
    """To three digits, so that a rate is just what is printed."""
    return np.array([float(f"{10.0**power:.3g}") for power in powers])


def _promising(tried: Sweep) -> int:
    """The place of the rate to look around, in a sweep by rising rate."""
    if tried.best_index is None:
        return 0
    if "no_progress" not in tried.verdict.flags:
        return tried.best_index[0]
    # Rates that changed nothing are too small, so the answer lies above the last of them.
    start = tried.ranking.sign * tried.start_scores[..., tried.ranking.column].mean(axis=-1)
    unmoved = np.isclose(tried.along_rates(tried.means), tried.along_rates(start), 1e-5, 0)
    return max(0, int(np.argmin(np.append(unmoved, False))) - 1)


def _around(tried: Sweep, place: int, left: int) -> np.ndarray:
    powers = np.log10(tried.learning_rates)
    bounds = np.concatenate([[powers[0] - _WIDENING], powers, [powers[-1] + _WIDENING]])
    low, middle, high = bounds[place : place + 3]
    count = left if high - low <= _NARROW or left < 4 else left // 2
    below = round(count * (middle - low) / (high - low))
    sides = np.linspace(low, middle, below + 2), np.linspace(middle, high, count - below + 2)
    return np.concatenate([side[1:-1] for side in sides])


def _lowest_does_harm(tried: Sweep) -> bool:
    """Then any good score above it may be a lucky landing."""
    lowest = np.argmin(tried.learning_rates)
    if not (tried.final_scores[lowest, ..., 0] > tried.start_scores[lowest, ..., 0]).any():
        return False
    with np.errstate(all="ignore"):
        return tried.learning_rates.min() > 10.0**_LOWEST and Curves(tried).direction()[0] > 0


def _finish_version_1(rounds: Rounds, table: Trials, most: int) -> bool:
    """Takes its rounds, whose rates its checkpoint does not list. Tells whether it had ended."""

    def choices(tried: Sweep) -> Iterator[np.ndarray]:
        for place in (_promising(tried), *range(len(tried))):
            yield 10.0 ** _around(tried, place, most - len(tried))

    rounds.run(table.at_rates(10.0 ** opening_powers(most)))
    while len(rounds.tried) < most:
        refusals = []
        for rates in choices(rounds.so_far()):
            try:
                rounds.run(table.at_rates(rates))
                break
            except OtherCallError as refusal:
                if refusal.different != ["learning_rates"]:
                    raise
                refusals.append(refusal)
        else:
            raise refusals[0]
    assert rounds.config.checkpoint is not None
    saved = calls_in(rounds.config.checkpoint, rounds.last_name)
    return any("began_as" not in call for call in saved.values())


def _stopped_too_soon(rounds: Rounds, guide: np.ndarray) -> list[float]:
    """A power beside the best rate that was already ahead of the leader when it was stopped."""
    tried, leader = rounds.tried, int(np.argmin(guide))
    so_far = tried.ranking.sign * tried.scores[tried.select].mean(axis=-1).ravel()
    is_pruned = (tried.codes == Status.PRUNED).any(axis=-1).ravel()
    powers = np.log10(tried.learning_rates).repeat(len(guide) // len(tried))
    if tried.drifts:  # scores after different steps compare only by what they gained
        starts = (
            tried.ranking.sign * tried.start_scores[..., tried.ranking.column].mean(axis=-1).ravel()
        )
        so_far += starts[leader] - starts
    # One above the leader may only have been quicker to overfit, so it must be far ahead.
    margin = abs(rounds.gain(leader)) if np.isfinite(guide[leader]) else 0
    is_ahead = is_pruned & (so_far < guide[leader] - margin * (powers > powers[leader]))
    for setting in sorted(np.flatnonzero(is_ahead).tolist(), key=so_far.__getitem__):
        if is_pruned[np.abs(decades_from(rounds, setting)) < 0.2].all():
            return [powers[setting] - 0.125]
    return []


def _next_to(
    powers: np.ndarray, is_open: np.ndarray, place: int, side: int
) -> tuple[int | None, float]:
    """The nearest rate that way, and how far. One that `is_open` was stopped, and may yet win."""
    away = side * (powers - powers[place])
    bounds = np.flatnonzero(away > np.where(is_open, COARSE, 0))
    if not len(bounds):
        return None, _WIDENING
    nearest = int(bounds[np.argmin(away[bounds])])
    return nearest, away[nearest]


def _beside(
    powers: np.ndarray, guide: np.ndarray, is_open: np.ndarray, tolerance: float
) -> Iterator[float]:
    """New powers on either side of the best rate, or of the plateau that it is on."""
    best = int(np.argmin(guide))
    level = np.flatnonzero(guide <= guide[best] + 1e-5 * abs(guide[best]))
    for side in (-1, 1):
        end = int(level[np.argmax(side * powers[level])])
        (nearest, gap), (opposite, other_gap) = (
            _next_to(powers, is_open, end, s) for s in (side, -side)
        )
        rise = math.inf if opposite is None else guide[opposite] - guide[best]
        if gap > COARSE:
            has_levelled_off = len(level) > 1 and (nearest is None or (side > 0 and gap > 1))
            count = 0 if has_levelled_off else min(3, math.ceil(gap / 0.55) - 1) or 1
        else:  # if the score is convex, it falls on this side no faster than it rises on the other
            count = int(gap > FINEST and rise * gap / other_gap > tolerance)
        for power in powers[end] + side * gap * np.arange(1, count + 1) / (count + 1):
            yield power + 0.03 * (np.abs(powers - power).min() < 0.01)  # not a stopped one again


def _refinements(rounds: Rounds, guide: np.ndarray) -> list[float]:
    """Finely around the best setting, and coarsely around the best rate of each other point."""
    tried, leader = rounds.tried, int(np.argmin(guide))
    powers, column = np.log10(tried.learning_rates), tried.ranking.column
    gains = tried.ranking.sign * (tried.start_scores - tried.final_scores)[..., column]
    is_open = ((tried.codes == Status.PRUNED) & (gains >= 0)).any(axis=-1).reshape(len(tried), -1)
    guide = guide.reshape(is_open.shape)
    first = leader % guide.shape[1]
    found = list(_beside(powers, guide[:, first], is_open[:, first], least_gap(rounds, leader)))
    for point in range(guide.shape[1]) if guide.shape[1] <= MOST_POINTS else ():
        if point != first and np.isfinite(guide[:, point]).any():
            for power in _beside(powers, guide[:, point], is_open[:, point], math.inf):
                found += [power] * bool(np.abs(np.subtract([*found, math.inf], power)).min() > 0.1)
    return found


def _next_powers(rounds: Rounds, left: int) -> np.ndarray:
    tried, guide = rounds.tried, expected_merit(rounds)
    if tried.fault or left <= 0:  # in the first case, no rate can help
        return np.zeros(0)
    if revived := _stopped_too_soon(rounds, guide):
        return np.array(revived)
    if _lowest_does_harm(tried):
        return np.log10(tried.learning_rates.min()) - 2 * np.arange(1, min(4, (left + 1) // 2) + 1)
    if not _has_gained(rounds) or not np.isfinite(guide).any():
        ordered = rounds.so_far()
        return _around(ordered, _promising(ordered), left)
    return np.array(_refinements(rounds, guide)[:left])


def _has_gained(rounds: Rounds) -> bool:
    best = int(np.argmin(rounds.tried.means))
    mean = rounds.tried.means.ravel()[best]
    is_clear = not rounds.gain(best) <= 1e-3 * abs(mean)  # which spares working out the verdict
    return math.isfinite(mean) and (is_clear or "no_progress" not in rounds.tried.verdict.flags)


def search_rates(rounds: Rounds, opening: Trials, most: int, bounds: tuple[float, float]) -> Sweep:
    """Every new rate is within `bounds`."""
    if rounds.programs.study.began_as > 1:
        rounds.run(opening, is_wide=True)
    elif _finish_version_1(rounds, opening, most):
        return rounds.result(None)  # later work may rest on its winner
    while True:
        rates = np.setdiff1d(
            rates_at(_next_powers(rounds, most - len(rounds.tried))), rounds.tried.learning_rates
        )
        if len(rates := rates[(bounds[0] <= rates) & (rates <= bounds[1])]):
            rounds.run(opening.at_rates(rates))
            continue
        guide = expected_merit(rounds)
        leader, finalists = int(np.argmin(guide)), list(rounds.others)
        if not (rounds.can_confirm and _has_gained(rounds) and np.isfinite(guide[leader])):
            return rounds.result(None)
        if leader in finalists or len(finalists) >= MOST_FINALISTS:
            return rounds.result(finalists[int(np.argmin(guide[finalists]))])
        rounds.confirm([leader])
