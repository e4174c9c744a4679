"""Scores that are read from a run's course: those of a run under way, and those on a loader."""

import numpy as np

from jaxdescent.core.ending import when_broken
from jaxdescent.core.state import BROKEN, RUNNING
from jaxdescent.trace.job import Job, Outcome


def with_training_means(
    job: Job, outcome: Outcome, lanes: np.ndarray, scores: np.ndarray, span: int = 1
) -> np.ndarray:
    """The loss and the aux on the data become their means over the last `span` steps or so."""
    stride, budget, steps = job.timeline.stride, job.timeline.steps, outcome.steps[lanes]
    # The slot in which a run stopped also holds what came after.
    is_clean = (outcome.status[lanes] == RUNNING) | (steps == budget)
    ends, scores = np.where(is_clean, steps, steps // stride * stride), scores.copy()
    columns = np.array([*job.aux.values()], int)
    for end in set(ends.tolist()) - {0}:
        rows, first = np.flatnonzero(ends == end), max(0, end - span) // stride
        places, count = (lanes[rows], slice(first, (end - 1) // stride + 1)), end - first * stride
        scores[rows, 0] = outcome.losses[places].sum(axis=1) / count
        if len(columns):
            means = outcome.aux[places].sum(axis=1) / count
            scores[rows[:, None], columns[columns >= 0]] = means[:, columns >= 0]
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
