"""A sweep's score against its rates and grid, and its runs' curves."""

from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from jaxdescent.core.state import Status
from jaxdescent.results.plot_axes import draw, is_wide, literal, scale_y
from jaxdescent.results.plot_run import draw_curve, draw_paths
from jaxdescent.results.record import RunRecord
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import shown

MOST_CURVES = 32


def draw_rates(ax: Any, sweep: SweepRecord, label: str | None, marks: bool = True) -> None:
    rates = np.sort(sweep.learning_rates)
    scores = sweep.along_rates(sweep.merit) * sweep.ranking.sign
    scores = np.where(np.isfinite(scores), scores, np.nan)
    status = sweep.along_rates(sweep.outcome.status.reshape(sweep.shape))
    style = "." if sweep.trials else ".-" if len(rates) <= 64 else "-"  # trials form no curve
    colour = ax.plot(rates, scores.mean(axis=1), style, label=literal(label))[0].get_color()
    spread = ax.vlines if sweep.trials else ax.fill_between
    spread(
        rates,
        scores.min(axis=1),
        scores.max(axis=1),
        color=colour,
        alpha=0.2,
        lw=bool(sweep.trials),
    )
    for code, marker in ((Status.DIVERGED, "x"), (Status.PRUNED, "|")):
        if len(lost := rates[(status == code).any(axis=1)]):
            name = code.name.lower() if marks else None
            top = np.full(len(lost), 0.98)
            ax.scatter(
                lost,
                top,
                color=colour,
                marker=marker,
                transform=ax.get_xaxis_transform(),
                label=name,
            )
            ax.update_datalim(np.column_stack([lost, top]), updatey=False)
    if sweep.best_index is not None:
        rate = sweep.learning_rates[sweep.best_index[0]]
        best = sweep.scores[sweep.select][sweep.best_index[:-1]].mean()
        ax.plot(
            rate,
            best,
            "*",
            color=colour,
            ms=13,
            mec="black",
            label=f"best: {rate:.3g}" if marks else None,
        )
    ax.set(xscale="log", xlabel="learning rate", ylabel=literal(sweep.select))
    scale_y(ax)


def _spread_of_runs(ax: Any, sweep: SweepRecord) -> list[tuple[RunRecord, Any]]:
    """Up to `MOST_CURVES` runs across the rates, each with its colour; it adds the colour bar."""
    order = np.argsort(sweep.learning_rates)
    places = np.linspace(0, len(order) - 1, min(len(order), MOST_CURVES)).round().astype(int)
    rest = sweep.best_index[1:] if sweep.best_index else (0,) * (len(sweep.shape) - 1)
    rates = sweep.learning_rates
    colours = ScalarMappable(
        (LogNorm if rates.min() > 0 else Normalize)(rates.min(), rates.max()), "plasma"
    )
    ax.figure.colorbar(colours, ax=ax, label="learning rate")
    return [(sweep[(i, *rest)], colours.to_rgba(rates[i])) for i in order[places]]


def _sweep_curves(ax: Any, sweep: SweepRecord, label: str | None) -> None:
    runs = _spread_of_runs(ax, sweep)
    for number, (run, colour) in enumerate(runs):
        draw_curve(ax, run, None if number else label, colour)
    start = sweep.outcome.start_scores[:, 0].max()
    if start > 0 and ax.get_ylim()[1] > 100 * start:  # else the diverging runs flatten all others
        ax.set_ylim(top=100 * start)


def _heatmap(ax: Any, sweep: SweepRecord, label: str | None) -> None:
    if not sweep.grid:
        raise ValueError("kind is 'heatmap', but the sweep has no grid; sweep with grid={...}")
    name, values = next(iter(sweep.grid.items()))
    others = sweep.best_index[2:-1] if sweep.best_index else (0,) * (len(sweep.grid) - 1)
    means = sweep.merit.mean(axis=-1)[(slice(None), slice(None), *others)] * sweep.ranking.sign
    is_scale = len(values) > 12 and all(isinstance(value, int | float) for value in values)
    heights = np.array(values, float) if is_scale else np.arange(len(values))
    across, up = np.argsort(sweep.learning_rates), np.argsort(heights)
    cells = np.ma.masked_invalid(means[across][:, up].T)
    finite = cells.compressed()
    norm = LogNorm(finite[finite > 0].min(), clip=True) if is_wide(finite) else None
    # Cells are centred on a log scale, so the rates go in as powers of ten.
    steps = np.diff(heights[up])
    logarithmic = is_scale and heights.min() > 0 and steps[-1] > 2 * steps[0]
    ys = np.log10(heights) if logarithmic else heights
    xs = np.log10(np.maximum(sweep.learning_rates, 1e-12))
    palette = "viridis" + "_r" * (sweep.ranking.sign > 0)
    mesh = ax.pcolormesh(xs[across], ys[up], cells, norm=norm, cmap=palette, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=literal(sweep.select))
    for axis in (ax.xaxis, ax.yaxis)[: 1 + logarithmic]:
        axis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
        axis.get_major_locator().set_params(integer=True)
    if not is_scale:
        ax.set_yticks(heights, [literal(shown(value)) for value in values])
    if sweep.best_index:
        ax.plot(
            xs[sweep.best_index[0]],
            ys[sweep.best_index[1]],
            "*",
            color="red",
            mec="white",
            ms=13,
            label="best",
        )
    if cells.mask.any():
        ax.scatter([], [], color="lightgrey", marker="s", label="diverged or pruned")
    ax.set(
        facecolor="lightgrey",
        xlabel="learning rate",
        ylabel=literal(name),
        title=literal(label) or "",
    )


def plot_sweep(sweep: SweepRecord, kind: str, ax: Any, label: str | None, f: Any) -> Any:
    drawers = {
        "rates": lambda ax: draw_rates(ax, sweep, label, marks=label is None),
        "curves": lambda ax: _sweep_curves(ax, sweep, label),
        "heatmap": lambda ax: _heatmap(ax, sweep, label),
        "path": lambda ax: draw_paths(ax, _spread_of_runs(ax, sweep), label, f),
    }
    return draw(drawers, kind, ax)
