"""Reads a sweep's `grid`, and builds the jobs that cover it."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdescent.api.optimizers import Factory
from jaxdescent.api.study import Study, lane_values
from jaxdescent.lane.job import Job
from jaxdescent.lane.objective import Axes


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid is {grid!r}; give a dict such as {{'b1': [0.8, 0.9]}}")
    axes = {}
    for name, given in (grid or {}).items():
        values = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(values, str) or not np.iterable(values) or not (values := list(values)):
            raise ValueError(f"grid[{name!r}] is {values!r}; give a list of one or more values")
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


class GridPlan:
    """As many axes as possible are traced, and so run in one pass; the others take a job a value.

    The programs are traced once, with one setting, and then serve any rates.
    """

    def __init__(self, study: Study, factory: Factory, rate: float, lanes: int, halvings: int):
        self._study = study

        def samples(traced: tuple[str, ...]) -> dict[tuple[Any, ...], Job]:
            grid, jobs = study.grid, {}
            hyper = [np.array([rate]), *(np.array(grid[name][:1], float) for name in traced)]
            for choice in itertools.product(
                *([None] if n in traced else range(len(grid[n])) for n in grid)
            ):
                fixed = {
                    name: grid[name][i]
                    for name, i in zip(grid, choice, strict=True)
                    if i is not None
                }
                jobs[choice] = study.job(factory, hyper, Axes(traced, fixed), lanes, halvings)
            return jobs

        candidates = [name for name, values in study.grid.items() if _is_continuous(values)]
        for count in range(len(candidates), -1, -1):
            for self._traced in itertools.combinations(candidates, count):
                try:
                    self._samples = samples(self._traced)
                    return
                except (TypeError, ValueError, IndexError, AssertionError):
                    if not count:  # so the fault is not about tracing
                        raise

    @property
    def first(self) -> Job:
        return next(iter(self._samples.values()))

    def jobs(self, rates: np.ndarray) -> list[tuple[Job, np.ndarray]]:
        """Each job, with the numbers that its lanes have in the sweep."""
        grid, dtype = self._study.grid, self._study.start.dtype
        values = [rates, *(np.array(grid[name], float) for name in self._traced)]
        values = lane_values(values, self._traced, dtype)
        hyper = [axis.reshape(-1) for axis in np.meshgrid(*values, indexing="ij")]
        shape = (len(rates), *map(len, grid.values()), len(self._study.seeds))
        lanes = np.arange(math.prod(shape)).reshape(shape)
        return [
            (
                dataclasses.replace(job, hyper=hyper),
                lanes[(slice(None), *(slice(None) if i is None else i for i in choice))].reshape(
                    -1
                ),
            )
            for choice, job in self._samples.items()
        ]
