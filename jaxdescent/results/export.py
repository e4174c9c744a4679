"""A result's table for other programs: as CSV, Markdown or LaTeX."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from jaxdescent.results.tables import Table

_OUR_HEADERS = (b"learning_rate,", b"variant,rank,")


def refuse_to_replace_others(path: Path) -> None:
    if not path.exists():
        return
    with path.open("rb") as file:
        first = file.readline(1024)
    if first and not first.startswith(_OUR_HEADERS):
        raise FileExistsError(
            f"path {str(path)!r} exists and is not a table that jaxdescent wrote; use another"
        )


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if cell is None:  # as text, or its column would be taken for floats
        return ""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else getattr(cell, "__name__", cell)


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).expanduser().write_text(text, "utf-8", newline="")
    return text


class Tabular(ABC):
    """A result that prints as a table. An export returns its text, and writes it to any `path`."""

    @abstractmethod
    def _table(self) -> Table: ...

    @abstractmethod
    def to_dataframe(self) -> Any: ...

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def to_markdown(self, path: str | os.PathLike[str] | None = None) -> str:
        """The printed table."""
        return _written(self._table().markdown(), path)

    def to_latex(self, path: str | os.PathLike[str] | None = None) -> str:
        """The printed table, as a `tabular` that needs no package."""
        return _written(self._table().latex(), path)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The rows of `to_dataframe`."""
        cells = self.to_dataframe().astype(object).map(_as_text).rename(columns=_as_text)
        return _written(cells.to_csv(index=False), path)
