"""One call's checked arguments, and the jobs that are built from them."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdescent.api.arguments import checked, read_seeds
from jaxdescent.api.data import read_rows, read_validation
from jaxdescent.api.measures import Measurer, block_sizes
from jaxdescent.api.optimizers import Factory, trace_optimizer
from jaxdescent.api.start import Start, read_start
from jaxdescent.api.timing import read_batching, read_timeline, trace_schedule
from jaxdescent.driver.checkpoint import Place
from jaxdescent.driver.landscape import surface
from jaxdescent.driver.loop import Options, shared_inputs
from jaxdescent.driver.machine import this_machine
from jaxdescent.driver.tiles import take
from jaxdescent.engines.cache import compiled
from jaxdescent.lane.blocks import Blocks
from jaxdescent.lane.clock import Clock
from jaxdescent.lane.cost import cost_of
from jaxdescent.lane.descent import value_and_ascent
from jaxdescent.lane.job import Job, Ranking
from jaxdescent.lane.objective import Axes, Objective, requests
from jaxdescent.lane.program import Measure, Program, score
from jaxdescent.lane.rows import narrow
from jaxdescent.lane.state import Leaves, Point
from jaxdescent.lane.timeline import Timeline
from jaxdescent.lane.traced import Traced, is_transformed, trace, trace_each, used_arguments
from jaxdescent.methods.rules import sgd
from jaxdescent.results.run import Legend

GRADIENT_BYTES = 2**26  # batch descent that needs more than this accumulates in blocks
_KEY = jax.ShapeDtypeStruct((2,), np.uint32)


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
        self.args = args = checked(given, has_data=data is not None)
        self.seeds = read_seeds(seeds, args["seed"])
        self.data = read_rows(data, "data")
        self.validation = read_validation(args["validation"], self.data)
        self.batching = read_batching(self.data.count, args)
        self.machine = this_machine(args["memory"])
        self.requested = requests(loss, data is not None)
        if args["state"] is not None and "state" not in self.requested:
            raise TypeError(
                "state was given but loss has no `state` parameter; add one, and return "
                "(value, new_state)"
            )
        self.start = read_start(params, args["state"], args["trainable"], self.seeds, self._reads)
        held_out = [] if args["validation"] is None else ["validation_loss"]
        self.score_names = ("loss", *held_out, *args["metrics"])
        sign = -1 if args["mode"] == "max" else 1
        self.ranking = Ranking(self.score_names.index(args["select"]), sign)

    def again(
        self, seeds: Any, grid: Mapping[str, list[Any]], changes: Mapping[str, Any]
    ) -> "Study":
        *problem, given = self._call
        return Study(*problem, {**given, "seed": None, **changes}, seeds, grid)

    def start_scores(self) -> dict[str, float]:
        """The loss and the metrics of the params as they are."""
        axes = Axes((), {name: values[0] for name, values in self.grid.items()})
        job = self.job(Factory(sgd), [np.zeros(1)], axes, lanes=1)
        args = shared_inputs(job), take(job.start_of(np.zeros(1, int)), 0)
        return dict(zip(self.score_names, map(float, compiled(score, *args)(*args)), strict=True))

    def _objective(self, start: Start, axes: Axes) -> Objective:
        metrics, tree = self.args["metrics"], self.data.tree
        return Objective(self.loss, metrics, start.layout, axes, tree, start.dtype)

    def _reads(self, start: Start) -> list[bool]:
        axes = Axes((), {name: values[0] for name, values in self.grid.items()})
        point = jax.tree.map(
            lambda x: x[0], Point(start.params, start.state, [np.zeros(1, start.dtype)])
        )
        batch = self.data.shapes(self.batching.size or self.data.count)
        used = used_arguments(trace(self._objective(start, axes).train, point, batch, _KEY))
        return used[: len(start.params)]

    def options(self, keep_all: bool = True, grid: str = "") -> Options:
        folder = self.args["checkpoint"]
        place = None if folder is None else Place(Path(folder).expanduser(), grid=grid)
        return Options(self.machine, self.args["engine"], self.args["progress"], keep_all, place)

    def timeline(self, lanes: int, halvings: int) -> Timeline:
        return read_timeline(self.batching, self.args, lanes, halvings)

    def legend(self, job: Job) -> Legend:
        timeline = job.timeline
        steps = timeline.history_steps, timeline.review_steps
        return Legend(
            self.start.layout, self.score_names, *steps, None if is_transformed() else surface(job)
        )

    def _trace_gradient(
        self, objective: Objective, point: Point, key: Any, sizes: list[int]
    ) -> Traced:
        def gradient(point: Point, batch: Leaves, key: Any) -> Any:
            def loss(params: Leaves) -> Any:
                return objective.train(point._replace(params=params), batch, key)

            (value, state), grads = value_and_ascent(loss, point.params)
            for old, new in zip(point.state, state, strict=True):
                if old.shape != new.shape:
                    raise ValueError(
                        f"state holds an array of shape {old.shape} but loss returned one of "
                        f"shape {new.shape} for it; start it in the shape that it keeps"
                    )
            return (
                value,
                [
                    n.astype(jax.numpy.result_type(n, o))
                    for n, o in zip(state, point.state, strict=True)
                ],
                grads,
            )

        return trace_each(gradient, [(point, self.data.shapes(size), key) for size in sizes])

    def _gradient_blocks(self, whole: Traced, on_data: Measure, streams: bool) -> Blocks | None:
        """For batch descent. Noise or batch statistics would make blocks a different method."""
        large = cost_of(whole).peak_bytes > min(GRADIENT_BYTES, self.machine.memory // 8)
        plain = not self.start.state and not {"key", "training"} & self.requested
        if on_data.blocks and plain and (large or streams):
            return Blocks(on_data.blocks.size, on_data.blocks.summed[:1] * 2)
        return None

    def job(
        self, factory: Factory, hyper: Leaves, axes: Axes, lanes: int, halvings: int = 0
    ) -> Job:
        """`lanes` counts those of the whole call, which may have several jobs."""
        args, start, batching, pure = self.args, self.start, self.batching, is_transformed()
        dtype, objective = start.dtype, self._objective(start, axes)
        timeline = self.timeline(lanes, halvings)
        names = ("learning_rate", *(f"grid[{name!r}]" for name in axes.traced))
        hyper = [
            narrow(values, name).astype(dtype) for values, name in zip(hyper, names, strict=True)
        ]
        key = _KEY if objective.wants_key else None
        sizes = [batching.size or self.data.count, *([batching.tail] if batching.tail else [])]

        state = start.state
        while True:
            point = jax.tree.map(
                lambda x: np.asarray(x[0]) if not pure else x[0], Point(start.params, state, hyper)
            )
            gradient = self._trace_gradient(objective, point, key, sizes)
            dtypes = [leaf.dtype for leaf in gradient.outputs[1]]
            if dtypes == [leaf.dtype for leaf in state]:
                break
            # A state typed as 0 that becomes 0.5 must be carried as a float from the start.
            state = [leaf.astype(new) for leaf, new in zip(state, dtypes, strict=True)]

        schedule = trace_schedule(args["schedule"], timeline.steps, dtype)
        loss_inputs = [(self.data.shapes(size), key) for size in sizes]
        factor = schedule and schedule.outputs
        updater = trace_optimizer(factory, objective, point, factor, loss_inputs)

        memory = self.machine.memory
        streams = not pure and self.data.nbytes + self.validation.nbytes > memory // 2
        measurer = Measurer(objective, point, key, batching.size, None if pure else memory)
        held_out = self.validation.count > 0
        on_data = measurer.measure(self.data, "data", metrics=not held_out)
        blocks = None
        if batching.size is None and not updater.calls_loss:
            blocks = self._gradient_blocks(gradient, on_data, streams)
        if blocks:
            sizes = block_sizes(self.data.count, blocks.size)
            gradient = self._trace_gradient(objective, point, key, sizes)
        elif streams and batching.size is None and self.data.nbytes > memory // 2:
            raise MemoryError(
                f"data takes {self.data.nbytes:,} bytes, over half of the budget of {memory:,}, and "
                "this loss or optimizer needs all its rows at once; give a batch_size, or raise `memory`"
            )
        program = Program(
            init=updater.init,
            gradient=gradient,
            update=updater.update,
            settle=updater.settle,
            on_data=on_data,
            on_validation=measurer.measure(self.validation, "validation", True)
            if held_out
            else None,
            tol=None if args["tol"] is None else args["tol"].astype(dtype),
            patience=args["patience"] and np.asarray(min(args["patience"], 2**31 - 1), np.int32),
            gradient_blocks=blocks,
            update_calls_loss=updater.calls_loss,
            has_keys=key is not None,
            watched=self.ranking.column - held_out if args["patience"] else 0,
            sign=self.ranking.sign if args["patience"] else 1,
        )
        read = functools.reduce(
            set.union,
            (requests(f, bool(self.data.count)) for f in args["metrics"].values()),
            self.requested,
        )
        return Job(
            program=program,
            clock=Clock(schedule, batching, key is not None),
            timeline=timeline,
            data=self.data,
            validation=self.validation,
            starts=(start.params, state),
            hyper=hyper,
            loss_axes=tuple(n for n, name in enumerate(axes.traced, 1) if name in read),
            seeds=self.seeds,
            ranking=self.ranking,
            record_params=args["record_params"],
            streams=streams,
        )
