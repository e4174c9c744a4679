"""Which settings to stop part of the way. Each has a merit so far; lower is better."""

import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.core.timeline import ceil_div

# Decades around the best rate so far that go on: early in the budget, and later.
EARLY_WINDOW, LATE_WINDOW = (-1.6, 1.1), (-0.6, 0.1)
FEWEST_STEPS = 4  # by which to judge a rate


def hopeless_rungs(steps: int) -> tuple[int, ...]:
    return tuple(steps // share for share in (16, 4) if steps // share >= FEWEST_STEPS)


def worse_half(merit: np.ndarray) -> np.ndarray:
    return np.argsort(merit, kind="stable")[ceil_div(len(merit), 2) :]


def _far_from_hope(
    powers: np.ndarray, gains: np.ndarray, window: tuple[float, float]
) -> np.ndarray:
    """Of rising rates. Past the first valley the best may be luck, so both have a window."""
    is_valley = (gains * 1.001 >= np.append(gains[1:], -np.inf)) & (gains >= gains.max() / 2)
    gaps = powers[:, None] - powers[[np.argmax(is_valley), np.argmax(gains)]]
    return ((gaps < window[0]) | (gaps > window[1])).all(axis=1)


def hopeless(hyper: Leaves, merit: np.ndarray, start: np.ndarray, share: float) -> np.ndarray:
    """The rates far from the best with the same other settings, after this share of the budget.

    Short horizons favour high rates, so the early window reaches further down.
    """
    order, lost = np.lexsort(hyper), np.zeros(len(merit), bool)
    others = np.column_stack([0 * hyper[0], *hyper[1:]])[order]
    for own in np.split(order, np.flatnonzero(np.diff(others, axis=0).any(axis=1)) + 1):
        if merit[own].min() < (start[own] - 1e-4 * np.abs(start[own])).min() < np.inf:
            window = EARLY_WINDOW if share < 1 / 8 else LATE_WINDOW
            lost[own] = _far_from_hope(
                np.log10(hyper[0][own]), start[own].min() - merit[own], window
            )
    return lost
