"""`tune`: finds the best rate with no grid."""

from __future__ import annotations  # so that help() shows the aliases by name

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from jaxdescent.api.arguments import checked, with_hints
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.rounds import MOST_RATES, prepare_search, run_search
from jaxdescent.trace.config import EngineName, Figure, Optimizer, Schedule, Tree


@with_hints
def tune(
    loss: Figure,
    params: Tree,
    data: Tree | None = None,
    *,
    max_rates: int = MOST_RATES,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
    keep: Literal["all", "best"] = "all",
    optimizer: Optimizer = "adam",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    seed: int | None = None,
    schedule: Schedule | None = None,
    tol: float | None = None,
    validation: Tree | None = None,
    metrics: Mapping[str, Figure] | None = None,
    eval_every: int | None = None,
    eval_batch_size: int | None = None,
    patience: int | None = None,
    select: str | None = None,
    mode: Literal["min", "max"] | None = None,
    state: Tree | None = None,
    trainable: Tree | None = None,
    record_params: bool = False,
    history_length: int | None = None,
    engine: EngineName = "auto",
    memory: int | None = None,
    progress: bool | None = None,
    checkpoint: str | PathLike[str] | None = None,
) -> Sweep:
    """Find the best rate, at any scale. It takes `sweep`'s arguments, but no rates.

    Every run gets the full budget. Where seeds matter, the finalists then run on other seeds, which
    decide the best.

    Args:
        max_rates: How many rates to try. Half of them bracket the best, and the rest refine it.
        seeds, grid, prune, keep: As for `sweep`. All the others are as for `fit`.

    Returns:
        A `Sweep` of all the rates that were tried, by rising rate.

    >>> result = jd.tune(lambda w: 5e4 * w**2, 1.0, optimizer=jd.sgd, steps=3)
    >>> print(f"{result.best.learning_rate:.0e}")
    1e-05
    """
    return run_search(prepare_search(checked(locals()), grid, max_rates), max_rates, "tune")
