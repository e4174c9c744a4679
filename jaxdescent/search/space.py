"""Reads `space`, and turns points of the unit cube into its values."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxdescent.results.surrogate import is_scale
from jaxdescent.search.trials import plain_value

# A setting's values, or the function that gives its value at each quantile.
Entry = list[Any] | Callable[[np.ndarray], list[Any]]
Space = list[dict[str, Entry]]  # a trial comes from one of these branches
MARGIN = 0.002  # of the quantiles, at each end
LEVELS = np.linspace(0, 1, 5)  # the quantiles at which a setting that cannot be traced is tried
_EXAMPLE = (
    "a dict such as {'weight_decay': scipy.stats.loguniform(1e-4, 1), 'nesterov': [False, True]}"
)


def _at_quantiles(distribution: Any, name: str, quantiles: np.ndarray) -> list[Any]:
    """With no more digits than tell them from their neighbours, so that they print in full."""
    inside = np.clip(quantiles, MARGIN, 1 - MARGIN)
    low, values, high = distribution.ppf(inside + MARGIN / 2 * np.array([[-1], [0], [1]]))
    if not np.isfinite([low, high]).all():
        raise ValueError(
            f"{name} is a distribution whose values are not finite; check its arguments, as in "
            "loguniform(1e-4, 1) or uniform(low, width)"
        )
    if hasattr(distribution, "pmf"):
        return [int(value) for value in values]
    pairs = zip(values.tolist(), high - low, strict=True)
    return [round(x, -math.floor(math.log10(gap))) if gap > 0 else x for x, gap in pairs]


def _among_draws(draws: list[Any], quantiles: np.ndarray) -> list[Any]:
    return [draws[n] for n in np.clip(quantiles * len(draws), 0, len(draws) - 1).astype(int)]


def _entry(given: Any, name: str) -> Entry:
    if hasattr(given, "ppf") and not hasattr(given, "kwds") and callable(given):
        raise TypeError(f"{name} is a family of distributions; call it, as in loguniform(1e-4, 1)")
    if hasattr(given, "ppf"):
        return functools.partial(_at_quantiles, given, name)
    if hasattr(given, "rvs"):
        generator = np.random.RandomState(0)
        draws = [plain_value(given.rvs(random_state=generator), name) for _ in range(512)]
        return functools.partial(_among_draws, sorted(draws, key=None if is_scale(draws) else repr))
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str | Mapping) or not np.iterable(values) or not (values := list(values)):
        raise ValueError(
            f"{name} is {given!r}; give a scipy.stats distribution, or a list of one or more values"
        )
    if isinstance(given, tuple) and len(values) == 2 and all(type(x) is float for x in values):
        raise ValueError(
            f"{name} is {given!r}, which could be a range or two values; write "
            f"scipy.stats.loguniform{given!r} or uniform(low, width) for a range, or a list"
        )
    values = [plain_value(value, name) for value in values]
    return sorted(values) if is_scale(values) else values


def read_space(space: Any) -> Space:
    branches = [space] if isinstance(space, Mapping) else space
    if not (
        isinstance(branches, list | tuple)
        and branches
        and all(isinstance(b, Mapping) for b in branches)
    ):
        raise TypeError(f"space is {space!r}; give {_EXAMPLE}, or a list of such dicts")
    read = [{name: _entry(x, f"space[{name!r}]") for name, x in b.items()} for b in branches]
    for rates in (values_of([branch], "learning_rate") for branch in read):
        if not is_scale(rates) or min(rates, default=1) <= 0:
            raise ValueError(f"space['learning_rate'] gives {rates}; give only numbers above 0")
    return read


def names_in(space: Space) -> list[str]:
    """But for the rate."""
    return list(dict.fromkeys(n for branch in space for n in branch if n != "learning_rate"))


def values_of(space: Space, name: str) -> list[Any]:
    """All that are listed, and the `LEVELS` of a distribution."""
    entries = [branch[name] for branch in space if name in branch]
    return [x for entry in entries for x in (entry(LEVELS) if callable(entry) else entry)]


def at_levels(space: Space, names: Collection[str]) -> Space:
    """With lists in place of these settings' distributions."""

    def listed(entry: Entry) -> list[Any]:
        return list(dict.fromkeys(entry(LEVELS))) if callable(entry) else entry

    return [{n: listed(x) if n in names else x for n, x in branch.items()} for branch in space]


def _branches(space: Space, points: np.ndarray) -> Iterable[tuple[dict[str, Entry], np.ndarray]]:
    """Each, with the rows that take it. A point's last coordinate picks one."""
    picks = np.array(_among_draws(list(range(len(space))), points[:, -1]))
    return ((branch, np.flatnonzero(picks == number)) for number, branch in enumerate(space))


def _centred(coordinates: np.ndarray, count: int) -> np.ndarray:
    return (np.clip(np.floor(coordinates * count), 0, count - 1) + 0.5) / count


def snapped(space: Space, names: list[str], points: np.ndarray) -> np.ndarray:
    """Inside the cube, and for a list, at the middle of its value's share of the axis."""
    points = points.copy()
    for branch, rows in _branches(space, points):
        for axis, entry in enumerate(map(branch.get, names)):
            if isinstance(entry, list):
                points[rows, axis] = _centred(points[rows, axis], len(entry))
            elif entry is not None:
                points[rows, axis] = np.clip(points[rows, axis], 0, 1)
    points[:, -1] = _centred(points[:, -1], len(space))
    return points


def columns_at(space: Space, names: list[str], points: np.ndarray) -> dict[str, list[Any]]:
    """Of the settings that the space has."""
    columns: dict[str, list[Any]] = {
        name: [None] * len(points) for name in names if name in space[0]
    }
    for branch, rows in _branches(space, points):
        for name, column in columns.items():
            entry, quantiles = branch[name], points[rows, names.index(name)]
            values = entry(quantiles) if callable(entry) else _among_draws(entry, quantiles)
            for row, value in zip(rows, values, strict=True):
                column[row] = value
    return columns
