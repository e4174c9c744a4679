"""What a sweep shows, and how far to trust it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from jaxdescent.lane.state import Status
from jaxdescent.results.tables import shown

if TYPE_CHECKING:
    from jaxdescent.results.sweep import Sweep


@dataclass(frozen=True)
class Verdict:
    """`flags` may hold "edge", "cliff", "no_progress" and "training_loss"."""

    flags: frozenset[str]
    best_rate: float | None
    near_best: tuple[float, float] | None  # the rates within seed noise of it; None for one seed
    diverges_from: float | None  # the lowest rate above the best at which a seed diverged
    regimes: tuple[str, ...]  # for each rate, in the caller's order
    advice: str
    findings: tuple[str, ...] = field(repr=False)
    _limit: Callable[[], float] = field(repr=False, compare=False)
    _shows_limit: bool = field(repr=False)

    @property
    def predicted_limit(self) -> float:
        """2 / (the Hessian's top eigenvalue) at the start: where plain descent turns unstable."""
        return self._limit()

    def lines(self) -> list[str]:
        predicted = []
        if self._shows_limit and math.isfinite(self.predicted_limit):
            limit = f"{self.predicted_limit:.3g}"
            predicted = [f"The curvature at the start predicts instability above {limit}."]
        return [*self.findings, *predicted, self.advice]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def half_width(samples: np.ndarray, confidence: float = 0.95) -> np.ndarray:
    """Half of Student's interval for the mean along the last axis."""
    count = samples.shape[-1]
    quantile = special.stdtrit(count - 1, (1 + confidence) / 2)
    return quantile * samples.std(axis=-1, ddof=1) / math.sqrt(count)


def within_noise(merit: np.ndarray, best: int) -> np.ndarray:
    """For `(rates, seeds)`: whether each rate's mean is within seed noise of the best's.

    The yardstick is the best rate's own spread over seeds. Pooling would let an erratic rate pass
    as good just for being erratic.
    """
    with np.errstate(invalid="ignore"):
        return merit.mean(axis=1) <= merit[best].mean() + half_width(merit[best])


def _oscillates(sweep: "Sweep") -> np.ndarray:
    """For each rate, by rising rate: whether the loss has stopped falling and moves up and down."""
    curves = sweep.legend.mean_losses(sweep.outcome.losses.reshape(*sweep.shape, -1))
    curves = sweep.along_rates(curves).astype(float)
    late = curves[..., curves.shape[-1] // 2 :]
    if late.shape[-1] < 2:
        return np.zeros(len(curves), bool)
    with np.errstate(all="ignore"):
        if late.shape[-1] >= 32:  # average out the noise of single batches
            late = np.stack([part.mean(axis=-1) for part in np.array_split(late, 8, axis=-1)], -1)
        travelled = np.abs(np.diff(late)).sum(axis=-1)
        return (late[..., 0] - late[..., -1] <= travelled / 2).mean(axis=1) >= 0.5


def _no_winner(sweep: "Sweep") -> str:
    status = sweep.outcome.status
    if (status == Status.INTERRUPTED).any():
        return "It was interrupted before any setting had finished."
    if not np.isfinite(sweep.outcome.start_scores[:, 0]).any():
        return (
            "The loss is not finite even at the start, whatever the rate: look for labels out of "
            "range, a log of 0 or a division by 0."
        )
    if (status == Status.DIVERGED).reshape(sweep.shape).any(axis=-1).all():
        lowest = sweep.learning_rates.min()
        return f"Every rate diverged. Try smaller rates, below {lowest:.3g}, or use jd.tune."
    if (status == Status.PRUNED).any():
        return "No setting that survived pruning finished. Try smaller rates, or without prune."
    return f"{sweep.select} is not finite for any setting that finished: check how it is computed."


def _span(rates: np.ndarray) -> str:
    return f"{rates[0]:.3g}" if rates[0] == rates[-1] else f"{rates[0]:.3g} to {rates[-1]:.3g}"


def _advice(flags: set[str], rates: np.ndarray, best: int, seeds: int, upwards: bool) -> str:
    steps = []
    wider = f"above {rates[-1]:.3g}" if upwards else f"below {rates[0]:.3g}"
    if "no_progress" in flags:
        steps.append(f"nothing beat the start: try rates {wider}, and check the loss's gradient")
    elif "edge" in flags:
        steps.append(f"the best is at the edge of the grid: try rates {wider}, or use jd.tune")
    if "cliff" in flags:
        steps.append(f"the best is next to a cliff: about {rates[best] / 2:.3g} is safer")
    if "training_loss" in flags:
        steps.append("this ranks by the training data, which rewards overfitting: pass validation=")
    if seeds == 1:
        steps.append("one seed shows nothing of the noise: pass seeds=3")
    return "\n".join(f"Next: {step}." for step in steps or [f"use {rates[best]:.3g}"])


def judge(sweep: "Sweep") -> Verdict:
    order = np.argsort(sweep.learning_rates, kind="stable")
    rates, merit = sweep.learning_rates[order], sweep.along_rates(sweep.merit)
    status = sweep.along_rates(sweep.outcome.status.reshape(sweep.shape))
    diverged = (status == Status.DIVERGED).any(axis=1)
    flags = set()
    if sweep.has_data and sweep.validation_loss is None:
        flags.add("training_loss")
    regimes = np.full(len(rates), "too high", object)
    for code in (Status.PRUNED, Status.INTERRUPTED, Status.DIVERGED):
        regimes[(status == code).any(axis=1)] = code.name.lower()

    def verdict(
        best: int | None, near: np.ndarray | None, advice: str, findings: list[str]
    ) -> Verdict:
        failing = rates[diverged & (rates > (-1 if best is None else rates[best]))]
        if len(failing) and best is not None:
            findings.append(f"Divergence begins at {failing[0]:.3g}.")
        return Verdict(
            frozenset(flags),
            None if best is None else float(rates[best]),
            None if near is None else (float(near[0]), float(near[-1])),
            float(failing[0]) if len(failing) else None,
            tuple(regimes[np.argsort(order)]),
            advice,
            tuple(findings),
            sweep.stability_limit,
            sweep.is_plain_descent and bool(len(failing)),
        )

    if sweep.best_index is None:
        flags.add("no_progress")
        return verdict(None, None, _no_winner(sweep), [])

    best, seeds, sign = (
        order.tolist().index(sweep.best_index[0]),
        len(sweep.seeds),
        sweep.ranking.sign,
    )
    means = merit.mean(axis=1)
    starts = sweep.outcome.start_scores[:, sweep.ranking.column].reshape(sweep.shape)
    start = sign * float(sweep.along_rates(starts)[best].mean(dtype=float))
    gain = start - means[best]
    if gain <= 1e-5 * abs(start):
        flags.add("no_progress")
    good = within_noise(merit, best) if seeds > 1 else means == means[best]
    ranked = np.isfinite(means)
    regimes[ranked & (rates < rates[best])] = "too slow"
    regimes[ranked & (rates > rates[best]) & _oscillates(sweep)] = "oscillating"
    regimes[good] = "good"
    upwards = rates[best] == rates[-1]
    if "no_progress" in flags:  # if no rate changed anything, all are too small
        upwards = bool(np.allclose(means, start, rtol=1e-4, atol=0))
    if rates[best] in (rates[0], rates[-1]):
        flags.add("edge")
    if len(above := np.flatnonzero(rates > rates[best])):
        # Collapsed: some seed of the next rate up gave back over half of the gain.
        collapsed = (
            ranked[above[0]] and gain > 0 and merit[above[0]].max() > merit[best].max() + gain / 2
        )
        if diverged[above[0]] or collapsed:
            flags.add("cliff")

    chosen = zip(sweep.grid.items(), sweep.best_index[1:-1], strict=True)
    settings = "".join(f", {name}={shown(values[i])}" for (name, values), i in chosen)
    noise = f" ± {half_width(merit[best]):.2g} (95%, {seeds} seeds)" if seeds > 1 else ""
    score = f"{sweep.select} {sign * means[best]:.4g}{noise}"
    findings = [f"Best rate: {rates[best]:.3g}{settings}, with {score}."]
    if seeds > 1:
        findings.append(f"Within seed noise of it: {_span(rates[good])}.")
    kinds = [
        f"{word.capitalize()}: {_span(rates[regimes == word])}."
        for word in ("too slow", "oscillating")
        if (regimes == word).any()
    ]
    findings += [" ".join(kinds)] if kinds else []
    # With no data and one start, seeds change nothing unless the loss draws noise.
    advice = _advice(flags, rates, best, seeds if sweep.has_data else 0, upwards)
    return verdict(best, rates[good] if seeds > 1 else None, advice, findings)
