"""What a run's own curves show: still falling, stuck, moving up and down, or overfitting."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdescent.core.state import BROKEN, Status
from jaxdescent.results.noise import rounding
from jaxdescent.results.record import Part
from jaxdescent.results.runs import SweepRecord


class Course(NamedTuple):
    """Of each curve, as far as its run got."""

    first: np.ndarray
    lowest: np.ndarray  # of its means over eighths
    last: np.ndarray  # its mean over the last eighth
    fall: np.ndarray  # from its third quarter to its fourth
    doubt: np.ndarray  # how much of that fall noise could be
    wiggle: np.ndarray  # its mean movement in the second half, beyond what goes one way
    wanders: np.ndarray  # whether its net fall there is at most half of its movement


def is_blown_up(loss: Any, start: Any) -> Any:
    return loss > 1e3 * np.maximum(np.abs(start), 1)


def course_of(curves: np.ndarray, counts: np.ndarray) -> Course:
    """`counts` holds how many entries of each curve are real."""
    real = np.arange(curves.shape[-1]) < counts[..., None]
    values, counts = np.where(real, curves, 0).astype(float), np.maximum(counts, 1)

    def at(array: np.ndarray, places: Any) -> Any:
        return np.take_along_axis(array, places[..., None], -1)[..., 0]

    def running(array: np.ndarray) -> np.ndarray:
        return np.concatenate([np.zeros((*counts.shape, 1)), array.cumsum(-1)], -1)

    def mean(begin: int, end: int) -> Any:  # in eighths; summed apart, as they may differ hugely
        low = counts * begin // 8
        high, places = np.maximum(counts * end // 8, low + 1), np.arange(curves.shape[-1])
        inside = (low[..., None] <= places) & (places < high[..., None])
        return np.where(inside, values, 0).sum(axis=-1) / (high - low)

    half = np.minimum(counts // 2, counts - 3).clip(0)
    moves = np.abs(np.diff(values)) * (np.arange(curves.shape[-1] - 1) >= half[..., None])
    travel, net = at(running(moves), counts - 1), at(values, half) - at(values, counts - 1)
    wiggle = np.maximum(travel - np.abs(net), 0) / np.maximum(counts - 1 - half, 1)
    return Course(
        first=values[..., 0],
        lowest=np.min([mean(n, n + 1) for n in range(8)], axis=0),
        last=mean(7, 8),
        fall=np.where(counts < 4, net, mean(4, 6) - mean(6, 8)),
        doubt=2.5 * wiggle / np.sqrt(np.maximum(counts / 4, 1)),
        wiggle=wiggle,
        wanders=net <= travel / 2,
    )


def of_the_score(
    sweep: SweepRecord, lanes: np.ndarray, measure: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """`measure(curves, ends)` of the merit of runs that return their budget's last step, or 0."""

    def read(part: Part, rows: np.ndarray) -> np.ndarray:
        outcome, (column, sign) = part.outcome, (sweep.ranking.column, sweep.ranking.sign)
        evaluated = part.evaluated(outcome.evaluations[rows])
        has_evaluations = sweep.select in evaluated and len(part.evaluation_steps) > 0
        curves = (
            evaluated[sweep.select] if has_evaluations else part.training_means(sweep.select)[rows]
        )
        is_whole = outcome.best_steps[rows] == part.history_steps[-1]
        is_whole &= has_evaluations or not sweep.is_averaged  # whose swings training does not show
        with np.errstate(all="ignore"):
            found = measure(sign * curves, sign * outcome.scores[rows, column])
        return np.where(is_whole & np.isfinite(found), found, 0)

    return sweep.gathered(lanes, read)


def _second_halves(curves: np.ndarray) -> np.ndarray:
    """Of those that swing to their end; NaN for the others."""
    if curves.shape[-1] < 16:
        return np.full((len(curves), 1), np.nan)
    eighths = np.array_split(curves, 8, axis=1)
    # If a swing dies away, its peaks fall. Bursts may do so by chance, but not for as long.
    rises = np.diff([part.max(axis=1) for part in eighths], axis=0) > 0
    wanders = course_of(curves, np.full(len(curves), curves.shape[-1])).wanders
    swings = rises[4:].any(axis=0) | (rises[2:].any(axis=0) & wanders)
    return np.where(swings[:, None], np.hstack(eighths[4:]), np.nan)


def luck(sweep: SweepRecord, lanes: np.ndarray) -> np.ndarray:
    """How much better than its usual level a run that swings to its end may have stopped.

    Where seeds change nothing, only this tells a chaotic rate from a good one.
    """

    def in_training(part: Part, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            spread = _second_halves(part.mean_losses(part.outcome.losses[rows])).std(axis=1)
        is_whole = part.outcome.best_steps[rows] == part.history_steps[-1]
        return np.where(is_whole & np.isfinite(spread), spread, 0)

    found = of_the_score(sweep, lanes, lambda x, ends: _second_halves(x).mean(axis=1) - ends)
    # A few easy rows can hide the swings.
    if sweep.select == "validation_loss" and not sweep.is_averaged:
        found = np.maximum(found, sweep.gathered(lanes, in_training))
    start, end = (
        scores[..., sweep.ranking.column].ravel()[lanes]
        for scores in (sweep.start_scores, sweep.final_scores)
    )
    with np.errstate(invalid="ignore"):  # a ripple changes no choice
        return np.where(found > np.fmin(np.abs(end), np.abs(start - end)) / 20, found, 0)


class Curves:
    """The runs along a sweep's rates, by rising rate. Arrays are `(rates, seeds, ...)`."""

    def __init__(self, sweep: SweepRecord):
        lanes = sweep.along_rates(sweep.lanes)

        def read(part: Part, rows: np.ndarray) -> tuple[np.ndarray, ...]:
            outcome, marks = part.outcome, (part.history_steps, part.evaluation_steps)
            counts = [np.searchsorted(steps, outcome.steps[rows], "right") for steps in marks]
            return part.mean_losses(outcome.losses[rows]), outcome.evaluations[rows], *counts

        self.has_data, self.dtype = sweep.has_data, sweep.final_scores.dtype
        self.drifts = sweep.drifts
        self.is_noiseless = not (sweep.has_data or sweep.is_random)
        self.status, self.steps = sweep.along_rates(sweep.codes), sweep.along_rates(sweep.steps)
        self._is_restored = sweep.along_rates(sweep.best_step) != self.steps
        self.scores = sweep.along_rates(sweep.final_scores).astype(float)
        self.starts = sweep.along_rates(sweep.start_scores).astype(float)
        self._parts, self._part_numbers = sweep.parts, sweep.places[0][lanes]
        self.losses, evaluations, slots, evaluated = sweep.gathered(lanes, read)
        self.training, self.held_out, self.metric = course_of(self.losses, slots), None, None
        if sweep.select in sweep.metrics:
            self.metric = sweep.ranking.sign * sweep.parts[0].evaluated(evaluations)[sweep.select]
        if sweep.validation_loss is not None and sweep.select != "loss":
            self.evaluations = evaluations[..., 0]
            self.held_out = course_of(self.evaluations, evaluated)

    def _alike(self, place: int) -> tuple[Part, np.ndarray]:
        """The part of this rate's first run, and which of its runs are in it."""
        numbers = self._part_numbers[place]
        return self._parts[numbers[0]], numbers == numbers[0]

    def _change(self) -> Any:
        """In the training loss; 0 where it is only rounding. Patience may return the start."""
        start, end = self.starts[..., 0], self.scores[..., 0]
        by_curve = self.training.last - self.training.first
        is_clear = (np.abs(by_curve) > 3 * self.training.wiggle) & (not self.drifts)
        is_clear &= self._is_restored
        by_curve = np.where(is_clear, by_curve, 0)
        least = 8 * rounding(start, self.dtype) if self.has_data else rounding(start, self.dtype)
        change = np.where(np.abs(end - start) > least, end - start, by_curve)
        return np.where(np.abs(change) > least, change, 0)

    def direction(self) -> np.ndarray:
        """For each rate: -1 if its training loss fell, 1 if it rose, 0 if it stayed.

        A run that betters its validation loss has done no harm, as weight decay may have it.
        """
        change = self._change()
        if self.held_out is not None:
            fall = self.starts[..., 1] - self.scores[..., 1]
            change = np.where((change > 0) & (fall > change), -fall, change)
        change = np.where(np.isin(self.status, BROKEN), np.inf, change)
        return np.sign(np.median(change, axis=1))

    def overfits(self, best: int) -> np.ndarray:
        if (held_out := self.held_out) is None:
            return np.zeros(len(self.status), bool)
        loss, validation = self.scores[..., 0], self.scores[..., 1]
        gap, training = validation - validation[best], self.training
        lowest = np.minimum(held_out.lowest, self.starts[..., 1])
        turned = held_out.last - lowest > np.maximum(2 * held_out.wiggle, 0.05 * np.abs(lowest))
        # Its training loss must be about as low as it ever was, or the rate is just too high.
        stays_low = training.last - training.lowest <= 0.1 * (held_out.last - lowest)
        stays_worse = (gap > np.abs(validation) / 20) & (held_out.fall < gap / 10)
        fits = (loss <= loss[best]) | ((loss >= 0) & (loss < validation[best] / 10))
        shows = (loss < validation) & ((turned & stays_low) | (stays_worse & fits))
        start = self.starts[..., 0]
        has_learnt = (self._change() < 0) & (loss - loss[best] <= (start - loss[best]) / 10)
        fits_as_well = fits | (loss - loss[best] <= np.abs(loss[best]) / 4)
        return _most(shows & has_learnt & fits_as_well)

    def words(self, best: int, lowest_good: int) -> np.ndarray:
        """For each rate, what held it back, supposing that it is not as good as the best."""
        course, loss, places = self.training, self.scores[..., 0], np.arange(len(self.status))
        gap, least = np.abs(loss - loss[best]), 4 * rounding(course.last, self.dtype)
        falls = course.fall > course.doubt + np.maximum(least, 1e-4 * gap)
        # The curves must show the gap, which may be that of an average, or of a sum of all rows.
        seen = np.minimum(gap, course.last - course.last[best] - least)
        is_level = ~falls & (np.maximum(course.doubt, -course.fall) < seen / 20) & self._has_a_curve
        is_above, direction = places > lowest_good, self.direction()
        words = np.where(is_above | (direction > 0), "too high", "too slow").astype(object)
        words[~is_above & (direction < 0) & _most(is_level & self._has_moved(gap))] = "stuck"
        # A rate above one that did harm can only be slow if it is seen to be on its way.
        is_past_harm = np.maximum.accumulate(direction > 0)
        words[is_past_harm & (words == "too slow") & ~_most(falls)] = "too high"
        # Batches make any curve wiggle, so only a higher rate than a good one can be blamed.
        swings = course.wiggle > np.maximum(1.5 * course.wiggle[best], gap / 50 + least)
        words[_most(swings & course.wanders & ~falls) & (is_above | self.is_noiseless)] = (
            "oscillating"
        )
        # Patience stops such a run before it could count as diverged.
        has_blown_up = is_blown_up(course.last, self.starts[..., 0])
        words[_most(has_blown_up) & (words == "oscillating")] = "too high"
        if self.held_out is not None:
            is_closer = (loss < loss[best]) & (self.scores[..., 1] > self.scores[best, :, 1])
            words[(words == "too high") & _most(is_closer & (loss < self.scores[..., 1]))] = (
                "overfits"
            )
        words[self.overfits(best)] = "overfits"
        return words

    @property
    def _has_a_curve(self) -> bool:
        return self.losses.shape[-1] >= 4

    def _has_moved(self, gap: Any) -> Any:
        """Far enough that it would still be seen to move, had it kept its pace."""
        course = self.training
        unseen = course.doubt + 4 * rounding(course.last, self.dtype)
        return -self._change() > np.maximum(20 * unseen, gap / 50)

    def has_barely_begun(self, place: int, other: int) -> bool:
        """Whether it was still gaining, with under half of the other rate's fall in training."""
        falls, course = -self._change().mean(axis=1), self.held_out or self.training
        is_gaining = _most(course.last <= course.lowest)[place]
        return bool(is_gaining and 0 < falls[place] < falls[other] / 2)

    def could_overfit(self, place: int) -> bool:
        scores = self.scores[place].mean(axis=0)
        return self.held_out is not None and bool(0 <= scores[0] < scores[1] / 2)

    def highest(self, place: int) -> float:
        return float(np.nanmax(self.losses[place]))

    def metric_still_gains(self, place: int) -> bool:
        """False if a metric is selected, and it got no better in the last quarter."""
        part, alike = self._alike(place)
        if self.metric is None or len(part.evaluation_steps) < 2:
            return True
        curve = self.metric[place, alike, : len(part.evaluation_steps)].mean(axis=0)
        return bool(curve[-1] < curve[: -max(1, len(curve) // 4)].min())

    def late_fall(self, place: int, least: float) -> float:
        """The share by which this rate's loss fell in its last quarter; 0 if that is unclear."""
        part, alike = self._alike(place)
        has_evaluations = self.held_out is not None and len(part.evaluation_steps) > 1
        steps = part.evaluation_steps if has_evaluations else part.history_steps
        finished = (self.status[place] == Status.FINISHED) & alike
        if len(steps) < 2 or finished[alike].mean() < 0.5:
            return 0
        curves = self.evaluations if has_evaluations else self.losses
        curve = curves[place, finished, : len(steps)].mean(axis=0, dtype=float)
        count = max(2, len(steps) // 4 + 1)
        times, late = steps[-count:] / steps[-1], curve[-count:]
        if late[-1] == late[-2]:  # it has come to rest
            return 0
        if (np.diff(late) <= 0).all():
            before, after = np.interp(0.75, times, late), late[-1]
            if count < 4:  # so few entries may fall by chance, as others have risen
                least = max(least, np.diff(curve).max())
        elif count > 3 and np.isfinite(late).all():
            (slope, offset), spread = np.polyfit(times, late, 1, cov=True)
            if slope > -2.5 * np.sqrt(spread[0, 0]):
                return 0
            before, after = offset + 0.75 * slope, max(offset + slope, late.min())
        else:
            return 0
        if has_evaluations:  # getting back to an earlier low is no fall
            before = min(before, curve[: len(curve) - count].min(initial=np.inf))
        gain = self.starts[place, :, int(has_evaluations)].mean() - after
        # A loss may be offset by any constant, so the fall also counts against all that it gained.
        scale = min(abs(before), gain) if gain > 0 else abs(before)
        tail = late[min(-2, -int((times >= 0.9).sum())) :]
        if np.ptp(tail) < min(abs(after), scale) / 100:  # it fell, and has since all but stopped
            return 0
        return float((before - after) / scale) if before - after > least and scale > 0 else 0


def _most(seeds: np.ndarray) -> np.ndarray:
    return seeds.mean(axis=1) >= 0.5
