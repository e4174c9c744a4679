"""The courses of runs, from what their lanes logged."""

from typing import Any

import numpy as np

from jaxdescent.results.record import History, Part, metrics_among


def history_from(
    part: Part, steps: tuple[Any, Any], means: list[Any], params: Any, evaluations: Any
) -> History:
    """`steps` are those of the means (of the loss, then of each aux) and of the evaluations."""
    scores, aux = part.evaluated(evaluations), dict(zip(part.aux, means[1:], strict=True))
    held_out = scores.get("validation_loss")
    return History(steps[0], means[0], params, steps[1], held_out, metrics_among(scores), aux)


def trained(part: Part) -> list[tuple[Any, int]]:
    """For the loss and each aux: its sums, and its column among the scores or -1."""
    of_aux = ((part.outcome.aux[..., n], column) for n, column in enumerate(part.aux.values()))
    return [(part.outcome.losses, 0), *of_aux]


def courses(part: Part, rows: np.ndarray) -> tuple[Any, ...]:
    """For these runs: the steps and values of their means, then those of their evaluations."""
    outcome, steps = part.outcome, part.outcome.steps[rows][:, None]
    # A slot in which a run stopped also holds losses from after the stop, so it is left out.
    complete = np.searchsorted(part.history_steps, steps, "right")
    last, places = np.maximum(complete, steps > 0), np.arange(len(part.history_steps) + 1)

    def course(sums: np.ndarray, column: int) -> np.ndarray:
        means = np.append(part.mean_losses(sums[rows]), np.zeros_like(steps, sums.dtype), axis=1)
        first, final = (
            np.nan if column < 0 else scores[rows, column, None]
            for scores in (outcome.start_scores, outcome.scores)
        )
        means = np.where(places == last, final, np.where(places < complete, means, first))
        return np.where(places <= last, means, np.nan)

    is_reached = part.evaluation_steps <= steps
    return (
        np.where(places < last, np.append(0, part.history_steps), steps),
        [course(*each) for each in trained(part)],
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
    step, means, evaluation_step, evaluations = courses(part, rows)
    count = step[0].argmax() + 1
    evaluated = np.searchsorted(part.evaluation_steps, step[0, -1], "right")
    params = None
    if part.outcome.path and kept:
        params = part.layout.rebuild([x[0, :count] for x in paths(part, rows, step)], kept[1])[0]
    steps = step[0, :count], evaluation_step[0, :evaluated]
    return history_from(
        part, steps, [x[0, :count] for x in means], params, evaluations[0, :evaluated]
    )
