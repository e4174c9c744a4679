"""The result of one run."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.lane.job import Outcome
from jaxdescent.lane.layout import Layout
from jaxdescent.lane.state import STATUS_NAMES, Status
from jaxdescent.results.tables import Table, sentence

# The loss at each row of an array of params.
Surface = Callable[[Any], Any]


class Legend(NamedTuple):
    """What the arrays of an `Outcome` mean."""

    layout: Layout
    score_names: tuple[str, ...]
    history_steps: np.ndarray
    review_steps: np.ndarray
    surface: Surface | None = None

    def named(self, scores: Any) -> dict[str, Any]:
        """The columns of the last axis. A review has no "loss" if it has a "validation_loss"."""
        names = self.score_names[len(self.score_names) - scores.shape[-1] :]
        return {name: scores[..., column] for column, name in enumerate(names)}

    def mean_losses(self, sums: Any) -> Any:
        return sums / np.diff(self.history_steps, prepend=0).astype(sums.dtype)


def metrics_among(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in scores.items() if name not in ("loss", "validation_loss")}


class History(NamedTuple):
    """A run's course.

    `loss[i]` is the mean training loss of the steps from `step[i]` up to `step[i + 1]`, and
    `params` holds the params at each `step`, if they were recorded. The last entry of both is the
    run's result. `validation_loss` and `metrics` were taken at `evaluation_step`.
    """

    step: Any
    loss: Any
    params: Any
    evaluation_step: Any
    validation_loss: Any
    metrics: dict[str, Any]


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`loss` is the objective over all the data at `params`, and infinite if the run diverged."""

    params: Any
    state: Any
    loss: Any
    validation_loss: Any
    metrics: dict[str, Any]
    status: Any
    steps: Any
    learning_rate: Any  # None if the optimizer came built
    history: History
    settings: dict[str, Any]  # its value on each axis of a sweep's grid
    seed: int | None = field(metadata={"static": True})
    engine: str = field(metadata={"static": True})
    engine_reason: str = field(metadata={"static": True})
    surface: Surface | None = field(metadata={"static": True})  # for plots
    fault: str = field(default="", metadata={"static": True})  # why no rate would have helped

    def _table(self) -> Table:
        facts = {"status": self.status, "steps": self.steps, "learning_rate": self.learning_rate}
        scores = {"loss": self.loss, "validation_loss": self.validation_loss}
        shown = {
            k: v
            for k, v in (facts | self.settings | scores | self.metrics).items()
            if v is not None
        }
        notes = []
        if self.fault:
            notes = [sentence(self.fault)]
        elif isinstance(self.status, str) and self.status == "diverged":
            notes = ["The run diverged. Try a smaller learning rate, or let jd.tune find one."]
        return Table("Run", list(shown), [list(shown.values())], notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def to_dataframe(self) -> Any:
        """The history, with a row for each step that has a loss or an evaluation."""
        import pandas as pd

        history = self.history
        losses = pd.DataFrame({"step": history.step, "loss": history.loss})
        held_out = (
            {} if history.validation_loss is None else {"validation_loss": history.validation_loss}
        )
        scores = pd.DataFrame(held_out | history.metrics, index=history.evaluation_step)
        return losses.set_index("step").join(scores, how="outer").reset_index(names="step")

    def plot(
        self, kind: str = "curves", *, ax: Any = None, label: str | None = None, f: Any = None
    ) -> Any:
        """Draw the loss "curves", or the "path" of one or two recorded params over `f(params)`."""
        from jaxdescent.results import plots

        return plots.plot_run(self, kind, ax, label, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to one file, which `jd.load` reads."""
        from jaxdescent.results import storage

        storage.save(self, path)


def _history(legend: Legend, step: Any, loss: Any, params: Any, reviews: Any) -> History:
    scores = legend.named(reviews)
    evaluated = legend.review_steps[: len(reviews)]
    return History(
        step, loss, params, evaluated, scores.get("validation_loss"), metrics_among(scores)
    )


def _run(legend: Legend, kept: Any, scores: dict[str, Any], **rest: Any) -> Run:
    params, state = legend.layout.rebuild(*kept) if kept else (None, None)
    return Run(
        params,
        state,
        scores["loss"],
        scores.get("validation_loss"),
        metrics_among(scores),
        surface=legend.surface,
        **rest,
    )


def run_of(
    legend: Legend, outcome: Outcome, lane: int, rate: Any, settings: dict[str, Any], **about: Any
) -> Run:
    steps, scores = int(outcome.steps[lane]), outcome.scores[lane]
    row = np.searchsorted(outcome.holders, lane)
    held = row < len(outcome.holders) and outcome.holders[row] == lane
    kept = jax.tree.map(lambda leaf: np.array(leaf[row]), outcome.kept) if held else None

    # A slot in which the run stopped also holds losses from after the stop, so it is left out.
    complete = int(np.searchsorted(legend.history_steps, steps, "right"))
    losses = legend.mean_losses(outcome.losses[lane])[:complete]
    if steps and not complete:
        losses = outcome.start_scores[lane, :1]
    step = np.append(np.append(0, legend.history_steps)[: len(losses)], steps)
    path = None
    if outcome.path and kept:
        pairs = zip(outcome.path, kept[0], strict=True)
        stacked = [np.concatenate([past[lane, : len(losses)], [last]]) for past, last in pairs]
        path = legend.layout.rebuild(stacked, kept[1])[0]
    reviews = outcome.reviews[lane, : np.searchsorted(legend.review_steps, steps, "right")]
    return _run(
        legend,
        kept and _on_device(legend.layout, *kept),
        {name: float(value) for name, value in legend.named(scores).items()},
        status=Status(outcome.status[lane]).name.lower(),
        steps=steps,
        learning_rate=None if rate is None else float(rate),
        history=_history(legend, step, np.append(losses, scores[0]), path, reviews.copy()),
        settings=settings,
        **about,
    )


def _on_device(layout: Layout, params: Any, state: Any) -> Any:
    # Narrowed on the host, where that needs no compiling.
    dtypes = [slot.dtype for slot in layout.slots if slot.role == "trained"]
    narrowed = [p.astype(dtype) for p, dtype in zip(params, dtypes, strict=True)]
    return jax.tree.map(to_device, (narrowed, state))


def to_device(array: np.ndarray) -> Any:
    """A JAX array, unless that would narrow it: float64 that was saved while x64 was on."""
    return (
        jax.device_put(array)
        if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        else array
    )


def traced_run(legend: Legend, outcome: Outcome, rate: Any) -> Run:
    """Under a transformation shapes are fixed, so the history is NaN after the run has stopped."""
    step = np.append(0, legend.history_steps)
    losses = jnp.append(legend.mean_losses(outcome.losses), jnp.nan)
    losses = jnp.where(np.append(step[1:], step[-1] + 1) <= outcome.steps, losses, jnp.nan)
    losses = jnp.where(step == outcome.steps, outcome.scores[0], losses)
    reviews = jnp.where((legend.review_steps <= outcome.steps)[:, None], outcome.reviews, jnp.nan)
    path = legend.layout.rebuild(outcome.path, outcome.kept[1])[0] if outcome.path else None
    return _run(
        legend,
        outcome.kept,
        legend.named(outcome.scores),
        status=StatusCode(outcome.status),
        steps=outcome.steps,
        learning_rate=rate,
        history=_history(legend, step, losses, path, reviews),
        settings={},
        seed=None,
        engine="xla",
        engine_reason="the call is inside a JAX transformation",
    )
