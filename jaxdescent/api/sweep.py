"""`sweep`: many learning rates, seeds and other settings in one pass."""

from __future__ import annotations  # so that help() shows the aliases by name

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from numpy.typing import ArrayLike

from jaxdescent.api.arguments import checked, with_hints
from jaxdescent.results.interrupted import keeping_its_work
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.earlier import read_resume
from jaxdescent.search.running import holding_its_best, prepare, run_trials
from jaxdescent.search.trials import read_grid, read_table
from jaxdescent.trace.checks import non_negative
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
def sweep(
    loss: Figure,
    params: Tree,
    data: Tree | None = None,
    *,
    learning_rates: ArrayLike | None = None,
    trials: Mapping[str, Any] | Any = None,
    resume: Sweep | str | PathLike[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
    keep: Literal["all", "best", "state"] = "all",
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
    """Run `fit`, or without data `minimize`, at each learning rate. It takes their arguments.

    Args:
        learning_rates: The rates, in any order.
        trials: In place of `learning_rates` and `grid`: a DataFrame or a dict of columns, with a
            row for each trial. One column is "learning_rate".
        seeds: A count (3 is seeds 0, 1 and 2) or a list. All rates of a seed get the start,
            batches and keys that `fit(seed=...)` gets.
        grid: More axes, such as `{"b1": [0.8, 0.9]}`. Each goes by keyword to whoever names it:
            the optimizer's factory, the loss, a metric, the `params` function, the schedule or the
            projection. It may also be "batch_size", "schedule", "epochs" or "steps".
        cv: In place of `validation`: a count of folds, a scikit-learn splitter, or a list of
            (training, held-out) row numbers. The last axis of the result is then seeds x folds.
        prune: Stop the worse half of the settings at an eighth, a quarter and half of the budget;
            or give the number of halvings. Short horizons can favour the wrong rate.
        keep: "best" holds on to the params of the best setting only. "state" also holds each
            run's `opt_state`, which resuming with a longer budget needs.
        resume: An earlier sweep, the file that it was saved to, or its checkpoint folder. Only the
            missing runs and steps are done.

    Returns:
        A `Sweep`, with arrays shaped `(rates, *grid axes, seeds)` or `(trials, seeds)`, the `best`
        run and a `verdict`.

    >>> result = jd.sweep(lambda w: w**2 / 2, 1.0, optimizer=jd.sgd, steps=5,
    ...                   learning_rates=[0.1, 1e20, 0.5])
    >>> result.status[:, 0].tolist(), result.best.learning_rate
    (['finished', 'diverged', 'finished'], 0.5)
    """
    given = locals()
    if trials is None and learning_rates is None:
        raise TypeError(
            "learning_rates is missing; give it or `trials`, or let jd.tune find a rate"
        )
    if trials is None:
        table = read_grid(non_negative("learning_rates", learning_rates, 1), grid)
    elif learning_rates is None and grid is None:
        table = read_table(trials)
    else:
        raise ValueError("trials was given with learning_rates or grid; make those its columns")
    programs = prepare(checked(given, table.values), table, read_resume(resume))
    return holding_its_best(programs, run_trials(programs, table), "sweep")
