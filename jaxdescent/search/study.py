"""A call's data and start as arrays, and the jobs that are built from them."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxdescent.core.clock import Clock
from jaxdescent.core.flat import always_zero, arguments_read
from jaxdescent.core.program import score
from jaxdescent.core.rows import narrow
from jaxdescent.core.state import Leaves, Point, Ranking
from jaxdescent.core.traced import is_transformed, trace
from jaxdescent.methods.rules import sgd
from jaxdescent.results.record import Legend, Recipe
from jaxdescent.runtime import archive
from jaxdescent.runtime.checkpoint import calls_in
from jaxdescent.runtime.identity import OtherCallError, describe, differences
from jaxdescent.runtime.landscape import surface
from jaxdescent.runtime.loop import Earlier
from jaxdescent.runtime.machine import this_machine
from jaxdescent.runtime.tiles import take
from jaxdescent.search.earlier import SWEEP, checkpoints_for, keys_of, read_resume
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.config import Config
from jaxdescent.trace.data import read_held_out, read_rows
from jaxdescent.trace.footprint import streams
from jaxdescent.trace.job import Job
from jaxdescent.trace.objective import KEY, Axes, Objective, requests
from jaxdescent.trace.optimizers import Factory, name_of
from jaxdescent.trace.staging import trace_program
from jaxdescent.trace.start import Start, read_start
from jaxdescent.trace.timing import read_batching, read_timeline, trace_schedule
from jaxdescent.version import VERSION

VERSIONS = f"jaxdescent {VERSION}, jax {jax.__version__}, optax {optax.__version__}"


class Study:
    """`values` holds those of each setting, without which the loss cannot be traced."""

    def __init__(self, config: Config, values: Mapping[str, list[Any]], resume: Any = None):
        self.config, has_data = config, config.data is not None
        self.resumed = read_resume(resume)
        self._some_axes = Axes((), {name: column[0] for name, column in values.items()})
        self.data = read_rows(config.data)
        self.validation = read_held_out(config.validation, "validation", config.data)
        self.batching = read_batching(self.data.count, config)
        self.machine = this_machine(config.memory)
        self.requested = requests(config.loss, has_data)
        self.requested_by_metrics = {
            n for f in config.metrics.values() for n in requests(f, has_data)
        }
        self.start = read_start(config, self._reads, self.machine.host_memory)
        self.ranking = Ranking(
            config.score_names.index(config.selected), -1 if config.mode == "max" else 1
        )

    def start_scores(self) -> dict[str, float]:
        """The loss and the metrics of the params as they are."""
        job = self.job(Factory(sgd), [np.zeros(1)], self._some_axes, lanes=1)
        args = job.shared(), job.first_start, job.seed_of(0)
        scores = map(float, compiled(score, *args)(*args))
        return dict(zip(self.config.score_names, scores, strict=True))

    def _objective(self, start: Start, axes: Axes) -> Objective:
        loss, metrics = self.config.loss, self.config.metrics
        return Objective(loss, metrics, start.layout, axes, self.data.tree, start.dtype)

    def _reads(self, start: Start, by_gradient: bool) -> list[bool]:
        point = take(Point(start.params, start.state, [np.zeros(1, start.dtype)]), 0)
        batch = self.data.shapes(self.batching.size or self.data.count)
        objective = self._objective(start, self._some_axes)
        if by_gradient:
            gradient = trace(lambda *args: objective.gradient(*args)[2], point, batch, KEY)
            return [not is_zero for is_zero in always_zero(gradient)]
        return arguments_read(trace(objective.train, point, batch, KEY))[: len(start.params)]

    @cached_property
    def began_as(self) -> int:
        """The format version under which its checkpoint was begun."""
        calls = calls_in(self.config.checkpoint).values() if self.config.checkpoint else ()
        return min((call.get("began_as", 1) for call in calls), default=archive.VERSION)

    @cached_property
    def earlier_call(self) -> dict[str, Any]:
        """Of the work that it goes on from, if any: see `identity.describe`."""
        saved = calls_in(self.config.checkpoint, SWEEP).values() if self.config.checkpoint else ()
        return next(iter([*saved, *(progress.call for progress in self.resumed)]), {})

    def earlier_work(
        self, jobs: list[Job], name: str, settings: str, may_shrink: bool
    ) -> list[Earlier]:
        folder, keys = self.config.checkpoint, keys_of(jobs)
        resumed = {progress.call["key"]: progress for progress in self.resumed}
        if resumed and not resumed.keys() & set(keys):
            call = self.resumed[0].call
            different = differences(call, describe(jobs[0], self.config, ""), parts=1)
            if different or not may_shrink or call["traced"] != list(jobs[0].objective.axes.traced):
                raise OtherCallError(
                    "resume", different or ["grid, trials or settings"], call["jax"]
                )
        files: list[Any] = [None] * len(keys)
        if folder is not None:
            files = checkpoints_for(folder, name, keys, settings, self.began_as)
        return [Earlier(k, f, resumed.get(k), may_shrink) for k, f in zip(keys, files, strict=True)]

    def is_random(self, job: Job) -> bool:
        """Whether another seed could give another run."""
        if self.start.is_drawn or (self.batching.size and self.batching.shuffle):
            return True
        measures = [m.traced for m in (job.program.on_data, job.program.on_validation) if m]
        keyed = [job.program.gradient, *measures] if job.program.has_keys else []
        return any(arguments_read(function)[-1] for function in keyed)

    def legend(self, job: Job) -> Legend:
        config, timeline = self.config, job.timeline
        schedule = None if config.schedule is None else name_of(config.schedule)
        budget = config.epochs, timeline.steps
        recipe = Recipe(name_of(config.optimizer), config.batch_size, schedule, *budget, VERSIONS)
        steps = timeline.history_steps, timeline.evaluation_steps
        heights = None if is_transformed() else surface(job)
        return Legend(self.start.layout, config.score_names, *steps, recipe, heights)

    def _trace_key(self, factory: Factory, axes: Axes) -> Hashable:
        """All that a program depends on and that can differ within one call."""
        slots = self.start.layout.slots
        constants = [s.value for s in slots if s.role == "constant" and self.start.is_drawn]
        fixed = [*axes.fixed.values(), *constants, factory.source]
        shapes = [(leaf.shape[1:], leaf.dtype) for leaf in (*self.start.params, *self.start.state)]
        settings = axes.traced, axes.integers, tuple(axes.fixed), factory.axes, factory.number
        return *settings, *map(id, fixed), *shapes, self.validation.count

    def job(self, factory: Factory, hyper: Leaves, axes: Axes, lanes: int) -> Job:
        """`lanes` counts those of the whole call, which may have several jobs."""
        config, start, objective = self.config, self.start, self._objective(self.start, axes)
        timeline = read_timeline(self.batching, config, lanes, self.earlier_call)
        hyper = lane_values(hyper, axes.traced, start.dtype)
        memory = None if is_transformed() else self.machine.memory
        schedule = trace_schedule(config.schedule, timeline.steps, start.dtype)
        point = take(Point(start.params, start.state, hyper), (0, ...))
        key = self._trace_key(factory, axes)
        if key not in config.traces:
            rows = self.data, self.validation, self.batching
            traced = trace_program(config, objective, factory, point, *rows, schedule, memory)
            config.traces[key] = *traced, objective  # which keeps alive what the key knows by id
        program, opt_state, _ = config.traces[key]
        carried = program.gradient.outputs[1]
        state = [leaf.astype(new.dtype) for leaf, new in zip(start.state, carried, strict=True)]
        return Job(
            objective=objective,
            program=program,
            clock=Clock(schedule, self.batching, program.has_keys),
            timeline=timeline,
            data=self.data,
            validation=self.validation,
            starts=(start.params, state),
            hyper=hyper,
            loss_axes=tuple(n for n, name in enumerate(axes.traced, 1) if objective.reads(name)),
            seeds=config.seeds,
            ranking=self.ranking,
            record_params=config.record_params,
            streams=streams(self.data, memory),
            streams_validation=streams(self.validation, memory),
            fixed_rate=factory.number,
            opt_state=opt_state,
        )


def lane_values(hyper: Leaves, traced: tuple[str, ...], dtype: DTypeLike) -> Leaves:
    """The rates and the traced settings, in the type that lanes hold them in."""
    names = ("learning_rate", *traced)
    return [narrow(values, name).astype(dtype) for values, name in zip(hyper, names, strict=True)]
