"""Takes one wave, the lanes that are in memory together, from its first step to its last."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxdescent.core.ending import finish
from jaxdescent.core.scan import Chunk, advance
from jaxdescent.core.state import RUNNING, Lane, Origin, Point, Status
from jaxdescent.core.timeline import Segments, ceil_div
from jaxdescent.runtime.chunks import Chunks
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.plan import Plan
from jaxdescent.runtime.progress import NONE_PAUSED, Paused
from jaxdescent.runtime.pruning import hopeless, worse_half
from jaxdescent.runtime.scoring import scoring
from jaxdescent.runtime.tiles import (
    Tile,
    concatenate,
    cut,
    first_lanes,
    lane_shapes,
    pack,
    padded,
    take,
)
from jaxdescent.runtime.verify import preparing_its_trial, verify
from jaxdescent.runtime.workers import ctrl_c_deferred, together
from jaxdescent.trace.cache import wait_for_compilers
from jaxdescent.trace.job import Job


def _among(wanted: np.ndarray, function: Any, lanes: Any, otherwise: np.ndarray) -> np.ndarray:
    results = otherwise.copy()
    if wanted.any():
        results[wanted] = function(lanes if wanted.all() else take(lanes, wanted))
    return results


class Waves:
    def __init__(self, job: Job, plan: Plan, ledger: Ledger, pool: Executor):
        self.job, self.plan, self.ledger, self.pool = job, plan, ledger, pool
        folds = range(1 if job.mixes_folds else job.fold_count)
        self.shared, self.chunks = (
            plan.engine.share(list(map(job.shared, folds))),
            Chunks(job, plan),
        )
        shared = self.shared[0]
        self.engine = preparing_its_trial(job, plan.engine, shared, self.chunks)
        # Each program compiles in the background while the next is lowered.
        self.kernel = self.engine.compile(advance, lane_shapes(job), (shared, self.chunks.shapes()))
        self._score, evaluating = scoring(job, self.engine, self.shared, pool)
        self.score_start = scoring(job, plan.start_engine, self.shared, pool)[0]
        self._first_lanes = first_lanes(job, self.engine.width)

        if self.engine.name == "fused":
            verify(job, self.engine, shared, self.chunks, (self.kernel, evaluating))
        wait_for_compilers()
        self.step = 0  # that all the tiles have reached
        self.tiles: list[Tile] = []
        self.is_whole = True  # False while lanes are being moved, when nothing may be saved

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
            state = self._first_lanes(filled, self.ledger.outcome.start_scores[filled])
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

    def _read_log(self, tile: Tile) -> None:
        if tile.unread is not None:
            (log, segments), tile.unread = tile.unread, None
            log, rows = self.engine.unload(log), np.flatnonzero(tile.live)
            with np.errstate(all="ignore"):
                self.ledger.write_log(tile.lanes[rows], rows, log, segments)
            tile.live &= log.status[: len(tile.lanes), 0] == RUNNING

    def _write_results(self, tile: Tile) -> None:
        self._read_log(tile)
        results = tile.on_host(self.engine, lambda lane: (lane.status, lane.steps, lane.kept))
        self.ledger.write_result(tile.lanes, *results)

    def write_results(self) -> None:
        for tile in self.tiles:
            self._write_results(tile)

    def _drain(self, tiles: list[Tile]) -> tuple[np.ndarray, Lane]:
        for tile in tiles:
            self._write_results(tile)
        lanes = np.concatenate([tile.lanes[tile.live] for tile in tiles])
        return lanes, concatenate([take(tile.on_host(self.engine), tile.live) for tile in tiles])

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

    def _scores_at(self, lanes: tuple[Point, Origin]) -> np.ndarray:
        return self._score(lanes[1], lambda places: take(lanes[0], places))

    def _prune(self) -> None:
        """Of the settings that still have a running lane."""
        if self.job.dropped is not None:
            return
        self.write_results()
        job, outcome = self.job, self.ledger.outcome
        lanes = self.ledger.wave.reshape(-1, len(job.seeds))
        lanes = lanes[(outcome.status[lanes] == RUNNING).any(axis=1)]
        if not len(lanes):
            return
        stopped = self.ledger.stopped(lanes.ravel())
        now = self._scores_at((stopped.end, stopped.origin)).reshape(
            *lanes.shape, outcome.scores.shape[1]
        )
        merit = job.ranking.of(now, outcome.status[lanes]).mean(axis=1)
        if self.ledger.config.stops_hopeless:
            start = job.ranking.sign * outcome.start_scores[lanes, job.ranking.column].mean(axis=1)
            hyper = take(job.hyper, lanes[:, 0] // len(job.seeds))
            losers = lanes[hopeless(hyper, merit, start, self.step / job.timeline.steps)]
        else:
            losers = lanes[worse_half(merit)]
        losers = losers[outcome.status[losers] == RUNNING]
        for tile in self.tiles:
            tile.live &= ~np.isin(tile.lanes, losers)
        self._repack(always=True)
        outcome.status[losers] = Status.PRUNED

    def _prepare(self, span: tuple[int, int]) -> tuple[Segments, dict[int, Future[Chunk]]]:
        segments, groups = self.job.timeline.segments(*span), {tile.group for tile in self.tiles}
        return segments, {g: self.pool.submit(self.chunks.build, g, segments) for g in groups}

    def _advance(self, tile: Tile, chunk: Future[Chunk], segments: Segments) -> None:
        shared = self.shared[tile.group % len(self.shared)]
        tile.state, log = self.kernel(tile.state, (shared, chunk.result()))
        self._read_log(tile)  # the chunk before, so that an accelerator always has one queued
        tile.unread = log, segments
        tile.step = int(segments.begin[-1] + segments.full[-1] + segments.tail[-1])
        if not self.plan.on_accelerator:
            self._read_log(tile)

    def _run_chunk(self, stop: int, ready: Any, following: tuple[int, int] | None) -> Any:
        """Take every tile to `stop`, and meanwhile prepare the span that follows."""
        (segments, chunks), began = ready, time.perf_counter()

        def advance_unless_pressed(tile: Tile) -> None:
            if not pressed.is_set():
                self._advance(tile, chunks[tile.group], segments)

        with self._changing() as pressed:
            with together(self.pool) as submit:
                for tile in self.tiles:
                    if tile.step < stop:
                        submit(advance_unless_pressed, tile)
                ready = following and self._prepare(following)
            if not following or stop in self.job.timeline.rungs:
                for tile in self.tiles:  # an accelerator may still be at work on them
                    self._read_log(tile)
            self.ledger.seconds += time.perf_counter() - began
            if all(tile.step >= stop for tile in self.tiles):
                self.step = stop
                if stop in self.job.timeline.rungs:
                    self._prune()
                elif following and all(tile.step == stop for tile in self.tiles):
                    self._repack()
        return ready

    def run(self, after_chunk: Callable[[], None]) -> None:
        spans = self.chunks.spans(self.step, {tile.step for tile in self.tiles})
        span = next(spans, None)
        ready = span and self._prepare(span)
        while span and self.tiles:
            stop, span = span[1], next(spans, None)
            ready = self._run_chunk(stop, ready, span)
            after_chunk()
        with self._changing():
            self.put_down()

    def finish(self) -> None:
        stopped = self.ledger.stopped(self.ledger.wave)
        with np.errstate(all="ignore"):
            ended = finish(np, _among, self._scores_at, stopped, *self.job.ending)
        with self._changing():
            self.ledger.close_wave(*ended)
