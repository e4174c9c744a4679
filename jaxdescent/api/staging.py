"""Traces the caller's loss, metrics and optimizer into a lane's `Program`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdescent.api.optimizers import Factory, trace_optimizer
from jaxdescent.driver.footprint import EVALUATION_BYTES, GRADIENT_BYTES, choose_blocks, streams
from jaxdescent.lane.blocks import Blocks, block_sizes
from jaxdescent.lane.cost import cost_of
from jaxdescent.lane.job import Ranking
from jaxdescent.lane.objective import Objective
from jaxdescent.lane.program import Measure, Program, loss_gradient
from jaxdescent.lane.rows import Rows
from jaxdescent.lane.state import Point
from jaxdescent.lane.timeline import Batching
from jaxdescent.lane.traced import Traced, trace, trace_each

_BY_BATCHES = "pass eval_batch_size= for a mean over batches of that size, or raise `memory`"


class Stage:
    """`memory` is the budget in bytes, or None under a JAX transformation."""

    def __init__(
        self, objective: Objective, start: Point, data: Rows, batching: Batching, memory: int | None
    ):
        self.objective, self.point, self.data = objective, start, data
        self.batching, self.memory, self.key = batching, memory, objective.key_shape
        self.sizes = [batching.size or data.count, *([batching.tail] if batching.tail else [])]
        self.gradient = self._traced(objective.gradient, data, self.sizes)
        # A state typed as 0 that becomes 0.5 must be carried as a float from the start.
        while (dtypes := [x.dtype for x in self.gradient.outputs[1]]) != self.state_dtypes:
            state = [leaf.astype(new) for leaf, new in zip(start.state, dtypes, strict=True)]
            self.point = start._replace(state=state)
            self.gradient = self._traced(objective.gradient, data, self.sizes)

    @property
    def state_dtypes(self) -> list[Any]:
        return [leaf.dtype for leaf in self.point.state]

    def _traced(self, function: Any, rows: Rows, sizes: list[int]) -> Traced:
        return trace_each(function, [(self.point, rows.shapes(size), self.key) for size in sizes])

    def _blocks(
        self, function: Traced, rows: Rows, limits: tuple[int, int], what: str, fix: str
    ) -> Blocks | None:
        def refusal(need: str) -> str:
            return f"{what} cannot be taken a few rows at a time, and all at once {need}; {fix}"

        return choose_blocks(function, self.point, rows, self.key, self.memory, limits, refusal)

    def _measure(self, rows: Rows, name: str, metrics: bool, batch_size: int | None) -> Measure:
        function = functools.partial(self.objective.measure, metrics=metrics)
        if batch_size and batch_size < rows.count:
            traced = self._traced(function, rows, block_sizes(rows.count, batch_size))
            return Measure(traced, Blocks(batch_size, averaged=True))
        traced = self._traced(function, rows, [rows.count])
        what = f"the loss{' and metrics' * bool(metrics and self.objective.metrics)} on {name}"
        return Measure(traced, self._blocks(traced, rows, EVALUATION_BYTES, what, _BY_BATCHES))

    def _gradient_blocks(self, optimizer_calls_loss: bool) -> Blocks | None:
        """For batch descent."""
        if self.batching.size or self.memory is None:
            return None
        fix = "give a batch_size (and if need be an eval_batch_size), or raise `memory`"
        if not optimizer_calls_loss:
            return self._blocks(
                self.gradient, self.data, GRADIENT_BYTES, "the gradient on data", fix
            )
        needed = cost_of(self.gradient).peak_bytes + self.data.nbytes
        if self.data.count and (streams(self.data, self.memory) or needed > self.memory):
            raise MemoryError(
                f"this optimizer calls the loss on all of data at once, which would need "
                f"{needed:,} bytes, too much for the budget of {self.memory:,}; {fix}"
            )
        return None

    def _tol_blocks(self, on_data: Measure) -> Blocks | None:
        if self.memory is None or (on_data.blocks and on_data.blocks.averaged):
            return on_data.blocks
        shapes = self.data.shapes(self.data.count)
        traced = trace(
            functools.partial(loss_gradient, on_data.traced), self.point, shapes, self.key
        )
        return self._blocks(
            traced, self.data, EVALUATION_BYTES, "the gradient for tol", _BY_BATCHES
        )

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
        factor, size, tol = schedule and schedule.outputs, args["eval_batch_size"], args["tol"]
        updater = trace_optimizer(factory, objective, point, factor, loss_inputs)
        gradient_blocks = self._gradient_blocks(updater.calls_loss)
        on_data = self._measure(self.data, "data", not held_out, size)
        patience = args["patience"] and np.asarray(min(args["patience"], 2**31 - 1), np.int32)
        return Program(
            init=updater.init,
            gradient=self.gradient,
            update=updater.update,
            settle=updater.settle,
            on_data=on_data,
            on_validation=self._measure(validation, "validation", True, size) if held_out else None,
            tol=None if tol is None else tol.astype(objective.dtype),
            patience=patience,
            gradient_blocks=gradient_blocks,
            tol_blocks=None if tol is None else self._tol_blocks(on_data),
            update_calls_loss=updater.calls_loss,
            has_keys=self.key is not None,
            watched=ranking.column - held_out if patience else 0,
            sign=ranking.sign if patience else 1,
        )
