"""Which plot of a sweep to draw, and its runs' curves and paths."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from jaxdescent.results.plot_axes import draw, literal
from jaxdescent.results.plot_curves import draw_course
from jaxdescent.results.plot_rates import (
    MOST_LINES,
    along_rates,
    draw_rates,
    frame_scores,
    slice_title,
    useful_rates,
)
from jaxdescent.results.plot_run import draw_paths
from jaxdescent.results.plot_settings import draw_heatmap, draw_settings
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import shown
from jaxdescent.trace.checks import one_of

MOST_CURVES, MOST_BANDS, BEST_TRIALS = 32, 8, 5


def _across_rates(ax: Any, sweep: SweepRecord) -> list[tuple[int, Any]]:
    """Up to `MOST_CURVES` settings, each with its colour; it adds the colour bar."""
    is_shown = useful_rates(sweep)[order := np.argsort(sweep.learning_rates, kind="stable")]
    settings, rates = along_rates(sweep)[is_shown], sweep.learning_rates[order][is_shown]
    places = np.linspace(0, len(rates) - 1, min(len(rates), MOST_CURVES)).round().astype(int)
    colours = ScalarMappable(
        (LogNorm if rates[0] > 0 else Normalize)(rates[0], rates[-1]), "plasma"
    )
    ax.figure.colorbar(colours, ax=ax, label="learning rate")
    if title := slice_title(sweep, None):
        ax.set_title(literal(title), fontsize="medium")
    return [(settings[place], colours.to_rgba(rates[place])) for place in places]


def _curves(
    ax: Any, sweep: SweepRecord, label: str | None, by: str | None, score: str, smooth: int | None
) -> None:
    prefix, best = f"{label}, " * bool(label), sweep.best_lane // sweep.shape[-1]
    if by is not None:
        bests = [(x, n) for x, n in sweep.best_along(by) if n is not None]
        bests = (
            bests
            if len(bests) <= MOST_LINES
            else sorted(bests, key=lambda pair: sweep.means.ravel()[pair[1]])[:MOST_LINES]
        )
        lines = [(n, {"label": literal(f"{prefix}{by}={shown(x)}")}) for x, n in bests]
    elif sweep.trials:
        rows = dict.fromkeys([best, *np.argsort(sweep.means, kind="stable")[:BEST_TRIALS].tolist()])
        lines = [(n, {"label": literal(f"{prefix}trial {n}")}) for n in list(rows)[:BEST_TRIALS]]
    else:
        lines = [(n, {"color": colour}) for n, colour in _across_rates(ax, sweep)]
        lines[0][1]["label"] = literal(label)
    for setting, style in lines:
        band = len(lines) <= MOST_BANDS or setting == best
        draw_course(ax, sweep, setting, score, smooth, band=band, **style)
    ax.set_xlabel("step")
    frame_scores(ax, sweep, score, 0.12)


def _paths(ax: Any, sweep: SweepRecord, label: str | None, f: Any) -> None:
    draw_paths(
        ax, [(sweep[sweep.index_of(n)], colour) for n, colour in _across_rates(ax, sweep)], label, f
    )


def plot_sweep(
    sweep: SweepRecord,
    kind: str,
    ax: Any,
    label: str | None,
    by: str | None,
    score: str | None,
    smooth: int | None,
    f: Any,
) -> Any:
    drawers: dict[str, Callable[[Any], None]] = {
        "rates": lambda ax: draw_rates(ax, sweep, label, by, score),
        "curves": lambda ax: _curves(ax, sweep, label, by, score or "loss", smooth),
        "heatmap": lambda ax: draw_heatmap(ax, sweep, label, by, score),
        "path": lambda ax: _paths(ax, sweep, label, f),
    }
    if one_of("kind", kind, [*drawers, "settings"]) == "settings":
        return draw_settings(ax, sweep, label, score)
    return draw(drawers, kind, ax)
