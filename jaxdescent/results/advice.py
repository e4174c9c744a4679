"""What to do after a sweep. A step is offered only where the runs show that it could help."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxdescent.core.state import BROKEN, Status
from jaxdescent.results.influence import Influence
from jaxdescent.results.noise import negligible
from jaxdescent.results.reading import Reading
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import sentence, shown
from jaxdescent.runtime.diagnosis import NO_FINITE_START


def _ceiling(sweep: SweepRecord) -> str:
    """The rate to go below when all were too high. Plain descent may need one far lower."""
    limit = sweep.stability_limit() if sweep.is_plain_descent else np.inf
    return f"{np.fmin(sweep.learning_rates.min(), limit):.3g}"


def without_a_winner(sweep: SweepRecord) -> str:
    status = sweep.codes
    if (status == Status.INTERRUPTED).any():
        return "It was interrupted before any setting had finished."
    if (status == Status.FAILED).all() and not np.isfinite(sweep.start_scores[..., 0]).any():
        return "It raises even at the start, whatever the rate."
    if not np.isfinite(sweep.start_scores[..., 0]).any():
        return sentence(NO_FINITE_START)
    if sweep.fault:
        return sentence(sweep.fault)
    if np.isin(status, BROKEN).any(axis=-1).all():
        lowest = sweep.learning_rates.min()
        if Status.FAILED in status[sweep.learning_rates.argmin()]:
            return "Every rate broke down. Mend what raises; smaller rates help only if it blew up."
        fate = " or ".join(code.name.lower() for code in BROKEN if code in status)
        if lowest > 1e-9:
            return f"Every rate {fate}. Try smaller rates, below {_ceiling(sweep)}, or use jd.tune."
        return (
            f"Every rate {fate}, even {lowest:.3g}. Scale the data and the loss to about 1, and "
            "check that the loss and the optimizer stay finite near the start, on every batch."
        )
    if (status == Status.PRUNED).any():
        return "No setting that survived pruning finished. Try smaller rates, or without prune."
    return (
        f"{sweep.select} is not finite for any setting that finished: check how it is computed"
        f"{', and that it has rows to count in every fold' * bool(sweep.folds)}."
    )


def late_fall(reading: Reading) -> float:
    if reading.sweep.drifts or not reading.curves.metric_still_gains(reading.best):
        return 0
    least = negligible(reading.means[reading.best], reading.gain, reading.dtype, share=0)
    return reading.curves.late_fall(reading.best, 4 * least)


def _edges(influences: Mapping[str, Influence]) -> Iterator[str]:
    for name, influence in influences.items():
        if influence.edge:
            yield f"the best {name} is at the edge of its axis: try values {influence.edge}"


def _gains_elsewhere(sweep: SweepRecord) -> bool:
    starts = sweep.start_scores[..., 0]
    return bool((sweep.loss < starts - 1e-3 * np.abs(starts)).any())


def _after_no_progress(reading: Reading) -> str:
    rates, sweep, direction = reading.rates, reading.sweep, reading.curves.direction()
    if sweep.fault:
        return sweep.fault
    if (direction > 0).all():
        return f"every rate raised the loss: try rates below {_ceiling(sweep)}, or use jd.tune"
    fell = reading.curves.starts[..., 0] - reading.curves.training.lowest
    fell_far = (direction < 0) & (fell > 0.01 * np.abs(reading.curves.starts[..., 0])).any(axis=1)
    if fell_far[0] and sweep.select != "loss" and reading.best == 0:
        return (
            f"training lowers the loss but harms {sweep.select}, least at the lowest rate: try "
            f"rates below {rates[0]:.3g}, pass patience=, or regularize"
        )
    if fell_far.any() and sweep.select != "loss":
        return (
            f"training lowers the loss but does not help {sweep.select}: check that the two "
            "measure the same thing on like data, or regularize"
        )
    if direction[-1] <= 0 and rates[-1] >= 1e12 and not sweep.is_plain_descent:
        return "no rate changes anything, so the optimizer may overflow: scale the loss to about 1"
    if direction[-1] <= 0:
        return f"these rates change nothing: try rates above {rates[-1]:.3g}"
    last = int(np.flatnonzero(direction <= 0)[-1])
    if rates[last + 1] > 100 * rates[last]:
        return f"try rates between {rates[last]:.3g} and {rates[last + 1]:.3g}"
    return (
        "low rates change nothing and high ones do harm, so the start is at or near a minimum: "
        "start elsewhere, or scale the params alike"
    )


def _lags(reading: Reading, above: int) -> bool:
    """Whether the best is still on its way, far below the next rate, and does not overshoot."""
    rate, sweep = reading.rates[reading.best], reading.sweep
    if reading.rates[above] < 3 * rate or late_fall(reading) <= 0.1:
        return False
    return not (sweep.is_plain_descent and rate > sweep.stability_limit() / 2)


def _wider_rates(reading: Reading) -> Iterator[str]:
    rates, means, best = reading.rates, reading.means, reading.best
    if rates[0] == rates[-1]:
        yield "one rate has nothing to be compared with: try more, or use jd.tune"
    elif rates[best] in rates[[0, -1]]:
        upwards = rates[best] == rates[-1]
        inner = int(np.flatnonzero(rates != rates[best])[-1 if upwards else 0])
        is_worse = means[inner] > means[best] + reading.slack  # else the score has levelled off
        if not upwards and (
            reading.curves.has_barely_begun(best, inner) or (is_worse and _lags(reading, inner))
        ):
            between = f"{rates[best]:.3g} and {rates[inner]:.3g}"
            yield f"the best is slow, and the next rate goes too far: try rates between {between}"
        elif is_worse:
            wider = f"{'above' if upwards else 'below'} {rates[best]:.3g}"
            yield f"the best is at the edge of the grid: try rates {wider} too, or use jd.tune"


def _half_does_far_worse(reading: Reading) -> bool:
    is_known = np.isfinite(reading.means) & (reading.rates > 0)
    powers, half = np.log(reading.rates[is_known]), np.log(reading.rates[reading.best] / 2)
    return bool(np.interp(half, powers, reading.means[is_known]) > reading.start - reading.gain / 2)


def next_steps(reading: Reading, flags: set[str], influences: Mapping[str, Influence]) -> str:
    rate = reading.rates[reading.best]
    if "no_progress" in flags and "unranked" in flags and _gains_elsewhere(reading.sweep):
        return _with_general_steps([], reading, flags)
    if "no_progress" in flags:
        return f"Next: {_after_no_progress(reading)}."
    wider = list(_wider_rates(reading))
    steps, is_at_a_cliff = [*wider, *_edges(influences)], "cliff" in flags and not wider
    above = reading.rates[reading.rates > rate]
    lower = reading.best - 1
    if is_at_a_cliff and lower >= 0 and reading.within(reading.slack)[lower] and not steps:
        steps.append(
            f"the best is next to a cliff: use {reading.rates[lower]:.3g}, which does as well"
        )
    elif is_at_a_cliff and above[0] > 3 * rate:
        steps.append(
            f"there is a cliff somewhere below {above[0]:.3g}: "
            f"try rates between {rate:.3g} and that"
        )
    elif is_at_a_cliff and _half_does_far_worse(reading):
        steps.append(f"the best is next to a cliff, but half of it does far worse: use {rate:.3g}")
    elif is_at_a_cliff:
        steps.append(
            f"the best is next to a cliff: about {rate / 2:.3g} is safer, and may be slower"
        )
    if reading.best and reading.curves.direction()[0] > 0:
        steps.append(
            f"even the lowest rate raised the loss: try rates below {_ceiling(reading.sweep)}"
        )
    if not steps:
        values = reading.sweep.best_settings.items()
        ranked = (f"{n}={shown(value)}" for n, value in values if n not in reading.sweep.unranked)
        steps.append(", ".join([f"use {rate:.3g}", *ranked]))
    return _with_general_steps(steps, reading, flags)


def after_trials(reading: Reading, flags: set[str], influences: Mapping[str, Influence]) -> str:
    if "no_progress" in flags:
        return f"Next: {reading.sweep.fault or 'no trial beat the start: try other rates'}."
    if late_fall(reading) > 0.1:
        flags.add("short_budget")
    steps, rates, rate = list(_edges(influences)), reading.rates, reading.rates[reading.best]
    if len(set(rates)) > 2 and rate in rates[[0, -1]]:
        side = "above" if rate == rates[-1] else "below"
        steps.insert(0, f"the best rate is at the edge of those tried: try rates {side} {rate:.3g}")
    flags |= {"edge"} if steps else set()
    return _with_general_steps(
        steps or [f"use trial {reading.order[reading.best]}"], reading, flags
    )


def _with_general_steps(steps: list[str], reading: Reading, flags: set[str]) -> str:
    sweep = reading.sweep
    if "short_budget" in flags:
        safely = " with restore_best=True" * reading.curves.could_overfit(reading.best)
        steps.append(
            "the budget is short, as the loss was still falling fast in its last quarter: "
            f"train for longer{safely}, and choose the rate again for that budget"
        )
    if "unranked" in flags:
        held_out = "pass validation=, and " * ("training_loss" in flags)
        names = " and ".join(sweep.unranked)
        steps.append(f"to choose {names}, {held_out}select a metric that does not depend on it")
    elif "training_loss" in flags:
        steps.append("this ranks by the training data, which rewards overfitting: pass validation=")
    if len(reading.samples) == 1 and sweep.is_random:
        steps.append("one seed shows nothing of the noise: pass seeds=3")
    return "\n".join(f"Next: {step}." for step in steps)
