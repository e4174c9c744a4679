"""What all the plots do with their axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from jaxdescent.trace.checks import one_of

_BELOW: dict[str, Any] = {
    "loc": "upper center",
    "bbox_to_anchor": (0.5, -0.14),
    "ncols": 2,
    "frameon": False,
}


def literal(text: Any) -> Any:
    """As written: matplotlib reads `$` as mathematics, and hides labels that start with `_`."""
    if text is None:
        return None
    return " " * str(text).startswith("_") + str(text).replace("$", r"\$")


def draw(drawers: dict[str, Callable[[Any], None]], kind: str, ax: Axes | None) -> Axes:
    one_of("kind", kind, drawers)
    ax = ax or plt.subplots(layout="constrained")[1]
    drawers[kind](ax)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", **(_BELOW if kind == "heatmap" else {}))
    return ax


def is_wide(values: np.ndarray) -> bool:
    """Whether the values call for a log scale."""
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() >= 0 and values.max() > 10 * values.min())


def drawn_heights(ax: Axes) -> np.ndarray:
    values = np.concatenate([np.zeros(0), *(np.ravel(line.get_ydata()) for line in ax.lines)])
    return values.astype(float)[np.isfinite(values.astype(float))]


def scale_y(ax: Axes) -> None:
    ax.set_yscale("log" if is_wide(drawn_heights(ax)) else "linear")


def plain_ticks(ax: Axes) -> None:
    """Over few decades, 0.2 reads better than a power of ten."""
    low, high = ax.get_ylim()
    if ax.get_yscale() == "log" and low > 1e-4 and high < min(1e4, 300 * low):
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())


def keep_in_view(ax: Axes, start: float, best: float) -> None:
    """Cuts off what is far worse than the start, which would flatten all the rest."""
    low, high = ax.get_ylim()
    is_log = ax.get_yscale() == "log"
    limit = 4 * start if is_log else start + (start - best) / 2
    if best < start and limit < high:
        ax.set_ylim(max(low, best / 1.5) if is_log else max(low, best - (limit - best) / 20), limit)
