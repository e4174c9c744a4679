"""Scores that are read from a run's course: those of a run under way, and those on a loader."""

import numpy as np

from jaxdescent.core.ending import when_broken
from jaxdescent.core.state import BROKEN, RUNNING
from jaxdescent.trace.job import Job, Outcome


def with_training_means(
    job: Job, outcome: Outcome, lanes: np.ndarray, scores: np.ndarray, span: int = 1
) -> np.ndarray:
    """The loss and the aux on the data become their means over the last `span` steps or so."""
    timeline, steps, scores = job.timeline, outcome.steps[lanes], scores.copy()
    # The slot in which a run stopped also holds what came after.
    is_clean = (outcome.status[lanes] == RUNNING) | (steps == timeline.steps)
    ends = np.where(is_clean, steps, steps // timeline.stride * timeline.stride)

    def mean(sums: np.ndarray, rows: np.ndarray, end: int, span: int) -> np.ndarray:
        first, last = max(0, end - span) // timeline.stride, (end - 1) // timeline.stride
        return sums[lanes[rows], first : last + 1].sum(axis=1) / (end - first * timeline.stride)

    for end in set(ends.tolist()) - {0}:
        rows, recent = np.flatnonzero(ends == end), span
        scores[rows, 0] = mean(outcome.losses, rows, end, span)
        if job.objective.repeats_loss:
            recent = min(timeline.batching.steps_per_epoch, -(-end // 4))
            scores[rows, 1] = mean(outcome.losses, rows, end, recent)
        for place, column in enumerate(job.aux.values()):
            if column >= 0:
                scores[rows, column] = mean(outcome.aux[..., place], rows, end, recent)
    return scores


def latest_scores(job: Job, outcome: Outcome, lanes: np.ndarray) -> np.ndarray:
    """With no further pass over the data: the last evaluation, or else the means in training."""
    timeline, steps = job.timeline, outcome.steps[lanes]
    with np.errstate(all="ignore"):
        scores = np.full_like(outcome.scores[lanes], np.nan)
        scores = with_training_means(job, outcome, lanes, scores, timeline.report_every)
    if timeline.evaluate_every:
        first, slots = (
            int(bool(job.program.on_validation)),
            (steps - 1) // timeline.evaluation_stride,
        )
        evaluated = outcome.evaluations[lanes, slots]
        scores[:, first : first + evaluated.shape[1]] = evaluated
    scores[(outcome.status[lanes, None] == BROKEN).any(axis=1)] = when_broken(
        job.are_losses, scores.dtype
    )
    return scores
