"""How far a job has got. A result, a checkpoint and `resume` all hold it in this one form."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdescent.core.state import Leaves
from jaxdescent.trace.job import Outcome

SWEEP = "job"  # the name of a fit's or a sweep's checkpoint, which a later call may extend


class Paused(NamedTuple):
    """Lanes that could go on. `state` holds the leaves of their `Lane`, but for the origin."""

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
    outcome: Outcome
    opt_state: Any = None  # its structure, with a `Slot` into `paused.state` for each leaf
    rows: np.ndarray | None = None  # a digest of each that a loader's unfinished pass gave
