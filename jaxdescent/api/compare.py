"""`compare`: tunes each optimizer and batch size, then scores the winners on fresh seeds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from jaxdescent.api.arguments import Training, refuse_rates, whole_number
from jaxdescent.api.grid import read_grid
from jaxdescent.api.optimizers import name_of
from jaxdescent.api.study import Study
from jaxdescent.api.sweep import Sweeper
from jaxdescent.api.tune import MOST_RATES, search
from jaxdescent.methods.rules import RULES
from jaxdescent.results.comparison import Comparison
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep

_CURVE_POINTS = 50


def _named(optimizers: Any) -> dict[str, Any]:
    if isinstance(optimizers, list | tuple):
        names = list(map(name_of, optimizers))
        if len(set(names)) == len(names):
            optimizers = dict(zip(names, optimizers, strict=True))
    if not isinstance(optimizers, Mapping) or not optimizers:
        raise ValueError(f"optimizers is {optimizers!r}; give a dict such as {{'sgd': jd.sgd}}")
    return {str(name): optimizer for name, optimizer in optimizers.items()}


def _variants(optimizers: Any, batch_sizes: Any, training: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of each variant, by its name."""
    for plural, value, single in (
        ("optimizers", optimizers, "optimizer"),
        ("batch_sizes", batch_sizes, "batch_size"),
    ):
        if value is not None and single in training:
            raise ValueError(f"both {plural} and {single} were given; give one of them")
    if optimizers is None:
        one = training.get("optimizer")
        optimizers = RULES if one is None else {name_of(one): one}
    sizes: Any = [training.get("batch_size")] if batch_sizes is None else batch_sizes
    if not np.iterable(sizes) or not (sizes := list(sizes)):
        raise ValueError(f"batch_sizes is {sizes!r}; give a list such as [None, 32, 1]")
    return {
        name + ("" if len(sizes) == 1 else f", batch {'all' if size is None else size}"): {
            **training,
            "optimizer": optimizer,
            "batch_size": size,
        }
        for name, optimizer in _named(optimizers).items()
        for size in sizes
    }


def _rerun(study: Study, tuned: Sweep, seeds: np.ndarray, name: str, **changes: Any) -> Sweep:
    """The winning setting of `tuned` again, on these seeds."""
    grid = {axis: [value] for axis, value in tuned.best.settings.items()}
    again = study.again(seeds, grid, changes)
    return Sweeper(again, False, "all").run(np.array([tuned.best.learning_rate]), name)


def _score_afresh(study: Study, tuned: Sweep, seeds: np.ndarray, name: str) -> tuple[Sweep, float]:
    """The winner on fresh seeds, and the seconds that a step takes in a single run."""
    args, changes = study.args, dict[str, Any]()
    if not args["patience"] and not args["eval_every"]:
        changes["eval_every"] = math.ceil(tuned.legend.history_steps[-1] / _CURVE_POINTS)
    if args["select"] == "loss":
        changes["validation"] = None  # so that the evaluations follow the training loss
    final = _rerun(study, tuned, seeds, f"{name}-fresh", **changes)
    alone = _rerun(study, tuned, seeds[:1], f"{name}-timed")
    return final, alone.seconds / max(1, int(alone.steps.max()))


def compare(
    loss: Callable[..., Any],
    params: Any,
    data: Any = None,
    *,
    optimizers: Mapping[str, Any] | Sequence[Any] | None = None,
    batch_sizes: Sequence[int | None] | None = None,
    seeds: int | Sequence[int] | None = None,
    fresh_seeds: int = 5,
    target: float | None = None,
    max_rates: int = MOST_RATES,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
    keep: Literal["all", "best"] = "all",
    **training: Unpack[Training],
) -> Comparison:
    """Rank optimizers and batch sizes, each at its own best rate. It takes `tune`'s arguments.

    Args:
        optimizers: A dict of names and factories, or a list; all of ours by default.
        batch_sizes: Each optimizer is tried with each. None stands for batch descent.
        seeds: Every variant is tuned on the same ones: 3 by default.
        fresh_seeds: How many other seeds score the winners. Tuning's own would flatter them.
        target: The score to time. By default, nine tenths of the way from the start to the best.

    >>> def valley(x):
    ...     return x[0]**2 + 100 * x[1]**2
    >>> jd.compare(valley, [1.0, 1.0], optimizers=["sgd", "momentum"], steps=100).ranks
    {'momentum': 1, 'sgd': 2}
    """
    refuse_rates(training, "compare")
    most_rates = whole_number("max_rates", max_rates, 8)
    count = whole_number("fresh_seeds", fresh_seeds, 2)
    if target is not None and not (
        np.ndim(target) == 0 and np.isreal(target) and np.isfinite(target)
    ):
        raise ValueError(f"target is {target!r}; give a finite number")
    if seeds is None and training.get("seed") is None:
        seeds = 3
    # Every variant is checked before any of them runs.
    sweepers = {
        name: Sweeper(Study(loss, params, data, arguments, seeds, read_grid(grid)), prune, keep)
        for name, arguments in _variants(optimizers, batch_sizes, training).items()
    }
    result = Comparison({}, {}, {}, None if target is None else float(target))
    for number, (name, sweeper) in enumerate(sweepers.items(), 1):
        study, label = sweeper.study, f"variant{number}"
        fresh = np.setdiff1d(np.arange(len(study.seeds) + count), study.seeds)[:count]
        try:
            tuned = result.sweeps[name] = search(sweeper, most_rates, label)
            if tuned.best_index is not None:
                result.finals[name], result.step_seconds[name] = _score_afresh(
                    study, tuned, fresh, label
                )
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                result.sweeps.setdefault(name, stop.partial)
            raise Interrupted(result) from None
    return result
