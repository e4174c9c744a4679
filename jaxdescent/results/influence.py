"""What a sweep shows of each setting: whether it matters, and how it moves the best rate."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxdescent.core.state import Status
from jaxdescent.results.noise import half_width, negligible
from jaxdescent.results.reading import Reading
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.surrogate import Surrogate, is_scale, on_its_scale
from jaxdescent.results.tables import shown

FEW_VALUES = 8  # that a sentence can list
SMALL = 0.003  # of the best score or of its gain
UNIMPORTANT = 0.1  # of the same
FLAT = 8  # a length of the model, in ranges of its axis
MOST_MODELLED, TRIALS_PER_AXIS, LEAST_EXPLAINED = 256, 5, 0.5


class Influence(NamedTuple):
    matters: bool | None  # None if the runs cannot tell
    findings: list[str]
    edge: str  # which values to try, if the best is at an end that could be passed


def _least(reading: Reading, share: float = SMALL) -> float:
    return negligible(reading.means[reading.best], reading.gain, reading.dtype, share)


def _can_rule_out(reading: Reading, margin: float) -> bool:
    """Whether a difference within this margin would be too small to care about."""
    return margin <= max(_least(reading, UNIMPORTANT), reading.gain / 200)


def _past_the_edge(values: list[Any], value: Any, margin: float = 0) -> str:
    if not is_scale(values):
        return ""
    places, lowest = on_its_scale(values)[0], min(values)
    place = (places[values.index(value)] - places.min()) / np.ptp(places)
    is_floor = lowest == 0 or (lowest == 1 and all(type(x) is int for x in values))
    if place <= margin and not is_floor:
        return f"below {shown(lowest)}"
    return f"above {shown(max(values))}" * bool(place >= 1 - margin)


def _depends_on_the_rate(reading: Reading, setting: int) -> bool:
    means = reading.sweep.means.reshape(len(reading.sweep), -1)
    own = means[:, setting % means.shape[1]]
    return (
        bool(own[np.isfinite(own)].max() > own.min() + _least(reading, 1e-5))
        or np.isfinite(own).sum() == 1
    )


def _rate_findings(reading: Reading, name: str, found: list[tuple[Any, int]]) -> Iterator[str]:
    """On a grid, where every rate ran at every value."""
    sweep, rate = reading.sweep, reading.rates[reading.best]
    points, means = sweep.means.size // len(sweep), sweep.means.ravel()
    found = sorted(found) if is_scale(value for value, _ in found) else found
    rates = np.array([sweep.learning_rates[setting // points] for _, setting in found])
    row = sweep.learning_rates.tolist().index(rate)
    costs = [means[row * points + setting % points] - means[setting] for _, setting in found]
    if max(costs) <= reading.noise + _least(reading):
        yield f"{rate:.3g} is as good as any other rate at every {name}."
        return
    pairs = ", ".join(
        f"{x:.3g} at {shown(value)}" for (value, _), x in zip(found, rates, strict=True)
    )
    values, moves, trend = [value for value, _ in found], np.diff(rates), f"at each {name} is"
    if is_scale(values) and moves.any() and ((moves >= 0).all() or (moves <= 0).all()):
        trend = f"{'rises' if moves.sum() > 0 else 'falls'} with {name}"
        is_inside = reading.rates[0] < rates.min() and rates.max() < reading.rates[-1]
        if is_inside and len(values) > 2 and all(type(x) is int and x > 0 for x in values):
            trend += f", roughly as its power {np.polyfit(np.log(values), np.log(rates), 1)[0]:.1f}"
        trend += ":"
    yield f"The best rate {trend} {pairs}."


def _doubt_of_the_gap(first: np.ndarray, second: np.ndarray) -> float:
    """At 95%. Pairing the seeds helps only where a seed does the same to both."""
    apart = special.stdtrit(2 * len(first) - 2, 0.975) * math.sqrt(
        (first.var(ddof=1) + second.var(ddof=1)) / len(first)
    )
    are_apart = len(first) > 2 and second.min() > first.max() + np.ptp(first)
    return 0 if are_apart else float(min(apart, half_width(second - first)))


def _was_cut_short(sweep: SweepRecord, name: str, every: list[tuple[Any, int | None]]) -> bool:
    """Whether runs that were stopped might have changed the best at some value."""
    is_cut = np.isin(sweep.codes, (Status.PRUNED, Status.INTERRUPTED)).any(axis=-1).ravel()
    rates, places = sweep.learning_rates.repeat(len(is_cut) // len(sweep)), sweep.axis(name)[1]
    for place, (_, best) in enumerate(every if is_cut.any() else []):
        own = places == place
        sides = (
            [own] if best is None else [own & (rates < rates[best]), own & (rates > rates[best])]
        )
        if any(is_cut[side].any() and (best is None or is_cut[side].all()) for side in sides):
            return True
    return False


def _between_the_ends(
    reading: Reading, name: str, found: list[tuple[Any, int]]
) -> tuple[bool | None, str]:
    """Whether it matters, by the best run at its best and at its worst value."""
    sweep, merit = reading.sweep, reading.sweep.merit.reshape(reading.sweep.means.size, -1)
    ranked = sorted(((merit[n], value) for value, n in found), key=lambda pair: pair[0].mean())
    (best, _), (worst, _) = ends = ranked[0], ranked[-1]
    noise = _doubt_of_the_gap(best, worst) if len(best) > 1 else reading.noise
    figures = f"the best {sweep.select} is " + " and ".join(
        f"{sweep.ranking.sign * x.mean():.{reading.digits}g} at {shown(value)}" for x, value in ends
    )
    if (gap := worst.mean() - best.mean()) <= _least(reading):
        return False, f"{name} does not matter here: each value does as well, at its best."
    if gap <= noise + _least(reading):
        return None, f"The seeds cannot tell whether {name} matters: {figures}."
    if sweep.is_random and len(reading.samples) == 1:
        return None, f"{name} may matter: on this one seed, {figures}."
    return True, f"{name} matters: {figures}."


def _crossed(reading: Reading, name: str) -> Influence:
    """Where each value ran with every combination of the others, so that their bests compare."""
    sweep, every = reading.sweep, reading.sweep.best_along(name)
    if _was_cut_short(sweep, name, every):
        return Influence(None, [f"Too many runs were stopped to tell whether {name} matters."], "")
    found = [(value, setting) for value, setting in every if setting is not None]
    matters, finding = _between_the_ends(reading, name, found)
    if failed := [shown(value) for value, setting in every if setting is None]:
        where = ", ".join(failed[:FEW_VALUES]) + " and more" * (len(failed) > FEW_VALUES)
        matters, finding = True, f"{name} matters: no rate finished on every seed at {where}."
    findings = [finding]
    found = [pair for pair in found if _depends_on_the_rate(reading, pair[1])] if sweep.grid else []
    if 1 < len(found) <= FEW_VALUES and len(set(reading.rates)) > 2:
        findings += _rate_findings(reading, name, found)
    edge = _past_the_edge([value for value, _ in every], sweep.best_settings[name])
    if edge and (inner := sorted(every)[1 if edge.startswith("below") else -2][1]) is not None:
        has_levelled_off = sweep.means.ravel()[inner] <= sweep.means.min() + _least(reading, 1e-5)
        edge *= not (has_levelled_off or (matters is None and len(reading.samples) > 1))
    return Influence(matters, findings, edge)


def _model_of(sweep: SweepRecord, names: list[str]) -> Surrogate | None:
    """None unless there are enough trials, and it predicts each from the others."""
    assert sweep.best_index is not None
    with np.errstate(all="ignore"):
        decades = np.abs(np.log10(sweep.learning_rates / sweep.learning_rates[sweep.best_index[0]]))
    is_told = (decades < 3) & ~np.isin(sweep.codes, (Status.PRUNED, Status.INTERRUPTED)).any(
        axis=-1
    )
    rows = np.flatnonzero(is_told)
    rows = rows[np.argsort(sweep.means[rows], kind="stable")]
    if len(rows) > MOST_MODELLED:  # closely among the best, and thinly among the rest
        rows = rows[
            np.unique((np.linspace(0, 1, MOST_MODELLED) ** 2 * (len(rows) - 1)).astype(int))
        ]
    if np.isfinite(sweep.means[rows]).sum() < TRIALS_PER_AXIS * (len(names) + 1):
        return None
    columns, is_label = [np.log(sweep.learning_rates[rows])], [False]
    for values, places in map(sweep.axis, names):
        spread, scale = on_its_scale(values)
        columns.append(spread[places[rows]])
        is_label.append(scale == "labels")
    points = np.column_stack([(x - x.min()) / (np.ptp(x) or 1) for x in columns])
    model = Surrogate(points, sweep.means[rows], np.array(is_label))
    return model if model.explained >= LEAST_EXPLAINED else None


def _at_its_worst(reading: Reading, name: str, level: float) -> str:
    """What real trials did at this share of the axis. The model's own figure would be too mild."""
    sweep, (values, places) = reading.sweep, reading.sweep.axis(name)
    spread = on_its_scale(values)[0]
    away = np.abs((spread[places] - spread.min()) / np.ptp(spread) - level)
    rows = np.flatnonzero(away <= away.min() + 0.1 * (len(values) > FEW_VALUES))
    row = rows[np.argmin(sweep.means[rows])]
    where = f"{'near' if len(values) > FEW_VALUES else 'at'} {shown(values[places[row]])}"
    if not np.isfinite(sweep.means[row]):
        return f"no trial {where} finished"
    score = sweep.ranking.sign * sweep.means[row]
    return f"the best trial {where} has {sweep.select} {score:.{reading.digits}g}"


def _modelled(reading: Reading, name: str, model: Surrogate, axis: int) -> Influence:
    """Moves the best trials along one axis, and lets the rate follow."""
    sweep, levels = reading.sweep, np.unique(model.points[:, axis])
    values, best = sweep.axis(name)[0], sweep.best_settings[name]
    levels = np.linspace(0.03, 0.97, 7) if len(levels) > FEW_VALUES and is_scale(values) else levels
    points = np.tile(model.points[:5], (len(levels), 7, 1, 1))
    points[..., axis] = levels[:, None, None]
    points[..., 0] = np.clip(points[..., 0] + np.linspace(-0.3, 0.3, 7)[:, None], 0, 1)
    profile = (
        model.expected(points.reshape(-1, points.shape[-1])).reshape(len(levels), -1).min(axis=1)
    )
    size, doubt = float(np.ptp(profile)), max(model.doubt, reading.noise / 2)
    # The model may be wrong where it has seen little, so real trials must bear it out.
    good = model.points[model.merit <= model.merit.min() + 2 * doubt + _least(reading), axis]
    is_covered = np.abs(good[:, None] - levels).min(axis=0) <= (0.15 if is_scale(values) else 0)
    matters: bool | None = None
    if size > 2 * doubt + _least(reading) and not is_covered[np.argmax(profile)]:
        matters = True
    elif size < 2 * doubt + _least(reading) and _can_rule_out(reading, size + doubt):
        ends = is_covered[[0, -1]] if is_scale(values) else is_covered
        matters = False if ends.all() or model.scales[axis] >= FLAT else None
    findings = [f"{name} seems to matter little or not at all."] * (matters is False)
    if matters:
        findings = [f"{name} matters: {_at_its_worst(reading, name, levels[np.argmax(profile)])}."]
    if len(values) <= FEW_VALUES and all(type(value) is int for value in values):
        found = sorted((x, n) for x, n in sweep.best_along(name) if n is not None)
        pairs = ", ".join(f"{sweep.learning_rates[n]:.3g} at {x}" for x, n in found)
        findings.append(f"The rate of the best trial at each {name} is {pairs}.")
    edge = _past_the_edge(values, best, 0.05) if matters else ""
    inwards = profile if edge.startswith("below") else profile[::-1]
    is_borne_out = inwards[1 + len(inwards) // 5 :].min() > inwards[0] + doubt + _least(reading)
    return Influence(matters, findings, edge * bool(is_borne_out))


def _is_free(reading: Reading, name: str) -> bool:
    """Whether trials at both ends of the axis, or with every label, do as well as the best."""
    if not _can_rule_out(reading, reading.noise):
        return False
    values, places = reading.sweep.axis(name)
    spread, scale = on_its_scale(values)
    trials = reading.order[reading.within(reading.slack)]
    good = spread.take(places.take(trials))
    return (
        len(set(good)) == len(values) if scale == "labels" else np.ptp(good) >= 0.8 * np.ptp(spread)
    )


def influences(reading: Reading) -> dict[str, Influence]:
    """Of each setting that has several values and can be ranked."""
    sweep = reading.sweep
    axes = {name: sweep.axis(name) for name in ("learning_rate", *sweep.grid, *sweep.trials)}
    varied = [name for name, (values, _) in list(axes.items())[1:] if len(values) > 1]
    names = [name for name in varied if name not in sweep.unranked]
    if not names or not reading.made_progress:
        return {}
    combinations = math.prod(len(values) for values, _ in axes.values())
    if sweep.grid or combinations == len(
        set(zip(*(places.tolist() for _, places in axes.values()), strict=True))
    ):
        return {name: _crossed(reading, name) for name in names}
    found = dict.fromkeys(names, Influence(None, [], ""))
    if (model := _model_of(sweep, varied)) is not None:
        found = {name: _modelled(reading, name, model, 1 + varied.index(name)) for name in names}
    for name in (name for name in names if found[name].matters is None and _is_free(reading, name)):
        found[name] = Influence(
            False, [f"{name} matters little: trials across its range do as well."], ""
        )
    untold = [name for name in names if found[name].matters is None]
    for name in untold[-1:]:
        said = f"These trials cannot tell whether {' or '.join(untold)} matters."
        found[name] = found[name]._replace(findings=[*found[name].findings, said])
    return found
