"""Takes one wave, the lanes that are in memory together, from its first step to its last."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdescent.core.errors import Halted, UnsupportedError
from jaxdescent.core.scan import Chunk
from jaxdescent.core.state import RUNNING, Lane, Leaves, Status
from jaxdescent.core.timeline import Segments, ceil_div
from jaxdescent.runtime.feed import Feed
from jaxdescent.runtime.judging import ended, to_prune
from jaxdescent.runtime.latest import latest_scores
from jaxdescent.runtime.ledger import Ledger, results_of
from jaxdescent.runtime.plan import Plan
from jaxdescent.runtime.progress import NONE_PAUSED, Paused
from jaxdescent.runtime.stepping import Kernels
from jaxdescent.runtime.tiles import Tile, concatenate, cut, lane_shapes, pack, padded, take
from jaxdescent.runtime.workers import ctrl_c_deferred, together
from jaxdescent.trace.job import Job


class Ready(NamedTuple):
    """A stretch of steps that is prepared, or soon will be."""

    stop: int
    segments: Segments
    chunks: dict[int, Future[Chunk]]  # for each group of tiles
    kernels: Kernels


class Waves:
    def __init__(self, job: Job, plan: Plan, ledger: Ledger, pool: Executor):
        self.job, self.plan, self.ledger, self.pool = job, plan, ledger, pool
        left = job.timeline.steps - int(ledger.outcome.steps.max())
        with self._reading():
            self._tail = job.loader.short_size(left) if job.loader else 0
        self._by_tail = dict[int, Kernels]()
        self.engine, self.kernels = plan.engine, self._taking(self._tail)
        self._sample: list[Leaves] = []
        self.step = 0  # that all the tiles have reached
        self.tiles: list[Tile] = []
        self.is_whole = True  # False while lanes are being moved, when nothing may be saved

    def _reading(self) -> AbstractContextManager[Any]:
        """Ctrl-C inside an iterator would end it, or lose a batch."""
        loader = self.job.loader
        return ctrl_c_deferred() if loader and loader.is_one_shot else nullcontext()

    @contextmanager
    def _changing(self) -> Iterator[threading.Event]:
        """A change that Ctrl-C does not cut short."""
        with ctrl_c_deferred() as pressed:
            self.is_whole = False
            yield pressed
            self.is_whole = True

    def begin(self, lanes: np.ndarray) -> None:
        def new_tile(part: tuple[int, np.ndarray]) -> Tile:
            own = fresh[part[1]]
            filled = padded(own, self.engine.width)
            state = self.kernels.first_lanes(filled, self.ledger.outcome.start_scores[filled])
            return Tile(part[0], own, self.engine.load(state), np.ones(len(own), bool), 0)

        # In a wave that was under way, a lane that is not paused has stopped.
        fresh = lanes[:0] if len(self.ledger.wave) else lanes[~self.ledger.is_paused(lanes)]
        parts = cut(self.job.group_of(fresh), self.engine.width)
        tiles = list(self.pool.map(new_tile, parts))
        with self._changing():
            if not len(self.ledger.wave):
                self.ledger.open_wave(lanes)
            self.tiles = tiles + self._tiles_of(self.ledger.unpause(lanes))
            self.step = min((tile.step for tile in self.tiles), default=0)

    def _tiles_of(self, paused: Paused) -> list[Tile]:
        tiles, tree = [], jax.tree.structure(lane_shapes(self.job))
        for step in np.unique(paused.steps).tolist():
            lanes, _, leaves = paused.where(paused.steps == step)
            state = tree.unflatten([*leaves, *jax.tree.leaves(self.job.origin_of(lanes))])
            tiles += pack(self.job, self.engine, lanes, state, step)
        return tiles

    def running(self) -> Paused:
        """The lanes in the tiles that have not stopped. The ledger has all the rest."""
        if not self.tiles:
            return NONE_PAUSED
        lanes, state = self._drain(self.tiles)
        steps = np.concatenate([np.full(tile.live.sum(), tile.step) for tile in self.tiles])
        return Paused(lanes, steps, jax.tree.leaves(state[:-1]))

    def put_down(self) -> None:
        """Enter the tiles in the ledger, and let them go."""
        if self.ledger.keeps_state:
            self.ledger.pause(self.running())
        else:
            self.write_results()
        self.tiles = []

    @property
    def is_due_to_report(self) -> bool:
        """The end of a wave is reported once it is finished."""
        period, is_live = (
            self.job.timeline.report_every,
            any(tile.live.any() for tile in self.tiles),
        )
        return is_live and self.step % period == 0 and self.step < self.job.timeline.steps

    def so_far(self) -> Ledger:
        """A copy, in which the runs under way have their latest scores."""
        if self.ledger.keeps_state:
            ledger = self.ledger.copy(self.running())
        else:
            self.write_results()
            ledger = self.ledger.copy()
        ledger.outcome.scores[ledger.wave] = latest_scores(self.job, ledger.outcome, ledger.wave)
        return ledger

    def _read_log(self, tile: Tile) -> None:
        if tile.unread is not None:
            (log, segments), tile.unread = tile.unread, None
            log, rows = self.engine.unload(log), np.flatnonzero(tile.live)
            self.ledger.write_log(tile.lanes[rows], rows, log, segments)
            tile.live &= log.status[: len(tile.lanes), 0] == RUNNING

    def _write_results(self, tile: Tile, part: Callable[[Lane], Lane] = results_of) -> Lane:
        self._read_log(tile)
        self.ledger.write_result(tile.lanes, state := tile.on_host(self.engine, part))
        return state

    def write_results(self) -> None:
        for tile in self.tiles:
            self._write_results(tile)

    def _drain(self, tiles: list[Tile]) -> tuple[np.ndarray, Lane]:
        states = [take(self._write_results(tile, lambda lane: lane), tile.live) for tile in tiles]
        return np.concatenate([tile.lanes[tile.live] for tile in tiles]), concatenate(states)

    def _repack(self, always: bool = False) -> None:
        """Drop stopped lanes wherever that saves a tile, or `always`."""
        groups: dict[int, list[Tile]] = {}
        for tile in self.tiles:
            groups.setdefault(tile.group, []).append(tile)
        tiles = []
        for group in groups.values():
            full = [tile for tile in group if tile.live.sum() == self.engine.width]
            loose = [tile for tile in group if tile.live.sum() < self.engine.width]
            needed = ceil_div(sum(int(tile.live.sum()) for tile in loose), self.engine.width)
            if loose and (always or needed < len(loose)):
                loose = pack(self.job, self.engine, *self._drain(loose), self.step)
            tiles += full + loose
        self.tiles = tiles

    def _prune(self) -> None:
        if self.job.dropped is not None:
            return
        self.write_results()
        losers = to_prune(self.ledger, self.kernels.score, self.step)
        for tile in self.tiles:
            tile.live &= ~np.isin(tile.lanes, losers)
        self._repack(always=True)
        self.ledger.outcome.status[losers] = Status.PRUNED

    def _taking(self, tail: int) -> Kernels:
        if tail not in self._by_tail:
            try:
                self._by_tail[tail] = Kernels(self.job, self.plan, self.pool, tail)
            except Exception as error:  # the loss may take one size of batch only
                if not tail or isinstance(error, UnsupportedError):
                    raise
                error.add_note(f"This was on a short batch of data, with {tail} rows.")
                raise Halted(error) from None
        return self._by_tail[tail]

    def _prepare(self, start: int, pauses: set[int], feed: Feed | None) -> Ready | Halted | None:
        """A loader's fault is returned, since the steps before it must be taken first."""
        if start == self.job.timeline.steps:
            return None
        stop, kernels, window = self.kernels.chunks.stop_after(start, pauses), self.kernels, None
        if feed is None:
            segments = self.job.timeline.segments(start, stop)
        else:
            try:
                leaves, stop, short, tail = feed.take(start, stop)
                kernels, window = self._taking(tail), self.engine.share(leaves)
            except Halted as halt:
                return halt
            segments = self.job.timeline.segments(start, stop, short)
            segments.snapshot[-1] = 1  # the loader may end here
        groups = {tile.group for tile in self.tiles}
        chunks = {g: self.pool.submit(kernels.chunks.build, g, segments, window) for g in groups}
        return Ready(stop, segments, chunks, kernels)

    def _advance(self, tile: Tile, ready: Ready) -> None:
        chunk = ready.chunks[tile.group].result()
        if self.job.calls_back:
            ready.kernels.advance_warily(tile, chunk, ready.segments, self.ledger)
        else:
            tile.state, log = ready.kernels.advance(tile.state, tile.group, chunk)
            self._read_log(tile)  # the chunk before, so that an accelerator always has one queued
            tile.unread = log, ready.segments
        tile.step = ready.stop
        if not self.plan.on_accelerator:
            self._read_log(tile)

    def _batches_had(self) -> int:
        if any(tile.live.any() for tile in self.tiles):
            return self.step
        self.write_results()
        return int(self.ledger.outcome.steps[self.ledger.wave].max())

    def _run_chunk(self, ready: Ready, prepare: Callable[[int], Any]) -> Ready | Halted | None:
        """Take every tile to its stop, and meanwhile prepare what follows."""
        stop, timeline, began = ready.stop, self.job.timeline, time.perf_counter()

        def advance_unless_pressed(tile: Tile) -> None:
            if self.job.loader or not pressed.is_set():  # its batches may not come again
                self._advance(tile, ready)

        with self._changing() as pressed:
            with together(self.pool) as submit:
                for tile in self.tiles:
                    if tile.step < stop:
                        submit(advance_unless_pressed, tile)
                following = prepare(stop)
            if not following or stop in timeline.rungs or timeline.report_every:
                for tile in self.tiles:  # an accelerator may still be at work on them
                    self._read_log(tile)
            self.ledger.seconds += time.perf_counter() - began
            if all(tile.step >= stop for tile in self.tiles):
                self.step = stop
                if self.job.loader:
                    self.job.loader.trained_to(self._batches_had())
                if stop in timeline.rungs:
                    self._prune()
                elif following and all(tile.step == stop for tile in self.tiles):
                    self._repack()
        return following

    def run(self, after_chunk: Callable[[], None]) -> None:
        job, pauses = self.job, {tile.step for tile in self.tiles}
        feed = Feed(job, self.plan.capacity, pauses, self._tail) if job.loader else None
        self._sample = feed.sample if feed else []
        with self._reading():
            ready = self._prepare(self.step, pauses, feed) if self.tiles else None
        while ready and self.tiles:
            if isinstance(ready, Halted):
                raise ready
            ready = self._run_chunk(ready, lambda start: self._prepare(start, pauses, feed))
            after_chunk()
        with self._changing():
            self.put_down()
        if feed:
            with self._changing():  # so that runs which the data has spoilt are not saved
                feed.blame_its_gap(self.ledger.outcome.losses[self.ledger.wave])

    def finish(self) -> None:
        results = ended(self.ledger, self.kernels.score, self.ledger.wave, self._sample)
        with self._changing():
            self.ledger.close_wave(*results)

    def score_unfinished(self) -> None:
        """Once they are put down. They stay as they are, so that they can be resumed."""
        outcome, lanes = self.ledger.outcome, self.ledger.wave
        if len(lanes := lanes[(outcome.steps[lanes] > 0) | (outcome.status[lanes] != RUNNING)]):
            outcome.scores[lanes] = ended(self.ledger, self.kernels.score, lanes, [])[1]
