"""`compare`: ranks optimizers and batch sizes, each at its own best settings."""

from __future__ import annotations  # so that help() shows the aliases by name

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import numpy as np

from jaxdescent.api.arguments import checked, read_axes, with_hints
from jaxdescent.methods.rules import RULES
from jaxdescent.results.comparison import Comparison
from jaxdescent.results.interrupted import keeping_its_work
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.space import names_in
from jaxdescent.search.variants import prepare_variants, run_variants
from jaxdescent.trace.checks import whole_number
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
    checked_settable,
)
from jaxdescent.trace.optimizers import name_of


def _named(optimizers: Any) -> dict[str, Any]:
    if isinstance(optimizers, list | tuple):
        names = list(map(name_of, optimizers))
        if len(set(names)) == len(names):
            optimizers = dict(zip(names, optimizers, strict=True))
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise ValueError(f"optimizers is {optimizers!r}; give a dict such as {{'sgd': jd.sgd}}")
    return {str(name): optimizer for name, optimizer in optimizers.items()}


def _variants(training: Mapping[str, Any]) -> dict[str, tuple[Any, int | None]]:
    """The optimizer and the batch size of each variant, by its name."""
    optimizers, batch_sizes = training["optimizers"], training["batch_sizes"]
    for plural, value, single in (
        ("optimizers", optimizers, "optimizer"),
        ("batch_sizes", batch_sizes, "batch_size"),
    ):
        if value is not None and training[single] is not None:
            raise ValueError(f"both {plural} and {single} were given; give one of them")
    if optimizers is None:
        one = training.get("optimizer")
        optimizers = RULES if one is None else {name_of(one): one}
    sizes: Any = [training.get("batch_size")] if batch_sizes is None else batch_sizes
    if not np.iterable(sizes) or not (sizes := list(sizes)):
        raise ValueError(f"batch_sizes is {sizes!r}; give a list such as [None, 32, 1]")
    sizes = [checked_settable("batch_size", size) for size in sizes]
    return {
        name + ("" if len(sizes) == 1 else f", batch {'all' if size is None else size}"): (
            optimizer,
            size,
        )
        for name, optimizer in _named(optimizers).items()
        for size in sizes
    }


@with_hints
@keeping_its_work
def compare(
    loss: Figure,
    params: Tree,
    data: Tree | None = None,
    *,
    optimizers: Mapping[str, Optimizer] | Sequence[Optimizer] | None = None,
    batch_sizes: Sequence[int | None] | None = None,
    fresh_seeds: int = 5,
    target: float | None = None,
    space: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    max_rates: int | None = None,
    resume: Comparison | str | PathLike[str] | None = None,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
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
) -> Comparison:
    """Rank optimizers and batch sizes, each at its best settings. It takes `tune`'s arguments.

    Args:
        optimizers: A dict of names and factories, or a list; all of ours by default.
        batch_sizes: Each optimizer is tried with each. None stands for batch descent.
        space, grid: Each variant tunes the settings that it names, in at most `max_rates` trials.
        resume: An earlier comparison, whose tuning is not done again.
        seeds: Every variant is tuned on the same ones: 3 by default.
        fresh_seeds: How many other seeds score the winners. Tuning's own would flatter them.
        target: The score to time. By default, nine tenths of the way from the start to the best.

    Returns:
        A `Comparison`, with `ranks`, `standings`, and each variant's `sweeps` and `finals`.

    >>> def valley(x):
    ...     return x[0]**2 + 100 * x[1]**2
    >>> jd.compare(valley, [1.0, 1.0], optimizers=["sgd", "momentum"], steps=100).ranks
    {'momentum': 1, 'sgd': 2}
    """
    given = locals() | ({"seeds": 3} if seeds is None and seed is None else {})
    count = whole_number("fresh_seeds", fresh_seeds, 2)
    if target is not None and not (
        np.ndim(target) == 0 and np.isreal(target) and np.isfinite(target)
    ):
        raise ValueError(f"target is {target!r}; give a finite number")
    variants, (axes, read) = _variants(given), read_axes(grid, space)
    names = [*axes, *names_in(read)]
    if batch_sizes is not None and "batch_size" in names:
        raise ValueError("batch_sizes was given, and batch_size is a setting too; leave one out")
    config = checked(
        given | {"batch_size": max(size or 0 for _, size in variants.values()) or None}, names
    )
    searches = prepare_variants(config, variants, axes, read, max_rates, resume)
    return run_variants(searches, count, None if target is None else float(target))
