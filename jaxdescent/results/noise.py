"""Tells a real difference from luck. Merits are `(settings, seeds)`; lower is better."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from scipy import special

NEIGHBOURHOOD = 0.1  # decades within which rates behave alike


class Confirmation(NamedTuple):
    """What `tune`'s finalists scored on other seeds. Settings are numbered as in a flat array."""

    settings: np.ndarray
    seeds: np.ndarray
    merit: np.ndarray
    winner: int


def half_width(samples: np.ndarray, confidence: float = 0.95) -> np.ndarray:
    """Half of Student's interval for the mean along the last axis."""
    count = samples.shape[-1]
    quantile = special.stdtrit(count - 1, (1 + confidence) / 2)
    return quantile * samples.std(axis=-1, ddof=1) / math.sqrt(count)


def rounding(value: Any, dtype: DTypeLike) -> Any:
    """About two units in the last place."""
    return np.finfo(dtype).eps * np.abs(value)


def negligible(best: float, gain: float, dtype: DTypeLike, share: float = 1e-3) -> float:
    """A gap to the best that is rounding, or only this `share` of it and of what it gained."""
    gain = max(gain, 0) if math.isfinite(gain) else 0
    return float(rounding(best, dtype) + 1e-10 * gain + share * min(abs(best), gain))


def spikes(curves: np.ndarray) -> np.ndarray:
    """How far each curve stood above its valley floor, in the mean over its second half.

    A run that jumps up and down may end well by luck. Its curve shows that with no other seed.
    """
    count = curves.shape[-1]
    if count < 4:
        return np.zeros(curves.shape[:-1])
    size = max(1, count // 32)  # of the blocks in which the noise of batches averages out
    with np.errstate(all="ignore"):
        means = curves[..., count % size :].reshape(*curves.shape[:-1], -1, size).mean(axis=-1)
        before, after = np.fmin.accumulate(means, -1), np.fmin.accumulate(means[..., ::-1], -1)
        excess = (means - np.fmax(before, after[..., ::-1]))[..., means.shape[-1] // 2 :]
    return np.nan_to_num(excess, nan=0, posinf=0).mean(axis=-1)


def steadiest(rates: np.ndarray, means: np.ndarray, best: int, slack: float) -> int:
    """The best of these rising rates, unless it is a lone dip: then the best of a steady stretch.

    A dip is lone if the rates on both sides of it do clearly worse than that stretch.
    """
    if len(rates) < 4:
        return best
    powers = np.log10(np.maximum(rates, 1e-300))
    near = np.abs(powers - powers[best]) <= NEIGHBOURHOOD
    reach = min(8, max(1, int(near.sum()) // 2))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(means, reach, "edge"), 2 * reach + 1)
    worst = windows.max(axis=1)
    pick = int(np.argmin(worst))
    pick += int(np.argmin(windows[pick])) - reach
    pick = min(max(pick, 0), len(rates) - 1)
    beside = means[[n for n in (best - 1, best + 1) if 0 <= n < len(rates)]]
    if not np.isfinite(worst.min()) or abs(pick - best) < 2:
        return best
    depth = means[pick] - means[best]
    return pick if beside.min() > means[pick] + max(slack, depth / 4) else best
