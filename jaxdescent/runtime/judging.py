"""Scores the lanes of a wave where they stand: to end them, or to prune them."""

from functools import partial
from typing import Any

import numpy as np

from jaxdescent.core.ending import Stopped, finish
from jaxdescent.core.state import RUNNING, Leaves, Origin, Point, Status
from jaxdescent.runtime.latest import with_training_means
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.pruning import hopeless, worse_half
from jaxdescent.runtime.scoring import Score
from jaxdescent.runtime.tiles import take


def _among(wanted: np.ndarray, function: Any, lanes: Any, otherwise: np.ndarray) -> np.ndarray:
    results = otherwise.copy()
    if wanted.any():
        results[wanted] = function(lanes if wanted.all() else take(lanes, wanted))
    return results


def _scores_at(
    score: Score, lanes: tuple[Point, Origin], errors: Any = None, rows: Any = None
) -> np.ndarray:
    return score(lanes[1], lambda places: take(lanes[0], places), errors, rows)


def _as_reported(ledger: Ledger, lanes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A loader's first batch, which gave these scores, does not stand for the rest."""
    if ledger.job.loader is None:
        return scores
    with np.errstate(all="ignore"):
        means = with_training_means(ledger.job, ledger.outcome, lanes, scores)
    return np.where(np.isfinite(scores[:, :1]), means, scores)


def _gains_on(sample: list[Leaves], score: Score, lanes: Stopped) -> np.ndarray:
    before, after = (
        np.mean([_scores_at(score, (point, lanes.origin), None, rows) for rows in sample], axis=0)
        for point in (lanes.start, lanes.end)
    )
    return before - after


def ended(
    ledger: Ledger, score: Score, lanes: np.ndarray, sample: list[Leaves]
) -> tuple[Any, Any, Any]:
    """Their final status and scores, and the scores of their start. `sample` is of a loader."""
    job, stopped = ledger.job, ledger.stopped(lanes)
    with np.errstate(all="ignore"):
        status, scores, before = finish(
            np, _among, partial(_scores_at, score), stopped, *job.ending
        )
    lost = np.flatnonzero((status == Status.DIVERGED) & (stopped.status != Status.DIVERGED))
    if job.calls_back and len(lost):  # it may be their last evaluation that raised
        errors: dict[int, str] = {}
        _scores_at(score, take((stopped.end, stopped.origin), lost), errors)
        for place, message in errors.items():
            status[lost[place]] = Status.FAILED
            ledger.write_failure(lanes[lost[place]], message)
    if job.loader is None:
        return status, scores, before
    shown = _as_reported(ledger, lanes, scores)
    with np.errstate(all="ignore"):
        # Batches differ, so the start is put as far behind as it is where both were scored: on any
        # held-out rows, or else on the sample.
        gains = _gains_on(sample, score, stopped) if sample else before - scores
        gains[:, 0] = gains[:, int(bool(job.program.on_validation))]
        start = np.where(np.isfinite(gains) & (shown != scores), shown + gains, before)
    return status, shown, start


def to_prune(ledger: Ledger, score: Score, step: int) -> np.ndarray:
    """The running lanes of the settings that lose, among those that still have any."""
    job, outcome = ledger.job, ledger.outcome
    lanes = ledger.wave.reshape(-1, len(job.seeds))
    lanes = lanes[(outcome.status[lanes] == RUNNING).any(axis=1)]
    if not len(lanes):
        return lanes.ravel()
    stopped = ledger.stopped(lanes.ravel())
    now = _as_reported(ledger, lanes.ravel(), _scores_at(score, (stopped.end, stopped.origin)))
    merit = job.ranking.of(now.reshape(*lanes.shape, -1), outcome.status[lanes]).mean(axis=1)
    if ledger.config.stops_hopeless:
        start = job.ranking.sign * outcome.start_scores[lanes, job.ranking.column].mean(axis=1)
        hyper = take(job.hyper, lanes[:, 0] // len(job.seeds))
        losers = lanes[hopeless(hyper, merit, start, step / job.timeline.steps)]
    else:
        losers = lanes[worse_half(merit)]
    return losers[outcome.status[losers] == RUNNING]
