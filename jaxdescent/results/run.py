"""The result of one run."""

import os
from dataclasses import dataclass, fields
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.keys import key_impl
from jaxdescent.core.layout import Layout
from jaxdescent.core.state import Status
from jaxdescent.results import saving
from jaxdescent.results.record import (
    History,
    Legend,
    RunRecord,
    StatusCode,
    metrics_among,
    to_device,
)
from jaxdescent.results.tables import Table, sentence
from jaxdescent.runtime.progress import Progress
from jaxdescent.trace.job import Outcome


@dataclass(frozen=True, eq=False, repr=False)
class Run(RunRecord):
    """`loss` is the objective over all the data at `params`, and infinite if the run diverged."""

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
        from jaxdescent.results.plot_run import plot_run  # matplotlib is optional

        return plot_run(self, kind, ax, label, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to one file, which `jd.load` reads."""
        saving.save(saving.described_run(self), path)


_STATIC = ["seed", "engine", "engine_reason", "made_by", "surface", "fault"]
_ARRAYS = [field.name for field in fields(Run) if field.name not in (*_STATIC, "progress")]
jax.tree_util.register_dataclass(Run, _ARRAYS, _STATIC, drop_fields=["progress"])


def filled(slots: Any, leaves: Any) -> Any:
    return jax.tree.map(lambda slot: slot.fill([], leaves), slots)


def opt_state_of(progress: Progress, lane: int) -> Any:
    for row in np.flatnonzero(progress.paused.lanes == lane):
        state = filled(progress.opt_state, [leaf[row, ...] for leaf in progress.paused.state])
        return jax.tree.map(lambda x: x if key_impl(x) else to_device(np.array(x)), state)
    return None


def _history(legend: Legend, step: Any, loss: Any, params: Any, evaluations: Any) -> History:
    scores = legend.named(evaluations)
    evaluated = legend.evaluation_steps[: len(evaluations)]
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
        made_by=legend.made_by,
        surface=legend.surface,
        **rest,
    )


def run_of(
    legend: Legend,
    outcome: Outcome,
    lane: int,
    rate: chex.Numeric | None,
    settings: dict[str, Any],
    **about: Any,
) -> Run:
    steps, scores = int(outcome.steps[lane]), outcome.scores[lane]
    row = np.searchsorted(outcome.kept_lanes, lane)
    held = row < len(outcome.kept_lanes) and outcome.kept_lanes[row] == lane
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
    evaluations = outcome.evaluations[
        lane, : np.searchsorted(legend.evaluation_steps, steps, "right")
    ]
    return _run(
        legend,
        kept and _on_device(legend.layout, *kept),
        {name: float(value) for name, value in legend.named(scores).items()},
        status=Status(outcome.status[lane]).name.lower(),
        steps=steps,
        learning_rate=None if rate is None else float(rate),
        history=_history(legend, step, np.append(losses, scores[0]), path, evaluations.copy()),
        settings=settings,
        **about,
    )


def _on_device(layout: Layout, params: Any, state: Any) -> Any:
    # Narrowed on the host, where that needs no compiling.
    dtypes = [slot.dtype for slot in layout.slots if slot.role == "trained"]
    narrowed = [p.astype(dtype) for p, dtype in zip(params, dtypes, strict=True)]
    return jax.tree.map(to_device, (narrowed, state))


def traced_run(legend: Legend, outcome: Outcome, rate: chex.Numeric | None, opt_state: Any) -> Run:
    """Under a transformation shapes are fixed, so the history is NaN after the run has stopped."""
    step = np.append(0, legend.history_steps)
    losses = jnp.append(legend.mean_losses(outcome.losses), jnp.nan)
    losses = jnp.where(np.append(step[1:], step[-1] + 1) <= outcome.steps, losses, jnp.nan)
    losses = jnp.where(step == outcome.steps, outcome.scores[0], losses)
    evaluations = jnp.where(
        (legend.evaluation_steps <= outcome.steps)[:, None], outcome.evaluations, jnp.nan
    )
    path = legend.layout.rebuild(outcome.path, outcome.kept[1])[0] if outcome.path else None
    return _run(
        legend,
        outcome.kept,
        legend.named(outcome.scores),
        status=StatusCode(outcome.status),
        steps=outcome.steps,
        learning_rate=rate,
        history=_history(legend, step, losses, path, evaluations),
        settings={},
        opt_state=opt_state,
        seed=None,
        engine="xla",
        engine_reason="the call is inside a JAX transformation",
    )
