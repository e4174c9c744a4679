"""Prepares what a tile needs for each chunk of steps: its segments, and the clock's ticks."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxdescent.core.clock import Clock, Ticks
from jaxdescent.core.scan import Chunk, ChunkShape
from jaxdescent.core.timeline import Segments
from jaxdescent.core.traced import shape_of
from jaxdescent.runtime.plan import Plan
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Chunks:
    def __init__(self, job: Job, plan: Plan):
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
            tail=timeline.batching.tail,
            checks=bool(timeline.check_every),
            slots=slots(timeline.stride, len(timeline.history_steps)),
            evaluation_slots=slots(timeline.evaluation_stride, evaluations) if evaluations else 0,
            record_params=job.record_params,
            own_clock=job.clock.seeded_part if job.mixes_seeds else None,
            prefetch=plan.prefetches,
        )
        self._rows = _power_of_two(max(min(capacity, 2048), timeline.most_segments(capacity)))
        self._windowed = job.streams and timeline.batching.size is not None
        self._clock = clock = job.clock.common_part if job.mixes_seeds else job.clock
        self._ticks = None
        if clock.batching.size or clock.schedule or clock.has_keys:
            self._ticks = compiled(Clock.ticks, clock, np.uint32(0), np.int32(0), length=capacity)

    def spans(self, start: int, pauses: Iterable[int] = ()) -> Iterator[tuple[int, int]]:
        """The first step and the end of each chunk from `start` on. Some end at `pauses`."""
        timeline = self.job.timeline
        for barrier in sorted({*pauses, *timeline.rungs, timeline.steps}):
            while start < barrier:
                stop = min(start + self.plan.chunk_steps, barrier)
                yield start, stop
                start = stop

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
        size, array = clock.batching.size, jax.ShapeDtypeStruct
        ticks = Ticks(
            array((), np.int32),
            array((steps, size), np.int32) if size else None,
            array((steps,), clock.schedule.outputs.dtype) if clock.schedule else None,
            array((steps, 2), np.uint32) if clock.has_keys else None,
        )
        window = self.job.data.shapes(steps * size) if size and self._windowed else None
        table = self._table(self.job.timeline.segments(0, 1))
        return shape_of(Chunk(*table, ticks, window, self.form))

    def build(self, group: int, segments: Segments) -> Chunk:
        seed, first = self.job.seeds[group], np.asarray(segments.begin[0])
        if self._ticks is None:
            ticks = Ticks(first, None, None, None)
        else:
            ticks = self._ticks(self._clock, seed, first)
        chunk = Chunk(*self._table(segments), ticks, None, self.form)
        if self._windowed:
            rows = np.asarray(ticks.rows)
            places = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
            window = self.job.rows_of(group % self.job.fold_count)[0].read(rows.reshape(-1))
            chunk = dataclasses.replace(chunk, ticks=ticks._replace(rows=places), window=window)
        return self.plan.engine.share(chunk)
