"""The courses of runs, from what their lanes logged."""

from typing import Any

import numpy as np

from jaxdescent.results.record import History, Part, metrics_among


def history_from(
    part: Part, steps: tuple[Any, Any], loss: Any, params: Any, evaluations: Any
) -> History:
    """`steps` are those of the losses and of the evaluations."""
    scores = part.evaluated(evaluations)
    return History(
        steps[0], loss, params, steps[1], scores.get("validation_loss"), metrics_among(scores)
    )


def courses(part: Part, rows: np.ndarray) -> tuple[Any, ...]:
    """For these runs: the steps and values of their losses, then those of their evaluations."""
    outcome, steps = part.outcome, part.outcome.steps[rows][:, None]
    # A slot in which a run stopped also holds losses from after the stop, so it is left out.
    complete = np.searchsorted(part.history_steps, steps, "right")
    last, places = np.maximum(complete, steps > 0), np.arange(len(part.history_steps) + 1)
    losses = np.pad(part.mean_losses(outcome.losses[rows]), [(0, 0), (0, 1)])
    losses = np.where(places < complete, losses, outcome.start_scores[rows, :1])
    losses = np.where(places == last, outcome.scores[rows, :1], losses)
    is_reached = part.evaluation_steps <= steps
    return (
        np.where(places < last, np.append(0, part.history_steps), steps),
        np.where(places <= last, losses, np.nan),
        np.minimum(part.evaluation_steps, steps),
        np.where(is_reached[..., None], outcome.evaluations[rows], np.nan),
    )


def paths(part: Part, rows: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
    """The recorded leaves at each `step` of these runs, whose params must be held."""
    outcome, places = part.outcome, np.arange(step.shape[-1])
    held, last = np.searchsorted(outcome.kept_lanes, rows), step.argmax(axis=-1)
    found = [path[rows] for path in outcome.path]
    for path, kept in zip(found, outcome.kept[0], strict=True):
        path[np.arange(len(rows)), last] = kept[held]
        path[places > last[:, None]] = np.nan
    return found


def history_of(part: Part, row: int, kept: Any) -> History:
    rows = np.array([row])
    step, loss, evaluation_step, evaluations = courses(part, rows)
    count = step[0].argmax() + 1
    evaluated = np.searchsorted(part.evaluation_steps, step[0, -1], "right")
    params = None
    if part.outcome.path and kept:
        params = part.layout.rebuild([x[0, :count] for x in paths(part, rows, step)], kept[1])[0]
    steps = step[0, :count], evaluation_step[0, :evaluated]
    return history_from(part, steps, loss[0, :count], params, evaluations[0, :evaluated])
