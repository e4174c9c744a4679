"""What a sweep holds: the runs of a table of trials, as arrays."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdescent.core.state import STATUS_NAMES, Ranking, Status
from jaxdescent.results.histories import courses, history_from, paths
from jaxdescent.results.noise import Confirmation
from jaxdescent.results.record import History, Part, Recipe
from jaxdescent.results.run import Run, run_of
from jaxdescent.runtime.failures import as_message
from jaxdescent.runtime.landscape import Deferred
from jaxdescent.runtime.progress import Progress


@dataclass(frozen=True, eq=False, repr=False)
class SweepRecord:
    """The data of a `Sweep`. Its runs and its settings are numbered as in flat arrays."""

    learning_rates: np.ndarray
    grid: dict[str, list[Any]]
    trials: dict[str, list[Any]]  # the other columns, if the rates are one of a table's
    seeds: np.ndarray
    folds: int  # 0 without `cv`
    engine: str
    engine_reason: str
    seconds: float  # spent on steps
    has_data: bool
    is_plain_descent: bool
    ranking: Ranking
    parts: tuple[Part, ...]  # a run that is in two of them counts as in the later
    stability_limit: Deferred
    is_random: bool  # whether another seed could give another run
    drifts: bool  # whether the loss moves with a state that the params have no hand in
    is_averaged: bool  # whether runs are scored at other params than those that they train
    unranked: tuple[str, ...]  # the axes that change what the score means
    fault: str  # why no rate could help, if that is known
    confirmation: Confirmation | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without what has been worked out from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def shape(self) -> tuple[int, ...]:
        repeats = len(self.seeds) * max(1, self.folds)
        return (len(self.learning_rates), *map(len, self.grid.values()), repeats)

    @property
    def lanes(self) -> np.ndarray:
        return np.arange(math.prod(self.shape)).reshape(self.shape)

    @cached_property
    def places(self) -> np.ndarray:
        """For each run, the number of its part; and then for each, its row there."""
        places = np.empty((2, math.prod(self.shape)), np.int32)
        for number, part in enumerate(self.parts):
            places[0, part.numbers], places[1, part.numbers] = number, np.arange(len(part.numbers))
        return places

    def part_of(self, lane: Any) -> Part:
        return self.parts[self.places[0, lane]]

    def gathered(self, lanes: np.ndarray, read: Callable[[Part, np.ndarray], Any]) -> Any:
        """The arrays of `read(part, rows)` for these runs, with the axes of `lanes` in front.

        Short ones are filled out with NaN, or if they hold whole numbers, with their last.
        """
        numbers, rows = self.places[:, lanes.ravel()]
        order = np.argsort(numbers, kind="stable")
        shares = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)

        def joined(*arrays: np.ndarray) -> np.ndarray:
            shape = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
            whole = np.empty((len(rows), *shape), np.result_type(*arrays))
            for array, share in zip(arrays, shares, strict=True):
                widths = [(0, 0), *((0, n) for n in shape - array.shape[1:])]
                fill: Any = (
                    {"constant_values": np.nan} if whole.dtype.kind in "fc" else {"mode": "edge"}
                )
                whole[share] = np.pad(array, widths, **fill) if np.any(widths) else array
            return whole.reshape(*lanes.shape, *shape)

        return jax.tree.map(joined, *(read(self.parts[numbers[s[0]]], rows[s]) for s in shares))

    def _by_run(self, field: str) -> np.ndarray:
        return self.gathered(self.lanes, lambda part, rows: getattr(part.outcome, field)[rows])

    @cached_property
    def codes(self) -> np.ndarray:
        """Each run's `Status`."""
        return self._by_run("status")

    @cached_property
    def steps(self) -> np.ndarray:
        return self._by_run("steps")

    @cached_property
    def best_step(self) -> np.ndarray:
        """That of each run's params; -1 where format version 1 did not record it."""
        return self._by_run("best_steps")

    @cached_property
    def error(self) -> np.ndarray:
        """What each run that failed had raised; None for the others."""
        errors, failed = np.full(self.shape, None), self.codes == Status.FAILED
        for lane in self.lanes[failed]:
            errors.flat[lane] = as_message(self.part_of(lane).outcome.errors[self.places[1, lane]])
        return errors

    @cached_property
    def final_scores(self) -> np.ndarray:
        return self._by_run("scores")

    @cached_property
    def start_scores(self) -> np.ndarray:
        return self._by_run("start_scores")

    @cached_property
    def is_held(self) -> np.ndarray:
        """Whether each run's params are."""
        return self.gathered(self.lanes, lambda part, rows: np.isin(rows, part.outcome.kept_lanes))

    @property
    def progress(self) -> tuple[Progress, ...]:
        return tuple(part.progress for part in self.parts if part.progress)

    @property
    def made_by(self) -> Recipe | None:
        """Where settings change it, that of the best run."""
        return self.part_of(self.best_lane).made_by

    @property
    def select(self) -> str:
        """The name of the score that ranks the settings."""
        return self.parts[0].score_names[self.ranking.column]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """The loss, the validation loss and the metrics, by name."""
        return {name: self.final_scores[..., n] for n, name in enumerate(self.parts[0].score_names)}

    @property
    def _results(self) -> dict[str, Any]:
        return self.parts[0].results(self.final_scores)

    @property
    def loss(self) -> np.ndarray:
        return self._results["loss"]

    @property
    def validation_loss(self) -> np.ndarray | None:
        return self._results["validation_loss"]

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        return self._results["metrics"]

    @property
    def test_loss(self) -> np.ndarray | None:
        return self._results["test_loss"]

    @property
    def test_metrics(self) -> dict[str, np.ndarray]:
        return self._results["test_metrics"]

    @cached_property
    def status(self) -> np.ndarray:
        return STATUS_NAMES[self.codes]

    def history_at(self, lanes: np.ndarray) -> History:
        """With the axes of `lanes` in front, and no params."""
        step, means, evaluation_step, evaluations = self.gathered(lanes, courses)
        return history_from(self.parts[0], (step, evaluation_step), means, None, evaluations)

    @cached_property
    def history(self) -> History:
        """It has `params` if they were recorded, are all held, and have the same shapes."""
        history, first = self.history_at(self.lanes), self.parts[0]
        kinds = {str([x.shape[2:] for x in part.outcome.path]) for part in self.parts}
        if not first.outcome.path or len(kinds) > 1 or not self.is_held.all():
            return history
        leaves, state = self.gathered(
            self.lanes,
            lambda part, rows: (
                paths(part, rows, courses(part, rows)[0]),
                [
                    leaf[np.searchsorted(part.outcome.kept_lanes, rows)]
                    for leaf in part.outcome.kept[1]
                ],
            ),
        )
        return history._replace(params=first.layout.rebuild(leaves, state)[0])

    def over_folds(self, values: np.ndarray) -> np.ndarray:
        """With the last axis cut down to the seeds. Folds are averaged, and never ranked."""
        return values.reshape(*values.shape[:-1], len(self.seeds), -1).mean(axis=-1)

    @cached_property
    def merit(self) -> np.ndarray:
        """Each seed's selected score, signed so that lower is better; infinite if it cannot win."""
        return self.over_folds(self.ranking.of(self.final_scores, self.codes))

    @cached_property
    def means(self) -> np.ndarray:
        """Each setting's merit."""
        return self.merit.mean(axis=-1)

    def index_of(self, setting: Any) -> tuple[int, ...]:
        """That of the setting's best seed, on the first fold."""
        index = tuple(map(int, np.unravel_index(setting, self.shape[:-1])))
        return (*index, int(np.argmin(self.merit[index])) * max(1, self.folds))

    def best_among(self, settings: np.ndarray) -> int | None:
        """None if none of them can win."""
        if self.confirmation is not None and self.confirmation.winner in settings:
            return self.confirmation.winner
        means = self.means.ravel()[settings]
        ties = settings[(means == means.min()) & (means < np.inf)]
        if len(ties) < 2:
            return int(ties[0]) if len(ties) else None
        # Accuracies often tie. The loss breaks the tie, among the settings whose params are held.
        held = ties[self.is_held[..., 0].ravel()[ties]]
        ties = held if len(held) else ties
        second = self.scores.get("validation_loss", self.loss).mean(axis=-1).ravel()[ties]
        return int(ties[np.argmin(np.nan_to_num(second, nan=np.inf))])

    @cached_property
    def best_index(self) -> tuple[int, ...] | None:
        best = self.best_among(np.arange(self.means.size))
        return None if best is None else self.index_of(best)

    @property
    def best_lane(self) -> int:
        """The first, if no setting can win."""
        return int(np.ravel_multi_index(self.best_index, self.shape)) if self.best_index else 0

    def settings_of(self, setting: Any) -> dict[str, Any]:
        """Its rate, and its other values."""
        row, *places = np.unravel_index(setting, self.shape[:-1])
        crossed = {name: axis[i] for (name, axis), i in zip(self.grid.items(), places, strict=True)}
        listed = {name: column[row] for name, column in self.trials.items()}
        return {"learning_rate": float(self.learning_rates[row]), **crossed, **listed}

    @property
    def best_settings(self) -> dict[str, Any]:
        """But for the rate. On a grid, they are the values that `along_rates` goes through."""
        _, *others = self.settings_of(self.best_lane // self.shape[-1]).items()
        return dict(others)

    def axis(self, name: str) -> tuple[list[Any], np.ndarray]:
        """The distinct values of one, and for each setting, the place of its own among them."""
        columns = {"learning_rate": self.learning_rates.tolist(), **self.trials, **self.grid}
        if name not in columns:
            raise ValueError(f"the sweep has no setting {name!r}; give one of {', '.join(columns)}")
        keys = [repr(x) if np.isscalar(x) or x is None else id(x) for x in columns[name]]
        distinct = dict(zip(keys, columns[name], strict=True))
        place_of = {key: place for place, key in enumerate(distinct)}
        shape = [-1 if n == name else 1 for n in self.grid]
        places = np.reshape(
            [place_of[key] for key in keys], [1 if name in self.grid else -1, *shape]
        )
        return list(distinct.values()), np.broadcast_to(places, self.shape[:-1]).ravel()

    def best_along(self, name: str) -> list[tuple[Any, int | None]]:
        """Each value of an axis, with the best of the settings that have it."""
        values, places = self.axis(name)
        shares = np.split(np.argsort(places, kind="stable"), np.bincount(places).cumsum()[:-1])
        return list(zip(values, map(self.best_among, shares), strict=True))

    def __len__(self) -> int:
        return len(self.learning_rates)

    def __getitem__(self, index: Any) -> Run:
        index = index if isinstance(index, tuple) else (index,)
        last = "seed x fold" if self.folds else "seed"
        axes = ("trial" if self.trials else "rate", *self.grid, last)
        if len(index) > len(axes) or math.prod(self.shape[len(index) :]) > 1:
            raise TypeError(f"the sweep has shape {self.shape}; index it as [{', '.join(axes)}]")
        places = [range(n)[operator.index(i)] for n, i in zip(self.shape, index, strict=False)]
        lane = np.ravel_multi_index(places + [0] * (len(axes) - len(index)), self.shape)
        setting, repeat = divmod(int(lane), self.shape[-1])
        (seed, fold), settings = divmod(repeat, max(1, self.folds)), self.settings_of(setting)
        return run_of(
            self.part_of(lane),
            self.places[1, lane],
            settings.pop("learning_rate"),
            settings,
            seed=int(self.seeds[seed]),
            fold=fold if self.folds else None,
            engine=self.engine,
            engine_reason=self.engine_reason,
        )

    def along_rates(self, array: np.ndarray) -> np.ndarray:
        """`(rates, seeds, ...)`, by rising rate, at the best setting's values of the grid."""
        point = self.best_index[1:-1] if self.best_index else (0,) * len(self.grid)
        return array[(np.argsort(self.learning_rates, kind="stable"), *point)]
