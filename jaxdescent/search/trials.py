"""A table of trials: a rate, and a value of each setting, for every row."""

import itertools
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np

from jaxdescent.core.rows import owned
from jaxdescent.trace.checks import non_negative

Choice = tuple[int, ...]  # for each of some settings, the place of one of its values


@dataclass(frozen=True, eq=False)
class Trials:
    """Unless `places` lists the rows, they are all combinations of the rates and the values."""

    argument: Literal["grid", "trials", "settings", "space"]  # that the caller gave them in
    rates: np.ndarray
    values: dict[str, list[Any]]
    places: dict[str, np.ndarray] | None = None  # in `values`, for each row

    @property
    def shape(self) -> tuple[int, ...]:
        crossed = map(len, self.values.values()) if self.places is None else ()
        return (len(self.rates), *crossed)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _rows(self) -> dict[str, np.ndarray]:
        """Laid out only when needed, so that an impossible grid can be refused first."""
        rows = np.unravel_index(np.arange(self.count), self.shape)
        places = self.places or dict(zip(self.values, rows[1:], strict=False))
        return {"learning_rate": rows[0], **places}

    def column(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A numeric setting's value in these rows."""
        values = self.rates if name == "learning_rate" else np.array(self.values[name], float)
        return values[self._rows[name][rows]]

    def choices(self, names: Sequence[str]) -> list[Choice]:
        """The combinations of these settings that some row has, in order."""
        if self.places is None or not names:
            return list(itertools.product(*(range(len(self.values[name])) for name in names)))
        return sorted(set(zip(*(self.places[name].tolist() for name in names), strict=True)))

    def rows_with(self, names: Sequence[str], choice: Choice) -> np.ndarray:
        matches = [self._rows[name] == place for name, place in zip(names, choice, strict=True)]
        return np.flatnonzero(np.all(matches, axis=0)) if names else np.arange(self.count)

    def at_rates(self, rates: np.ndarray) -> "Trials":
        return replace(self, rates=rates)

    @property
    def listed(self) -> dict[str, list[Any]]:
        """Each setting's value in every row, if the rows were listed."""
        return {n: [self.values[n][i] for i in rows] for n, rows in (self.places or {}).items()}

    @property
    def description(self) -> str:
        """For a checkpoint: the same text in every process."""
        if self.argument == "settings" and not self.values:
            return ""
        return re.sub(r" at 0x\w+", "", repr(self.values if self.places is None else self.listed))


def plain_value(value: Any, name: str) -> Any:
    if isinstance(value, np.generic | jax.Array) and not value.shape:
        value = value if isinstance(value, jax.core.Tracer) else value.item()
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(
            f"{name} holds nan; give numbers, or None (which in a DataFrame needs dtype=object)"
        )
    return owned(value)


def _columns(argument: str, table: Any, example: str) -> dict[str, list[Any]]:
    if not isinstance(table, Mapping):
        raise TypeError(f"{argument} is {table!r}; give {example}")
    columns = {}
    for name, given in table.items():
        values = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(values, str) or not np.iterable(values) or not (values := list(values)):
            raise ValueError(
                f"{argument}[{name!r}] is {values!r}; give a list of one or more values"
            )
        columns[name] = [plain_value(value, f"{argument}[{name!r}]") for value in values]
    return columns


def read_grid(rates: np.ndarray, grid: Any) -> Trials:
    example = "a dict such as {'b1': [0.8, 0.9]}"
    return Trials("grid", rates, _columns("grid", {} if grid is None else grid, example))


def identity_of(value: Any) -> Hashable:
    """Equal for values that are surely the same. Keep the value alive for as long as this."""
    return repr(value) if isinstance(value, int | float | str | None) else id(value)


def listed_trials(argument: Any, rates: np.ndarray, columns: Mapping[str, list[Any]]) -> Trials:
    values, places = {}, {}
    for name, column in columns.items():
        keys = list(map(identity_of, column))
        distinct = dict(zip(keys, column, strict=True))
        place_of = {key: place for place, key in enumerate(distinct)}
        values[name], places[name] = list(distinct.values()), np.array([place_of[k] for k in keys])
    return Trials(argument, rates, values, places)


def read_settings(rate: Any, settings: Any) -> Trials:
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings is {settings!r}; give a dict such as {{'b1': 0.8}}")
    values = {name: [plain_value(x, f"settings[{name!r}]")] for name, x in (settings or {}).items()}
    return Trials("settings", rate[None], values)


def read_table(table: Any) -> Trials:
    if hasattr(table, "columns"):
        table = {name: table[name].to_list() for name in table.columns}
    example = "a DataFrame, or a dict of columns such as {'learning_rate': [0.1], 'b1': [0.8]}"
    columns = _columns("trials", table, example)
    if "learning_rate" not in columns:
        raise ValueError(f"trials has the columns {list(columns)}; add one named 'learning_rate'")
    rates = non_negative("trials['learning_rate']", columns.pop("learning_rate"), 1)
    for name, column in columns.items():
        if len(column) != len(rates):
            raise ValueError(
                f"trials has {len(rates)} rates but {len(column)} values of {name!r}; give columns "
                "of one length, or use grid= for all combinations"
            )
    return listed_trials("trials", rates, columns)
