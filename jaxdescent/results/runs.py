"""What a sweep holds: the runs of a table of trials, as arrays."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxdescent.core.state import STATUS_NAMES, Ranking
from jaxdescent.results.noise import Confirmation
from jaxdescent.results.record import Legend, Recipe, metrics_among
from jaxdescent.results.run import Run, opt_state_of, run_of
from jaxdescent.runtime.landscape import Deferred
from jaxdescent.runtime.progress import Progress
from jaxdescent.trace.job import Outcome


@dataclass(frozen=True, eq=False, repr=False)
class SweepRecord:
    """The data of a `Sweep`."""

    learning_rates: np.ndarray
    grid: dict[str, list[Any]]
    trials: dict[str, list[Any]]  # the other columns, if the rates are one of a table's
    seeds: np.ndarray
    engine: str
    engine_reason: str
    seconds: float  # spent on steps
    has_data: bool
    is_plain_descent: bool
    legend: Legend
    ranking: Ranking
    outcome: Outcome
    stability_limit: Deferred
    is_random: bool  # whether another seed could give another run
    unranked: tuple[str, ...]  # the axes that change what the score means
    fault: str  # why no rate could help, if that is known
    progress: tuple[Progress, ...]  # of each job, for `resume`
    confirmation: Confirmation | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.learning_rates), *map(len, self.grid.values()), len(self.seeds))

    @property
    def made_by(self) -> Recipe | None:
        return self.legend.made_by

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
        held = ties[np.isin(ties * len(self.seeds), self.outcome.kept_lanes)]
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

    def _opt_state(self, lane: int) -> Any:
        for progress in self.progress:
            if len(progress.paused.lanes) and len(own := np.flatnonzero(progress.numbers == lane)):
                return opt_state_of(progress, own[0])
        return None

    def __len__(self) -> int:
        return len(self.learning_rates)

    def __getitem__(self, index: Any) -> Run:
        index = index if isinstance(index, tuple) else (index,)
        axes = ("trial" if self.trials else "rate", *self.grid, "seed")
        if len(index) > len(axes) or math.prod(self.shape[len(index) :]) > 1:
            raise TypeError(f"the sweep has shape {self.shape}; index it as [{', '.join(axes)}]")
        places = [range(n)[operator.index(i)] for n, i in zip(self.shape, index, strict=False)]
        rate, *chosen, seed = places + [0] * (len(axes) - len(index))
        lane = int(np.ravel_multi_index((rate, *chosen, seed), self.shape))
        return run_of(
            self.legend,
            self.outcome,
            lane,
            self.learning_rates[rate],
            {name: values[i] for (name, values), i in zip(self.grid.items(), chosen, strict=True)}
            | {name: values[rate] for name, values in self.trials.items()},
            opt_state=self._opt_state(lane),
            seed=int(self.seeds[seed]),
            engine=self.engine,
            engine_reason=self.engine_reason,
        )

    def along_rates(self, array: np.ndarray) -> np.ndarray:
        """`(rates, seeds, ...)`, by rising rate, at the best setting's values of the grid."""
        return array[(np.argsort(self.learning_rates, kind="stable"), *self._slice)]
