"""What all the plots do with their axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from jaxdescent.trace.checks import one_of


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
        # Finding the best place would look at every cell of a heat map.
        ax.legend(fontsize="small", loc="upper left" if kind == "heatmap" else "best")
    return ax


def is_wide(values: np.ndarray) -> bool:
    """Whether the values call for a log scale."""
    values = values[np.isfinite(values)]
    return bool(values.size and values.min() >= 0 and values.max() > 10 * values.min())


def scale_y(ax: Axes) -> None:
    values = np.concatenate([np.zeros(0), *(np.ravel(line.get_ydata()) for line in ax.lines)])
    ax.set_yscale("log" if is_wide(values.astype(float)) else "linear")


def keep_in_view(ax: Axes, start: float, best: float) -> None:
    """Cuts off what is far worse than the start, which would flatten all the rest."""
    low, high = ax.get_ylim()
    is_log = ax.get_yscale() == "log"
    limit = 4 * start if is_log and best < start else start + (start - best) / 2
    if best < start and limit < high:
        ax.set_ylim(max(low, best / 1.5) if is_log else max(low, best - (limit - best) / 20), limit)
    elif start < best and low < limit:
        ax.set_ylim(limit, min(high, best + (best - limit) / 20))
