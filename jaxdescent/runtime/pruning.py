"""Which settings to stop part of the way. Each has a merit so far; lower is better."""

import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.core.timeline import ceil_div

# Decades around the best rate so far that go on: early in the budget, and later.
EARLY_WINDOW, LATE_WINDOW = (-1.6, 1.1), (-0.6, 0.6)
FEWEST_STEPS = 4  # by which to judge a rate


def hopeless_rungs(steps: int) -> tuple[int, ...]:
    return tuple(steps // share for share in (16, 4) if steps // share >= FEWEST_STEPS)


def worse_half(merit: np.ndarray) -> np.ndarray:
    return np.argsort(merit, kind="stable")[ceil_div(len(merit), 2) :]


def hopeless(hyper: Leaves, merit: np.ndarray, start: np.ndarray, share: float) -> np.ndarray:
    """The rates far from the best one with the same other settings, after this share of a budget.

    Short horizons favour high rates, so the early window reaches further down.
    """
    below, above = EARLY_WINDOW if share < 1 / 8 else LATE_WINDOW
    powers = np.log10(hyper[0].astype(float))
    others = np.column_stack([0 * powers, *hyper[1:]])
    point = np.unique(others, axis=0, return_inverse=True)[1].ravel()
    order = np.lexsort((merit, point))
    best = order[np.searchsorted(point[order], point)]
    has_gained = merit[best] < start[best] - 1e-4 * np.abs(
        start[best]
    )  # else it cannot be told yet
    return has_gained & ((powers < powers[best] + below) | (powers > powers[best] + above))
