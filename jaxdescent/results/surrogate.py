"""A smooth model of the score over trials that differ in several settings at once."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import linalg

LENGTHS, NOISES = (0.08, 30), (1e-4, 1)  # the ranges that are searched


def is_scale(values: Iterable[Any]) -> bool:
    return all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in values)


def on_its_scale(values: list[Any]) -> tuple[np.ndarray, str]:
    """The values where they are evenly spread, and matplotlib's name for that scale."""
    if not is_scale(values) or not np.isfinite(values).all():
        return np.arange(len(values), dtype=float), "labels"
    array = np.array(values, float)
    low, high = array.min(), array.max()
    if low > 0 and high >= 8 * low and np.quantile(array, 0.25) < low + (high - low) / 8:
        return np.log(array), "log"
    if low > 0 and high < 1 and 1 - low > 60 * (1 - high) and np.median(array) > 0.9:
        return np.log(array / (1 - array)), "logit"
    return array, "linear"


class Surrogate:
    """A Gaussian process with a Matérn kernel and a length for each axis.

    `points` are about in the unit cube; along an axis that `is_label`, values are equal or not. It
    models the logarithm of the gap to the best, so that poor trials do not drown the good ones.
    """

    def __init__(
        self, points: np.ndarray, merit: np.ndarray, is_label: np.ndarray, start: Any = None
    ):
        self.points, self.merit, self._is_label = points, merit, is_label
        finite = merit[np.isfinite(merit)]
        best, good, poor = np.quantile(finite, [0, 0.25, 0.9]).tolist()
        self._floor = best - (good - best or (poor - best) / 10 or abs(best) or 1)
        heights = np.log(
            np.minimum(merit, poor if poor > best else finite.max() * 2 - self._floor) - self._floor
        )
        self._centre, self._unit = heights.mean(), heights.std() or 1
        self.heights = (heights - self._centre) / self._unit
        gaps = self._gaps(points, points)
        self.scales = np.append(np.full(points.shape[1], 0.6), 0.03) if start is None else start
        self._fit(gaps, (4, 2, 1.5) if start is None else (2,))
        self._root = self._factor(gaps, self.scales)
        self._whitened = linalg.solve_triangular(self._root, self.heights, lower=True)

    def _gaps(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        gaps = first[:, None] - second
        gaps[..., self._is_label] = (gaps[..., self._is_label] != 0) / 2
        return gaps**2

    @staticmethod
    def _kernel(gaps: np.ndarray, scales: np.ndarray) -> np.ndarray:
        distance = np.sqrt(gaps @ (5 / scales[:-1] ** 2))
        return (1 + distance + distance**2 / 3) * np.exp(-distance)

    def _factor(self, gaps: np.ndarray, scales: np.ndarray) -> np.ndarray:
        return np.linalg.cholesky(self._kernel(gaps, scales) + scales[-1] * np.eye(len(gaps)))

    def _fit(self, gaps: np.ndarray, factors: Iterable[float]) -> None:
        """The lengths and the noise, one at a time, by their likelihood."""

        def cost(scales: np.ndarray) -> float:
            root = self._factor(gaps, scales)
            whitened = linalg.solve_triangular(root, self.heights, lower=True, check_finite=False)
            prior = (np.log(scales[:-1]) ** 2).sum() / 8
            return (
                len(root) / 2 * math.log(whitened @ whitened + 1e-12)
                + np.log(root.diagonal()).sum()
                + prior
            )

        lowest, count = cost(self.scales), len(self.scales)
        for factor in factors:
            for axis in np.flatnonzero(np.append(gaps.any(axis=(0, 1)), True)):
                is_noise = bool(axis == count - 1)
                low, high = NOISES if is_noise else LENGTHS
                for step in np.array([factor, 1 / factor]) ** (1 + is_noise):
                    before = lowest
                    while True:
                        scales = self.scales.copy()
                        scales[axis] = np.clip(scales[axis] * step, low, high)
                        if (found := cost(scales)) >= lowest:
                            break
                        lowest, self.scales = found, scales
                    if lowest < before:
                        break

    def _projected(self, points: np.ndarray) -> np.ndarray:
        covariance = self._kernel(self._gaps(self.points, points), self.scales)
        return linalg.solve_triangular(self._root, covariance, lower=True, check_finite=False)

    def expected(self, points: np.ndarray) -> np.ndarray:
        """The merit there."""
        return self._as_merit(self._whitened @ self._projected(points))

    def _as_merit(self, heights: Any) -> Any:
        return self._floor + np.exp(self._centre + self._unit * heights)

    @property
    def _misses(self) -> np.ndarray:
        """Of each trial's height, when it is predicted from all the others."""
        inverse = linalg.cho_solve((self._root, True), np.eye(len(self._root)))
        return inverse @ self.heights / inverse.diagonal()

    @property
    def explained(self) -> float:
        """The share of the trials' variance that it predicts."""
        return float(1 - (self._misses**2).mean())

    @property
    def doubt(self) -> float:
        """How far it typically misses the merit of a good trial."""
        good = self.heights <= np.median(self.heights)
        predicted = self._as_merit(self.heights - self._misses)
        return float(np.sqrt(((predicted - self._as_merit(self.heights))[good] ** 2).mean()))

    def most_promising(self, candidates: np.ndarray, count: int, boldness: float) -> np.ndarray:
        """Those with the lowest bounds, where each that is picked leaves less doubt around it."""
        projected, picks = self._projected(candidates), []
        means, variances = self._whitened @ projected, 1 - (projected**2).sum(axis=0)
        spread = math.sqrt((self._whitened**2).mean())
        for _ in range(count):
            pick = int(np.argmin(means - boldness * spread * np.sqrt(np.maximum(variances, 0))))
            prior = self._kernel(self._gaps(candidates[[pick]], candidates), self.scales)[0]
            row = (prior - projected[:, pick] @ projected) / math.sqrt(
                max(variances[pick], 0) + self.scales[-1]
            )
            projected, variances, means[pick] = (
                np.vstack([projected, row]),
                variances - row**2,
                np.inf,
            )
            picks.append(pick)
        return candidates[picks]
