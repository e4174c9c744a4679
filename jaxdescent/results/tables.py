"""A result as a small table, for terminals and notebooks."""

import html
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate


def shown(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return "-" if np.isnan(value) else f"{value:.4g}"
    return "-" if value is None else getattr(value, "__name__", str(value))


def digits_to_show(value: float, difference: float) -> int:
    """Four, or more if a value is large beside the differences that matter."""
    if not (difference > 0 and value and np.isfinite(value / difference)):
        return 4
    return int(np.clip(3 + np.ceil(np.log10(abs(value) / difference)), 4, 9))


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[Any]]
    notes: list[str]

    def _body(self, style: str) -> str:
        cells = [[shown(value) for value in row] for row in self.rows]
        return str(tabulate(cells, self.headers, style, disable_numparse=True, stralign="right"))

    def text(self) -> str:
        return "\n".join([self.title, self._body("simple"), *self.notes])

    def html(self) -> str:
        notes = "<br>".join(map(html.escape, self.notes))
        return f"<p><b>{html.escape(self.title)}</b></p>{self._body('html')}<p>{notes}</p>"
