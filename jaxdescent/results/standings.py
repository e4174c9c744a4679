"""What a comparison holds, and how its variants rank."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxdescent.results.noise import half_width, negligible
from jaxdescent.results.record import on_test_rows
from jaxdescent.results.sweep import Sweep
from jaxdescent.trace.config import RECENT_LOSS


class Standing(NamedTuple):
    """A row of the table. What could not be measured is NaN."""

    variant: str
    rank: int
    learning_rate: float
    score: float  # the mean over the fresh seeds
    interval: float  # half the width of its 95% interval
    steps_to_target: float  # the median over the fresh seeds
    seconds_to_target: float  # in a single run, without compiling
    decades: float  # of rates that reached the target: the fewer, the more sensitive
    settings: dict[str, Any]  # its other winning values
    scores: dict[str, float]  # the mean of every loss and metric, on the test rows too


def _p_value(first: np.ndarray, second: np.ndarray, slack: float) -> float:
    """Of a paired t-test that two variants' merits differ by more than `slack`."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return float(not (np.isfinite(first).all() or np.isfinite(second).all()))
    gap = second - first
    size, error = abs(gap.mean()) - slack, gap.std(ddof=1) / math.sqrt(len(gap))
    if size <= 0 or error == 0:
        return float(size <= 0)
    return float(2 * special.stdtr(len(gap) - 1, -size / error))


def _not_beaten(p_values: dict[str, float]) -> set[str]:
    """Holm's procedure, which keeps the chance of any false win at 5%."""
    left = sorted(p_values, key=p_values.__getitem__)
    while left and p_values[left[0]] * len(left) < 0.05:
        left.pop(0)
    return set(left)


def curve(final: Sweep) -> tuple[np.ndarray, np.ndarray]:
    """The steps, and each seed's selected score at each, from the start on."""
    part, column = final.parts[0], final.ranking.column
    outcome = part.outcome
    steps, later = part.evaluation_steps, part.evaluated(outcome.evaluations).get(final.select)
    if later is None or not len(steps):  # any evaluations were on held-out rows
        steps, later = part.history_steps, part.training_means(final.select)
    if final.select == RECENT_LOSS:  # which is a mean too: one easy batch reaches no target
        span = max(1, len(steps) // 4)
        padded = np.hstack([outcome.start_scores[:, [column] * (span - 1)], later])
        later = np.lib.stride_tricks.sliding_window_view(padded, span, axis=1).mean(axis=-1)
    later = np.where(steps <= outcome.steps[:, None], later, outcome.scores[:, [column]])
    curves = np.concatenate([outcome.start_scores[:, [column]], later], axis=1)
    return np.append(0, steps), curves.reshape(len(final.seeds), -1, curves.shape[-1]).mean(axis=1)


def every_score(final: Sweep) -> dict[str, np.ndarray]:
    """On each seed."""
    return {
        name: final.over_folds(x).ravel()
        for name, x in (final.scores | on_test_rows(final)).items()
    }


def _decades_within(tuned: Sweep, bar: float) -> float:
    powers, means = np.log10(tuned.learning_rates), tuned.along_rates(tuned.means)
    total = 0.0
    for width, ends in zip(np.diff(powers), np.column_stack([means[:-1], means[1:]]), strict=True):
        low, high = sorted(ends)
        if low <= bar:
            total += width if high <= bar else width * (bar - low) / (high - low)
    return total


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonRecord:
    """The data of a `Comparison`."""

    sweeps: dict[str, Sweep]  # each variant's tuning
    finals: dict[str, Sweep]  # its best rate on the fresh seeds, if it has one
    step_seconds: dict[str, float]
    asked_target: float | None
    scans: dict[str, Sweep] = field(
        default_factory=dict
    )  # with a space: each winner at other rates

    def along_rates(self, name: str) -> Sweep:
        return self.scans.get(name, self.sweeps[name])

    def _merit(self, name: str) -> np.ndarray:
        return self.finals[name].merit.reshape(-1) if name in self.finals else np.array([np.inf])

    @property
    def select(self) -> str:
        return next((sweep.select for sweep in self.sweeps.values()), "loss")

    def gain(self, name: str) -> float:
        """From the start to the mean score, on the fresh seeds."""
        starts, ranking = self.finals[name].start_scores, self.finals[name].ranking
        start = ranking.sign * starts[..., ranking.column].mean(dtype=float)
        return float(start - self._merit(name).mean())

    def _slack(self, leader: str, rival: str) -> float:
        if not {leader, rival} <= self.finals.keys() or not np.isfinite(gain := self.gain(leader)):
            return 0
        # What is left of the loss once `tol` is met says nothing of an optimizer.
        pair = [self.finals[name] for name in (leader, rival)]
        if self.select == "loss" and all((final.status == "converged").all() for final in pair):
            return max(gain, 0) / 1000
        return negligible(self._merit(leader).mean(), gain, pair[0].loss.dtype, share=1e-5)

    @property
    def ranks(self) -> dict[str, int]:
        """Best first. A leader shares its rank with every variant that it cannot be told from."""
        ranks: dict[str, int] = {}
        left = sorted(self.sweeps, key=lambda name: self._merit(name).mean())
        while left:
            leader = self._merit(left[0])
            tied = _not_beaten(
                {n: _p_value(leader, self._merit(n), self._slack(left[0], n)) for n in left[1:]}
            )
            ranks |= dict.fromkeys((n for n in left if n == left[0] or n in tied), len(ranks) + 1)
            left = [name for name in left if name not in ranks]
        return ranks

    @property
    def target(self) -> float:
        first = self.finals.get(next(iter(self.ranks), ""))
        if self.asked_target is not None or first is None:
            return math.nan if self.asked_target is None else self.asked_target
        start, end = curve(first)[1][:, 0].mean(), first.scores[first.select].mean()
        return float(end + (start - end) / 10) if np.isfinite(end) else math.nan

    def _standing(self, name: str, rank: int, target: float) -> Standing:
        if name not in self.finals:
            return Standing(name, rank, *[math.nan] * 6, {}, {})  # type: ignore[arg-type, call-arg]
        final = self.finals[name]
        sign, merit, (steps, scores) = final.ranking.sign, self._merit(name), curve(final)
        reached = sign * scores <= sign * target
        needed = np.median(np.where(reached.any(axis=1), steps[reached.argmax(axis=1)], np.inf))
        needed = float(needed) if np.isfinite(needed) else math.nan
        return Standing(
            name,
            rank,
            float(final.learning_rates[0]),
            float(sign * merit.mean()),
            float(half_width(merit)) if np.isfinite(merit).all() else math.nan,
            needed,
            needed * self.step_seconds[name],
            _decades_within(self.along_rates(name), sign * target),
            final.best_settings,
            {score: float(x.mean(dtype=float)) for score, x in every_score(final).items()},
        )

    @property
    def standings(self) -> list[Standing]:
        target = self.target
        return [self._standing(name, rank, target) for name, rank in self.ranks.items()]
