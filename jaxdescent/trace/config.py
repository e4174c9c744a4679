"""One call's arguments, once they are checked. `jaxdescent.fit` says what each means."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import chex
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxdescent.core.rows import Rows
from jaxdescent.methods.schedules import SCHEDULES
from jaxdescent.trace.checks import one_of, whole_number
from jaxdescent.trace.loaders import Loader

# A loss or metric. Which further arguments it gets depends on the names that it gives them.
type Figure = Callable[..., chex.Numeric | tuple[Any, ...]]
# Also a Flax or Equinox model, a data frame or nested lists, which have no common type.
type Tree = chex.ArrayTree | object
type Optimizer = str | optax.GradientTransformation | Callable[..., optax.GradientTransformation]
type Schedule = str | optax.Schedule
type Projection = Callable[..., Any]  # params -> params, and it may name settings
type Average = float | Literal["polyak"] | optax.GradientTransformation
# A count of folds, a scikit-learn splitter, or the training and held-out row numbers of each fold.
type Splits = int | Iterable[tuple[ArrayLike, ArrayLike]] | object
type EngineName = Literal["auto", "xla", "fused"]
type Assumed = Literal["data", "code"] | Collection[Literal["data", "code"]]
RECENT_LOSS = "recent_loss"
SETTABLE = ("batch_size", "schedule", "epochs", "steps")  # the arguments that can be settings
type Folds = tuple[tuple[Rows, Rows], ...]  # the training and the held-out rows of each


def checked_settable(name: str, value: Any) -> Any:
    if name == "schedule":
        is_given = value is None or callable(value)
        return value if is_given else one_of(name, value, SCHEDULES, ", or a function of the step")
    return None if value is None and name == "batch_size" else whole_number(name, value)


@dataclass(frozen=True, kw_only=True, eq=False)
class Config:
    loss: Figure
    params: Tree
    data: Rows  # of a loader, the first batch
    loader: Loader | None
    has_recent_loss: bool  # to rank by, where `loss` could be that of a loader's last batch alone
    has_aux: bool
    counts_steps: bool  # whether the loss or a metric asks for `step`
    optimizer: Optimizer | None  # None unless the caller chose
    epochs: int | None
    steps: int | None
    batch_size: int | None
    drop_last: bool
    shuffle: bool
    seeds: np.ndarray
    schedule: Schedule | None
    projection: Projection | None
    average: optax.GradientTransformation | None
    tol: np.ndarray | None
    validation: Rows
    test: Rows
    folds: Folds
    metrics: Mapping[str, Figure]
    eval_every: int | None
    eval_batch_size: int | None
    patience: int | None  # endless with `restore_best` alone
    select: str | None  # None unless the caller chose
    mode: Literal["min", "max"]
    state: Tree | None
    trainable: Tree | None
    record_params: bool
    history_length: int | None
    engine: EngineName
    memory: int | None
    progress: bool | None
    callback: Callable[[Any], object] | None
    checkpoint: Path | None
    assume_same: frozenset[str]
    varied: frozenset[str]  # the arguments that are settings, whose values stand in for those here
    halvings: int  # by `prune`
    stops_hopeless: bool  # whether a search may stop the runs whose rates are far from the best
    # A search plans all its rounds as so many trials and seeds, so that it compiles once.
    typical_round: tuple[int, int] | None = None
    keep: Literal["all", "best", "state"]
    # What the call has traced so far. Its copies share it, as `tune` goes on to other seeds.
    traces: dict[Hashable, Any]

    def at(self, settings: Mapping[str, Any]) -> "Config":
        """With the arguments that are settings at these values."""
        return replace(self, **{n: checked_settable(n, settings[n]) for n in self.varied})

    @property
    def holds_out(self) -> bool:
        return bool(self.validation.count or self.folds)

    @property
    def selected(self) -> str:
        of_training = RECENT_LOSS if self.has_recent_loss else "loss"
        return self.select or ("validation_loss" if self.holds_out else of_training)
