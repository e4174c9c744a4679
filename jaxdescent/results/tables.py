"""A result as a small table, for terminals and notebooks."""

import html
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

_MARKDOWN = str.maketrans({c: f"\\{c}" for c in "\\`*_[]<>|~$&"} | {"\n": " ", "\r": " "})
_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # at the start of a row, they would belong to the line break
    | {c: f"${c}$" for c in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "\n": " ", "\r": " "}
)


def shown(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return "-" if np.isnan(value) else f"{value:.4g}"
    return getattr(value, "__name__", str(value))


def in_full(value: Any) -> str:
    """A setting as one would type it to get the same run."""
    if isinstance(value, float | np.floating):
        return "-" if np.isnan(value) else f"{value:.8g}"
    return shown(value)


def digits_to_show(value: float, difference: float) -> int:
    """Four, or more if a value is large beside the differences that matter."""
    if not (0 < difference < np.inf and value and np.isfinite(value / difference)):
        return 4
    return int(np.clip(3 + np.ceil(np.log10(abs(value) / difference)), 4, 9))


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[Any]]
    notes: list[str]

    def _body(self, style: str, escapes: dict[int, str] | None = None) -> str:
        headers, *cells = (
            [("-" if x is None else shown(x)).translate(escapes or {}) for x in row]
            for row in (self.headers, *self.rows)
        )
        return str(tabulate(cells, headers, style, disable_numparse=True, stralign="right"))

    def markdown(self) -> str:
        return self._body("pipe", _MARKDOWN) + "\n"

    def latex(self) -> str:
        return self._body("latex_raw", _LATEX) + "\n"

    def text(self) -> str:
        return "\n".join([self.title, self._body("simple"), *self.notes])

    def html(self) -> str:
        notes = "<br>".join(map(html.escape, self.notes))
        return f"<p><b>{html.escape(self.title)}</b></p>{self._body('html')}<p>{notes}</p>"
