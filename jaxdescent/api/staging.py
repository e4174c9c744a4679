"""Traces the caller's loss, metrics and optimizer into a lane's `Program`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.api.measures import Measurer, block_sizes
from jaxdescent.api.optimizers import Factory, trace_optimizer
from jaxdescent.lane.blocks import Blocks
from jaxdescent.lane.cost import cost_of
from jaxdescent.lane.descent import value_and_ascent
from jaxdescent.lane.job import Ranking
from jaxdescent.lane.objective import Objective, requests
from jaxdescent.lane.program import Measure, Program
from jaxdescent.lane.rows import Rows
from jaxdescent.lane.state import Leaves, Point
from jaxdescent.lane.timeline import Batching
from jaxdescent.lane.traced import Traced, trace_each

GRADIENT_BYTES = 2**26  # batch descent that needs more than this accumulates in blocks
KEY = jax.ShapeDtypeStruct((2,), np.uint32)


class Stage:
    """`memory` is the budget in bytes, or None under a JAX transformation."""

    def __init__(
        self, objective: Objective, start: Point, data: Rows, batching: Batching, memory: int | None
    ):
        self.objective, self.point, self.data = objective, start, data
        self.batching, self.memory = batching, memory
        self.key = KEY if objective.wants_key else None
        self.sizes = [batching.size or data.count, *([batching.tail] if batching.tail else [])]
        self.gradient = self._trace_gradient(self.sizes)
        # A state typed as 0 that becomes 0.5 must be carried as a float from the start.
        while (dtypes := [x.dtype for x in self.gradient.outputs[1]]) != self.state_dtypes:
            state = [leaf.astype(new) for leaf, new in zip(start.state, dtypes, strict=True)]
            self.point = start._replace(state=state)
            self.gradient = self._trace_gradient(self.sizes)

    @property
    def state_dtypes(self) -> list[Any]:
        return [leaf.dtype for leaf in self.point.state]

    def streams(self, rows: Rows) -> bool:
        return self.memory is not None and rows.nbytes > self.memory // 2

    def _trace_gradient(self, sizes: list[int]) -> Traced:
        def gradient(point: Point, batch: Leaves, key: Any) -> Any:
            def loss(params: Leaves) -> Any:
                return self.objective.train(point._replace(params=params), batch, key)

            (value, state), grads = value_and_ascent(loss, point.params)
            return value, list(map(_following, point.state, state)), grads

        return trace_each(gradient, [(self.point, self.data.shapes(n), self.key) for n in sizes])

    def _gradient_blocks(self, on_data: Measure, optimizer_calls_loss: bool) -> Blocks | None:
        """For batch descent. With noise or batch statistics, blocks would be a different method."""
        if self.batching.size or self.memory is None:
            return None
        is_random = {"key", "training"} & requests(self.objective.loss, bool(self.data.count))
        is_large = cost_of(self.gradient).peak_bytes > min(GRADIENT_BYTES, self.memory // 8)
        can_split = not (self.point.state or is_random or optimizer_calls_loss)
        if on_data.blocks and can_split and (is_large or self.streams(self.data)):
            return Blocks(on_data.blocks.size, on_data.blocks.summed[:1] * 2)
        if self.streams(self.data):
            raise MemoryError(
                f"data takes {self.data.nbytes:,} bytes, over half of the budget of "
                f"{self.memory:,}, and this loss or optimizer needs all its rows at once; "
                "give a batch_size, or raise `memory`"
            )
        return None

    def program(
        self,
        factory: Factory,
        schedule: Traced | None,
        validation: Rows,
        ranking: Ranking,
        args: Mapping[str, Any],
    ) -> Program:
        objective, point, held_out = self.objective, self.point, validation.count > 0
        loss_inputs = [(self.data.shapes(size), self.key) for size in self.sizes]
        factor = schedule and schedule.outputs
        updater = trace_optimizer(factory, objective, point, factor, loss_inputs)
        measurer = Measurer(objective, point, self.key, self.batching.size, self.memory)
        on_data = measurer.measure(self.data, "data", metrics=not held_out)
        gradient, blocks = self.gradient, self._gradient_blocks(on_data, updater.calls_loss)
        if blocks:
            gradient = self._trace_gradient(block_sizes(self.data.count, blocks.size))
        patience = args["patience"] and np.asarray(min(args["patience"], 2**31 - 1), np.int32)
        return Program(
            init=updater.init,
            gradient=gradient,
            update=updater.update,
            settle=updater.settle,
            on_data=on_data,
            on_validation=measurer.measure(validation, "validation", True) if held_out else None,
            tol=None if args["tol"] is None else args["tol"].astype(objective.dtype),
            patience=patience,
            gradient_blocks=blocks,
            update_calls_loss=updater.calls_loss,
            has_keys=self.key is not None,
            watched=ranking.column - held_out if patience else 0,
            sign=ranking.sign if patience else 1,
        )


def _following(old: Any, new: Any) -> Any:
    """The new value of a state's leaf, in a type that holds the old one too."""
    if old.shape != new.shape:
        raise ValueError(
            f"state holds an array of shape {old.shape} but loss returned one of shape "
            f"{new.shape} for it; start it in the shape that it keeps"
        )
    return new.astype(jnp.result_type(old, new))
