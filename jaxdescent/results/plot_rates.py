"""A sweep's score against its rates, over the decades in which training does some good."""

from typing import Any

import numpy as np

from jaxdescent.core.state import Status
from jaxdescent.results.plot_axes import drawn_heights, keep_in_view, literal, plain_ticks, scale_y
from jaxdescent.results.runs import SweepRecord
from jaxdescent.results.tables import shown
from jaxdescent.trace.checks import one_of

ALL_SHOWN, MARGIN = 7, 1.3  # decades: of a sweep that is not cropped, and beyond the useful rates
MOST_LINES = 10


def useful_rates(sweep: SweepRecord) -> np.ndarray:
    """For each rate, whether it gains a tenth of what the best does, or is near one that does."""
    rates, column = sweep.learning_rates, sweep.ranking.column
    starts = sweep.ranking.sign * sweep.start_scores[..., column].mean(axis=-1)
    gains = np.nan_to_num(starts - sweep.means, nan=-np.inf).reshape(len(rates), -1).max(axis=1)
    if not gains.max() > 0 or rates.max() <= rates[rates > 0].min(initial=np.inf) * 10**ALL_SHOWN:
        return np.ones(len(rates), bool)
    good = rates[gains >= gains.max() / 10]
    return (good.min() / 10**MARGIN <= rates) & (rates <= good.max() * 10**MARGIN)


def final_scores(sweep: SweepRecord, score: str | None) -> np.ndarray:
    """`(settings, seeds)`; NaN where a run cannot win."""
    values = sweep.over_folds(sweep.scores[one_of("score", score or sweep.select, sweep.scores)])
    return np.where(np.isfinite(sweep.merit), values, np.nan).reshape(sweep.means.size, -1)


def frame_scores(ax: Any, sweep: SweepRecord, score: str | None, hidden_share: float = 0) -> None:
    """Of a score that rises, this share of what is drawn may be cut off, to show the rest."""
    score, heights = score or sweep.select, drawn_heights(ax)
    ax.set_ylabel(literal(score))
    scale_y(ax)
    if sweep.best_index is None or not len(heights):
        return
    start = sweep.start_scores[sweep.best_index][list(sweep.scores).index(score)]
    if sweep.scores[score][sweep.best_index[:-1]].mean() <= start:
        keep_in_view(ax, start, heights.min())
    else:
        low = max(np.quantile(heights, hidden_share), start - (heights.max() - start) / 2)
        margin = (heights.max() - low) / 10 or 0.01
        ax.set(yscale="linear", ylim=(low - margin, heights.max() + margin))
    plain_ticks(ax)


def slice_title(sweep: SweepRecord, free: str | None) -> str:
    held = [n for n, values in sweep.grid.items() if n != free and len(values) > 1]
    return ", ".join(f"at {name}={shown(sweep.best_settings[name])}" for name in held).replace(
        ", at", ","
    )


def draw_line(
    ax: Any,
    sweep: SweepRecord,
    settings: np.ndarray,
    score: str | None,
    label: str | None,
    marks: bool,
    star: float | None = None,
) -> None:
    """Of settings that differ in their rate. `star` is the rate to mark, if not the best."""
    rows = settings // (sweep.means.size // len(sweep))
    order = np.argsort(sweep.learning_rates[rows], kind="stable")
    order = order[useful_rates(sweep)[rows[order]]]
    settings, rates = settings[order], sweep.learning_rates[rows[order]]
    status = sweep.codes.reshape(sweep.means.size, -1)[settings]
    ran = ~(status == Status.PRUNED).any(axis=1)  # the line passes over those that were stopped
    scores = final_scores(sweep, score)[settings[ran]]
    style = "." if sweep.trials else ".-" if len(rates) <= 64 else "-"  # trials form no curve
    colour = ax.plot(rates[ran], scores.mean(axis=1), style, label=literal(label))[0].get_color()
    spread = ax.vlines if sweep.trials else ax.fill_between
    spread(
        rates[ran],
        scores.min(axis=1),
        scores.max(axis=1),
        color=colour,
        alpha=0.2,
        lw=bool(sweep.trials),
    )
    height = 1.01 - 0.03 * sum(line.get_marker() != "*" for line in ax.lines)  # a row for each line
    for code, marker in ((Status.DIVERGED, "x"), (Status.FAILED, "+"), (Status.PRUNED, "|")):
        if len(lost := rates[(status == code).any(axis=1)]):
            name, top = code.name.lower() if marks else None, np.full(len(lost), height)
            ax.scatter(
                lost,
                top,
                color=colour,
                marker=marker,
                transform=ax.get_xaxis_transform(),
                label=name,
            )
            ax.update_datalim(np.column_stack([lost, top]), updatey=False)
    marked = settings if star is None else settings[rates == star]
    if (best := sweep.best_among(marked) if len(marked) else None) is not None:
        rate, height = (
            sweep.settings_of(best)["learning_rate"],
            final_scores(sweep, score)[best].mean(),
        )
        ax.plot(
            rate,
            height,
            "*",
            color=colour,
            ms=13,
            mec="black",
            label=f"best: {rate:.3g}" if marks else None,
        )
    ax.set(xscale="log", xlabel="learning rate")


def along_rates(sweep: SweepRecord) -> np.ndarray:
    return sweep.along_rates(sweep.lanes[..., 0] // sweep.shape[-1])


def draw_rates(
    ax: Any, sweep: SweepRecord, label: str | None, by: str | None, score: str | None
) -> None:
    if by is None and label is None:
        by = next((n for n, values in sweep.grid.items() if 1 < len(values) <= MOST_LINES), None)
    if by is None:
        draw_line(ax, sweep, along_rates(sweep), score, label, marks=label is None)
    else:
        values, places = sweep.axis(by)
        if len(values) > MOST_LINES:
            raise ValueError(
                f"by is {by!r}, which has {len(values)} values, too many for a line each; plot "
                "'heatmap' or 'settings'"
            )
        held = np.ones(len(places), bool)
        for others in (sweep.axis(name)[1] for name in sweep.grid if name != by):
            held &= others == others[sweep.best_lane // sweep.shape[-1]]
        for place, value in enumerate(values):
            name = f"{label}, " * bool(label) + f"{by}={shown(value)}"
            draw_line(ax, sweep, np.flatnonzero(held & (places == place)), score, name, marks=False)
    if title := slice_title(sweep, by):
        ax.set_title(literal(title), fontsize="medium")
    frame_scores(ax, sweep, score)
