"""What a sweep shows, and how far to trust it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from jaxdescent.core.state import BROKEN, Status
from jaxdescent.results import advice
from jaxdescent.results.curves import is_blown_up
from jaxdescent.results.influence import Influence, influences
from jaxdescent.results.reading import Reading, stretches
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import in_full, shown

_PRINTED = ("too slow", "stuck", "overfits", "erratic", "oscillating", "too high")


@dataclass(frozen=True)
class Verdict:
    """`docs/sweeps.md` defines the flags and the regimes."""

    flags: frozenset[str]
    best_rate: float | None  # the one to use: never a lone dip, and with `tol` the quickest
    near_best: tuple[float, float] | None  # the rates within seed noise of it; None for one seed
    diverges_from: float | None  # the lowest rate above the best at which a seed broke down
    regimes: tuple[str, ...]  # for each rate, in the caller's order
    matters: dict[str, bool | None]  # for each other setting; None if the runs cannot tell
    advice: str
    findings: tuple[str, ...] = field(repr=False)
    _limit: Callable[[], float] = field(repr=False, compare=False)
    _explained: tuple[float, float] | None = field(repr=False)  # where a limit would fit the runs

    @property
    def predicted_limit(self) -> float:
        """2 / (the sharpest curvature) at the start: where plain descent turns unstable."""
        return self._limit()

    def lines(self) -> list[str]:
        predicted = []
        if self._explained and self._explained[0] <= self.predicted_limit <= self._explained[1]:
            limit = f"{self.predicted_limit:.3g}"
            predicted = [f"The curvature at the start predicts instability above {limit}."]
        return [*self.findings, *predicted, self.advice]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _span(rates: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{rate:.3g}" for rate in rates[[0, -1]]))


def _ranges(rates: np.ndarray, words: np.ndarray) -> list[str]:
    """The longest unbroken stretch of each word, so that no two overlap."""
    longest: dict[str, slice] = {}
    rates, words = rates[words != "pruned"], words[words != "pruned"]
    for word, part in sorted(stretches(words), key=lambda pair: pair[1].stop - pair[1].start):
        longest[word] = part
    parts = sorted((part.start, word) for word, part in longest.items() if word in _PRINTED)
    text = " ".join(f"{word.capitalize()}: {_span(rates[longest[word]])}." for _, word in parts)
    return [text] if text else []


def _score(reading: Reading) -> str:
    sweep, seeds = reading.sweep, len(reading.samples)
    noise = f" ± {reading.noise:.2g} (95%, {seeds} seeds)" if seeds > 1 and sweep.is_random else ""
    mean = sweep.ranking.sign * reading.means[reading.best]
    folds = f" in the mean over {sweep.folds} folds" * bool(sweep.folds)
    return f"{sweep.select} {mean:.{reading.digits}g}{noise}{folds}"


def _of_the_settings(reading: Reading, found: dict[str, Influence]) -> Iterator[str]:
    for influence in found.values():
        yield from influence.findings
    sweep = reading.sweep
    if sweep.test_loss is not None and reading.made_progress:
        scores = {"loss": sweep.test_loss, **sweep.test_metrics}
        means = (f"{n} {sweep.along_rates(x)[reading.best].mean():.4g}" for n, x in scores.items())
        whose = ", in the mean over the folds' models" * bool(sweep.folds)
        yield f"On held-out test rows, which chose nothing{whose}: {', '.join(means)}."


def _cannot_rank(name: str) -> str:
    return f"{name} changes the loss itself, so the loss cannot rank its values."


def _near_best(reading: Reading) -> np.ndarray:
    return reading.rates[reading.around_best(reading.within(0))]


def _finalists(reading: Reading) -> Iterator[str]:
    if reading.confirmed and (confirmation := reading.sweep.confirmation):
        count, others = len(confirmation.settings), len(confirmation.seeds)
        who = "It" if count == 1 else f"{count} finalists"
        yield f"{who} ran on {others} more seeds before it was chosen, so that is a little rosy."


def _headline(reading: Reading) -> list[str]:
    sweep, rates, best = reading.sweep, reading.rates, reading.best
    sign, seeds, settings = sweep.ranking.sign, len(reading.samples), sweep.best_settings
    ranked, held = (
        [
            f"{name}={shown(value)}"
            for name, value in settings.items()
            if (name in sweep.unranked) is kind
        ]
        for kind in (False, True)
    )
    if not reading.made_progress:
        opening = f"At {', '.join(held)}, no rate" if held else "No rate"
        said = f"{opening} beat the start, whose {sweep.select} is {sign * reading.start:.4g}."
        return [*_unranked(sweep), said]
    is_noisy = seeds > 1 and sweep.is_random
    score = _score(reading)
    lines = [*_unranked(sweep)] if held else []
    opening = f"At {', '.join(held)}, the best rate is" if held else "Best rate:"
    lines += [f"{opening} {', '.join([f'{rates[best]:.3g}', *ranked])}, with {score}."]
    if reading.converged.sum() > 1:
        count, steps = reading.converged.sum(), reading.curves.steps[best].mean()
        lines += [f"{count} rates met tol at that loss, and this one took {steps:.0f} steps."]
    start, peak = reading.curves.starts[best, :, 0].mean(), reading.curves.highest(best)
    if is_blown_up(peak, start):
        lines += [f"On the way its loss rose to {peak:.2g}, so it is close to diverging."]
    if reading.luck[lucky := reading.lucky] and reading.means[lucky] < reading.means[best]:
        end = f"{rates[lucky]:.3g} reached {sign * reading.means[lucky]:.4g}"
        lines += [f"{end}, but by luck: its run swings up and down to the end."]
    elif reading.is_dip:
        lines += [
            f"{rates[reading.lowest]:.3g} reached {sign * reading.means[reading.lowest]:.4g}, but "
            "is a lone dip: the rates beside it do worse."
        ]
    lines += _finalists(reading)
    if is_noisy:
        near = _near_best(reading)
        lines += [f"Within seed noise of it: {_span(near)}."] * (len(near) > 1)
    return lines


def _unranked(sweep: SweepRecord) -> Iterator[str]:
    for name in sweep.unranked:
        values, place = sweep.grid[name], 1 + list(sweep.grid).index(name)
        means = np.moveaxis(sweep.merit.mean(axis=-1), place, 0).reshape(
            len(values), len(sweep), -1
        )
        rates = sweep.learning_rates[means.min(axis=-1).argmin(axis=-1)]
        pairs = zip(values, rates, np.isfinite(means).any(axis=(1, 2)), strict=True)
        each = ", ".join(f"{rate:.3g} at {shown(value)}" for value, rate, found in pairs if found)
        listed = f" The rate with the lowest loss is {each}." * (len(values) <= 8)
        yield _cannot_rank(name) + listed


def _flags(reading: Reading, found: dict[str, Influence]) -> set[str]:
    sweep, best = reading.sweep, reading.best
    raised = {
        "no_progress": not reading.made_progress,
        "edge": reading.rates[best] in reading.rates[[0, -1]]
        or any(x.edge for x in found.values()),
        "cliff": reading.is_at_a_cliff(),
        "lone_dip": reading.is_dip,
        "short_budget": reading.made_progress and advice.late_fall(reading) > 0.1,
        "unranked": sweep.unranked,
    }
    return {flag for flag, is_raised in raised.items() if is_raised}


def _mark_stopped(words: np.ndarray, status: np.ndarray) -> None:
    """A setting with a seed that was cut short is named for that, the gravest reason last."""
    for code in (Status.PRUNED, Status.INTERRUPTED, *BROKEN):
        words[(status == code).any(axis=1)] = code.name.lower()


def _mishaps(sweep: SweepRecord) -> Iterator[str]:
    if sweep.best_index and (sweep.codes == Status.INTERRUPTED).any():
        yield "It was interrupted, so some runs are scored part of the way, or not at all."
    if not len(lanes := np.flatnonzero(sweep.codes == Status.FAILED)):
        return
    rates = sweep.learning_rates[np.unravel_index(lanes, sweep.shape)[0]]
    error, count = (
        sweep.error.flat[lanes[rates.argmin()]],
        f"{len(lanes)} run{'s' * (len(lanes) > 1)}",
    )
    yield f"{count} failed; at rate {rates.min():.3g}, with {error.splitlines()[0]}"


def _judge_trials(sweep: SweepRecord, flags: set[str]) -> Verdict:
    """Trials differ in several ways at once, so nothing is said of the rate alone."""
    words = np.full(len(sweep), "worse", object)
    best_rate, findings, steps, found = None, [], advice.without_a_winner(sweep), {}
    if sweep.best_index is not None:
        with np.errstate(all="ignore"):
            reading = Reading(sweep, sweep.best_index, along_rates=False)
            found = influences(reading)
        words[reading.order[reading.within(reading.slack)]] = "good"
        row, count = sweep.best_index[0], int((words == "good").sum())
        best_rate, columns = float(sweep.learning_rates[row]), sweep.trials.items()
        settings = "".join(f", {name}={in_full(values[row])}" for name, values in columns)
        opening = "Lowest loss" if sweep.unranked else "Best"
        findings = [
            f"{opening}: trial {row} (rate {best_rate:.3g}{settings}), with {_score(reading)}."
        ]
        findings += [f"{count - 1} of the other trials did as well."] * (count > 1)
        findings += [
            *_finalists(reading),
            *map(_cannot_rank, sweep.unranked),
            *_of_the_settings(reading, found),
        ]
        flags |= {"unranked"} if sweep.unranked else set()
        if not reading.made_progress:
            flags.add("no_progress")
        steps = advice.after_trials(reading, flags, found)
    else:
        flags.add("no_progress")
    _mark_stopped(words, sweep.codes)
    limit, matters = sweep.stability_limit, {name: x.matters for name, x in found.items()}
    return Verdict(
        frozenset(flags),
        best_rate,
        None,
        None,
        tuple(words),
        matters,
        steps,
        (*findings, *_mishaps(sweep)),
        limit,
        None,
    )


def judge(sweep: SweepRecord) -> Verdict:
    order = np.argsort(sweep.learning_rates, kind="stable")
    rates = sweep.learning_rates[order]
    status = sweep.along_rates(sweep.codes)
    failing = rates[np.isin(status, BROKEN).any(axis=1)]
    flags = {"training_loss"} if sweep.has_data and sweep.validation_loss is None else set()
    if sweep.trials:
        return _judge_trials(sweep, flags)
    best_rate, near, explained, findings, found = None, None, None, [], {}
    if sweep.best_index is None:
        words, next_steps = np.full(len(rates), "too high", object), advice.without_a_winner(sweep)
        flags.add("no_progress")
    else:
        with np.errstate(all="ignore"):
            reading = Reading(sweep, sweep.best_index)
            words, findings = reading.words(), _headline(reading)
            found = influences(reading)
            findings += _of_the_settings(reading, found)
            flags |= _flags(reading, found)
            next_steps = advice.next_steps(reading, flags, found)
        best_rate = float(rates[reading.best])
        if len(reading.samples) > 1:
            around = _near_best(reading)
            near = float(around[0]), float(around[-1])
    _mark_stopped(words, status)
    if best_rate is not None and not sweep.fault:
        findings += [] if "no_progress" in flags else _ranges(rates, words)
        # One that was pruned might have diverged later.
        is_hidden = (rates > best_rate) & (status == Status.PRUNED).any(axis=1)
        if len(failing) and not (rates[is_hidden] < failing[0]).any():
            if Status.DIVERGED in status[rates == failing[0]]:
                findings.append(f"Divergence begins at {failing[0]:.3g}.")
            least = max(0.9 * best_rate, rates[rates < failing[0]].max(initial=0) / 2)
            explained = (least, float(failing[0])) if sweep.is_plain_descent else None
    above = failing[failing > (-1 if best_rate is None else best_rate)]
    return Verdict(
        frozenset(flags),
        best_rate,
        near,
        float(above[0]) if len(above) else None,
        tuple(words[np.argsort(order)]),
        {name: influence.matters for name, influence in found.items()},
        next_steps,
        (*findings, *_mishaps(sweep)),
        sweep.stability_limit,
        explained,
    )
