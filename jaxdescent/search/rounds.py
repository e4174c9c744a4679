"""What a search has run so far: its rounds of trials, and its finalists on other seeds."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxdescent.results.curves import luck, of_the_score
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.noise import Confirmation, negligible, spikes
from jaxdescent.results.record import Part
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.programs import Programs
from jaxdescent.search.running import holding_its_best, run_trials, trials_among
from jaxdescent.search.trials import Trials

OTHER_SEEDS, ENOUGH_SEEDS = 2, 9  # a finalist gets the first, unless the caller gave the second
FIRST_SEED = 10**6  # far from those that people try next, which thus stay fresh
STEADY = 0.05  # the spread over seeds, as a share of the score or of its gain


def _renumbered(parts: Sequence[Part], numbers: np.ndarray) -> tuple[Part, ...]:
    return tuple(part._replace(numbers=numbers[part.numbers]) for part in parts)


def _joined(first: Sweep, second: Sweep) -> Sweep:
    return dataclasses.replace(
        first,
        learning_rates=np.concatenate([first.learning_rates, second.learning_rates]),
        trials={name: column + second.trials[name] for name, column in first.trials.items()},
        engine="+".join(dict.fromkeys(f"{first.engine}+{second.engine}".split("+"))),
        seconds=first.seconds + second.seconds,
        is_random=first.is_random or second.is_random,
        parts=first.parts + _renumbered(second.parts, first.lanes.size + second.lanes.ravel()),
    )


def _by_rising_rate(sweep: Sweep) -> Sweep:
    ranks = np.argsort(np.argsort(sweep.learning_rates, kind="stable"))
    lanes, repeats, confirmation = sweep.lanes[ranks].ravel(), sweep.shape[-1], sweep.confirmation
    if confirmation is not None:
        settings = lanes[::repeats] // repeats
        moved = {
            "settings": settings[confirmation.settings],
            "winner": int(settings[confirmation.winner]),
        }
        confirmation = confirmation._replace(**moved)
    rates, parts = np.sort(sweep.learning_rates), _renumbered(sweep.parts, lanes)
    return dataclasses.replace(sweep, learning_rates=rates, parts=parts, confirmation=confirmation)


def _unrest(sweep: Sweep) -> np.ndarray:
    """For each setting, what it pays for how the curve of its score jumped about."""
    if not sweep.is_random:
        return luck(sweep, sweep.lanes).mean(axis=-1).ravel()
    return of_the_score(sweep, sweep.lanes, lambda curves, _: spikes(curves)).mean(axis=-1).ravel()


class Rounds:
    """`tried` has the trials in the order of their rounds, so a setting keeps its number."""

    tried: Sweep

    def __init__(self, programs: Programs, name: str):
        self.programs, self.config, self._name = programs, programs.study.config, name
        self.count = 0
        self.others: dict[int, np.ndarray] = {}  # each finalist's merit on the other seeds
        self.unrest = np.zeros(0)

    @property
    def last_name(self) -> str:
        return f"{self._name}-round{self.count}"

    def _add(self, new: Sweep) -> None:
        self.tried = _joined(self.tried, new) if self.count else new
        self.count += 1

    def run(self, trials: Trials, is_wide: bool = False) -> None:
        name = f"{self._name}-round{self.count + 1}"
        try:
            new = run_trials(self.programs, trials, name, is_wide=is_wide, explains=not self.count)
        except Interrupted as stop:
            self._add(stop.partial)
            raise
        self._add(new)
        # With patience a run returns its best params, wherever its curve went afterwards.
        counts = (self.can_confirm or not self.tried.is_random) and not self.config.patience
        self.unrest = np.append(self.unrest, _unrest(new) if counts else np.zeros(new.means.size))

    @property
    def can_confirm(self) -> bool:
        return self.tried.is_random and len(self.tried.seeds) < ENOUGH_SEEDS

    @cached_property
    def _on_other_seeds(self) -> Programs:
        # Searches from different seeds must not all meet the same luck here.
        first = FIRST_SEED + int(self.config.seeds[0]) % 2**24 * 32
        seeds = np.setdiff1d(np.arange(first, first + 32, dtype=np.uint32), self.config.seeds)
        return self.programs.changed(seeds=seeds[:OTHER_SEEDS], halvings=0)

    def confirm(self, settings: Sequence[int]) -> None:
        trials, name = trials_among(self.tried, settings), f"{self._name}-confirm{len(self.others)}"
        runs = run_trials(self._on_other_seeds, trials, name, explains=False)
        self.others.update(zip(map(int, settings), runs.merit, strict=True))
        self.unrest[list(settings)] += (_unrest(runs) - self.unrest[list(settings)]) * 2 / 3
        self.tried = dataclasses.replace(self.tried, seconds=self.tried.seconds + runs.seconds)

    def samples(self, setting: int) -> np.ndarray:
        own = self.tried.merit.reshape(-1, len(self.tried.seeds))[setting]
        return np.append(own, self.others.get(setting, []))

    def noise(self, setting: int) -> float:
        """Its spread over seeds: NaN if it has too few, and infinite if one failed."""
        samples = self.samples(setting)
        if not self.tried.is_random or len(samples) < 3:
            return math.nan if self.tried.is_random else 0
        return float(samples.std(ddof=1)) if np.isfinite(samples).all() else math.inf

    def gain(self, setting: int) -> float:
        ranking, starts = self.tried.ranking, self.tried.start_scores
        start = starts.reshape(self.tried.means.size, -1, starts.shape[-1])[
            setting, :, ranking.column
        ]
        return float(ranking.sign * start.mean(dtype=float) - self.tried.means.ravel()[setting])

    def is_steady(self, setting: int) -> bool:
        scale = np.fmin(abs(self.samples(setting).mean()), self.gain(setting))
        return bool(self.noise(setting) <= STEADY * scale)

    def cautious(self, setting: int) -> float:
        """A finalist's mean over all its seeds, once it has paid for its noise and its unrest."""
        noise = self.noise(setting)
        unrest = (
            min(self.unrest[setting], 2 * noise)
            if self.is_steady(setting)
            else self.unrest[setting]
        )
        return float(self.samples(setting).mean() + noise / 2 + unrest)

    def so_far(self) -> Sweep:
        return self.tried if self.tried.trials else _by_rising_rate(self.tried)

    def result(self, winner: int | None) -> Sweep:
        """Without a `winner` among the finalists, the lowest mean wins, unless that is luck."""
        if winner in self.others and winner is not None:
            seeds, merit = (
                self._on_other_seeds.study.config.seeds,
                np.array(list(self.others.values())),
            )
            confirmation = Confirmation(np.array(list(self.others)), seeds, merit, winner)
            self.tried = dataclasses.replace(self.tried, confirmation=confirmation)
        elif not self.tried.is_random and self.tried.best_index is not None:
            guide = self.tried.means.ravel() + self.unrest
            lowest, steady = self.tried.best_lane // self.tried.shape[-1], int(np.argmin(guide))
            slack = negligible(guide[steady], self.gain(steady), self.tried.final_scores.dtype)
            if guide[lowest] > guide[steady] + slack and self.gain(steady) > 0:
                none = self.config.seeds[:0], np.zeros((1, 0))
                choice = Confirmation(np.array([steady]), *none, steady)
                self.tried = dataclasses.replace(self.tried, confirmation=choice)
        return holding_its_best(self.programs, self.so_far(), self._name)
