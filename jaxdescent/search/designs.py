"""The search of a space: a quasi-random design, then rounds that a model of the score proposes."""

from typing import Any

import numpy as np
from scipy.stats import qmc
from threadpoolctl import ThreadpoolController

from jaxdescent.core.state import Status
from jaxdescent.results.surrogate import Surrogate, is_scale
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.rates import opening_powers, rates_at
from jaxdescent.search.rounds import Rounds
from jaxdescent.search.space import Space, at_levels, columns_at, names_in, snapped, values_of
from jaxdescent.search.trials import Trials, listed_trials

DESIGN, ROUND, FINALISTS, CANDIDATES = 32, 16, 4, 512
DECADES = 2.5  # that the design spans, around the best rate at the middle of the space


def _bracket(rounds: Rounds, space: Space, names: list[str], most: int) -> tuple[np.ndarray, float]:
    """The points of a round of rates at the middle of the space, and the power of the best."""
    powers = opening_powers(min(32, max(8, most // 2)))
    points = snapped(space, names, np.full((len(powers), len(names) + 1), 0.499))
    rounds.run(listed_trials("space", rates_at(powers), columns_at(space, names, points)), True)
    guide = rounds.tried.means + rounds.unrest
    has_gained = np.isfinite(guide).any() and not rounds.gain(int(np.argmin(guide))) <= 0
    centre = powers[np.argmin(guide)] if has_gained else -2.0
    points[:, 0] = 0.5 + (powers - centre) / DECADES
    return points, centre


def _candidates(
    points: np.ndarray, guide: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Most are a good trial with some of its settings moved, by a little or a lot."""
    shape = CANDIDATES, points.shape[1]
    ranks = np.minimum(generator.geometric(0.25, CANDIDATES), len(guide)) - 1
    steps = generator.normal(size=shape) * 10 ** generator.uniform(-1.5, -0.4, (CANDIDATES, 1))
    moved = points[np.argsort(guide, kind="stable")[ranks]] + steps
    is_new = generator.random(shape) < generator.choice(
        [0, 0.25, 1], (CANDIDATES, 1), p=[0.5, 0.35, 0.15]
    )
    return np.where(is_new, generator.random(shape), moved)


def _contrasts(space: Space, names: list[str], best: np.ndarray) -> np.ndarray:
    """The best trial with one setting at an end of its range, which shows whether that matters."""
    moved = np.tile(best, (len(names) - 1, 2, 1))
    for axis in range(1, len(names)):
        moved[axis - 1, :, axis] = 0.02, 0.98
    moved = snapped(space, names, moved.reshape(-1, len(best)))
    return moved[np.abs(moved - best).max(axis=1) > 0.15]


def search_space(rounds: Rounds, space: Space, most: int) -> Sweep:
    """A point has the rate, then each setting, then its branch of the space."""
    space, names = at_levels(space, rounds.programs.fixed), ["learning_rate", *names_in(space)]
    is_label = np.array([*(not is_scale(values_of(space, name)) for name in names), True])
    generator = np.random.default_rng(int(rounds.config.seeds[0]))
    points, centre = np.zeros((0, len(is_label))), 0.0
    if "learning_rate" not in space[0]:
        points, centre = _bracket(rounds, space, names, most)

    def trials_at(new: np.ndarray) -> Trials:
        columns: dict[str, Any] = columns_at(space, names, new)
        rates = columns.pop("learning_rate", None) or rates_at(centre + (new[:, 0] - 0.5) * DECADES)
        return listed_trials("space", np.array(rates, float), columns)

    sequence, scales = qmc.Sobol(len(is_label), seed=generator), None
    libraries = ThreadpoolController()
    count = min(DESIGN, (most - len(points) + 1) // 2)
    new = snapped(space, names, sequence.random(DESIGN)[:count])
    while True:
        rounds.run(trials_at(new))
        points, tried = np.vstack([points, new]), rounds.tried
        guide, count = tried.means + rounds.unrest, min(ROUND, most - len(points))
        if not np.isfinite(guide).any():
            if count <= 0 or tried.fault:
                return rounds.result(None)
            new = snapped(space, names, generator.random((count, len(is_label))))
            continue
        # Rates far outside the design would only stretch the model.
        is_pruned = (tried.codes == Status.PRUNED).any(axis=-1)
        told = np.isfinite(guide) | (~is_pruned & (np.abs(points[:, 0] - 0.5) < 1.5))
        with libraries.limit(limits=1, user_api="blas"):  # its matrices are too small to share
            model = Surrogate(points[told], guide[told], is_label, scales)
            scales, smoothed = model.scales, (guide + model.expected(points)) / 2
            if count <= 0:
                break
            candidates = snapped(space, names, _candidates(points, smoothed, generator))
            is_last = len(points) + count >= most
            contrasts = _contrasts(space, names, points[np.argmin(smoothed)])
            contrasts = contrasts[: count * 3 // 4 if is_last else 0]
            proposed = model.most_promising(candidates, count - len(contrasts), 1 if is_last else 2)
            new = np.vstack([proposed, contrasts])
    best = int(np.argmin(smoothed))
    if not rounds.can_confirm or rounds.gain(best) <= 0:
        return rounds.result(None)
    finalists = np.argsort(smoothed, kind="stable")[:FINALISTS]
    rounds.confirm(finalists[np.isfinite(smoothed[finalists])].tolist())
    return rounds.result(min(rounds.others, key=rounds.cautious))
