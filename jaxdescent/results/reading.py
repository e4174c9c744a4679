"""A sweep along its rates: which one to recommend, and which do as well."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxdescent.core.state import BROKEN, Status
from jaxdescent.results.curves import Curves, luck
from jaxdescent.results.noise import half_width, negligible, rounding, steadiest
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import digits_to_show


def stretches(words: np.ndarray) -> Iterator[tuple[str, slice]]:
    start = 0
    for word, alike in itertools.groupby(words):
        stop = start + len(list(alike))
        yield word, slice(start, stop)
        start = stop


class Reading:
    """Its arrays go by rising rate, and `best` is the place of the one to recommend."""

    def __init__(self, sweep: SweepRecord, index: tuple[int, ...], along_rates: bool = True):
        self.sweep, self.order = sweep, np.argsort(sweep.learning_rates, kind="stable")
        self.rates, self.curves = sweep.learning_rates[self.order], Curves(sweep)
        self.merit, self.dtype = sweep.along_rates(sweep.merit), sweep.final_scores.dtype
        self.own_means = self.merit.mean(axis=1)
        self.lowest = self.best = self.order.tolist().index(index[0])
        self.confirmed = self._confirmed()
        self.means = self.own_means.copy()
        self.means[list(self.confirmed)] = [merit.mean() for merit in self.confirmed.values()]
        starts = sweep.ranking.sign * self.curves.starts[..., sweep.ranking.column]
        self.start = float(starts[self.best].mean())
        self.gain = self.start - self.means[self.best]
        self.slack = negligible(self.means[self.best], self.gain, self.dtype)
        self.digits = digits_to_show(self.means[self.best], self.gain)
        self.is_dip, self.luck = False, np.zeros(len(self.rates))
        if not sweep.is_random:
            self.luck = luck(sweep, sweep.along_rates(sweep.lanes)).mean(axis=1)
        # What is left of the loss once `tol` is met says nothing of a rate; its steps do.
        self.converged = (self.curves.status == Status.CONVERGED).all(axis=1)
        self.converged &= self.means <= self.means[self.best] + max(self.gain, 0) / 1000
        self.converged &= sweep.select == "loss" and self.converged[self.best] and along_rates
        if self.converged.any() and not self.confirmed:
            steps = np.where(self.converged, self.curves.steps.mean(axis=1), np.inf)
            self.best = int(np.argmin(steps))
        elif along_rates and not self.confirmed and self.made_progress:
            usual = self.means + self.luck
            steady = int(np.argmin(usual))
            is_luck = usual[self.best] > usual[steady] + self.slack and usual[steady] < self.start
            steady = steadiest(self.rates, usual, steady if is_luck else self.best, self.slack)
            lead = self.merit[steady] - self.merit[self.best]
            # A dip that seed after seed bears out is no luck.
            is_real = sweep.is_random and len(lead) > 2 and lead.mean() > half_width(lead) > 0
            self.best = self.best if is_real else steady
            self.slack = negligible(self.means[self.best], self.gain, self.dtype)
            self.is_dip = self.best != self.lowest
        self.lucky = int(np.argmin(self.means))  # which `tune` may have passed over
        self.samples = self.confirmed.get(self.best, self.merit[self.best])
        # The best's own spread: pooling would let an erratic rate pass just for being erratic.
        self.noise = float(half_width(self.samples)) if len(self.samples) > 1 else 0.0

    def _confirmed(self) -> dict[int, np.ndarray]:
        """The merit on all seeds of each rate that `tune` confirmed."""
        sweep, confirmation = self.sweep, self.sweep.confirmation
        if confirmation is None or not len(confirmation.seeds):
            return {}
        numbers = sweep.along_rates(sweep.lanes[..., 0] // sweep.shape[-1])
        others = dict(zip(confirmation.settings.tolist(), confirmation.merit, strict=True))
        found = {place: others[n] for place, n in enumerate(numbers.tolist()) if n in others}
        return {n: np.append(self.merit[n], merit) for n, merit in found.items()}

    @property
    def made_progress(self) -> bool:
        if not math.isfinite(self.start):
            return True
        gain = self.start - self.own_means[self.lowest]
        # The start may have been scored by another engine, whose sums round differently.
        unmoved = self.own_means[0]
        if self.sweep.has_data and abs(unmoved - self.start) <= 1e-5 * abs(self.start):
            gain = min(gain, unmoved - self.own_means[self.lowest])
        return bool(gain > (32 if self.sweep.has_data else 2) * rounding(self.start, self.dtype))

    def within(self, slack: float) -> np.ndarray:
        """Whether each rate does as well as the best, to seed noise and this much more."""
        with np.errstate(invalid="ignore"):
            usual = self.means + self.luck
            return usual <= usual[self.best] + self.noise + slack

    def around_best(self, chosen: np.ndarray) -> slice:
        return next(part for _, part in stretches(chosen) if part.start <= self.best < part.stop)

    def words(self) -> np.ndarray:
        good = (self.within(self.slack) | self.converged) & self.made_progress
        lowest_good = int(np.argmax(good)) if self.made_progress else len(good)
        words = self.curves.words(self.best, lowest_good)
        words[good] = "good"
        if self.is_dip:
            words[self.lowest] = "erratic"
        for place, merit in self.confirmed.items():  # some seeds do as well, and others do not
            varies = merit.std() > max(
                2 * self.samples.std(), min(abs(merit.mean()), self.gain) / 10
            )
            if varies and merit.min() <= self.means[self.best] and not good[place]:
                words[place] = "erratic"
        return words

    def is_at_a_cliff(self) -> bool:
        above = np.flatnonzero(self.rates > self.rates[self.best])
        if not len(above) or not self.made_progress:
            return False
        # Collapsed: some seed of the next rate up gave back over half of the gain.
        worst = self.confirmed.get(int(above[0]), self.merit[above[0]]).max()
        collapsed = np.isfinite(worst) and worst > self.samples.max() + self.gain / 2
        return bool(collapsed or np.isin(self.curves.status[above[0]], BROKEN).any())
