"""A run's curves, and its path over the loss."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxdescent.results.plot_axes import draw, literal, scale_y
from jaxdescent.results.record import RunRecord, Surface


def draw_curve(ax: Axes, run: RunRecord, label: str | None, colour: Any = None) -> Any:
    style = ":" if run.status in ("diverged", "failed") else "-"
    (line,) = ax.plot(run.history.step, run.history.loss, style, color=colour, label=literal(label))
    ax.set(xlabel="step", ylabel="loss")
    scale_y(ax)
    return line


def _run_curves(ax: Axes, run: RunRecord, label: str | None) -> None:
    history = run.history
    if history.validation_loss is None:
        draw_curve(ax, run, label)
        return
    line = draw_curve(ax, run, label or "training")
    name = literal(f"{label}, validation" if label else "validation")
    ax.plot(
        history.evaluation_step, history.validation_loss, "--", color=line.get_color(), label=name
    )


def _points(run: RunRecord) -> tuple[np.ndarray, Callable[[Any], Any]]:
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


def draw_paths(ax: Axes, runs: Sequence[tuple[RunRecord, Any]], label: str | None, f: Any) -> None:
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
        (line,) = ax.plot(
            *path.T, ".-", color=colour, lw=1, label=None if number else literal(label)
        )
        ax.plot(*path[0], "o", color=line.get_color(), mfc="white")
    ax.set_xlim(low[0], high[0])


def plot_run(run: RunRecord, kind: str, ax: Axes | None, label: str | None, f: Any) -> Any:
    drawers = {
        "curves": lambda ax: _run_curves(ax, run, label),
        "path": lambda ax: draw_paths(ax, [(run, None)], label, f),
    }
    return draw(drawers, kind, ax)
