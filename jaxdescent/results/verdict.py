"""What a sweep shows, and how far to trust it."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jaxdescent.lane.state import Status
from jaxdescent.results import advice
from jaxdescent.results.curves import Curves
from jaxdescent.results.noise import half_width, negligible, rounding, steadiest
from jaxdescent.results.tables import shown

if TYPE_CHECKING:
    from jaxdescent.results.sweep import Sweep

_PRINTED = ("too slow", "stuck", "overfits", "erratic", "oscillating", "too high")


@dataclass(frozen=True)
class Verdict:
    """`docs/sweeps.md` defines the flags and the regimes."""

    flags: frozenset[str]
    best_rate: float | None  # the one to use: never a lone dip
    near_best: tuple[float, float] | None  # the rates within seed noise of it; None for one seed
    diverges_from: float | None  # the lowest rate above the best at which a seed diverged
    regimes: tuple[str, ...]  # for each rate, in the caller's order
    advice: str
    findings: tuple[str, ...] = field(repr=False)
    _limit: Callable[[], float] = field(repr=False, compare=False)
    _explained: tuple[float, float] | None = field(repr=False)  # where a limit would fit the runs

    @property
    def predicted_limit(self) -> float:
        """2 / (the Hessian's top eigenvalue) at the start: where plain descent turns unstable."""
        return self._limit()

    def lines(self) -> list[str]:
        predicted = []
        if self._explained and self._explained[0] <= self.predicted_limit <= self._explained[1]:
            limit = f"{self.predicted_limit:.3g}"
            predicted = [f"The curvature at the start predicts instability above {limit}."]
        return [*self.findings, *predicted, self.advice]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _span(rates: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in rates[[0, -1]]))


def _stretches(words: np.ndarray) -> Iterator[tuple[str, slice]]:
    start = 0
    for word, alike in itertools.groupby(words):
        stop = start + len(list(alike))
        yield word, slice(start, stop)
        start = stop


def _ranges(rates: np.ndarray, words: np.ndarray) -> list[str]:
    """The longest unbroken stretch of each word, so that no two overlap."""
    longest: dict[str, slice] = {}
    for word, part in sorted(_stretches(words), key=lambda pair: pair[1].stop - pair[1].start):
        longest[word] = part
    parts = sorted((part.start, word) for word, part in longest.items() if word in _PRINTED)
    text = " ".join(f"{word.capitalize()}: {_span(rates[longest[word]])}." for _, word in parts)
    return [text] if text else []


class Reading:
    """A sweep along its rates, by rising rate. `best` is the place of the rate to recommend."""

    def __init__(self, sweep: "Sweep", index: tuple[int, ...]):
        self.sweep, self.order = sweep, np.argsort(sweep.learning_rates, kind="stable")
        self.rates, self.curves = sweep.learning_rates[self.order], Curves(sweep)
        self.merit, self.dtype = sweep.along_rates(sweep.merit), sweep.outcome.scores.dtype
        self.own_means = self.merit.mean(axis=1)
        self.lowest = self.best = self.order.tolist().index(index[0])
        self.confirmed = self._confirmed()
        self.means = self.own_means.copy()
        self.means[list(self.confirmed)] = [merit.mean() for merit in self.confirmed.values()]
        starts = sweep.ranking.sign * self.curves.starts[..., sweep.ranking.column]
        self.start = float(starts[self.best].mean())
        self.gain = self.start - self.means[self.best]
        self.slack = negligible(self.means[self.best], self.gain, self.dtype)
        if not self.confirmed and self.made_progress:
            self.best = steadiest(self.rates, self.means, self.best, self.slack)
            self.slack = negligible(self.means[self.best], self.gain, self.dtype)
        self.samples = self.confirmed.get(self.best, self.merit[self.best])
        self.noise = float(half_width(self.samples)) if len(self.samples) > 1 else 0.0

    def _confirmed(self) -> dict[int, np.ndarray]:
        """The merit on all seeds of each rate that `tune` confirmed."""
        sweep, confirmation = self.sweep, self.sweep.confirmation
        if confirmation is None:
            return {}
        numbers = sweep.along_rates(np.arange(sweep.merit[..., 0].size).reshape(sweep.shape[:-1]))
        others = dict(zip(confirmation.settings.tolist(), confirmation.merit, strict=True))
        found = {place: others[n] for place, n in enumerate(numbers.tolist()) if n in others}
        return {place: np.append(self.merit[place], merit) for place, merit in found.items()}

    @property
    def made_progress(self) -> bool:
        if not math.isfinite(self.start):
            return True
        gain = self.start - self.own_means[self.lowest]
        # The start may have been scored by another engine, whose sums round differently.
        unmoved = self.own_means[0]
        if self.sweep.has_data and abs(unmoved - self.start) <= 1e-5 * abs(self.start):
            gain = min(gain, unmoved - self.own_means[self.lowest])
        return bool(gain > 2 * rounding(self.start, self.dtype))

    def within(self, slack: float) -> np.ndarray:
        """Whether each rate does as well as the best, to seed noise and this much more."""
        with np.errstate(invalid="ignore"):
            return self.means <= self.means[self.best] + self.noise + slack

    def around_best(self, chosen: np.ndarray) -> slice:
        return next(part for _, part in _stretches(chosen) if part.start <= self.best < part.stop)

    def words(self) -> np.ndarray:
        good = self.within(self.slack) & self.made_progress
        lowest_good = int(np.argmax(good)) if self.made_progress else len(good)
        words = self.curves.words(self.best, lowest_good)
        words[good] = "good"
        if self.best != self.lowest:
            words[self.lowest] = "erratic"
        for place, merit in self.confirmed.items():  # some seeds do as well, and others do not
            varies = merit.std() > 2 * self.samples.std() and merit.min() <= self.means[self.best]
            if varies and not good[place]:
                words[place] = "erratic"
        return words

    def is_at_a_cliff(self) -> bool:
        above = np.flatnonzero(self.rates > self.rates[self.best])
        if not len(above) or not self.made_progress:
            return False
        # Collapsed: some seed of the next rate up gave back over half of the gain.
        worst = self.confirmed.get(above[0], self.merit[above[0]]).max()
        collapsed = np.isfinite(worst) and worst > self.samples.max() + self.gain / 2
        return bool(collapsed or (self.curves.status[above[0]] == Status.DIVERGED).any())


def _headline(reading: Reading) -> list[str]:
    sweep, rates, best = reading.sweep, reading.rates, reading.best
    sign, seeds, settings = sweep.ranking.sign, len(reading.samples), sweep.best_settings
    if not reading.made_progress:
        return [f"No rate beat the start, whose {sweep.select} is {sign * reading.start:.4g}."]
    ranked, held = (
        [
            f"{name}={shown(value)}"
            for name, value in settings.items()
            if (name in sweep.unranked) is kind
        ]
        for kind in (False, True)
    )
    is_noisy = seeds > 1 and sweep.is_random
    noise = f" ± {reading.noise:.2g} (95%, {seeds} seeds)" if is_noisy else ""
    score = f"{sweep.select} {sign * reading.means[best]:.4g}{noise}"
    lines = [*_unranked(sweep)] if held else []
    opening = f"At {', '.join(held)}, the best rate is" if held else "Best rate:"
    lines += [f"{opening} {', '.join([f'{rates[best]:.3g}', *ranked])}, with {score}."]
    if best != reading.lowest:
        lines += [
            f"{rates[reading.lowest]:.3g} reached {sign * reading.means[reading.lowest]:.4g}, but "
            "is a lone dip: the rates beside it do worse."
        ]
    if reading.confirmed and sweep.confirmation:
        count, others = len(sweep.confirmation.settings), len(sweep.confirmation.seeds)
        lines += [f"It was chosen by running {count} finalists on {others} other seeds."]
    if is_noisy:
        near = rates[reading.around_best(reading.within(0))]
        lines += [f"Within seed noise of it: {_span(near)}."] * (len(near) > 1)
    return lines


def _unranked(sweep: "Sweep") -> Iterator[str]:
    for name in sweep.unranked:
        values, place = sweep.grid[name], 1 + list(sweep.grid).index(name)
        means = np.moveaxis(sweep.merit.mean(axis=-1), place, 0).reshape(
            len(values), len(sweep), -1
        )
        rates = sweep.learning_rates[means.min(axis=-1).argmin(axis=-1)]
        pairs = zip(values, rates, np.isfinite(means).any(axis=(1, 2)), strict=True)
        each = ", ".join(f"{rate:.3g} at {shown(value)}" for value, rate, found in pairs if found)
        listed = f" The rate with the lowest loss is {each}." * (len(values) <= 8)
        yield f"{name} changes the loss itself, so the loss cannot rank its values.{listed}"


def _flags(reading: Reading) -> set[str]:
    sweep, best = reading.sweep, reading.best
    raised = {
        "no_progress": not reading.made_progress,
        "edge": reading.rates[best] in reading.rates[[0, -1]] or any(advice.edges(reading)),
        "cliff": reading.is_at_a_cliff(),
        "lone_dip": best != reading.lowest,
        "short_budget": reading.made_progress and advice.late_fall(reading) > 0.1,
        "unranked": sweep.unranked,
    }
    return {flag for flag, is_raised in raised.items() if is_raised}


def judge(sweep: "Sweep") -> Verdict:
    order = np.argsort(sweep.learning_rates, kind="stable")
    rates = sweep.learning_rates[order]
    status = sweep.along_rates(sweep.outcome.status.reshape(sweep.shape))
    failing = rates[(status == Status.DIVERGED).any(axis=1)]
    flags = {"training_loss"} if sweep.has_data and sweep.validation_loss is None else set()
    best_rate, near, explained, findings = None, None, None, []
    if sweep.best_index is None:
        words, next_steps = np.full(len(rates), "too high", object), advice.without_a_winner(sweep)
        flags.add("no_progress")
    else:
        with np.errstate(all="ignore"):
            reading = Reading(sweep, sweep.best_index)
            words, findings = reading.words(), _headline(reading)
            flags |= _flags(reading)
            next_steps = advice.next_steps(reading, flags)
        best_rate = float(rates[reading.best])
        if len(reading.samples) > 1:
            around = rates[reading.around_best(reading.within(0))]
            near = float(around[0]), float(around[-1])
    for code in (Status.PRUNED, Status.INTERRUPTED, Status.DIVERGED):
        words[(status == code).any(axis=1)] = code.name.lower()
    if best_rate is not None and not sweep.fault:
        findings += _ranges(rates, words)
        if len(failing):
            findings.append(f"Divergence begins at {failing[0]:.3g}.")
            explained = (best_rate * 0.9, float(failing[0])) if sweep.is_plain_descent else None
    above = failing[failing > (-1 if best_rate is None else best_rate)]
    return Verdict(
        frozenset(flags),
        best_rate,
        near,
        float(above[0]) if len(above) else None,
        tuple(words[np.argsort(order)]),
        next_steps,
        tuple(findings),
        sweep.stability_limit,
        explained,
    )
