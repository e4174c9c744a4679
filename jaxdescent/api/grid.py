"""Reads a sweep's `grid`, and builds the jobs that cover it."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxdescent.api.axes import are_integers, fits_in_lanes, is_read, keeps_integers_exact
from jaxdescent.api.optimizers import Factory, NeedsNumberError
from jaxdescent.api.study import Study, lane_values
from jaxdescent.lane.job import Job
from jaxdescent.lane.objective import Axes
from jaxdescent.lane.rows import owned

Samples = dict[tuple[Any, ...], Job]  # by the place of its value on each axis; None if traced
MOST_UNREAD_VALUES = 16  # that are traced one by one, to see if the axis is read in that way
SLOW_FACTORY = (
    "the optimizer needs its rate as a plain number, so each rate is compiled on its own. To run "
    "them in one pass, give a plain factory and the schedule's shape apart, as in "
    "optimizer=optax.adam, schedule=optax.warmup_cosine_decay_schedule(0, 1, 10, 100)"
)


def read_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping | None):
        raise TypeError(f"grid is {grid!r}; give a dict such as {{'b1': [0.8, 0.9]}}")
    axes = {}
    for name, given in (grid or {}).items():
        values = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(values, str) or not np.iterable(values) or not (values := list(values)):
            raise ValueError(f"grid[{name!r}] is {values!r}; give a list of one or more values")
        axes[name] = [
            v.item() if isinstance(v, np.generic | jax.Array) and not v.shape else owned(v)
            for v in values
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


def _unread(name: str) -> ValueError:
    return ValueError(
        f"grid has {name!r}, but no traced program reads it, so all its values would give the same "
        "runs; check its spelling, and that the loss or the optimizer's factory uses it"
    )


class GridPlan:
    """As many axes as possible are traced, and so run in one pass; the others take a job a value.

    The programs are traced once, with one setting, and then serve any rates, unless the optimizer
    needs its rate as a number.
    """

    def __init__(self, study: Study, factory: Factory, rate: float, lanes: int, halvings: int):
        self._study, self._factory, self._sizes = study, factory, (lanes, halvings)
        # Format version 1 traced integers as floats, and a checkpoint must find its jobs again.
        self._as_floats = study.place is not None and study.place.began_as == 1
        try:
            self._plan(rate)
            self.is_per_rate = False
        except NeedsNumberError:
            self.is_per_rate = True
        if self.is_per_rate:
            self._factory = factory.at(float(rate))
            self._plan(1.0)
        for axis, (name, values) in enumerate(study.grid.items()):
            if len(set(map(repr, values))) > 1 and not is_read(self._samples, name, axis, False):
                raise _unread(name)
        self.unranked = tuple(self._read_by_the_score())

    def _traced_with(self, traced: tuple[str, ...], factory: Factory, rate: float) -> Samples:
        grid, jobs = self._study.grid, {}
        hyper = [np.array([rate]), *(np.array(grid[name][:1], float) for name in traced)]
        integers = frozenset(n for n in traced if are_integers(grid[n]) and not self._as_floats)
        for choice in itertools.product(
            *([None] if n in traced else range(len(grid[n])) for n in grid)
        ):
            fixed = {n: grid[n][i] for n, i in zip(grid, choice, strict=True) if i is not None}
            jobs[choice] = self._study.job(
                factory, hyper, Axes(traced, fixed, integers), *self._sizes
            )
        return jobs

    def _is_faithful(self, samples: Samples, name: str) -> bool:
        """Whether tracing this axis gives what its plain values would."""
        values, jobs = self._study.grid[name], samples.values()
        if not is_read(samples, name, 0, False):  # it may be read as text, or as a dict's key
            return self._as_floats or len(values) > MOST_UNREAD_VALUES
        integers = next(iter(jobs)).objective.axes.integers
        largest = max(map(abs, values))
        return name not in integers or all(keeps_integers_exact(job, name, largest) for job in jobs)

    def _plan(self, rate: float) -> None:
        grid, dtype = self._study.grid, self._study.start.dtype
        candidates = [name for name, values in grid.items() if fits_in_lanes(values, dtype)]
        for count in range(len(candidates), -1, -1):
            for self._traced in itertools.combinations(candidates, count):
                try:
                    self._samples = self._traced_with(self._traced, self._factory, rate)
                except Exception as error:  # a traced value can upset plain Python in any way
                    if not count or isinstance(error, MemoryError):
                        raise
                    continue
                if all(self._is_faithful(self._samples, name) for name in self._traced):
                    return

    def _read_by_the_score(self) -> Iterator[str]:
        """The axes along which the default score means something else at each value."""
        study = self._study
        for axis, (name, values) in enumerate(study.grid.items()):
            could_be = not study.has_chosen_score and name in study.requested and len(values) > 1
            if could_be and is_read(self._samples, name, axis, True):
                if study.validation.count:
                    raise ValueError(
                        f"grid has {name!r}, which the loss reads in evaluation too, so the "
                        f"validation loss would mean something else at each {name}: a penalty "
                        "would always lose to none. Rank by a metric that leaves it out, as in "
                        "metrics={'error': error}, select='error', mode='min'; or apply it only "
                        "`if training`; or pass select='validation_loss' to rank by the loss anyway"
                    )
                yield name

    @property
    def first(self) -> Job:
        return next(iter(self._samples.values()))

    def jobs(self, rates: np.ndarray) -> list[tuple[Job, np.ndarray]]:
        """Each job, with the numbers that its lanes have in the sweep."""
        shape = (len(rates), *map(len, self._study.grid.values()), len(self._study.seeds))
        lanes = np.arange(math.prod(shape)).reshape(shape)
        if not self.is_per_rate:
            return self._jobs(self._samples, rates, lanes)
        warnings.warn(SLOW_FACTORY, stacklevel=4)
        each = (
            self._traced_with(self._traced, self._factory.at(rate), 1.0) for rate in rates.tolist()
        )
        pairs = zip(each, lanes[:, None], strict=True)
        return [job for samples, own in pairs for job in self._jobs(samples, np.ones(1), own)]

    def _jobs(
        self, samples: Samples, rates: np.ndarray, lanes: np.ndarray
    ) -> list[tuple[Job, np.ndarray]]:
        grid, dtype = self._study.grid, self._study.start.dtype
        values = [rates, *(np.array(grid[name], float) for name in self._traced)]
        values = lane_values(values, self._traced, dtype)
        hyper = [axis.reshape(-1) for axis in np.meshgrid(*values, indexing="ij")]
        found = []
        for choice, job in samples.items():
            own = lanes[(slice(None), *(slice(None) if i is None else i for i in choice))]
            found.append((dataclasses.replace(job, hyper=hyper), own.reshape(-1)))
        return found
