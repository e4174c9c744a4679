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
from jaxdescent.results.export import Tabular
from jaxdescent.results.histories import history_from, history_of, trained
from jaxdescent.results.record import Part, RunRecord, StatusCode, beside, on_test_rows, to_device
from jaxdescent.results.tables import Table, sentence
from jaxdescent.runtime.failures import as_message
from jaxdescent.runtime.progress import Progress


@dataclass(frozen=True, eq=False, repr=False)
class Run(RunRecord, Tabular):
    """`loss` is the objective over all the data at `params`, and infinite if it broke down."""

    def _table(self) -> Table:
        is_earlier = isinstance(self.best_step, int) and self.best_step != self.steps
        facts = {"status": self.status, "steps": self.steps}
        facts |= {
            "best_step": self.best_step if is_earlier else None,
            "learning_rate": self.learning_rate,
        }
        scores = {"loss": self.loss, "validation_loss": self.validation_loss}
        facts |= self.settings
        facts |= scores | beside(facts, self.metrics) | on_test_rows(self)
        shown = {name: value for name, value in facts.items() if value is not None}
        notes = []
        if self.error:
            notes = [f"The run raised {self.error}"]
        elif self.fault:
            notes = [sentence(self.fault)]
        elif isinstance(self.status, str) and self.status == "diverged":
            notes = ["The run diverged. Try a smaller learning rate, or let jd.tune find one."]
            if is_earlier and self.best_step:
                notes += [f"Its params are the best from before that, at step {self.best_step}."]
        elif self.progress and self.progress[0].call["first_batch"] is not None and self.steps:
            notes = ["loss is the mean in training over the last steps, not over all the data."]
        return Table("Run", list(shown), [list(shown.values())], notes)

    def to_dataframe(self) -> Any:
        """The history, with a row for each step that has a loss or an evaluation."""
        import pandas as pd

        history = self.history
        aux = {f"training_{name}": means for name, means in history.aux.items()}
        losses = pd.DataFrame({"loss": history.loss} | aux, index=history.step)
        held_out = (
            {} if history.validation_loss is None else {"validation_loss": history.validation_loss}
        )
        scores = pd.DataFrame(
            held_out | beside({"step", *losses}, history.metrics), index=history.evaluation_step
        )
        return losses.join(scores, how="outer").reset_index(names="step")

    def plot(
        self, kind: str = "curves", *, ax: Any = None, label: str | None = None, f: Any = None
    ) -> Any:
        """Draw the loss "curves", or the "path" of one or two recorded params over `f(params)`."""
        from jaxdescent.results.plot_run import plot_run  # matplotlib is optional

        return plot_run(self, kind, ax, label, f)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run to one file, which `jd.load` reads."""
        saving.save(saving.described_run(self), path)


_STATIC = ["seed", "fold", "engine", "engine_reason", "made_by", "surface", "error", "fault"]
_ARRAYS = [field.name for field in fields(Run) if field.name not in (*_STATIC, "progress")]
jax.tree_util.register_dataclass(Run, _ARRAYS, _STATIC, drop_fields=["progress"])


def filled(slots: Any, leaves: Any) -> Any:
    return jax.tree.map(lambda slot: slot.fill([], leaves), slots)


def _opt_state_of(progress: Progress, lane: int) -> Any:
    for row in np.flatnonzero(progress.paused.lanes == lane):
        state = filled(progress.opt_state, [leaf[row, ...] for leaf in progress.paused.state])
        return to_device(jax.tree.map(lambda x: x if key_impl(x) else np.array(x), state))
    return None


def _run(part: Part, kept: Any, **rest: Any) -> Run:
    params, state = part.layout.rebuild(*kept) if kept else (None, None)
    return Run(params, state, made_by=part.made_by, surface=part.surface, **rest)


def run_of(
    part: Part, lane: int, rate: chex.Numeric | None, settings: dict[str, Any], **about: Any
) -> Run:
    outcome = part.outcome
    row = np.searchsorted(outcome.kept_lanes, lane)
    held = row < len(outcome.kept_lanes) and outcome.kept_lanes[row] == lane
    kept = jax.tree.map(lambda leaf: np.array(leaf[row]), outcome.kept) if held else None
    results = part.results(outcome.scores[lane])
    return _run(
        part,
        kept and _on_device(part.layout, *kept),
        **{
            field: {k: float(v) for k, v in x.items()}
            if isinstance(x, dict)
            else None
            if x is None
            else float(x)
            for field, x in results.items()
        },
        status=Status(outcome.status[lane]).name.lower(),
        steps=int(outcome.steps[lane]),
        best_step=None if outcome.best_steps[lane] < 0 else int(outcome.best_steps[lane]),
        error=as_message(outcome.errors[lane]),
        learning_rate=None if rate is None else float(rate),
        history=history_of(part, lane, kept),
        settings=settings,
        opt_state=part.progress and _opt_state_of(part.progress, lane),
        **about,
    )


def _on_device(layout: Layout, params: Any, state: Any) -> Any:
    # Narrowed on the host, where that needs no compiling.
    dtypes = [slot.dtype for slot in layout.slots if slot.role == "trained"]
    narrowed = [p.astype(dtype) for p, dtype in zip(params, dtypes, strict=True)]
    return to_device((narrowed, state))


def traced_run(part: Part, rate: chex.Numeric | None, opt_state: Any) -> Run:
    """Under a transformation shapes are fixed, so the history is NaN after the run has stopped."""
    outcome, step = part.outcome, np.append(0, part.history_steps)

    def course(sums: Any, column: int) -> jax.Array:
        means = jnp.append(part.mean_losses(sums), jnp.nan)
        means = jnp.where(np.append(step[1:], step[-1] + 1) <= outcome.steps, means, jnp.nan)
        return jnp.where(
            step == outcome.steps, jnp.nan if column < 0 else outcome.scores[column], means
        )

    means = [course(*each) for each in trained(part)]
    evaluations = jnp.where(
        (part.evaluation_steps <= outcome.steps)[:, None], outcome.evaluations, jnp.nan
    )
    path = part.layout.rebuild(outcome.path, outcome.kept[1])[0] if outcome.path else None
    return _run(
        part,
        outcome.kept,
        **part.results(outcome.scores),
        status=StatusCode(outcome.status),
        steps=outcome.steps,
        best_step=outcome.best_steps,
        learning_rate=rate,
        history=history_from(part, (step, part.evaluation_steps), means, path, evaluations),
        settings={},
        opt_state=opt_state,
        seed=None,
        engine="xla",
        engine_reason="the call is inside a JAX transformation",
    )
