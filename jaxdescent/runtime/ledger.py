"""The host's record of every lane of a job, filled in as the job runs."""

import copy
from functools import cached_property
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jaxdescent.core.ending import Stopped
from jaxdescent.core.scan import Log
from jaxdescent.core.state import RUNNING, Lane, Leaves, Point, Status
from jaxdescent.runtime.failures import ERROR_BYTES, as_bytes
from jaxdescent.runtime.identity import describe, start_digests
from jaxdescent.runtime.progress import Paused, Progress, together
from jaxdescent.runtime.sizes import lane_bytes, start_bytes
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job, Outcome


def refuse_if_too_large(job: Job, lanes: int, keep: str, limit: int) -> None:
    """Raise, before anything is allocated, if the results would not fit in `limit` bytes."""
    timeline, (scores, evaluated) = job.timeline, job.score_counts
    slots = len(timeline.history_steps)
    history = job.score_dtype.itemsize * (
        slots * (1 + len(job.aux)) + len(timeline.evaluation_steps) * evaluated
    )
    remedies = {
        "pass keep='best'": start_bytes(job) * (keep != "best")
        + lane_bytes(job) * (keep == "state" and lanes > 1),
        "turn off record_params": start_bytes(job) * (slots + 1) * job.record_params,
        "lower history_length": history,
        "sweep fewer settings at a time": 64 + 16 * scores + ERROR_BYTES * job.calls_back,
    }
    needed = lanes * sum(remedies.values())
    if needed > limit:
        size, budget = (tqdm.format_sizeof(n, "B") for n in (needed, limit))
        raise MemoryError(
            f"the results of {lanes:,} runs would take {size}, but the budget is {budget}; "
            f"{max(remedies, key=remedies.__getitem__)}, or raise `memory`"
        )


def results_of(lane: Lane) -> Lane:
    """Without its large parts that no result holds."""
    return lane._replace(now=None if lane.best is None else lane.now, opt_state=[])  # type: ignore[arg-type]


class Ledger:
    """With keep="best", params are held only for the best setting so far and the current wave."""

    def __init__(self, job: Job, config: Config, key: str):
        self.job, self.config, self._key = job, config, key
        self.keep_all = keep_all = config.keep != "best"
        self.keeps_state = config.keep == "state"
        self.wave = np.zeros(0, int)  # the lanes that are under way
        self._paused: list[Paused] = []
        self._last: Point | None = None  # with patience: where the lanes of the wave stand
        lanes, timeline, dtype = job.lanes, job.timeline, job.score_dtype
        scores, evaluated = job.score_counts
        slots = len(timeline.history_steps)
        everyone = np.arange(lanes)
        self.seconds = 0.0  # spent on steps
        self.engine, self.engine_reason = "", ""
        self.interruption: KeyboardInterrupt | None = None
        self.done = np.zeros(lanes, bool)
        self.outcome = Outcome(
            status=np.full(lanes, RUNNING, np.int32),
            steps=np.zeros(lanes, np.int32),
            scores=np.full((lanes, scores), np.nan, dtype),
            start_scores=np.full((lanes, scores), np.nan, dtype),
            losses=np.zeros((lanes, slots), dtype),
            evaluations=np.full((lanes, len(timeline.evaluation_steps), evaluated), np.nan, dtype),
            aux=np.zeros((lanes, slots, len(job.aux)), dtype),
            best_steps=np.zeros(lanes, np.int32),
            errors=np.zeros((lanes, ERROR_BYTES * job.calls_back), np.uint8),
            path=[
                np.repeat(start[:, None], slots + 1, axis=1)
                for start in (job.feasible_start_of(everyone).params if job.record_params else [])
            ],
            kept=job.start_of(everyone if keep_all else everyone[:0])[:2],
            kept_lanes=everyone if keep_all else everyone[:0],
        )
        if job.dropped is not None:
            self.done = np.repeat(job.dropped, len(job.seeds))
            self.outcome.status[self.done] = Status.PRUNED

    @cached_property
    def call(self) -> dict[str, Any]:
        return describe(self.job, self.config, self._key)

    @cached_property
    def _starts(self) -> np.ndarray:
        return start_digests(self.job)

    def copy(self, *running: Paused) -> "Ledger":
        """As it stands, for a result that later steps must not change."""
        other = copy.copy(self)
        other.call, other._starts = self.call, self._starts  # worked out once for all the copies
        other.outcome, other.done = jax.tree.map(np.copy, (self.outcome, self.done))
        other._paused = [*self._paused, *running]
        return other

    def pause(self, paused: Paused) -> None:
        self._paused.append(paused)

    def unpause(self, lanes: np.ndarray) -> Paused:
        """Hand over those of these lanes that are paused."""
        marked = [(part, np.isin(part.lanes, lanes)) for part in self._paused]
        self._paused = [part.where(~own) if own.any() else part for part, own in marked]
        return together([part.where(own) for part, own in marked])

    def is_paused(self, lanes: np.ndarray) -> np.ndarray:
        return np.isin(lanes, np.concatenate([lanes[:0], *(part.lanes for part in self._paused)]))

    def progress(self, *running: Paused) -> Progress:
        job, call = self.job, self.call | {"seconds": self.seconds, "keeps_state": self.keeps_state}
        used, rows = job.loader.record() if job.loader else ((), None)
        paused = together([*self._paused, *running])
        return Progress(
            call | {"used": list(used)},
            job.hyper,
            job.seeds,
            self._starts,
            self.done,
            self.wave,
            paused,
            self.outcome,
            job.opt_state,
            rows,
        )

    def lasting_progress(self, **about: str) -> Progress:
        """Once the tiles are gone: a lane whose state was not kept must start again."""
        progress = self.progress()
        return progress._replace(wave=self.wave[:0], call=progress.call | about)

    def _rows(self, lanes: np.ndarray) -> np.ndarray:
        return lanes if self.keep_all else np.searchsorted(self.outcome.kept_lanes, lanes)

    def kept(self, lanes: np.ndarray) -> tuple[Leaves, Leaves]:
        rows = self._rows(lanes)
        return jax.tree.map(lambda leaf: leaf[rows], self.outcome.kept)

    def _hold(self, lanes: np.ndarray) -> None:
        """Hold params for just these lanes. Those not held before are at their start."""
        stay = np.intersect1d(lanes, self.outcome.kept_lanes)
        kept, rows = self.job.start_of(lanes)[:2], np.searchsorted(lanes, stay)
        for new, old in zip(*map(jax.tree.leaves, (kept, self.kept(stay))), strict=True):
            new[rows] = old
        self.outcome = self.outcome._replace(kept=kept, kept_lanes=lanes)

    def open_wave(self, lanes: np.ndarray) -> None:
        self.outcome.status[lanes], self.wave = RUNNING, lanes
        if not self.keep_all:
            self._hold(np.union1d(self.outcome.kept_lanes, lanes))

    def stopped(self, lanes: np.ndarray) -> Stopped:
        start, outcome = self.job.feasible_start_of(lanes), self.outcome
        end, origin = Point(*self.kept(lanes), start.hyper), self.job.origin_of(lanes)
        is_run = len(lanes) and (np.diff(lanes) == 1).all()  # then the history need not be copied
        losses = outcome.losses[slice(lanes[0], lanes[-1] + 1) if is_run else lanes]
        scores = outcome.start_scores[lanes]
        last = self._last and take(self._last, np.searchsorted(self.wave, lanes))
        status, steps = outcome.status[lanes], outcome.steps[lanes]
        return Stopped(start, end, scores, losses, status, steps, origin, last)

    def close_wave(self, status: np.ndarray, scores: np.ndarray, start_scores: np.ndarray) -> None:
        lanes, outcome = self.wave, self.outcome
        outcome.status[lanes], outcome.scores[lanes] = status, scores
        outcome.start_scores[lanes] = start_scores
        self.done[lanes], self.wave, self._last = True, lanes[:0], None
        if not self.keep_all:
            held = self.outcome.kept_lanes.reshape(-1, len(self.job.seeds))
            merit = self.job.ranking.of(self.outcome.scores[held], self.outcome.status[held])
            self._hold(held[np.argmin(merit.mean(axis=1))])

    def write_log(self, lanes: np.ndarray, rows: np.ndarray, log: Log, segments: Any) -> None:
        """Enter `rows` of a tile's log, which are these `lanes`, for a chunk of `segments`."""
        first, last = segments.slot[[0, -1]]
        count = last + 1 - first
        totals = self.outcome.losses, *np.moveaxis(self.outcome.aux, -1, 0)
        for total, sums in zip(totals, log.sums, strict=True):
            with np.errstate(all="ignore"):
                total[lanes, first : last + 1] += sums[rows, :count]
        for path, params in zip(self.outcome.path, log.params, strict=True):
            path[lanes, first + 1 : last + 2] = params[rows, :count]
        evaluated = segments.evaluation_slot[segments.evaluation == 1]
        for column, scores in enumerate(log.scores):
            entries = scores[rows[:, None], evaluated - segments.evaluation_slot[0]]
            self.outcome.evaluations[lanes[:, None], evaluated, column] = entries

    def write_failure(self, lane: int, message: str) -> None:
        self.outcome.status[lane], self.outcome.errors[lane] = Status.FAILED, as_bytes(message)

    def write_result(self, lanes: np.ndarray, state: Lane) -> None:
        """It reads only what `results_of` has left of the state."""
        outcome, kept = self.outcome, state.kept
        outcome.status[lanes], outcome.steps[lanes] = state.status, state.steps
        outcome.best_steps[lanes] = self.job.timeline.best_step(
            np, state.status, state.steps, state.waits
        )
        rows = self._rows(lanes)
        for stored, new in zip(*map(jax.tree.leaves, (self.outcome.kept, kept)), strict=True):
            stored[rows] = new
        if self.job.program.patience is not None:
            self._last = self._last or jax.tree.map(np.array, self.job.start_of(self.wave))
            for stored, new in zip(*map(jax.tree.leaves, (self._last, state.now)), strict=True):
                stored[np.searchsorted(self.wave, lanes)] = new
