"""Reads `cv` into the training and held-out rows of each fold."""

import numbers
from typing import Any

import numpy as np

from jaxdescent.core.rows import Rows
from jaxdescent.trace.checks import whole_number
from jaxdescent.trace.config import Folds

_KINDS = "a count of folds, a scikit-learn splitter, or a list of (training, held-out) row numbers"
MOST_NUMBERS = 2**29  # of rows, over all the folds


def _refuse_if_too_many(folds: int, rows: int) -> None:
    if folds * rows > MOST_NUMBERS:
        raise MemoryError(
            f"cv gives {folds:,} or more folds of {rows:,} rows, but their product can be at most "
            f"{MOST_NUMBERS:,}; give fewer folds"
        )


def _even_folds(count: int, rows: int, shuffle: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Those of scikit-learn's `KFold(count, shuffle=True, random_state=0)`, or with no shuffle."""
    if count > rows:
        raise ValueError(
            f"cv is {count} but data has {rows} rows; give at most a fold for each row"
        )
    _refuse_if_too_many(count, rows)
    order = np.random.RandomState(0).permutation(rows) if shuffle else np.arange(rows)
    held_out = map(np.sort, np.array_split(order, count))
    return [(np.delete(np.arange(rows), part), part) for part in held_out]


def _split_by(splitter: Any, data: Rows) -> Any:
    """Only a pair `(X, y)` says which array holds the labels."""
    given = data.tree.unflatten(data.leaves)
    is_pair = isinstance(given, tuple | list) and len(given) == len(data.leaves) == 2
    try:
        yield from splitter.split(*(map(np.asarray, given) if is_pair else [np.arange(data.count)]))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"cv is {splitter!r}, which could not split the data ({error}); give it what it needs "
            "yourself, as in cv=list(splitter.split(X, y, groups))"
        ) from None


def _numbers(given: Any, name: str, rows: int) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype == bool and array.shape == (rows,):
        array = np.flatnonzero(array)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"cv gives {array.dtype}{list(array.shape)} as the {name}; give one or more row "
            "numbers, or a mask of all the rows"
        )
    if (outside := array[(array < -rows) | (array >= rows)]).size:
        raise ValueError(
            f"cv has row {outside[0]} among the {name}, but data has {rows} rows; give positions, "
            "counted from 0"
        )
    return (array.astype(np.int64) % rows).astype(np.int32)


def read_folds(cv: Any, data: Rows, shuffle: bool) -> Folds:
    if cv is None:
        return ()
    if isinstance(cv, numbers.Number):
        cv = _even_folds(whole_number("cv", cv, 2), data.count, shuffle)
    elif hasattr(cv, "split") and not isinstance(cv, str | type):
        cv = _split_by(cv, data)
    if isinstance(cv, str) or not np.iterable(cv):
        raise TypeError(f"cv is {cv!r}; give {_KINDS}")
    folds = []
    for number, pair in enumerate(cv):
        _refuse_if_too_many(number + 1, data.count)
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"fold {number} of cv is not a pair; give {_KINDS}")
        training = _numbers(pair[0], f"training rows of fold {number}", data.count)
        held_out = _numbers(pair[1], f"held-out rows of fold {number}", data.count)
        if (both := held_out[np.isin(held_out, training)]).size:
            raise ValueError(
                f"fold {number} of cv trains on row {both[0]} and holds it out; keep them apart"
            )
        folds.append((data.subset(training), data.subset(held_out)))
    if not folds:
        raise ValueError(f"cv has no folds (a generator may be used up); give {_KINDS}")
    return tuple(folds)
