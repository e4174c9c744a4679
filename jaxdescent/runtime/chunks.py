"""Prepares what a tile needs for each chunk of steps: its segments, and the clock's ticks."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxdescent.core.clock import Clock, Ticks
from jaxdescent.core.rows import narrow
from jaxdescent.core.scan import Chunk, ChunkShape
from jaxdescent.core.state import Leaves
from jaxdescent.core.timeline import Segments
from jaxdescent.core.traced import shape_of
from jaxdescent.runtime.feed import blank_window
from jaxdescent.runtime.plan import Plan
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Chunks:
    def __init__(self, job: Job, plan: Plan, tail: int = 0):
        """`tail` is the size of a loader's short batches."""
        self.job, self.plan = job, plan
        timeline, capacity = job.timeline, plan.capacity

        def slots(stride: int, total: int) -> int:
            if job.record_params:
                return min(total, plan.chunk_steps // stride + 2)
            # Rounded up, so that budgets share a program, unless that makes a wide tile's log big.
            least = min(1024, 2**14 // plan.engine.width)
            return _power_of_two(min(capacity, max(least, min(total, capacity // stride + 2))))

        evaluations = len(timeline.evaluation_steps)
        self.form = ChunkShape(
            tail=tail or timeline.batching.tail,
            checks=bool(timeline.check_every),
            slots=slots(timeline.stride, len(timeline.history_steps)),
            evaluation_slots=slots(timeline.evaluation_stride, evaluations) if evaluations else 0,
            record_params=job.record_params,
            own_clock=job.clock.seeded_part if job.mixes_seeds else None,
            prefetch=plan.prefetches,
        )
        segments = capacity if tail else timeline.most_segments(capacity)
        self._rows = _power_of_two(max(min(capacity, 2048), segments))
        self._clock = clock = job.clock.common_part if job.mixes_seeds else job.clock
        self._ticks = None
        if clock.batching.size or clock.schedule or clock.has_keys:
            self._ticks = compiled(Clock.ticks, clock, np.uint32(0), np.int32(0), length=capacity)

    def stop_after(self, start: int, pauses: Iterable[int] = ()) -> int:
        """Where the chunk that begins at `start` ends. Some end at `pauses`."""
        timeline, length = self.job.timeline, self.plan.chunk_steps
        # A loader's chunk may have been cut short, which must not move the later ones.
        ends = [start + length - start % length * bool(self.job.loader)]
        if period := timeline.report_every:
            ends.append(start + period - start % period)
        return min(end for end in (*ends, *pauses, *timeline.rungs, timeline.steps) if end > start)

    def _table(self, segments: Segments) -> tuple[Any, Segments]:
        relative = segments._replace(
            slot=segments.slot - segments.slot[0],
            evaluation_slot=segments.evaluation_slot - segments.evaluation_slot[0],
        )
        table = np.zeros((len(segments), self._rows), np.int32)
        table[:, : len(segments.begin)] = relative
        return np.asarray(len(segments.begin), np.int32), Segments(*table)

    def shapes(self) -> Chunk:
        """The shapes of every chunk, without waiting for the clock to compile."""
        clock, steps = self._clock, self.plan.capacity
        size, array = (
            self.job.timeline.batching.size if self.job.has_windows else clock.batching.size,
            jax.ShapeDtypeStruct,
        )
        ticks = Ticks(
            array((), np.int32),
            array((steps, size), np.int32) if size else None,
            array((steps,), clock.schedule.outputs.dtype) if clock.schedule else None,
            array((steps, 2), np.uint32) if clock.has_keys else None,
        )
        window = self.job.data.shapes(steps * size) if size and self.job.has_windows else None
        table = self._table(self.job.timeline.segments(0, 1))
        return shape_of(Chunk(*table, ticks, window, self.form))

    @cached_property
    def _places(self) -> np.ndarray:
        """Of each step's rows in a window."""
        shape = self.plan.capacity, self.job.timeline.batching.size or 0
        return self.plan.engine.share(np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape))

    def _window(self, group: int, ticks: Ticks) -> Leaves:
        job = self.job
        if job.loader is None:
            return job.rows_of(group % job.fold_count)[0].read(np.asarray(ticks.rows).reshape(-1))
        window = blank_window(job, self.plan.capacity)  # for a trial, which takes one step
        for leaf, first in zip(window, job.data.leaves, strict=True):
            leaf[: len(first)] = first
        return list(map(narrow, window, job.data.names))

    def build(self, group: int, segments: Segments, window: Leaves | None = None) -> Chunk:
        seed, first = self.job.seeds[group], np.asarray(segments.begin[0])
        if self._ticks is None:
            ticks = Ticks(first, None, None, None)
        else:
            ticks = self._ticks(self._clock, seed, first)
        if self.job.has_windows:
            window, ticks = window or self._window(group, ticks), ticks._replace(rows=self._places)
        return self.plan.engine.share(Chunk(*self._table(segments), ticks, window, self.form))
