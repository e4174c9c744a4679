"""Traces the few programs that serve a table of trials, and cuts the table into their jobs."""

import dataclasses
import functools
import itertools
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.flat import live_digest
from jaxdescent.core.traced import is_transformed
from jaxdescent.search.study import Study, lane_values
from jaxdescent.search.trials import Choice, Trials
from jaxdescent.trace.axes import (
    are_integers,
    fits_in_lanes,
    functions_of,
    keeps_integers_exact,
    reads_traced,
    traces_faithfully,
)
from jaxdescent.trace.job import Job
from jaxdescent.trace.objective import Axes
from jaxdescent.trace.optimizers import Factory, NeedsNumberError

FEW_INTEGERS = 4  # on a grid's axis: compiled one by one, with no attempt to trace them
MOST_TRIES = 16  # of values traced one by one, only to see whether a setting is read
SLOW_FACTORY = (
    "the optimizer needs its rate as a plain number, so each rate is compiled on its own. To run "
    "them in one pass, give a plain factory and the schedule's shape apart, as in "
    "optimizer=optax.adam, schedule=optax.warmup_cosine_decay_schedule(0, 1, 10, 100)"
)


def _routed(study: Study, factory: Factory, trials: Trials) -> Factory:
    """The factory, told which settings are its own. The loss and metrics name theirs."""
    of_loss, of_optimizer = study.requested - {"key", "training", "state"}, factory.names()
    of_metrics = study.requested_by_metrics - {"key", "training", "state"} - of_optimizer
    known = of_loss | of_metrics | of_optimizer
    for name in trials.values:
        if name in of_loss and name in of_optimizer:
            raise ValueError(
                f"{trials.argument} has {name!r}, which both the loss and the optimizer take; "
                "rename the loss's"
            )
        if name == "learning_rate" or not (name in known or factory.takes_any_name()):
            raise ValueError(
                f"{trials.argument} has {name!r}, which neither the loss nor the optimizer takes; "
                f"they take {', '.join(sorted(known)) or 'no other names'}"
            )
    own = frozenset(trials.values.keys() - of_loss - of_metrics)
    return dataclasses.replace(factory, axes=own, may_bundle=study.began_as > 1)


class Programs:
    """As many settings as possible are traced, and so run in one pass. The others are fixed, and
    each combination of them is a job.

    The programs serve any rates, unless the optimizer needs its rate as a number. `count` is that
    of all the trials that they will serve, which bounds the history of each.
    """

    def __init__(self, study: Study, factory: Factory, trials: Trials, count: int):
        self._study, self._trials, self._lanes = study, trials, count * len(study.config.seeds)
        # Format version 1 traced integers as floats, and a checkpoint must find its jobs again.
        self._as_floats = study.began_as == 1
        self._factory = _routed(study, factory, trials)
        try:
            self._choose_traced()
            self.is_per_rate = False
        except NeedsNumberError as error:
            if not isinstance(trials.rates, np.ndarray):  # there is no number to give it
                raise error.__cause__ or error from None
            self.is_per_rate = True
        if self.is_per_rate:  # tried out here, so that an error of its own stands alone
            self._factory = self._factory.at(float(trials.rates[0]))
            self._choose_traced()
        for name, values in trials.values.items():
            can_tell = trials.argument != "grid" or len(set(map(repr, values))) > 1
            if can_tell and not self._is_read(name, in_evaluation=False):
                raise ValueError(
                    f"{trials.argument} has {name!r}, but no traced program reads it, so it would "
                    "change nothing; check its spelling, and that the loss or the optimizer uses it"
                )
        self.unranked = tuple(self._read_by_the_score())

    @property
    def first(self) -> Job:
        return next(iter(self._samples.values()))

    def _values(self, choice: Choice) -> dict[str, Any]:
        return {n: self._trials.values[n][i] for n, i in zip(self._fixed, choice, strict=True)}

    def _sample(self, fixed: dict[str, Any], factory: Factory) -> Job:
        """A job of one trial."""
        trials, xp = self._trials, jnp if is_transformed() else np
        rate = trials.rates[:1] if factory.number is None else np.ones(1)
        traced = tuple(name for name in self._traced if name not in fixed)
        hyper = [rate, *(xp.asarray(trials.values[name][0], float)[None] for name in traced)]
        whole = (n for n in traced if are_integers(trials.values[n]) and not self._as_floats)
        return self._study.job(factory, hyper, Axes(traced, fixed, frozenset(whole)), self._lanes)

    def _could_be_traced(self, name: str) -> bool:
        values = self._trials.values[name]
        is_few = self._trials.argument == "grid" and len(values) <= FEW_INTEGERS
        dtype = float if self._as_floats else self._study.start.dtype
        return fits_in_lanes(values, dtype) and not (is_few and are_integers(values))

    def _is_faithful(self, name: str) -> bool:
        """Whether tracing this setting gives what its plain values would."""
        values, jobs = self._trials.values[name], self._samples.values()
        if not self._is_read(name, in_evaluation=False):  # it may be read as text, or a dict's key
            return self._as_floats or len(values) > MOST_TRIES
        if self._as_floats or isinstance(values[0], jax.core.Tracer):
            return True
        largest = abs(max(values, key=abs))
        is_whole = name in self.first.objective.axes.integers
        return not is_whole or all(keeps_integers_exact(job, name, largest) for job in jobs)

    def _types_do_not_matter(self) -> bool:
        """The caller's code may test a setting's type, and do something else with a number."""
        trusted = self._factory.axes if self._factory.is_a_librarys else frozenset()
        columns = {
            name: values
            for name, values in self._trials.values.items()
            if name in self._traced and name not in trusted
            if not isinstance(values[0], jax.core.Tracer)
        }
        return (
            self._as_floats
            or not columns
            or all(traces_faithfully(job, self._factory, columns) for job in self._samples.values())
        )

    def _choose_traced(self) -> None:
        candidates = list(filter(self._could_be_traced, self._trials.values))
        if (
            earlier := self._study.earlier_call.get("traced")
        ) is not None:  # so that its jobs match
            candidates = [
                name
                for name in earlier
                if name in self._trials.values
                and fits_in_lanes(self._trials.values[name], self._study.start.dtype)
            ]
        for count in range(len(candidates), -1, -1):
            for self._traced in itertools.combinations(candidates, count):
                self._fixed = [name for name in self._trials.values if name not in self._traced]
                try:
                    self._samples = {
                        choice: self._sample(self._values(choice), self._factory)
                        for choice in self._trials.choices(self._fixed)
                    }
                except Exception as error:  # a traced value can upset plain Python in any way
                    if not count or isinstance(error, MemoryError):
                        raise
                    continue
                if all(map(self._is_faithful, self._traced)) and self._types_do_not_matter():
                    return

    def _variations(self, choice: Choice, name: str) -> Iterator[Job]:
        """The sample with other values of one fixed setting."""
        values, axis = self._trials.values[name], self._fixed.index(name)
        for place, value in enumerate(values):
            varied = (*choice[:axis], place, *choice[axis + 1 :])
            if varied != choice:
                fixed = self._values(choice) | {name: value}
                yield self._samples.get(varied) or self._sample(fixed, self._factory)
        if len(values) == 1:
            other = not values[0] if isinstance(values[0], bool) else values[0] + 1
            yield self._sample(self._values(choice) | {name: other}, self._factory)

    def _is_read(self, name: str, in_evaluation: bool) -> bool:
        """By any program, or by the loss in evaluation."""
        if name in self._traced:
            return any(reads_traced(job, name, in_evaluation) for job in self._samples.values())
        values = self._trials.values[name]
        if len(values) == 1 and not isinstance(values[0], numbers.Real):
            return True  # there is no other value to tell by

        def digests(job: Job) -> list[str]:
            return list(map(live_digest, functions_of(job, in_evaluation)))

        samples = list(self._samples.items())
        for choice, job in samples if self._trials.places is None else samples[:MOST_TRIES]:
            own = digests(job)
            try:
                if any(digests(other) != own for other in self._variations(choice, name)):
                    return True
            except Exception:  # a value that no trial has was refused, so it was read
                return True
        return False

    def _read_by_the_score(self) -> Iterator[str]:
        """The settings at each value of which the default score means something else."""
        study = self._study
        for name, values in self._trials.values.items():
            could_be = not study.config.select and name in study.requested and len(values) > 1
            if could_be and self._is_read(name, in_evaluation=True):
                if study.validation.count:
                    raise ValueError(
                        f"{self._trials.argument} has {name!r}, which the loss reads in evaluation "
                        f"too, so the validation loss would mean something else at each {name}: a "
                        "penalty would always lose to none. Rank by a metric that leaves it out, "
                        "as in metrics={'error': error}, select='error', mode='min'; or apply it "
                        "only `if training`; or pass select='validation_loss' to rank by it anyway"
                    )
                yield name

    def _filled(self, sample: Job, trials: Trials, rows: np.ndarray) -> tuple[Job, np.ndarray]:
        hyper = [trials.column(name, rows) for name in ("learning_rate", *self._traced)]
        hyper[0] = np.ones(len(rows)) if self.is_per_rate else hyper[0]
        hyper = lane_values(hyper, self._traced, self._study.start.dtype)
        seeds = len(sample.seeds)
        return dataclasses.replace(sample, hyper=hyper), (
            rows[:, None] * seeds + np.arange(seeds)
        ).ravel()

    def jobs(self, trials: Trials) -> list[tuple[Job, np.ndarray]]:
        """Each job, with the numbers that its lanes have in the whole table."""
        rows_with = functools.partial(trials.rows_with, self._fixed)
        if not self.is_per_rate:
            return [self._filled(job, trials, rows_with(c)) for c, job in self._samples.items()]
        warnings.warn(SLOW_FACTORY, stacklevel=5)
        found = []
        for choice in self._samples:
            rows = rows_with(choice)
            rates = trials.column("learning_rate", rows)
            for rate in dict.fromkeys(rates.tolist()):
                sample = self._sample(self._values(choice), self._factory.at(rate))
                found.append(self._filled(sample, trials, rows[rates == rate]))
        return found
