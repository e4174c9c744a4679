"""The result of comparing optimizers and batch sizes."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxdescent.results import saving
from jaxdescent.results.export import Tabular
from jaxdescent.results.noise import half_width
from jaxdescent.results.standings import ComparisonRecord, Standing, every_score
from jaxdescent.results.tables import Table, digits_to_show, in_full, shown


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ComparisonRecord, Tabular):
    """`standings` has a row for each variant, best first."""

    @property
    def _is_random(self) -> bool:
        return any(sweep.is_random for sweep in self.sweeps.values())

    @property
    def _digits(self) -> int:
        leader = next((name for name in self.ranks if name in self.finals), None)
        if leader is None:
            return 4
        ranks, best = self.ranks, self._merit(leader).mean()
        # Enough to show why another rank is worse.
        gaps = [100 * (self._merit(name).mean() - best) for name in ranks if ranks[name] > 1]
        return max(digits_to_show(best, gap) for gap in (self.gain(leader), *gaps))

    @property
    def _axes(self) -> list[str]:
        return list(
            dict.fromkeys(name for sweep in self.sweeps.values() for name in sweep.best_settings)
        )

    @property
    def _score_names(self) -> list[str]:
        """The selected one first."""
        every = (name for final in self.finals.values() for name in every_score(final))
        return list(dict.fromkeys([self.select, *every]))

    def _scores(self, variant: str) -> Iterator[str | None]:
        every = every_score(self.finals[variant]) if variant in self.finals else {}
        for name in self._score_names:
            if name not in every or not np.isfinite(every[name]).all():
                yield shown(every[name].mean()) if name in every else None
                continue
            interval = f" ± {half_width(every[name]):.2g}" * self._is_random
            digits = self._digits if name == self.select else 4
            yield f"{every[name].mean(dtype=float):.{digits}g}{interval}"

    @property
    def _was_interrupted(self) -> bool:
        return any(
            "interrupted" in sweep.status or (sweep.best_index and name not in self.finals)
            for name, sweep in self.sweeps.items()
        )

    def _notes(self, standings: list[Standing]) -> list[str]:
        leaders = [s.variant for s in standings if s.rank == 1 and math.isfinite(s.score)]
        notes = ["No variant has a finite score."]
        if len(leaders) > 1 and not self._is_random:
            notes = [f"A tie: {' / '.join(leaders)} differ by a negligible part of their gain."]
        elif len(leaders) > 1:
            notes = [f"A tie: the fresh seeds cannot tell {' / '.join(leaders)} apart."]
        elif leaders:
            notes = [f"Best: {leaders[0]}."]
        means = [self._merit(s.variant).mean() for s in standings]
        for s, mean, worst in zip(standings, means, np.maximum.accumulate(means), strict=True):
            if mean < worst:
                notes.append(
                    f"{s.variant} has a better mean than a variant above it, but loses to the "
                    "leader more steadily from seed to seed."
                )
        if self._was_interrupted:
            notes = ["It was interrupted, so not every variant has been tuned and scored."]
        if leaders:
            notes.append(
                f"Steps and seconds are to {self.select} {self.target:.{self._digits}g}; decades "
                "is the width of the range of rates that get there."
            )
        finals = self.finals.values()
        if (
            any(f.drifts for f in finals)
            and len({f.parts[0].history_steps[-1] for f in finals}) > 1
        ):
            notes.append(
                "The loss or a metric moves with the step, and the variants take different numbers "
                "of steps: give them the same `steps`, or select a score that does not."
            )
        for s in standings:
            verdict = self.sweeps[s.variant].verdict
            if s.variant not in self.finals:
                notes.append(
                    f"{s.variant}: {verdict.advice if verdict.best_rate is None else 'not scored.'}"
                )
            elif not math.isfinite(s.score):
                errors = filter(None, self.finals[s.variant].error.flat)
                fate = next((f"raised {error}" for error in errors), "diverged.")
                notes.append(f"{s.variant}: on a fresh seed, its best rate {fate}")
        for name in dict.fromkeys(n for sweep in self.sweeps.values() for n in sweep.unranked):
            notes.append(
                f"{name} changes the loss itself, so each variant ran at the value with the lowest "
                "loss, which need not be the best: select a metric that does not depend on it."
            )
        if any("training_loss" in sweep.verdict.flags for sweep in self.sweeps.values()):
            notes.append(
                "This ranks by the training data, which rewards overfitting: pass validation=."
            )
        return notes

    def _table(self) -> Table:
        standings, ranks = self.standings, list(self.ranks.values())
        rows = [
            [
                f"{s.rank}{'=' * (ranks.count(s.rank) > 1)}",
                s.variant,
                in_full(s.learning_rate),
                *(in_full(s.settings[name]) if name in s.settings else None for name in self._axes),
                *self._scores(s.variant),
                round(s.steps_to_target) if math.isfinite(s.steps_to_target) else None,
                *(float(f"{value:.2g}") for value in (s.seconds_to_target, s.decades)),
            ]
            for s in standings
        ]
        seeds = max((len(final.seeds) for final in self.finals.values()), default=0)
        how = f"scored on {seeds} fresh seeds" if self._is_random else "which seeds do not change"
        folds = max((final.folds for final in self.finals.values()), default=0)
        how += f", each the mean of {folds} folds" * bool(folds)
        title = f"Comparison of {len(standings)} tuned variants, {how}"
        scores = [self.select + " (95%)" * self._is_random, *self._score_names[1:]]
        headers = ["rank", "variant", "rate", *self._axes, *scores, "steps", "seconds", "decades"]
        return Table(title, headers, rows, self._notes(standings))

    def to_dataframe(self) -> Any:
        """A row for each variant, best first."""
        import pandas as pd

        standings = self.standings
        ranks = pd.DataFrame([s[:-2] for s in standings], columns=Standing._fields[:-2])
        settings = [[s.settings.get(name) for name in self._axes] for s in standings]
        scores = pd.DataFrame([s.scores for s in standings], columns=self._score_names)
        # As objects, so that a whole number stays one beside a variant that has none.
        return pd.concat(
            [ranks, pd.DataFrame(settings, columns=self._axes, dtype=object), scores], axis=1
        )

    def plot(
        self,
        kind: str = "scores",
        *,
        ax: Any = None,
        label: str | None = None,
        score: str | None = None,
        smooth: int | None = None,
    ) -> Any:
        """Draw each variant's final "scores", its "curves", or its score against "rates".

        `score` names a loss or a metric to show in place of the selected one. A curve is the mean
        over `smooth` entries of the history; 1 shows it as it is.
        """
        from jaxdescent.results.plot_comparison import plot_comparison  # matplotlib is optional

        return plot_comparison(self, kind, ax, label, score, smooth)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the comparison to one file, which `jd.load` reads."""
        saving.save(saving.described_comparison(self), path)
