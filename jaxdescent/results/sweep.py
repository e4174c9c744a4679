"""The result of a sweep."""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxdescent.core.state import STATUS_NAMES, Status
from jaxdescent.results import saving
from jaxdescent.results.export import Tabular
from jaxdescent.results.record import beside, on_test_rows
from jaxdescent.results.run import Run
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import Table, digits_to_show, in_full, shown
from jaxdescent.results.verdict import Verdict, judge

_SHOWN_RATES = 9


def _as_key(value: Any) -> Hashable:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | dict):
        return tuple(map(_as_key, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, Hashable) else repr(value)


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(SweepRecord, Tabular):
    """Its arrays are shaped `(rates, *grid axes, seeds)`, or `(trials, seeds)`.

    `sweep[i, s]` is one `Run`.
    """

    @cached_property
    def best(self) -> Run:
        if self.best_index is None:
            raise ValueError(f"the sweep has no best run. {self.verdict.advice}")
        return self[self.best_index]

    @property
    def recommended(self) -> Run:
        """The best seed at the verdict's rate. It is `best`, but for a lone dip, or with `tol`."""
        best, index = self.best, self.best_index or ()
        if best.learning_rate == self.verdict.best_rate:
            return best
        setting = (self.learning_rates.tolist().index(self.verdict.best_rate), *index[1:-1])
        return self[self.index_of(np.ravel_multi_index(setting, self.shape[:-1]))]

    def best_by(self, name: str) -> dict[Any, Run]:
        """The best run for each value of a setting, at its own best other settings.

        A value at which no setting can win is left out. One that is a list becomes a tuple.
        """
        return {
            value if isinstance(value, Hashable) else _as_key(value): self[self.index_of(setting)]
            for value, setting in self.best_along(name)
            if setting is not None
        }

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self)

    def _statuses(self, status: np.ndarray) -> str:
        codes, counts = np.unique(status, return_counts=True)
        pairs = zip(STATUS_NAMES[codes], counts, strict=True)
        return ", ".join(word if len(codes) == 1 else f"{count} {word}" for word, count in pairs)

    def _mean(self, scores: np.ndarray) -> str:
        mean, starts = scores.mean(dtype=float), self.start_scores[..., self.ranking.column]
        gain = self.ranking.sign * starts.flat[0] - self.merit.min()
        return "-" if np.isnan(mean) else f"{mean:.{digits_to_show(self.merit.min(), gain)}g}"

    def _title(self, *axes: str) -> str:
        seeds = [f"{len(self.seeds)} seeds"] if len(self.seeds) > 1 else []
        folds = [f"{self.folds} folds"] if self.folds else []
        return f"Sweep of {' x '.join([*axes, *seeds, *folds])}, on the {self.engine} engine"

    def _best_trials(self) -> Table:
        status, rows, order = self.codes, [], np.argsort(self.means, kind="stable").tolist()
        for row in list(dict.fromkeys([*(self.best_index or ())[:1], *order[:_SHOWN_RATES]]))[
            :_SHOWN_RATES
        ]:
            settings = map(in_full, self.settings_of(row).values())
            means = (self._mean(values[row]) for values in self.scores.values())
            rows.append([row, *settings, *means, self._statuses(status[row])])
        title = f"{self._title(f'{len(self)} trials')}; the best first"
        return Table(
            title,
            ["trial", "rate", *self.trials, *self.scores, "status"],
            rows,
            self.verdict.lines(),
        )

    def _table(self) -> Table:
        if self.trials:
            return self._best_trials()
        order = np.argsort(self.learning_rates, kind="stable")
        verdict, marks = self.verdict, {}
        if self.best_index and "no_progress" not in verdict.flags:
            lowest = order.tolist().index(self.best_index[0])
            advised = self.learning_rates[order].tolist().index(verdict.best_rate)
            marks = {lowest: "lone dip" if "lone_dip" in verdict.flags else "", advised: "best"}
            marks.setdefault(int(np.argmin(self.along_rates(self.means))), "")
        status = self.along_rates(self.codes)
        places = np.flatnonzero(~(status == Status.PRUNED).any(axis=1))
        places = places if len(places) else np.arange(len(self))
        spread = places[np.linspace(0, len(places) - 1, _SHOWN_RATES).round().astype(int)]
        scores = [self.along_rates(values) for values in self.scores.values()]
        rows = []
        for place in sorted({*spread.tolist(), *marks}):
            means = [self._mean(values[place]) for values in scores]
            rows.append(
                [
                    marks.get(place, ""),
                    self.learning_rates[order[place]],
                    *means,
                    self._statuses(status[place]),
                ]
            )
        title = self._title(
            f"{len(self)} rates", *(f"{len(v)} {name}" for name, v in self.grid.items())
        )
        title += f"; {len(rows)} of the rates are listed" * (len(rows) < len(self))
        if self.grid:
            values = (f"{name}={shown(value)}" for name, value in self.best_settings.items())
            title += f"; shown at {', '.join(values)}"
        return Table(title, ["", "rate", *self.scores, "status"], rows, verdict.lines())

    def to_dataframe(self) -> Any:
        """A row for each run."""
        import pandas as pd

        axes: dict[str, Any] = {"learning_rate": self.learning_rates, **self.trials, **self.grid}
        repeats = {"seed": self.seeds} | ({"fold": range(self.folds)} if self.folds else {})
        shape = (*self.shape[:-1], *map(len, repeats.values()))
        rows, *others = np.indices(shape).reshape(len(shape), -1)
        places = [rows] * (1 + len(self.trials)) + others
        columns = [
            pd.Series(list(v), dtype=object if any(x is None for x in v) else None).to_numpy()[p]
            for v, p in zip([*axes.values(), *repeats.values()], places, strict=True)
        ]
        # Among the axes, "steps" is the budget.
        facts = {"status": self.status, "steps_taken" if "steps" in axes else "steps": self.steps}
        if (self.best_step != self.steps).any() and self.best_step.min() >= 0:
            facts["best_step"] = self.best_step
        if (self.codes == Status.FAILED).any():
            facts["error"] = self.error
        results = facts | beside({*axes, *repeats, *facts}, self.scores) | on_test_rows(self)
        columns += [values.reshape(-1) for values in results.values()]
        return pd.DataFrame(dict(enumerate(columns))).set_axis([*axes, *repeats, *results], axis=1)

    def plot(
        self,
        kind: str = "rates",
        *,
        ax: Any = None,
        label: str | None = None,
        by: str | None = None,
        score: str | None = None,
        smooth: int | None = None,
        f: Any = None,
    ) -> Any:
        """Draw the final score against "rates" or against all the "settings", a "heatmap", the
        "curves" of training, or each "path" of one or two recorded params over `f(params)`.

        `by` names the setting that gets a line for each value, or the heatmap's second axis.
        `score` names the loss or metric to show. A curve is the mean over `smooth` entries of the
        history; 1 shows it as it is.
        """
        from jaxdescent.results.plot_sweep import plot_sweep  # matplotlib is optional

        return plot_sweep(self, kind, ax, label, by, score, smooth, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sweep to one file, which `jd.load` reads."""
        saving.save(saving.described_sweep(self), path)
