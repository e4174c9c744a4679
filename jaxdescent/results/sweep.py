"""The result of a sweep."""

import math
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxdescent.lane.job import Outcome, Ranking
from jaxdescent.lane.state import STATUS_NAMES, Status
from jaxdescent.results.noise import Confirmation
from jaxdescent.results.run import Legend, Run, metrics_among, run_of
from jaxdescent.results.tables import Table, shown
from jaxdescent.results.verdict import Verdict, judge

_SHOWN_RATES = 9


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Its arrays are shaped `(rates, *grid axes, seeds)`; `sweep[i, s]` is one `Run`."""

    learning_rates: np.ndarray
    grid: dict[str, list[Any]]
    seeds: np.ndarray
    engine: str
    engine_reason: str
    seconds: float  # spent on steps
    has_data: bool
    is_plain_descent: bool
    legend: Legend
    ranking: Ranking
    outcome: Outcome
    stability_limit: Callable[[], float]
    is_random: bool  # whether another seed could give another run
    unranked: tuple[str, ...]  # the axes that change what the score means
    fault: str  # why no rate could help, if that is known
    confirmation: Confirmation | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.learning_rates), *map(len, self.grid.values()), len(self.seeds))

    @property
    def select(self) -> str:
        """The name of the score that ranks the settings."""
        return self.legend.score_names[self.ranking.column]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """The loss, the validation loss and the metrics, by name."""
        return self.legend.named(self.outcome.scores.reshape(*self.shape, -1))

    @property
    def loss(self) -> np.ndarray:
        return self.scores["loss"]

    @property
    def validation_loss(self) -> np.ndarray | None:
        return self.scores.get("validation_loss")

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        return metrics_among(self.scores)

    @cached_property
    def status(self) -> np.ndarray:
        return STATUS_NAMES[self.outcome.status].reshape(self.shape)

    @property
    def steps(self) -> np.ndarray:
        return self.outcome.steps.reshape(self.shape)

    @cached_property
    def merit(self) -> np.ndarray:
        """The selected score, signed so that lower is better; infinite if a run cannot win."""
        return self.ranking.of(self.outcome.scores, self.outcome.status).reshape(self.shape)

    @cached_property
    def best_index(self) -> tuple[int, ...] | None:
        """The best seed of the best setting; None if no setting can win."""
        if self.confirmation is not None:
            winner = np.unravel_index(self.confirmation.winner, self.shape[:-1])
            return (*map(int, winner), int(np.argmin(self.merit[winner])))
        means = self.merit.mean(axis=-1)
        ties = np.flatnonzero((means == means.min()) & (means < np.inf))
        if not len(ties):
            return None
        # Accuracies often tie. The loss breaks the tie, among the settings whose params are held.
        held = ties[np.isin(ties * len(self.seeds), self.outcome.holders)]
        ties = held if len(held) else ties
        second = self.scores.get("validation_loss", self.loss).mean(axis=-1).reshape(-1)[ties]
        setting = np.unravel_index(ties[np.argmin(np.nan_to_num(second, nan=np.inf))], means.shape)
        return (*map(int, setting), int(np.argmin(self.merit[setting])))

    @property
    def best_settings(self) -> dict[str, Any]:
        """The values of the grid that `along_rates` goes through."""
        return {
            name: values[i]
            for (name, values), i in zip(self.grid.items(), self._slice, strict=True)
        }

    @property
    def _slice(self) -> tuple[int, ...]:
        return self.best_index[1:-1] if self.best_index else (0,) * len(self.grid)

    @cached_property
    def best(self) -> Run:
        if self.best_index is None:
            raise ValueError(f"the sweep has no best run. {self.verdict.advice}")
        return self[self.best_index]

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self)

    def __len__(self) -> int:
        return len(self.learning_rates)

    def __getitem__(self, index: Any) -> Run:
        index = index if isinstance(index, tuple) else (index,)
        axes = ("rate", *self.grid, "seed")
        if len(index) > len(axes) or math.prod(self.shape[len(index) :]) > 1:
            raise TypeError(f"the sweep has shape {self.shape}; index it as [{', '.join(axes)}]")
        places = [range(n)[operator.index(i)] for n, i in zip(self.shape, index, strict=False)]
        rate, *chosen, seed = places + [0] * (len(axes) - len(index))
        return run_of(
            self.legend,
            self.outcome,
            int(np.ravel_multi_index((rate, *chosen, seed), self.shape)),
            self.learning_rates[rate],
            {name: values[i] for (name, values), i in zip(self.grid.items(), chosen, strict=True)},
            seed=int(self.seeds[seed]),
            engine=self.engine,
            engine_reason=self.engine_reason,
        )

    def along_rates(self, array: np.ndarray) -> np.ndarray:
        """`(rates, seeds, ...)`, by rising rate, at the best setting's values of the grid."""
        return array[(np.argsort(self.learning_rates, kind="stable"), *self._slice)]

    def _table(self) -> Table:
        order = np.argsort(self.learning_rates, kind="stable")
        verdict, marks = self.verdict, {}
        if self.best_index and "no_progress" not in verdict.flags:
            lowest = order.tolist().index(self.best_index[0])
            marks = {lowest: "best"}
            if "lone_dip" in verdict.flags:
                steady = self.learning_rates[order].tolist().index(verdict.best_rate)
                marks = {lowest: "lone dip", steady: "best"}
        spread = np.linspace(0, len(self) - 1, min(len(self), _SHOWN_RATES)).round().astype(int)
        scores = [self.along_rates(values) for values in self.scores.values()]
        status = self.along_rates(self.outcome.status.reshape(self.shape))
        rows = []
        for place in sorted({*spread.tolist(), *marks}):
            codes, counts = np.unique(status[place], return_counts=True)
            words = [
                Status(code).name.lower() if len(codes) == 1 else f"{n} {Status(code).name.lower()}"
                for code, n in zip(codes, counts, strict=True)
            ]
            means = [values[place].mean(dtype=float) for values in scores]
            rows.append(
                [marks.get(place, ""), self.learning_rates[order[place]], *means, ", ".join(words)]
            )
        axes = [f"{len(self)} rates", *(f"{len(v)} {name}" for name, v in self.grid.items())]
        seeds = [f"{len(self.seeds)} seeds"] if len(self.seeds) > 1 else []
        title = f"Sweep of {' x '.join(axes + seeds)}, on the {self.engine} engine"
        if self.grid:
            values = (f"{name}={shown(value)}" for name, value in self.best_settings.items())
            title += f"; shown at {', '.join(values)}"
        return Table(title, ["", "rate", *self.scores, "status"], rows, verdict.lines())

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def to_dataframe(self) -> Any:
        """A row for each run."""
        import pandas as pd

        axes: dict[str, Any] = {
            "learning_rate": self.learning_rates,
            **self.grid,
            "seed": self.seeds,
        }
        places = np.indices(self.shape).reshape(len(axes), -1)
        columns = [
            pd.Series(list(v)).to_numpy()[p] for v, p in zip(axes.values(), places, strict=True)
        ]
        results = {"status": self.status, "steps": self.steps, **self.scores}
        columns += [values.reshape(-1) for values in results.values()]
        return pd.DataFrame(dict(enumerate(columns))).set_axis([*axes, *results], axis=1)

    def plot(
        self, kind: str = "rates", *, ax: Any = None, label: str | None = None, f: Any = None
    ) -> Any:
        """Draw the final score against "rates", the loss "curves", a "heatmap" over the rates and
        the first axis of the grid, or each "path" of one or two recorded params over `f(params)`.
        """
        from jaxdescent.results import plots

        return plots.plot_sweep(self, kind, ax, label, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the sweep to one file, which `jd.load` reads."""
        from jaxdescent.results import storage

        storage.save(self, path)
