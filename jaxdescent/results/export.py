"""A result's table as a CSV file."""

from pathlib import Path
from typing import Any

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
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else getattr(cell, "__name__", cell)


def write_csv(frame: Any, path: Path) -> None:
    refuse_to_replace_others(path)
    cells = frame.astype(object).map(_as_text).rename(columns=_as_text)
    cells.to_csv(path, index=False)
