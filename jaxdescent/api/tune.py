"""`tune`: finds the best rate, and any other settings, with no grid."""

from __future__ import annotations  # so that help() shows the aliases by name

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from jaxdescent.api.arguments import checked, read_axes, with_hints
from jaxdescent.results.interrupted import keeping_its_work
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.space import names_in
from jaxdescent.search.tuning import prepare_search, run_search
from jaxdescent.trace.config import (
    Assumed,
    Average,
    EngineName,
    Figure,
    Optimizer,
    Projection,
    Schedule,
    Splits,
    Tree,
)


@with_hints
@keeping_its_work
def tune(
    loss: Figure,
    params: Tree,
    data: Tree | None = None,
    *,
    space: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    max_rates: int | None = None,
    resume: Sweep | str | PathLike[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int | None = None,
    keep: Literal["all", "best"] = "all",
    optimizer: Optimizer | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    seed: int | None = None,
    schedule: Schedule | None = None,
    has_aux: bool = False,
    projection: Projection | None = None,
    average: Average | None = None,
    tol: float | None = None,
    validation: Tree | None = None,
    cv: Splits | None = None,
    test: Tree | None = None,
    metrics: Mapping[str, Figure] | None = None,
    eval_every: int | None = None,
    eval_batch_size: int | None = None,
    patience: int | None = None,
    restore_best: bool = False,
    select: str | None = None,
    mode: Literal["min", "max"] | None = None,
    state: Tree | None = None,
    trainable: Tree | None = None,
    record_params: bool = False,
    history_length: int | None = None,
    engine: EngineName = "auto",
    memory: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Sweep], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    assume_same: Assumed = (),
) -> Sweep:
    """Find the best rate, at any scale, and other settings too. It takes `sweep`'s arguments.

    Where seeds matter, the finalists also run on other seeds, which help to decide the best.

    Args:
        space: The other settings to tune, each with a `scipy.stats` distribution or a list, as
            for scikit-learn's random search. An entry "learning_rate" bounds the rate.
        max_rates: The most trials: 32 for the rate alone, which stops once no difference can be
            told, and 96 with other settings.
        prune: By default, rates far from the best are stopped early. False gives every run the
            full budget; True or a number halves the field, as in `sweep`.
        resume: An earlier result of this call, perhaps interrupted or with a lower `max_rates`.
        seeds, grid, cv, keep: As for `sweep`. All the others are as for `fit`.

    Returns:
        A `Sweep` of all that was tried: by rising rate, or with a `space`, as a table of trials.

    >>> result = jd.tune(lambda w: 5e4 * w**2, 1.0, optimizer=jd.sgd, steps=3)
    >>> print(f"{result.best.learning_rate:.0e}")
    1e-05
    """
    given, (axes, read) = locals(), read_axes(grid, space)
    config = checked(given, [*axes, *names_in(read)])
    return run_search(prepare_search(config, axes, read, max_rates, resume, "tune"))
