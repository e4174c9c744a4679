"""Traces the few programs that serve a table of trials, and cuts the table into their jobs."""

import copy
import dataclasses
import itertools
import math
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.flat import arguments_read, live_digest
from jaxdescent.core.timeline import ceil_div
from jaxdescent.core.traced import is_transformed
from jaxdescent.runtime.identity import start_digests
from jaxdescent.search.routing import named_by_loss, named_by_params, routed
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


class UnreadError(ValueError):
    """Its `name` is that of a setting that would change nothing."""

    name: str


class Programs:
    """As many settings as possible are traced, and so run in one pass. The others are fixed, and
    each combination of them is a job.

    `trials` is the first table that they serve, and `count` that of the trials in all the tables,
    which bounds the history of each.
    """

    def __init__(self, study: Study, factory: Factory, trials: Trials, count: int):
        config = study.config
        self.study, self._trials = study, trials
        self.lanes = count * len(config.seeds) * max(1, len(config.folds))
        # Format version 1 traced integers as floats, and a checkpoint must find its jobs again.
        self._as_floats = study.began_as == 1
        factory = dataclasses.replace(factory, may_bundle=not self._as_floats)
        self._factory, self._faithful = routed(config, factory, trials), set[str]()
        self._first_values = {name: values[0] for name, values in trials.values.items()}
        self._at_any_value: set[int] = set()
        candidates = self._candidates()
        try:
            self._choose_traced(candidates)
            self.is_per_rate = False
        except NeedsNumberError as error:
            if not isinstance(trials.rates, np.ndarray):  # there is no number to give it
                raise error.__cause__ or error from None
            self.is_per_rate = True
        if self.is_per_rate:  # tried out here, so that an error of its own stands alone
            self._factory = self._factory.at(float(trials.rates[0]))
            self._choose_traced(candidates)
        for name, values in trials.values.items():
            can_tell = trials.argument in ("trials", "settings") or len(set(map(repr, values))) > 1
            if can_tell and name not in config.varied and not self._is_read(name, False):
                unread = UnreadError(
                    f"{trials.argument} has {name!r}, but no traced program reads it, so it would "
                    "change nothing; check its spelling, and that whoever names it uses it"
                )
                unread.name = name
                raise unread
        # So many jobs share the trials of a round.
        self._sharers = (
            count if self.is_per_rate else math.prod(len(trials.values[n]) for n in self.fixed)
        )
        self.unranked = tuple(self._read_by_the_score())
        self.refuse_a_moving_score(bool(config.varied - {"schedule"}))

    @property
    def first(self) -> Job:
        return next(iter(self._samples.values()))

    def changed(self, **arguments: Any) -> "Programs":
        """The same, for a call that differs in these, as in its seeds."""
        other = copy.copy(self)
        other.study = Study(dataclasses.replace(self.study.config, **arguments), [])
        other._samples = {}
        return other

    def _values(self, choice: Choice) -> dict[str, Any]:
        return {n: self._trials.values[n][i] for n, i in zip(self.fixed, choice, strict=True)}

    def _sample(self, fixed: dict[str, Any], factory: Factory, fold_set: int = 0) -> Job:
        """A job of one trial."""
        trials, xp = self._trials, jnp if is_transformed() else np
        rate = trials.rates[:1] if factory.number is None else np.ones(1)
        traced = tuple(name for name in self._traced if name not in fixed)
        hyper = [rate, *(xp.asarray(trials.values[name][0], float)[None] for name in traced)]
        whole = frozenset(traced) & self._integers
        axes, folds = Axes(traced, fixed, whole), self.study.fold_sets[fold_set]
        return self.study.job(factory, self._first_values, hyper, axes, self.lanes, folds)

    def _sample_at(self, choice: Choice) -> Job:
        try:
            return self._sample(self._values(choice), self._factory)
        except Exception as error:
            if settings := ", ".join(f"{n}={x!r}" for n, x in self._values(choice).items()):
                error.add_note(f"This was with {settings}.")
            raise

    def _candidates(self) -> list[str]:
        """The settings that might be traced."""
        study, trials = self.study, self._trials
        shaping = named_by_params(study.config) | study.config.varied
        dtype = float if self._as_floats else study.start(self._first_values).dtype
        columns = {
            n: x for n, x in trials.values.items() if n not in shaping and fits_in_lanes(x, dtype)
        }
        whole = {name for name, values in columns.items() if are_integers(values)}
        self._integers = frozenset(() if self._as_floats else whole)
        for call in study.earlier_calls.values():  # so that its jobs match
            return [name for name in call["traced"] if name in columns]
        few = {n for n in whole if trials.argument == "grid" and len(columns[n]) <= FEW_INTEGERS}
        return [name for name in columns if name not in few]

    def _is_faithful(self, name: str) -> bool:
        """Whether tracing this setting gives what its plain values would."""
        values, jobs = self._trials.values[name], self._samples.values()
        if not self._is_read(name, in_evaluation=False):  # it may be read as text, or a dict's key
            return self._as_floats or len(values) > MOST_TRIES or name in self._faithful
        if self._as_floats or isinstance(values[0], jax.core.Tracer):
            return True
        largest = abs(max(values, key=abs))
        return name not in self._integers or all(
            keeps_integers_exact(j, name, largest) for j in jobs
        )

    def _types_do_not_matter(self) -> bool:
        """The caller's code may test a setting's type, and do something else with a number."""
        trusted = self._factory.axes if self._factory.is_a_librarys else frozenset()
        for job in () if self._as_floats else self._samples.values():
            columns = {
                name: values
                for name, values in self._trials.values.items()
                if name in self._traced and (name not in trusted or job.objective.reads(name))
                if not isinstance(values[0], jax.core.Tracer)
            }
            if columns and not traces_faithfully(job, self._factory, columns, self._at_any_value):
                return False
        return True

    def _choose_traced(self, candidates: Sequence[str]) -> None:
        for count in range(len(candidates), -1, -1):
            for self._traced in itertools.combinations(candidates, count):
                self.fixed = [name for name in self._trials.values if name not in self._traced]
                try:
                    self._samples = {
                        choice: self._sample_at(choice)
                        for choice in self._trials.choices(self.fixed)
                    }
                except Exception as error:  # a traced value can upset plain Python in any way
                    if not count or isinstance(error, MemoryError):
                        raise
                    continue
                if all(map(self._is_faithful, self._traced)) and self._types_do_not_matter():
                    self._faithful = set(self._traced)
                    return

    def _variations(self, choice: Choice, name: str) -> Iterator[Job]:
        """The sample with other values of one fixed setting."""
        values, axis = self._trials.values[name], self.fixed.index(name)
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
        values, is_of_start = self._trials.values[name], name in named_by_params(self.study.config)
        if len(values) == 1 and (is_of_start or not isinstance(values[0], numbers.Real)):
            return True  # there is no other value to tell by

        def digests(job: Job) -> list[Any]:
            clock = [job.clock.schedule] if job.clock.schedule and not in_evaluation else []
            starts = start_digests(job).tolist() if is_of_start else []
            return [*map(live_digest, functions_of(job, in_evaluation) + clock), *starts]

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
        config = self.study.config
        # What shapes the params is part of the model, which the loss must know to apply it.
        of_loss = named_by_loss(config) - named_by_params(config)
        for name, values in self._trials.values.items():
            could_be = not config.select and name in of_loss and len(values) > 1
            if could_be and self._is_read(name, in_evaluation=True):
                if config.holds_out:
                    raise ValueError(
                        f"{self._trials.argument} has {name!r}, which the loss reads in evaluation "
                        f"too, so the validation loss would mean something else at each {name}: a "
                        "penalty would always lose to none. Rank by a metric that leaves it out, "
                        "as in metrics={'error': error}, select='error', mode='min'; or apply it "
                        "only `if training`; or pass select='validation_loss' to rank by it anyway"
                    )
                yield name

    def refuse_a_moving_score(self, budgets_differ: bool) -> None:
        config, job = self.study.config, self.first
        if not config.counts_steps:
            return
        compares, fix = "", "anneal only `if training`"
        if config.tol is not None:
            compares = "tol could be met on the way to the final loss"
        elif not config.select and (config.patience or budgets_differ):
            who = "patience or restore_best" if config.patience else "the ranking"
            compares = f"{who} would compare it across steps"
            fix += (
                "; or select an aux or a metric that leaves the step out; or pass "
                f"select={config.selected!r} to compare it anyway"
            )
        counter = sum(map(len, job.starts)) - 1
        if compares and arguments_read(functions_of(job, in_evaluation=True)[0])[counter]:
            raise ValueError(
                "loss reads `step` in evaluation too, so it means something else at each step, and "
                f"{compares}; give it a `training` parameter and {fix}"
            )

    def _filled(
        self, choice: Choice, factory: Factory, rows: np.ndarray
    ) -> Iterator[tuple[Job, np.ndarray]]:
        config, trials = self.study.config, self._trials
        hyper = [trials.column(name, rows) for name in ("learning_rate", *self._traced)]
        hyper[0] = np.ones(len(rows)) if self.is_per_rate else hyper[0]
        seeds, typical = len(config.seeds), config.typical_round
        runs = (rows[:, None] * seeds + np.arange(seeds)).reshape(-1, 1)
        for number, folds in enumerate(self.study.fold_sets):
            is_sampled = not (number or self.is_per_rate)
            job = (
                self._samples[choice]
                if is_sampled
                else self._sample(self._values(choice), factory, number)
            )
            job = dataclasses.replace(
                job,
                hyper=lane_values(hyper, self._traced, job.objective.dtype),
                typical_round=typical and (ceil_div(typical[0], self._sharers), typical[1]),
            )
            yield job, (runs * max(1, len(config.folds)) + (folds or 0)).ravel()

    def jobs(self, trials: Trials) -> list[tuple[Job, np.ndarray]]:
        """Each job, with the numbers that its lanes have in the whole table.

        Jobs that differ only in their folds follow one another.
        """
        is_known, self._trials = self._samples and trials.values is self._trials.values, trials
        if not is_known:
            self._choose_traced(self._traced)
        if self.is_per_rate:
            warnings.warn(SLOW_FACTORY, stacklevel=5)
        found: list[tuple[Job, np.ndarray]] = []
        for choice in self._samples:
            rows = trials.rows_with(self.fixed, choice)
            if not self.is_per_rate:
                found += self._filled(choice, self._factory, rows)
                continue
            rates = trials.column("learning_rate", rows)
            for rate in dict.fromkeys(rates.tolist()):
                found += self._filled(choice, self._factory.at(rate), rows[rates == rate])
        return found
