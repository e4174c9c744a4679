"""Pictures of results. Each function draws on the axes it is given, and returns them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib import pyplot as plt
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from jaxdescent.lane.state import Status
from jaxdescent.results.comparison import Comparison, curve
from jaxdescent.results.run import Run, Surface
from jaxdescent.results.sweep import Sweep
from jaxdescent.results.tables import shown

MOST_CURVES = 32


def _text(text: Any) -> Any:
    """As written: matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    if text is None:
        return None
    return " " * str(text).startswith("_") + str(text).replace("$", r"\$")


def _draw(drawers: dict[str, Callable[[Any], None]], kind: str, ax: Any) -> Any:
    if kind not in drawers:
        raise ValueError(f"kind is {kind!r}; give one of {', '.join(map(repr, drawers))}")
    ax = ax or plt.subplots(layout="constrained")[1]
    drawers[kind](ax)
    if ax.get_legend_handles_labels()[0]:
        # Finding the best place would look at every cell of a heat map.
        ax.legend(fontsize="small", loc="upper left" if kind == "heatmap" else "best")
    return ax


def _is_wide(values: np.ndarray) -> bool:
    """Whether the values call for a log scale."""
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() >= 0 and values.max() > 10 * values.min())


def _scale_y(ax: Any) -> None:
    values = np.concatenate([np.zeros(0), *(np.ravel(line.get_ydata()) for line in ax.lines)])
    ax.set_yscale("log" if _is_wide(values.astype(float)) else "linear")


def _rates(ax: Any, sweep: Sweep, label: str | None, marks: bool = True) -> None:
    rates, scores = (
        np.sort(sweep.learning_rates),
        sweep.along_rates(sweep.merit) * sweep.ranking.sign,
    )
    scores = np.where(np.isfinite(scores), scores, np.nan)
    status = sweep.along_rates(sweep.outcome.status.reshape(sweep.shape))
    (line,) = ax.plot(
        rates, scores.mean(axis=1), marker="." if len(rates) <= 64 else "", label=_text(label)
    )
    colour = line.get_color()
    ax.fill_between(rates, scores.min(axis=1), scores.max(axis=1), color=colour, alpha=0.2, lw=0)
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
    ax.set(xscale="log", xlabel="learning rate", ylabel=_text(sweep.select))
    _scale_y(ax)


def _spread_of_runs(ax: Any, sweep: Sweep) -> list[tuple[Run, Any]]:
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


def _curve(ax: Any, run: Run, label: str | None, colour: Any = None) -> Any:
    style = ":" if run.status == "diverged" else "-"
    (line,) = ax.plot(run.history.step, run.history.loss, style, color=colour, label=_text(label))
    ax.set(xlabel="step", ylabel="loss")
    _scale_y(ax)
    return line


def _run_curves(ax: Any, run: Run, label: str | None) -> None:
    history = run.history
    if history.validation_loss is None:
        _curve(ax, run, label)
        return
    line = _curve(ax, run, label or "training")
    name = _text(f"{label}, validation" if label else "validation")
    ax.plot(
        history.evaluation_step, history.validation_loss, "--", color=line.get_color(), label=name
    )


def _sweep_curves(ax: Any, sweep: Sweep, label: str | None) -> None:
    runs = _spread_of_runs(ax, sweep)
    for number, (run, colour) in enumerate(runs):
        _curve(ax, run, None if number else label, colour)
    start = sweep.outcome.start_scores[:, 0].max()
    if start > 0 and ax.get_ylim()[1] > 100 * start:  # else the diverging runs flatten all others
        ax.set_ylim(top=100 * start)


def _heatmap(ax: Any, sweep: Sweep, label: str | None) -> None:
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
    norm = LogNorm(finite[finite > 0].min(), clip=True) if _is_wide(finite) else None
    # Cells are centred on a log scale, so the rates go in as powers of ten.
    steps = np.diff(heights[up])
    logarithmic = is_scale and heights.min() > 0 and steps[-1] > 2 * steps[0]
    ys = np.log10(heights) if logarithmic else heights
    xs = np.log10(np.maximum(sweep.learning_rates, 1e-12))
    palette = "viridis" + "_r" * (sweep.ranking.sign > 0)
    mesh = ax.pcolormesh(xs[across], ys[up], cells, norm=norm, cmap=palette, rasterized=True)
    ax.figure.colorbar(mesh, ax=ax, label=_text(sweep.select))
    for axis in (ax.xaxis, ax.yaxis)[: 1 + logarithmic]:
        axis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
        axis.get_major_locator().set_params(integer=True)
    if not is_scale:
        ax.set_yticks(heights, [_text(shown(value)) for value in values])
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
        facecolor="lightgrey", xlabel="learning rate", ylabel=_text(name), title=_text(label) or ""
    )


def _points(run: Run) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """The path as (steps, numbers), and the function from a row of it back to params."""
    if run.history.params is None:
        raise ValueError("kind is 'path', but no params were recorded; run with record_params=True")
    final, tree = jax.tree.flatten(run.params)
    path = jax.tree.leaves(run.history.params)
    moving = [n for n, leaf in enumerate(path) if np.ndim(leaf) > np.ndim(final[n])]
    columns = [np.reshape(path[n], (len(path[n]), -1)).astype(float) for n in moving]
    points = np.concatenate(columns, axis=1)
    if points.shape[1] > 2:
        raise ValueError(
            f"kind is 'path', which shows 1 or 2 numbers, but params has {points.shape[1]}"
        )

    def to_params(row: Any) -> Any:
        parts = dict(zip(moving, [row] if len(moving) == 1 else row, strict=True))
        return tree.unflatten(
            [parts[n].reshape(np.shape(x)) if n in parts else x for n, x in enumerate(final)]
        )

    return points, to_params


def _paths(ax: Any, runs: Sequence[tuple[Run, Any]], label: str | None, f: Any) -> None:
    paths = [_points(run)[0] for run, _ in runs]
    first, to_params = runs[0][0], _points(runs[0][0])[1]
    surface: Surface | None = (
        first.surface if f is None else jax.vmap(lambda row: f(to_params(row)))
    )
    if surface is None:
        raise ValueError("a loaded result has no loss function; pass it as f=lambda params: ...")
    sound = [p for p, (run, _) in zip(paths, runs, strict=True) if run.status != "diverged"]
    seen = np.concatenate(sound or [path[:5] for path in paths])
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin = 0.25 * np.where(high > low, high - low, 1)
    low, high = low - margin, high + margin
    if not ax.get_autoscalex_on():  # keep what is in view there, and redraw the ground
        limits = np.array([ax.get_xlim(), ax.get_ylim()])[: len(low)]
        low, high = np.minimum(low, limits[:, 0]), np.maximum(high, limits[:, 1])
        for ground in ax.findobj(lambda artist: artist.get_gid() == "ground"):
            ground.remove()
    if len(low) == 1:
        xs = np.linspace(low, high, 400)
        heights = np.asarray(surface(xs))
        ax.plot(xs, heights, color="grey", lw=1, gid="ground", zorder=1)
        paths = [np.column_stack([path, surface(path)]) for path in paths]
        bottom, top = np.nanmin(heights), np.nanmax(heights[np.isfinite(heights)])
        ax.set(xlabel="parameter", ylabel="loss", ylim=(bottom - (top - bottom) / 20, top))
    else:
        xs, ys = np.meshgrid(*np.linspace(low, high, 100).T)
        heights = np.ma.masked_invalid(surface(np.column_stack([xs.ravel(), ys.ravel()])))
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.05, 1, 14) ** 2))
        ax.contour(
            xs, ys, heights.reshape(xs.shape), levels, colors="grey", linewidths=0.5
        ).set_gid("ground")
        ax.set(xlabel="first parameter", ylabel="second parameter", ylim=(low[1], high[1]))
    for number, (path, (_, colour)) in enumerate(zip(paths, runs, strict=True)):
        (line,) = ax.plot(*path.T, ".-", color=colour, lw=1, label=None if number else _text(label))
        ax.plot(*path[0], "o", color=line.get_color(), mfc="white")
    ax.set_xlim(low[0], high[0])


def plot_run(run: Run, kind: str, ax: Any, label: str | None, f: Any) -> Any:
    drawers = {
        "curves": lambda ax: _run_curves(ax, run, label),
        "path": lambda ax: _paths(ax, [(run, None)], label, f),
    }
    return _draw(drawers, kind, ax)


def plot_sweep(sweep: Sweep, kind: str, ax: Any, label: str | None, f: Any) -> Any:
    drawers = {
        "rates": lambda ax: _rates(ax, sweep, label, marks=label is None),
        "curves": lambda ax: _sweep_curves(ax, sweep, label),
        "heatmap": lambda ax: _heatmap(ax, sweep, label),
        "path": lambda ax: _paths(ax, _spread_of_runs(ax, sweep), label, f),
    }
    return _draw(drawers, kind, ax)


def plot_comparison(comparison: Comparison, kind: str, ax: Any, label: str | None) -> Any:
    standings = comparison.standings

    def named(variant: str) -> str:
        return f"{label}: {variant}" if label else variant

    def scores(ax: Any) -> None:
        values, errors = np.array([(s.score, s.interval) for s in standings]).T
        values = np.where(np.isfinite(values), values, np.nan)
        names = [_text(s.variant) for s in standings]
        ax.errorbar(values, names, xerr=errors, fmt="o", capsize=3, label=_text(label))
        ax.yaxis.set_inverted(True)
        ax.set(xlabel=_text(f"{comparison.select}, with its 95% interval"))
        ax.set_xscale("log" if _is_wide(values) else "linear")
        ax.grid(axis="y", alpha=0.3)

    def curves(ax: Any) -> None:
        for name in (s.variant for s in standings if s.variant in comparison.finals):
            steps, values = curve(comparison.finals[name])
            ax.plot(steps / steps[-1], values.mean(axis=0), label=_text(named(name)))
        ax.set(xlabel="share of the budget", ylabel=_text(comparison.select))
        _scale_y(ax)

    def rates(ax: Any) -> None:
        for standing in standings:
            _rates(ax, comparison.sweeps[standing.variant], named(standing.variant), marks=False)

    return _draw({"scores": scores, "curves": curves, "rates": rates}, kind, ax)
