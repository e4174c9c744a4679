"""A comparison's variants, side by side."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxdescent.results.plot_axes import draw, is_wide, literal, scale_y
from jaxdescent.results.plot_sweep import draw_rates
from jaxdescent.results.standings import ComparisonRecord, curve


def plot_comparison(
    comparison: ComparisonRecord, kind: str, ax: Axes | None, label: str | None
) -> Any:
    standings = comparison.standings

    def named(variant: str) -> str:
        return f"{label}: {variant}" if label else variant

    def scores(ax: Axes) -> None:
        values, errors = np.array([(s.score, s.interval) for s in standings]).T
        values = np.where(np.isfinite(values), values, np.nan)
        names = [literal(s.variant) for s in standings]
        ax.errorbar(values, names, xerr=errors, fmt="o", capsize=3, label=literal(label))
        ax.yaxis.set_inverted(True)
        ax.set(xlabel=literal(f"{comparison.select}, with its 95% interval"))
        ax.set_xscale("log" if is_wide(values) else "linear")
        ax.grid(axis="y", alpha=0.3)

    def curves(ax: Axes) -> None:
        for name in (s.variant for s in standings if s.variant in comparison.finals):
            steps, values = curve(comparison.finals[name])
            ax.plot(steps / steps[-1], values.mean(axis=0), label=literal(named(name)))
        ax.set(xlabel="share of the budget", ylabel=literal(comparison.select))
        scale_y(ax)

    def rates(ax: Axes) -> None:
        for standing in standings:
            draw_rates(
                ax, comparison.sweeps[standing.variant], named(standing.variant), marks=False
            )

    return draw({"scores": scores, "curves": curves, "rates": rates}, kind, ax)
