"""One call's checked arguments, and the jobs that are built from them."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdescent.api.arguments import checked, read_seeds
from jaxdescent.api.data import read_held_out, read_rows
from jaxdescent.api.optimizers import Factory
from jaxdescent.api.staging import Stage
from jaxdescent.api.start import Start, read_start
from jaxdescent.api.timing import read_batching, read_timeline, trace_schedule
from jaxdescent.driver.checkpoint import Place, place_in
from jaxdescent.driver.footprint import streams
from jaxdescent.driver.landscape import surface
from jaxdescent.driver.loop import Options
from jaxdescent.driver.machine import this_machine
from jaxdescent.driver.tiles import take
from jaxdescent.engines.cache import compiled
from jaxdescent.lane.clock import Clock
from jaxdescent.lane.flat import always_zero, arguments_read
from jaxdescent.lane.job import Job, Ranking
from jaxdescent.lane.objective import KEY, Axes, Objective, requests
from jaxdescent.lane.program import score
from jaxdescent.lane.rows import narrow
from jaxdescent.lane.state import Leaves, Point
from jaxdescent.lane.traced import is_transformed, trace
from jaxdescent.methods.rules import sgd
from jaxdescent.results.run import Legend


class Study:
    def __init__(
        self,
        loss: Callable[..., Any],
        params: Any,
        data: Any,
        given: Mapping[str, Any],
        seeds: Any = None,
        grid: Mapping[str, list[Any]] | None = None,
    ):
        if not callable(loss):
            raise TypeError(f"loss is a {type(loss).__name__}; give a function, then the params")
        self.loss, self.grid = loss, dict(grid or {})
        self._call = loss, params, data, given
        self.has_chosen_score = given.get("select") is not None
        self.args = args = checked(given, has_data=data is not None)
        self.seeds = read_seeds(seeds, args["seed"])
        self.data = read_rows(data)
        self.validation = read_held_out(args["validation"], "validation", data)
        self.batching = read_batching(self.data.count, args)
        self.machine = this_machine(args["memory"])
        self.requested = requests(loss, data is not None)
        if args["state"] is not None and "state" not in self.requested:
            raise TypeError(
                "state was given but loss has no `state` parameter; add one, and return "
                "(value, new_state)"
            )
        self.start = read_start(
            params,
            args["state"],
            args["trainable"],
            self.seeds,
            self._reads,
            self.machine.host_memory,
        )
        held_out = [] if args["validation"] is None else ["validation_loss"]
        self.score_names = ("loss", *held_out, *args["metrics"])
        sign = -1 if args["mode"] == "max" else 1
        self.ranking = Ranking(self.score_names.index(args["select"]), sign)

    def again(
        self, seeds: Any, grid: Mapping[str, list[Any]], changes: Mapping[str, Any]
    ) -> "Study":
        loss, params, data, given = self._call
        return Study(loss, params, data, {**given, "seed": None, **changes}, seeds, grid)

    def start_scores(self) -> dict[str, float]:
        """The loss and the metrics of the params as they are."""
        axes = Axes((), {name: values[0] for name, values in self.grid.items()})
        job = self.job(Factory(sgd), [np.zeros(1)], axes, lanes=1)
        args = job.shared(), job.first_start
        return dict(zip(self.score_names, map(float, compiled(score, *args)(*args)), strict=True))

    def _objective(self, start: Start, axes: Axes) -> Objective:
        metrics, tree = self.args["metrics"], self.data.tree
        return Objective(self.loss, metrics, start.layout, axes, tree, start.dtype)

    def _reads(self, start: Start, by_gradient: bool) -> list[bool]:
        axes = Axes((), {name: values[0] for name, values in self.grid.items()})
        point = jax.tree.map(
            lambda x: x[0], Point(start.params, start.state, [np.zeros(1, start.dtype)])
        )
        batch = self.data.shapes(self.batching.size or self.data.count)
        objective = self._objective(start, axes)
        if by_gradient:
            gradient = trace(lambda *args: objective.gradient(*args)[2], point, batch, KEY)
            return [not is_zero for is_zero in always_zero(gradient)]
        return arguments_read(trace(objective.train, point, batch, KEY))[: len(start.params)]

    @cached_property
    def place(self) -> Place | None:
        """Where its checkpoints go."""
        folder, grid = self.args["checkpoint"], re.sub(r" at 0x\w+", "", repr(self.grid))
        return None if folder is None else place_in(Path(folder).expanduser(), grid)

    def options(self, place: Place | None, keep_all: bool = True) -> Options:
        return Options(self.machine, self.args["engine"], self.args["progress"], keep_all, place)

    def is_random(self, job: Job) -> bool:
        """Whether another seed could give another run."""
        if self.start.is_drawn or (self.batching.size and self.batching.shuffle):
            return True
        measures = [m.traced for m in (job.program.on_data, job.program.on_validation) if m]
        keyed = [job.program.gradient, *measures] if job.program.has_keys else []
        return any(arguments_read(function)[-1] for function in keyed)

    def legend(self, job: Job) -> Legend:
        timeline = job.timeline
        steps = timeline.history_steps, timeline.review_steps
        return Legend(
            self.start.layout, self.score_names, *steps, None if is_transformed() else surface(job)
        )

    def job(
        self, factory: Factory, hyper: Leaves, axes: Axes, lanes: int, halvings: int = 0
    ) -> Job:
        """`lanes` counts those of the whole call, which may have several jobs."""
        args, start, objective = self.args, self.start, self._objective(self.start, axes)
        timeline = read_timeline(self.batching, args, lanes, halvings)
        hyper = lane_values(hyper, axes.traced, start.dtype)
        point = take(Point(start.params, start.state, hyper), (0, ...))
        memory = None if is_transformed() else self.machine.memory
        stage = Stage(objective, point, self.data, self.batching, memory)
        schedule = trace_schedule(args["schedule"], timeline.steps, start.dtype)
        state = [leaf.astype(t) for leaf, t in zip(start.state, stage.state_dtypes, strict=True)]
        return Job(
            objective=objective,
            program=stage.program(factory, schedule, self.validation, self.ranking, args),
            clock=Clock(schedule, self.batching, stage.key is not None),
            timeline=timeline,
            data=self.data,
            validation=self.validation,
            starts=(start.params, state),
            hyper=hyper,
            loss_axes=tuple(n for n, name in enumerate(axes.traced, 1) if objective.reads(name)),
            seeds=self.seeds,
            ranking=self.ranking,
            record_params=args["record_params"],
            streams=streams(self.data, memory),
            streams_validation=streams(self.validation, memory),
        )


def lane_values(hyper: Leaves, traced: tuple[str, ...], dtype: Any) -> Leaves:
    """The rates and the traced axes, in the type that lanes hold them in."""
    names = ("learning_rate", *(f"grid[{name!r}]" for name in traced))
    return [narrow(values, name).astype(dtype) for values, name in zip(hyper, names, strict=True)]
