"""Reads a sweep's `grid`, and builds the jobs that cover it."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdescent.api.optimizers import Factory
from jaxdescent.api.study import Study
from jaxdescent.lane.job import Job
from jaxdescent.lane.objective import Axes


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid is {grid!r}; give a dict such as {{'b1': [0.8, 0.9]}}")
    axes = {}
    for name, values in (grid or {}).items():
        if isinstance(values, str) or not np.iterable(values) or not len(values):
            raise ValueError(f"grid[{name!r}] is {values!r}; give a list of one or more values")
        values = values.tolist() if hasattr(values, "tolist") else values
        axes[name] = [
            v.item() if isinstance(v, np.generic | jax.Array) and not v.shape else v for v in values
        ]
        if any(isinstance(v, float) and math.isnan(v) for v in axes[name]):
            raise ValueError(f"grid[{name!r}] holds nan; give numbers")
    return axes


def route(study: Study, factory: Factory) -> Factory:
    """The factory, told which axes are its own. The loss takes the rest by naming them."""
    of_loss, of_optimizer = study.requested - {"key", "training", "state"}, factory.names()
    for name in study.grid:
        if name in of_loss and name in of_optimizer:
            raise ValueError(
                f"grid has {name!r}, which both the loss and the optimizer take; rename the loss's"
            )
        if name not in of_loss | of_optimizer and not factory.takes_any_name():
            raise ValueError(
                f"grid has {name!r}, which neither the loss nor the optimizer takes; they take "
                f"{', '.join(sorted(of_loss | of_optimizer)) or 'no other names'}"
            )
    return Factory(factory.source, frozenset(study.grid.keys() - of_loss))


def _is_continuous(values: list[Any]) -> bool:
    real = all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values)
    return real and (any(isinstance(v, float) for v in values) or len(values) > 4)


def _jobs(
    study: Study, factory: Factory, rates: np.ndarray, traced: tuple[str, ...], halvings: int
) -> Iterator[tuple[Job, np.ndarray]]:
    grid, seeds = study.grid, len(study.seeds)
    shape = (len(rates), *map(len, grid.values()))
    settings = np.arange(math.prod(shape)).reshape(shape)
    choices = [[slice(None)] if name in traced else range(len(grid[name])) for name in grid]
    for choice in itertools.product(*choices):  # type: ignore[arg-type]
        fixed = {name: grid[name][i] for name, i in zip(grid, choice, strict=True) if name not in traced}
        values = [rates, *(np.array(grid[name], float) for name in traced)]
        hyper = [axis.reshape(-1) for axis in np.meshgrid(*values, indexing="ij")]
        lanes = settings[(slice(None), *choice)].reshape(-1, 1) * seeds + np.arange(seeds)
        job = study.job(factory, hyper, Axes(traced, fixed), settings.size * seeds, halvings)
        yield job, lanes.reshape(-1)


def grid_jobs(
    study: Study, factory: Factory, rates: np.ndarray, halvings: int
) -> list[tuple[Job, np.ndarray]]:
    """Each job with the numbers that its lanes have in the sweep.

    As many axes as possible are traced, and so run in one pass; the others take a job a value.
    """
    candidates = [name for name, values in study.grid.items() if _is_continuous(values)]
    for count in range(len(candidates), 0, -1):
        for traced in itertools.combinations(candidates, count):
            try:
                return list(_jobs(study, factory, rates, traced, halvings))
            except (TypeError, ValueError, IndexError, AssertionError):
                continue  # a fault that is not about tracing comes back below
    return list(_jobs(study, factory, rates, (), halvings))
