"""A comparison's variants, side by side."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxdescent.results.noise import half_width
from jaxdescent.results.plot_axes import draw, is_wide, literal
from jaxdescent.results.plot_curves import draw_course
from jaxdescent.results.plot_rates import along_rates, draw_line, frame_scores
from jaxdescent.results.standings import ComparisonRecord, every_score
from jaxdescent.trace.checks import one_of


def plot_comparison(
    comparison: ComparisonRecord,
    kind: str,
    ax: Axes | None,
    label: str | None,
    score: str | None,
    smooth: int | None,
) -> Any:
    variants, finals, shown = list(comparison.ranks), comparison.finals, score or comparison.select

    def named(variant: str) -> str:
        return f"{label}: {variant}" if label else variant

    def scores(ax: Axes) -> None:
        every = {name: every_score(final) for name, final in finals.items()}
        for own in every.values():
            one_of("score", shown, own)
        samples = [every[name][shown] if name in every else np.full(2, np.nan) for name in variants]
        samples = [np.where(np.isfinite(x), x, np.nan) for x in samples]
        values, errors = np.array([(x.mean(), half_width(x)) for x in samples]).T
        names = list(map(literal, variants))
        ax.errorbar(values, names, xerr=errors, fmt="o", capsize=3, label=literal(label))
        ax.set_ylim(max(*ax.get_ylim(), len(names) - 0.5), -0.5)
        ax.set(xlabel=literal(f"{shown}, with its 95% interval"))
        ax.set_xscale("log" if is_wide(values) else "linear")
        ax.grid(axis="y", alpha=0.3)

    def curves(ax: Axes) -> None:
        scored = [name for name in variants if name in finals]
        as_share = len({finals[name].parts[0].history_steps[-1] for name in scored}) > 1
        for name in scored:
            draw_course(
                ax, finals[name], 0, shown, smooth, as_share=as_share, label=literal(named(name))
            )
        ax.set_xlabel("share of the budget" if as_share else "step")
        for name in scored[:1]:
            frame_scores(ax, finals[name], shown, 0.12)

    def rates(ax: Axes) -> None:
        sweeps = list(map(comparison.along_rates, variants))
        for name, sweep in zip(variants, sweeps, strict=True):
            won = finals[name].learning_rates[0] if name in finals else None
            draw_line(ax, sweep, along_rates(sweep), shown, named(name), marks=False, star=won)
        where = ["each at its winning settings"] * any(sweep.grid for sweep in sweeps)
        where += ["on the seeds of tuning"] * any(sweep.is_random for sweep in sweeps)
        ax.set_title(", ".join(where), fontsize="medium")
        frame_scores(ax, sweeps[0], shown)

    return draw({"scores": scores, "curves": curves, "rates": rates}, kind, ax)
