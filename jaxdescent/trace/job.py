"""Everything needed to run a set of lanes, and what comes of running them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from jaxdescent.core.clock import Clock
from jaxdescent.core.flat import arguments_read, drifting_state
from jaxdescent.core.program import Program, TileInputs
from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Leaves, Point, Ranking
from jaxdescent.core.timeline import Timeline
from jaxdescent.trace.objective import Objective


@dataclass(frozen=True)
class Job:
    """Lane `setting * len(seeds) + s` runs that setting of `hyper` from the start of seed `s`."""

    objective: Objective  # what `program` was traced from
    program: Program
    clock: Clock
    timeline: Timeline
    data: Rows
    validation: Rows
    starts: tuple[Leaves, Leaves]  # params and state, with a leading axis of 1 or len(seeds)
    hyper: Leaves  # each with a leading axis of settings
    loss_axes: tuple[int, ...]  # which of `hyper` the loss or a metric reads
    seeds: np.ndarray
    ranking: Ranking
    record_params: bool
    streams: bool  # whether the data stays on the host
    streams_validation: bool
    fixed_rate: float | None  # built into the optimizer, if it needs a plain number
    opt_state: Any  # its structure, with a `Slot` into the leaves of a `Lane` for each of its own
    mixes_seeds: bool = False  # whether lanes with different batches may share a tile

    @property
    def tiles_by_seed(self) -> bool:
        return self.clock.depends_on_seed and not self.mixes_seeds

    def seed_of(self, lanes: chex.Numeric) -> np.ndarray:
        return np.asarray(self.seeds[lanes % len(self.seeds)])

    @property
    def lanes(self) -> int:
        return len(self.hyper[0]) * len(self.seeds)

    @property
    def score_dtype(self) -> Any:
        return self.program.on_data.traced.outputs[0].dtype

    @property
    def loss_count(self) -> int:
        """How many of the scores are losses: they come before the metrics."""
        return 1 if self.program.on_validation is None else 2

    @property
    def ending(self) -> tuple[np.ndarray, int, list[bool]]:
        """The last arguments of `core.ending.finish`."""
        drifting = drifting_state(self.program.gradient, *map(len, self.starts))
        if any(drifting):  # it matters only if evaluation reads it
            measures = [m.traced for m in (self.program.on_data, self.program.on_validation) if m]
            read = [arguments_read(m)[len(self.starts[0]) :] for m in measures]
            drifting = [
                drifts and any(reads) for drifts, *reads in zip(drifting, *read, strict=False)
            ]
        return self.timeline.history_steps, self.loss_count, drifting

    @property
    def score_counts(self) -> tuple[int, int]:
        """How many scores the end of a run has, and how many an evaluation has."""
        measures = [m for m in (self.program.on_data, self.program.on_validation) if m]
        counts = [len(measure.traced.outputs) for measure in measures]
        return sum(counts), counts[-1]

    @property
    def first_start(self) -> Point:
        """The start of the first lane, with no axis of lanes."""
        return jax.tree.map(lambda leaf: leaf[0, ...], Point(*self.starts, self.hyper))

    def shared(self) -> TileInputs:
        data = self.data.hosted() if self.streams else self.data.whole()
        held_out = self.validation.hosted() if self.streams_validation else self.validation.whole()
        return TileInputs(self.program, data, held_out)

    def start_of(self, lanes: np.ndarray) -> Point:
        setting, seed = np.divmod(lanes, len(self.seeds))
        params, state = jax.tree.map(lambda leaf: leaf[seed % len(leaf)], self.starts)
        return Point(params, state, [values[setting] for values in self.hyper])


class Outcome(NamedTuple):
    """Arrays with a leading axis of lanes. `kept` has rows only for the lanes in `kept_lanes`."""

    status: chex.Array
    steps: chex.Numeric
    scores: chex.Array  # the loss, the validation loss if there is one, then each metric
    start_scores: chex.Array
    losses: chex.Array  # summed over each slot of the history
    evaluations: chex.Array
    path: Leaves  # the params at the start and after each slot, if they are recorded
    kept: tuple[Leaves, Leaves]
    kept_lanes: chex.Array


def merge(outcomes: Sequence[Outcome], lanes: Sequence[np.ndarray]) -> Outcome:
    """One outcome, in which the lanes of `outcomes[i]` have the numbers `lanes[i]`."""
    if len(outcomes) == 1 and np.array_equal(lanes[0], np.arange(len(lanes[0]))):
        return outcomes[0]

    def gather(trees: Sequence[Any], numbers: Sequence[np.ndarray]) -> Any:
        order = np.argsort(np.concatenate(numbers))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *trees)

    kept_lanes = [own[outcome.kept_lanes] for outcome, own in zip(outcomes, lanes, strict=True)]
    return Outcome(
        *gather([outcome[:-2] for outcome in outcomes], lanes),
        kept=gather([outcome.kept for outcome in outcomes], kept_lanes),  # type: ignore[misc]
        kept_lanes=np.sort(np.concatenate(kept_lanes)),
    )
