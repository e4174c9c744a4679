"""How far a job has got. A result, a checkpoint and `resume` all hold it in this one form."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.trace.job import Outcome


class Paused(NamedTuple):
    """Lanes that could go on. `state` holds the leaves of their `Lane`, but for the seed."""

    lanes: np.ndarray
    steps: np.ndarray
    state: Leaves

    def where(self, chosen: np.ndarray) -> "Paused":
        return jax.tree.map(lambda leaf: leaf[chosen], self)


NONE_PAUSED = Paused(np.zeros(0, int), np.zeros(0, int), [])


def together(parts: list[Paused]) -> Paused:
    parts = [part for part in parts if len(part.lanes)] or [NONE_PAUSED]
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *x: np.concatenate(x), *parts)


class Progress(NamedTuple):
    call: dict[str, Any]  # see `identity.describe`
    hyper: Leaves
    seeds: np.ndarray
    starts: np.ndarray  # a digest of each seed's
    done: np.ndarray
    wave: np.ndarray  # the lanes that were under way
    paused: Paused
    outcome: Outcome | None  # a sweep holds this once for all of its jobs,
    numbers: np.ndarray | None = None  # and there, these are this job's lanes
    opt_state: Any = None  # its structure, with a `Slot` into `paused.state` for each leaf

    def within(self, whole: Outcome) -> "Progress":
        """With its own part of a sweep's outcome."""
        numbers = self.numbers
        assert numbers is not None
        held = np.flatnonzero(np.isin(numbers, whole.kept_lanes))
        rows = np.searchsorted(whole.kept_lanes, numbers[held])
        by_lane = jax.tree.map(lambda leaf: leaf[numbers], whole[:-2])
        kept = jax.tree.map(lambda leaf: leaf[rows], whole.kept)
        return self._replace(outcome=Outcome(*by_lane, kept, held))  # type: ignore[call-arg]
