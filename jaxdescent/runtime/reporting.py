"""Tells the caller how a job is going: with a progress bar, and through their callback."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxdescent.core.errors import Halted
from jaxdescent.trace.job import Job


def progress_bar(job: Job, progress: bool | None) -> Any:
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    watched = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=job.lanes * job.timeline.steps,
        unit="step",
        unit_scale=True,
        delay=0 if progress else 1,
        leave=False,
        # A notebook paints the other stream as an error.
        file=sys.stdout if in_notebook else sys.stderr,
        disable=not (watched if progress is None else progress),
    )


def call_back(callback: Callable[[Any], object], result: Any) -> None:
    """Raises `Halted` if it raises or returns True. A count that `write` returned is not True."""
    try:
        answer: Any = callback(result)
        is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
        if is_boolean and np.size(answer) != 1:
            raise ValueError(
                f"callback returned booleans of shape {np.shape(answer)}; return one, as by .all()"
            )
    except Exception as error:
        raise Halted(error) from None
    if is_boolean and answer:
        raise Halted
