"""A sweep's score against its other settings: a heatmap, or a panel for each."""

import math
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.colors import FuncNorm

from jaxdescent.core.state import Status
from jaxdescent.results.plot_axes import is_wide, literal, plain_ticks
from jaxdescent.results.plot_rates import MOST_LINES, final_scores, slice_title, useful_rates
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.surrogate import on_its_scale
from jaxdescent.results.tables import digits_to_show, shown

MOST_DOTS = 5000


def _sign(sweep: SweepRecord, score: str | None) -> int:
    """-1 if more is better. For a metric that is not selected, its way from the start shows it."""
    if score in (None, sweep.select) or score not in sweep.metrics:
        return sweep.ranking.sign if score in (None, sweep.select) else 1
    index, column = sweep.best_index or (0,) * len(sweep.shape), list(sweep.scores).index(score)
    return -1 if sweep.final_scores[index][column] > sweep.start_scores[index][column] else 1


def _near_the_best(values: np.ndarray, sign: int) -> tuple[FuncNorm, list[float]]:
    """Colours go by the logarithm of the gap to the best, and these ticks share them evenly."""
    merits = np.unique(sign * values[np.isfinite(values)])
    merits = merits if len(merits) > 1 else np.append(merits, 0)[0] + np.arange(2)
    best, worst = merits[0], merits[max(1, len(merits) * 9 // 10 - 1)]
    least = merits[max(1, len(merits) // 10)] - best

    def forward(x: np.ndarray) -> np.ndarray:
        return sign * np.arcsinh((sign * x - best) / least)

    def back(x: np.ndarray) -> np.ndarray:
        return sign * (best + least * np.sinh(sign * x))

    low, high = sorted([sign * best, sign * worst])
    first, last = forward(np.array([low, high]))
    return FuncNorm((forward, back), low, high), back(np.linspace(first, last, 6)).tolist()


def _lost(sweep: SweepRecord, rows: np.ndarray) -> str:
    words = ("diverged", "failed", "pruned", "interrupted")
    return " or ".join(word for word in words if word in sweep.status[rows]) or "not finite"


def _cells(ax: Any, sweep: SweepRecord, name: str, means: np.ndarray, **colours: Any) -> Any:
    values, index = sweep.grid[name], sweep.best_index or (0,) * len(sweep.shape)
    heights, scale = on_its_scale(values)
    is_labelled = len(values) <= 12 or scale in ("labels", "logit")
    up = np.argsort(heights, kind="stable")
    heights = np.argsort(up) if is_labelled else heights / (math.log(10) if scale == "log" else 1)
    across = np.argsort(sweep.learning_rates)
    is_pruned = (sweep.codes == Status.PRUNED).reshape(len(sweep), -1).all(axis=1)
    across = across[(useful_rates(sweep) & ~is_pruned)[across]]
    # Cells are centred on a log scale, so the rates go in as powers of ten.
    powers = np.log10(np.maximum(sweep.learning_rates, 1e-12))
    cells = np.ma.masked_invalid(means[across][:, up].T)
    mesh = ax.pcolormesh(
        powers[across], heights[up], cells, shading="nearest", rasterized=True, **colours
    )
    for axis in (ax.xaxis, ax.yaxis)[: 1 + (scale == "log" and not is_labelled)]:
        axis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
        axis.get_major_locator().set_params(integer=True)
    if is_labelled:
        ax.set_yticks(heights, [literal(shown(value)) for value in values])
    if sweep.best_index:
        height = heights[index[1 + list(sweep.grid).index(name)]]
        ax.plot(powers[index[0]], height, "*", color="red", mec="white", ms=13, label="best")
    if cells.mask.any():
        ax.scatter([], [], color="lightgrey", marker="s", label=_lost(sweep, across))
    ax.set_facecolor("lightgrey")
    return mesh


def _positions(axis: Any, values: list[Any]) -> np.ndarray:
    """Where each value stands on this axis of a plot, which gets its scale and its ticks."""
    places, scale = on_its_scale(values)
    places = places if scale == "labels" else np.array(values, float)
    getattr(axis.axes, f"set_{axis.axis_name}scale")("linear" if scale == "labels" else scale)
    if scale == "labels" or len(values) <= 6:
        axis.set_ticks(places, [literal(shown(value)) for value in values])
        axis.set_ticks([], minor=True)
    return places


def _dots(ax: Any, sweep: SweepRecord, name: str, means: np.ndarray, **colours: Any) -> Any:
    values, places = sweep.axis(name)
    rates, heights, seen = (
        sweep.learning_rates,
        _positions(ax.yaxis, values)[places],
        useful_rates(sweep),
    )
    lost, sound = seen & np.isnan(means), seen & ~np.isnan(means)
    if lost.any():
        ax.scatter(rates[lost], heights[lost], color="grey", marker="x", label=_lost(sweep, lost))
    dots = ax.scatter(rates[sound], heights[sound], c=means[sound], **colours)
    if sweep.best_index:
        row = sweep.best_index[0]
        ax.plot(rates[row], heights[row], "*", color="red", mec="white", ms=13, label="best")
    ax.set_xscale("log")
    return dots


def draw_heatmap(
    ax: Any, sweep: SweepRecord, label: str | None, by: str | None, score: str | None
) -> None:
    names = [*sweep.grid, *sweep.trials]
    if not names or by not in (None, *names):
        raise ValueError(
            f"kind is 'heatmap' and by is {by!r}, but the sweep's other settings are {names}; "
            "sweep with grid={...}, and name one of its axes"
        )
    name = by or next((n for n in names if len(sweep.axis(n)[0]) > 1), names[0])
    index = sweep.best_index or (0,) * len(sweep.shape)
    point = (
        slice(None) if other == name else n for other, n in zip(sweep.grid, index[1:], strict=False)
    )
    means = (
        final_scores(sweep, score).mean(axis=1).reshape(sweep.means.shape)[(slice(None), *point)]
    )
    norm, ticks = _near_the_best(means, sign := _sign(sweep, score))
    drawn = (_cells if sweep.grid else _dots)(
        ax, sweep, name, means, norm=norm, cmap="viridis" + "_r" * (sign > 0)
    )
    digits = digits_to_show(ticks[0], np.diff(ticks).min() * 10) - 1
    bar = ax.figure.colorbar(
        drawn, ax=ax, label=literal(score or sweep.select), extend="max" if sign > 0 else "min"
    )
    bar.set_ticks(ticks, labels=[f"{tick:.{digits}g}" for tick in ticks])
    note = "each dot is a trial, with its own other settings" if len(sweep.trials) > 1 else ""
    title = "; ".join(filter(None, [label, slice_title(sweep, name), note]))
    ax.set(xlabel="learning rate", ylabel=literal(name))
    ax.set_title(literal(title), fontsize="medium")


def draw_settings(
    axes: Any, sweep: SweepRecord, label: str | None, score: str | None
) -> np.ndarray:
    """A dot for each setting, and for an axis of few values, a line through the best at each."""
    names = [n for n in ("learning_rate", *sweep.grid, *sweep.trials) if len(sweep.axis(n)[0]) > 1]
    names = names or ["learning_rate"]
    if axes is None:
        columns = min(len(names), 4 if len(names) != 5 else 5)
        size = 2.6 * columns + 0.8, 2.9 * (rows := math.ceil(len(names) / columns))
        axes = plt.subplots(
            rows, columns, figsize=size, layout="constrained", sharey=True, squeeze=False
        )[1].ravel()
        for spare in axes[len(names) :]:
            spare.remove()
    if len(axes := np.ravel(axes)) < len(names):
        raise ValueError(
            f"ax has {len(axes)} axes, but there are {len(names)} settings; give one for each"
        )
    means, sign = final_scores(sweep, score).mean(axis=1), _sign(sweep, score)
    order = np.argsort(sign * means)[: np.isfinite(means).sum()]
    # The worst quarter would flatten the rest.
    seen = order[: max(math.ceil(len(order) * 3 / 4), 8)]
    seen = seen[:: math.ceil(len(seen) / MOST_DOTS) or 1]
    for ax, name in zip(axes, names, strict=False):
        values, places = sweep.axis(name)
        positions = _positions(ax.xaxis, values)
        (dots,) = ax.plot(
            positions[places[seen]], means[seen], ".", alpha=0.4, label=literal(label)
        )
        if len(values) <= MOST_LINES or sweep.grid:
            bests = [n for _, n in sweep.best_along(name) if n is not None]
            bests = [
                n
                for n in sorted(bests, key=lambda n: positions[places[n]])
                if name != "learning_rate" or sign * means[n] <= sign * means[seen[-1]]
            ]
            ax.plot(positions[places[bests]], means[bests], color=dots.get_color())
        if sweep.best_index:
            best = sweep.best_lane // sweep.shape[-1]
            ax.plot(positions[places[best]], means[best], "*", color="red", mec="white", ms=13)
        ax.set(
            xlabel=literal(name.replace("learning_rate", "learning rate")),
            yscale="log" if is_wide(means[seen]) else "linear",
        )
    plain_ticks(axes[0])
    axes[0].set_ylabel(literal(score or sweep.select))
    if label:
        axes[0].legend(fontsize="small")
    return axes[: len(names)]
