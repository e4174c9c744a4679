"""A call's starts as arrays, and the jobs that are built from them."""

import dataclasses
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxdescent.core.clock import Clock
from jaxdescent.core.flat import always_zero, arguments_read
from jaxdescent.core.program import Program
from jaxdescent.core.rows import narrow
from jaxdescent.core.state import Leaves, Point, Ranking
from jaxdescent.core.timeline import NO_ROWS, Batching
from jaxdescent.core.traced import is_transformed, trace
from jaxdescent.results.record import Part, Recipe
from jaxdescent.runtime import archive
from jaxdescent.runtime.checkpoint import calls_in
from jaxdescent.runtime.identity import OtherCallError, describe, differences, job_key
from jaxdescent.runtime.landscape import surface
from jaxdescent.runtime.loop import Earlier
from jaxdescent.runtime.machine import this_machine
from jaxdescent.runtime.progress import SWEEP, Progress
from jaxdescent.runtime.tiles import take
from jaxdescent.search.earlier import checkpoints_for, keys_of, round_of
from jaxdescent.search.routing import named_by_params
from jaxdescent.search.trials import identity_of
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job, Outcome
from jaxdescent.trace.objective import KEY, Axes, Objective
from jaxdescent.trace.optimizers import Factory, name_of
from jaxdescent.trace.signatures import given_its_settings, settings_named_by
from jaxdescent.trace.staging import Staged, trace_program
from jaxdescent.trace.start import Start, is_drawn, read_start
from jaxdescent.trace.timing import read_batching, read_timeline, trace_schedule
from jaxdescent.version import VERSION

VERSIONS = f"jaxdescent {VERSION}, jax {jax.__version__}, optax {optax.__version__}"


def _objective(config: Config, start: Start, axes: Axes) -> Objective:
    is_own = not settings_named_by(config.schedule).isdisjoint(axes.traced)
    schedule: Any = config.schedule if is_own else None
    shapes = start.layout, axes, config.data.tree, start.dtype
    return Objective(
        config.loss,
        config.metrics,
        *shapes,
        schedule,
        config.projection,
        config.has_aux,
        config.counts_steps,
        config.has_recent_loss,
    )


def _with_its_counter(config: Config, start: Start) -> Start:
    """As a part of the state, the count of steps stays with the params that it belongs to."""
    counter = [np.zeros(len(start.params[0]), np.int32)] * config.counts_steps
    return start._replace(state=start.state + counter)


def _loss_and_state(objective: Objective, args: Any) -> Any:
    value, (state, _) = objective.train(*args)
    return value, state


class Study:
    def __init__(self, config: Config, resumed: list[Progress]):
        self.config, self.resumed, self.machine = config, resumed, this_machine(config.memory)
        self._starts: dict[Hashable, Start] = {}
        self._has_run = False
        by_size: dict[tuple[int, int], list[int]] = {}
        for number, (training, held_out) in enumerate(config.folds):
            by_size.setdefault((training.count, held_out.count), []).append(number)
        # A program takes one size of data, so folds of each size make a job.
        self.fold_sets = sorted(by_size.values(), key=len, reverse=True) or [[]]

    def start(self, settings: Mapping[str, Any]) -> Start:
        """The loss cannot be traced without a value of every setting."""
        config = self.config.at(settings)

        def reads(start: Start, by_gradient: bool) -> list[bool]:
            start = _with_its_counter(config, start)
            point = take(Point(start.params, start.state, [np.zeros(1, start.dtype)]), 0)
            rows = read_batching(config.data.count, config).size or config.data.count
            args, objective = (
                (point, config.data.shapes(rows), KEY),
                _objective(config, start, Axes((), settings)),
            )
            if by_gradient:
                gradient = trace(lambda *args: objective.gradient(*args)[2], *args)
                return [not is_zero for is_zero in always_zero(gradient)]
            return arguments_read(trace(lambda *args: _loss_and_state(objective, args), *args))[
                : len(start.params)
            ]

        named = {name: x for name, x in settings.items() if name in named_by_params(config)}
        if (key := tuple(map(identity_of, named.values()))) not in self._starts:
            config = dataclasses.replace(config, params=given_its_settings(config.params, named))
            start = read_start(config, reads, self.machine.host_memory)
            self._starts[key] = _with_its_counter(config, start)
        return self._starts[key]

    @cached_property
    def began_as(self) -> int:
        """The format version under which its checkpoint was begun."""
        calls = calls_in(self.config.checkpoint).values() if self.config.checkpoint else ()
        return min((call.get("began_as", 1) for call in calls), default=archive.VERSION)

    @cached_property
    def earlier_calls(self) -> dict[str, dict[str, Any]]:
        """Of the jobs that it goes on from, by their keys: see `identity.describe`."""
        saved = calls_in(self.config.checkpoint, SWEEP).values() if self.config.checkpoint else ()
        calls = [*(progress.call for progress in self.resumed), *saved]
        return {call["key"]: call for call in calls if "key" in call}

    def earlier_work(
        self, jobs: list[Job], name: str, settings: str, may_shrink: bool
    ) -> list[Earlier]:
        folder, keys = self.config.checkpoint, keys_of(jobs)
        own = [p for p in self.resumed if p.call.get("round", SWEEP) == round_of(name)]
        resumed = {progress.call["key"]: progress for progress in own}
        if self.resumed and not self._has_run and not resumed.keys() & set(keys):
            call = self.resumed[0].call
            different = differences(call, describe(jobs[0], self.config, ""), parts=1)
            if different or not may_shrink or call["traced"] != list(jobs[0].objective.axes.traced):
                raise OtherCallError("resume", different or ["grid, trials or settings"])
        self._has_run = True
        files: list[Any] = [None] * len(keys)
        if folder is not None:
            files = checkpoints_for(folder, name, keys, settings, self.began_as)
        return [Earlier(k, f, resumed.get(k), may_shrink) for k, f in zip(keys, files, strict=True)]

    def is_random(self, job: Job) -> bool:
        """Whether another seed could give another run."""
        batching = job.timeline.batching
        if is_drawn(self.config.params) or (batching.size and batching.shuffle):
            return True
        measures = [measure.traced for measure in job.program.measures]
        keyed = [job.program.gradient, *measures] if job.program.has_keys else []
        return any(arguments_read(function)[-1] for function in keyed)

    def part(self, job: Job, outcome: Outcome, numbers: Any, progress: Progress | None) -> Part:
        config, timeline = self.config.at(job.objective.axes.fixed), job.timeline
        schedule = None if config.schedule is None else name_of(config.schedule)
        budget = config.epochs, timeline.steps
        recipe = Recipe(name_of(config.optimizer), config.batch_size, schedule, *budget, VERSIONS)
        about = (
            job.objective.layout,
            job.score_names,
            timeline.history_steps,
            timeline.evaluation_steps,
        )
        heights = None if is_transformed() else surface(job)
        return Part(
            *about, recipe, outcome, numbers, progress, job.aux, job.test.count > 0, heights
        )

    def job(
        self,
        factory: Factory,
        first: Mapping[str, Any],
        hyper: Leaves,
        axes: Axes,
        lanes: int,
        folds: list[int],
    ) -> Job:
        """`first` has a value of each traced setting, and `lanes` counts the whole call's."""
        start, config = self.start({**first, **axes.fixed}), self.config.at(axes.fixed)
        config = dataclasses.replace(config, folds=tuple(config.folds[n] for n in folds))
        data, validation = config.folds[0] if folds else (config.data, config.validation)
        objective, batching = _objective(config, start, axes), read_batching(data.count, config)
        earlier = self.earlier_calls.get(f"{job_key(axes, factory.number, config.folds)} 0", {})
        timeline = read_timeline(batching, config, lanes, earlier)
        hyper = lane_values(hyper, axes.traced, start.dtype)
        memory = None if is_transformed() else self.machine.memory
        schedule = (
            trace(lambda step: step, np.int32(0))
            if objective.schedule
            else trace_schedule(
                given_its_settings(config.schedule, axes.fixed), timeline.steps, start.dtype
            )
        )
        # All that a program depends on and that can differ within one call.
        constants = [s.value for s in start.layout.slots if s.role == "constant"]
        named = factory.axes | named_by_params(config) | settings_named_by(objective.schedule)
        named |= settings_named_by(config.projection)
        fixed = [x for name, x in axes.fixed.items() if name in named or objective.reads(name)]
        fixed += [
            *constants * is_drawn(config.params),
            factory.source,
            objective.schedule,
            factory.is_default,
            not schedule,
        ]
        shapes = [(leaf.shape[1:], leaf.dtype) for leaf in (*start.params, *start.state)]
        names = axes.traced, axes.integers, tuple(axes.fixed), factory.axes, factory.number
        key = *names, *map(identity_of, fixed), *shapes, validation.count

        def staged(batching: Batching) -> Staged:
            if (key, batching) not in config.traces:
                point = take(Point(start.params, start.state, hyper), (0, ...))
                traced = trace_program(
                    config, objective, factory, point, batching, schedule, memory
                )
                config.traces[key, batching] = traced, fixed  # it keeps alive what is known by id
            return config.traces[key, batching][0]

        def with_short_batch(rows: int) -> Program:
            return staged(Batching(data.count + rows, data.count, False, False)).program

        program, opt_state, score_names, aux = staged(batching)
        of_start = settings_named_by(config.projection)
        carried = program.gradient.outputs[1]
        state = [leaf.astype(new.dtype) for leaf, new in zip(start.state, carried, strict=True)]
        return Job(
            objective=objective,
            program=program,
            clock=Clock(schedule, NO_ROWS if config.loader else batching, program.has_keys),
            timeline=timeline,
            data=data,
            loader=config.loader,
            with_short_batch=with_short_batch,
            validation=validation,
            test=config.test,
            folds=config.folds,
            starts=(start.params, state),
            hyper=hyper,
            loss_axes=tuple(
                n
                for n, name in enumerate(axes.traced, 1)
                if objective.reads(name) or name in of_start
            ),
            seeds=config.seeds.repeat(len(folds)) if folds else config.seeds,
            score_names=score_names,
            aux=aux,
            ranking=Ranking(score_names.index(config.selected), -1 if config.mode == "max" else 1),
            record_params=config.record_params,
            memory=memory,
            fixed_rate=factory.number,
            opt_state=opt_state,
            typical_round=config.typical_round,
        )


def lane_values(hyper: Leaves, traced: tuple[str, ...], dtype: DTypeLike) -> Leaves:
    """The rates and the traced settings, in the type that lanes hold them in."""
    names = ("learning_rate", *traced)
    return [narrow(values, name).astype(dtype) for values, name in zip(hyper, names, strict=True)]
