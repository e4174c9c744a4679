"""What one run holds, and what the arrays of many mean."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import optax

from jaxdescent.core.layout import Layout
from jaxdescent.core.state import STATUS_NAMES
from jaxdescent.runtime.progress import Progress
from jaxdescent.trace.job import Outcome

# The loss at each row of an array of params.
Surface = Callable[[Any], Any]


class Recipe(NamedTuple):
    """What made a result. Its seeds are beside it."""

    optimizer: str
    batch_size: int | None
    schedule: str | None
    epochs: int | None
    steps: int  # the budget
    versions: str


class Part(NamedTuple):
    """The runs of one job, which have the same shapes, and what their arrays mean."""

    layout: Layout
    score_names: tuple[str, ...]  # but for those on the test rows, which follow
    history_steps: np.ndarray
    evaluation_steps: np.ndarray
    made_by: Recipe | None  # None in a file of format version 1
    outcome: Outcome
    numbers: np.ndarray  # of its runs, among those of a sweep
    progress: Progress | None  # for `resume`
    aux: dict[str, int]  # for each aux of training, the score that has it on the data, or -1
    has_test: bool
    surface: Surface | None = None

    def evaluated(self, scores: chex.Array) -> dict[str, Any]:
        """The columns of the last axis. An evaluation on held-out rows has no "loss"."""
        names = self.score_names[len(self.score_names) - scores.shape[-1] :]
        return {name: scores[..., column] for column, name in enumerate(names)}

    def results(self, scores: chex.Array) -> dict[str, Any]:
        """Final scores, as the fields of a `Run`."""
        count = len(self.score_names)
        named, test = self.evaluated(scores[..., :count]), scores[..., count:]
        metrics, has_test = metrics_among(named), self.has_test
        return {
            "loss": named["loss"],
            "validation_loss": named.get("validation_loss"),
            "metrics": metrics,
            "test_loss": test[..., 0] if has_test else None,
            "test_metrics": {name: test[..., n] for n, name in enumerate(metrics, 1) if has_test},
        }

    def mean_losses(self, sums: Any) -> Any:
        return sums / np.diff(self.history_steps, prepend=0).astype(sums.dtype)

    def training_means(self, name: str) -> Any:
        """For each run and slot: of this aux, or if there is none of that name, of the loss."""
        if name == "loss" or name not in self.aux:
            return self.mean_losses(self.outcome.losses)
        return self.mean_losses(self.outcome.aux[..., list(self.aux).index(name)])


def on_test_rows(result: Any) -> dict[str, Any]:
    """The scores of a run or a sweep there, as columns of a table."""
    scores = {} if result.test_loss is None else {"loss": result.test_loss, **result.test_metrics}
    return {f"test_{name}": value for name, value in scores.items()}


def beside(taken: Collection[str], scores: dict[str, Any]) -> dict[str, Any]:
    """As columns of a table that has these already."""
    return {name + "_metric" * (name in taken): x for name, x in scores.items()}


def metrics_among(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in scores.items() if name not in ("loss", "validation_loss")}


class History(NamedTuple):
    """A run's course.

    `loss[i]` is the mean training loss of the steps from `step[i]` up to `step[i + 1]`, and
    `params` holds the params at each `step`, if they were recorded. The last entry of both is the
    run's result. `validation_loss` and `metrics` were taken at `evaluation_step`. Each entry of
    `aux` is as `loss` is.

    In a sweep's, every array has the sweep's axes in front. After a run's last entry, its steps
    stand still and its figures are NaN.
    """

    step: chex.Array
    loss: Any
    params: Any
    evaluation_step: chex.Array
    validation_loss: Any
    metrics: dict[str, Any]
    aux: dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StatusCode:
    """A status under a JAX transformation. Comparing it with a string gives an array."""

    code: Any

    def __eq__(self, name: object) -> Any:
        return self.code == list(STATUS_NAMES).index(name)

    def __ne__(self, name: object) -> Any:
        return ~(self == name)

    def __repr__(self) -> str:
        traced = isinstance(self.code, jax.core.Tracer)
        return "<traced>" if traced else str(STATUS_NAMES[np.asarray(self.code)])


@dataclass(frozen=True, eq=False, repr=False)
class RunRecord:
    """The data of a `Run`."""

    params: Any
    state: Any
    loss: Any
    validation_loss: Any
    metrics: dict[str, Any]
    test_loss: Any
    test_metrics: dict[str, Any]
    status: Any
    steps: Any
    best_step: Any  # that of `params`; None where format version 1 did not record it
    learning_rate: Any  # None if the optimizer came built
    history: History
    settings: dict[str, Any]  # its other values: from `settings`, a grid or a table of trials
    opt_state: optax.OptState | None  # None unless the run could go on from it
    seed: int | None
    engine: str
    engine_reason: str
    made_by: Recipe | None
    surface: Surface | None  # for plots
    fold: int | None = None
    error: str | None = None  # what a run that failed had raised
    fault: str = ""  # why no rate would have helped
    progress: tuple[Progress, ...] = ()  # for `resume`. No part of the pytree, so JAX drops it


def to_device(tree: Any) -> Any:
    """With JAX arrays, unless that would narrow one: float64 that was saved while x64 was on."""
    leaves, structure = jax.tree.flatten(tree)
    fits = [
        isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
        for x in leaves
    ]
    placed = iter(jax.device_put(list(itertools.compress(leaves, fits))))  # at once, for speed
    return structure.unflatten(
        next(placed) if fit else x for x, fit in zip(leaves, fits, strict=True)
    )
