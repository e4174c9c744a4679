"""What takes a job's tiles through its chunks: the checked kernel, with its inputs."""

import dataclasses
from concurrent.futures import Executor

import jax
import numpy as np

from jaxdescent.core.scan import Chunk, Log, advance
from jaxdescent.core.state import RUNNING, Lane, Status
from jaxdescent.core.timeline import Segments
from jaxdescent.runtime.chunks import Chunks
from jaxdescent.runtime.failures import longest_sound, sorted_out
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.plan import Plan
from jaxdescent.runtime.scoring import scoring
from jaxdescent.runtime.tiles import Tile, first_lanes, lane_shapes, padded, take
from jaxdescent.runtime.verify import verify
from jaxdescent.trace.cache import wait_for_compilers
from jaxdescent.trace.job import Job


class Kernels:
    """A loader needs another set for each size of short batch, `tail`, as that turns up."""

    def __init__(self, job: Job, plan: Plan, pool: Executor, tail: int = 0):
        job = dataclasses.replace(job, program=job.with_short_batch(tail)) if tail else job
        folds = range(1 if job.mixes_folds else job.fold_count)
        self._shared = plan.engine.share(list(map(job.shared, folds)))
        self.chunks, shared = Chunks(job, plan, tail), self._shared[0]
        self._engine = engine = plan.engine
        # Each program compiles in the background while the next is lowered.
        self._kernel = engine.compile(advance, lane_shapes(job), (shared, self.chunks.shapes()))
        self.score, evaluating = scoring(job, engine, self._shared, pool)
        self.score_start = scoring(job, plan.start_engine, self._shared, pool)[0]
        self.first_lanes = first_lanes(job, engine.width)
        if engine.name == "fused":
            verify(job, engine, shared, self.chunks, (self._kernel, evaluating))
        wait_for_compilers()

    def advance(self, state: Lane, group: int, chunk: Chunk) -> tuple[Lane, Log]:
        return self._kernel(state, (self._shared[group % len(self._shared)], chunk))

    def advance_warily(self, tile: Tile, chunk: Chunk, segments: Segments, ledger: Ledger) -> None:
        """For a program that may raise. Stopped lanes are left out, since they could too."""
        engine = self._engine
        state = tile.on_host(engine)

        def attempt(rows: np.ndarray, count: int | None = None) -> tuple[Lane, Log]:
            part = (
                dataclasses.replace(chunk, count=engine.share(np.int32(count))) if count else chunk
            )
            loaded = engine.load(take(state, padded(rows, engine.width)))
            return engine.unload(self.advance(loaded, tile.group, part))

        def enter(rows: np.ndarray, result: tuple[Lane, Log], count: int | None = None) -> None:
            ledger.write_log(
                tile.lanes[rows], np.arange(len(rows)), result[1], take(segments, slice(count))
            )
            for old, new in zip(*map(jax.tree.leaves, (state, result[0])), strict=True):
                old[rows] = new[: len(rows)]

        def fail(rows: np.ndarray, message: str) -> None:
            if count := longest_sound(lambda count: attempt(rows, count), len(segments.begin)):
                enter(rows, attempt(rows, count), count)
            if state.status[rows[0]] == RUNNING:  # else it had stopped, and only computed on
                state.status[rows] = Status.FAILED
                ledger.write_failure(tile.lanes[rows[0]], message)

        for rows, result in (
            sorted_out(attempt, np.flatnonzero(tile.live)) if tile.live.any() else ()
        ):
            fail(rows, result) if isinstance(result, str) else enter(rows, result)
        tile.live &= state.status == RUNNING
        tile.state = engine.load(take(state, padded(np.arange(len(tile.lanes)), engine.width)))
