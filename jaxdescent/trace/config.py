"""One call's arguments, once they are checked. `jaxdescent.fit` says what each means."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import chex
import numpy as np
import optax

# A loss or metric. Which further arguments it gets depends on the names that it gives them.
Figure: TypeAlias = Callable[..., chex.Numeric | tuple[chex.Numeric, chex.ArrayTree]]
# Also a Flax or Equinox model, a data frame or nested lists, which have no common type.
Tree: TypeAlias = chex.ArrayTree | object
Optimizer: TypeAlias = (
    str | optax.GradientTransformation | Callable[..., optax.GradientTransformation]
)
Schedule: TypeAlias = str | optax.Schedule
EngineName: TypeAlias = Literal["auto", "xla", "fused"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Config:
    loss: Figure
    params: Tree
    data: Tree | None
    optimizer: Optimizer
    epochs: int | None
    steps: int | None
    batch_size: int | None
    drop_last: bool
    shuffle: bool
    seeds: np.ndarray
    schedule: Schedule | None
    tol: np.ndarray | None
    validation: Tree | None
    metrics: Mapping[str, Figure]
    eval_every: int | None
    eval_batch_size: int | None
    patience: int | None
    select: str | None  # None unless the caller chose
    mode: Literal["min", "max"]
    state: Tree | None
    trainable: Tree | None
    record_params: bool
    history_length: int | None
    engine: EngineName
    memory: int | None
    progress: bool | None
    checkpoint: Path | None
    halvings: int  # by `prune`
    keep: Literal["all", "best", "state"]
    # What the call has traced so far. Its copies share it, as `tune` goes on to other seeds.
    traces: dict[Hashable, Any]

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("loss", *["validation_loss"] * (self.validation is not None), *self.metrics)

    @property
    def selected(self) -> str:
        return self.select or ("loss" if self.validation is None else "validation_loss")
