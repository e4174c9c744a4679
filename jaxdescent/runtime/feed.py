"""Stacks a loader's batches into the windows that chunks read."""

import time
from typing import NamedTuple

import numpy as np

from jaxdescent.core.errors import Halted
from jaxdescent.core.rows import narrow
from jaxdescent.core.state import Leaves
from jaxdescent.trace.job import Job

FETCH_SECONDS = 0.25  # so that a slow loader still lets Ctrl-C and checkpoints through
SAMPLED = 16  # batches on which the end of a run is set against its start
MOST_SHORT_SIZES = 16  # each is compiled


class Window(NamedTuple):
    leaves: Leaves  # each step has the rows of a full batch
    stop: int
    short: list[int]  # the steps at which its short batches end
    tail: int  # the rows in each of them


def blank_window(job: Job, capacity: int) -> Leaves:
    return [np.zeros((capacity * len(x), *x.shape[1:]), x.dtype) for x in job.data.leaves]


class Feed:
    """It never reads past the budget, so the rest of an iterator stays the caller's."""

    def __init__(self, job: Job, capacity: int, starts: set[int], tail: int):
        assert job.loader is not None
        self._job, self._capacity = job, capacity
        job.loader.refuse_if_unfair()
        self._batches = job.loader.batches(starts, job.timeline.steps)
        self._latest = job.loader.latest_windows
        self._held: Leaves | None = None  # a batch that must open the next window
        self._error: Exception | None = None
        self._gap: tuple[int, str] | None = None  # the step and array of the first NaN or infinity
        # Only a sweep with no validation reads the sample, and only if its loss does not drift.
        count = SAMPLED * (job.objective.repeats_loss and not any(job.ending[2]))
        steps = job.timeline.steps
        self._sampled = set(
            np.random.default_rng(0).choice(steps, min(count, steps), False).tolist()
        )
        self.sample: list[Leaves] = []
        self._tail, self._sizes = tail, set[int]()

    def _next(self) -> Leaves:
        batch, self._held = self._held or next(self._batches), None
        if (rows := len(batch[0])) < self._job.data.count:
            self._sizes.add(rows)
            if len(self._sizes) > MOST_SHORT_SIZES:
                raise ValueError(
                    f"data has had batches of over {MOST_SHORT_SIZES} sizes, and each must be "
                    "compiled; pad them to one size, with a mask"
                )
        return batch

    def _note_gap(self, leaves: Leaves, start: int, stop: int) -> None:
        for leaf, name in zip(leaves, self._job.data.names, strict=True):
            steps = leaf[: (stop - start) * self._job.data.count].reshape(stop - start, -1)
            for place in np.flatnonzero(~np.isfinite(steps).all(axis=1))[:1].tolist():
                self._gap = min(self._gap or (stop, ""), (start + place, name))

    def blame_its_gap(self, losses: np.ndarray) -> None:
        """Raise if the last runs with a finite loss lost it there. A loss may also mask gaps."""
        step, name = self._gap or (0, "")
        if step and not np.isfinite(losses[:, slot := step // self._job.timeline.stride]).any():
            before = losses[:, :slot]
            if np.isfinite(before).all(axis=1).any():
                raise Halted(
                    ValueError(
                        f"{name} holds NaN or infinity in batch {step + 1:,}, where the loss "
                        "stopped being finite; drop or fill such rows, or replace the values with "
                        "jnp.where before the loss computes with them"
                    )
                )

    def take(self, start: int, stop: int) -> Window:
        """It may end sooner. The batches before a fault are given first, and then it is raised."""
        job, size, short, step = self._job, self._job.data.count, list[int](), start
        leaves, deadline = blank_window(job, self._capacity), time.monotonic() + FETCH_SECONDS
        # Cutting where a segment and a slot end anyway leaves every bit as it is.
        period = int(np.lcm(job.timeline.stride, job.timeline.snapshot_every))
        try:
            while step < stop and self._error is None:
                batch = self._next()
                if (rows := len(batch[0])) < size:
                    if short and rows != self._tail:
                        self._held = batch
                        break
                    short.append(step + 1)
                    self._tail = rows
                elif step in self._sampled:
                    pairs = zip(batch, job.data.dtypes, strict=True)
                    self.sample.append([leaf.astype(dtype) for leaf, dtype in pairs])
                first = (step - start) * size
                for leaf, part in zip(leaves, batch, strict=True):
                    leaf[first : first + rows] = part
                step += 1
                if step % period == 0 and time.monotonic() > deadline:
                    break
        except Exception as error:  # the caller's loader may raise anything
            self._error = error
        if step == start:
            raise Halted(self._error)
        if self._gap is None:
            self._note_gap(leaves, start, step)
        try:
            window = Window(list(map(narrow, leaves, job.data.names)), step, short, self._tail)
        except ValueError as error:
            raise Halted(error) from None
        self._latest.append((start, window))
        return window
