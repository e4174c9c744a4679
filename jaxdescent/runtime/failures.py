"""Finds the lanes whose own code raises at run time, so that the others can go on.

XLA aborts a whole tile for one of them. Parts of the tile are then tried alone, filled out to its
width, so that nothing is compiled again.
"""

import bisect
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

ERROR_BYTES = 512
_EXCEPTION = re.compile(r"^(?:\w+\.)*(_?[A-Z]\w*(?::.*)?)$", re.MULTILINE)


def is_out_of_memory(error: Exception) -> bool:
    words = ("RESOURCE_EXHAUSTED", "Out of memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def _message(error: Exception) -> str:
    """The caller's own exception, from the end of the traceback that XLA passes on as text."""
    text = str(error).rpartition('\n  File "')[2]
    found = _EXCEPTION.search(text)
    return text[found.start(1) if found else 0 :].strip().lstrip("_").split("\n\n")[0]


def tried[T](attempt: Callable[[], T]) -> T | str:
    """Its result, or the message of what a callback in it raised."""
    try:
        with _without_tracebacks():
            return attempt()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error) or "callback" not in str(error).lower():
            raise
        return _message(error)


def sorted_out[T](
    attempt: Callable[[np.ndarray], T], places: np.ndarray
) -> Iterator[tuple[np.ndarray, T | str]]:
    """Parts of `places` with their results, and single places with their errors."""
    result = tried(lambda: attempt(places))
    if isinstance(result, str) and len(places) > 1:
        for half in np.array_split(places, 2):
            yield from sorted_out(attempt, half)
    else:
        yield places, result


def longest_sound(attempt: Callable[[int], object], count: int) -> int:
    """How many of the segments, which fail as a whole, can be run."""
    return bisect.bisect_left(
        range(1, count), True, key=lambda some: isinstance(tried(lambda: attempt(some)), str)
    )


def as_bytes(message: str) -> np.ndarray:
    return np.frombuffer(
        message.encode(errors="replace")[:ERROR_BYTES].ljust(ERROR_BYTES, b"\0"), np.uint8
    )


def as_message(stored: np.ndarray) -> str | None:
    return stored.tobytes().rstrip(b"\0").decode(errors="ignore") or None


@contextmanager
def _without_tracebacks() -> Iterator[None]:
    """JAX would log one for each attempt. The message is in the run's `error`."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    loggers = [logging.getLogger(f"jax._src.{name}") for name in ("callback", "debugging")]
    for logger in loggers:
        logger.addFilter(is_news)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)
