"""Everything needed to run a set of lanes, and what comes of running them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
from jax.extend import core

from jaxdescent.core.clock import Clock
from jaxdescent.core.flat import arguments_read, drifting_state
from jaxdescent.core.program import Program, TileInputs
from jaxdescent.core.rows import Rows, subsets_of
from jaxdescent.core.state import Leaves, Origin, Point, Ranking
from jaxdescent.core.timeline import Timeline
from jaxdescent.core.traced import once_for_each
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.config import Folds
from jaxdescent.trace.footprint import streams
from jaxdescent.trace.loaders import Loader
from jaxdescent.trace.objective import Objective


def _feasible(program: Program, points: Point) -> Point:
    return jax.vmap(program.feasible)(points)


@once_for_each
def _reads_callbacks(jaxpr: core.Jaxpr) -> bool:
    def reads(eqn: core.JaxprEqn) -> bool:
        if eqn.params.get("name") == "branched_error_if_impl":  # Equinox's, which only raises
            return False
        if "callback" in eqn.primitive.name:
            return bool(eqn.outvars)
        return any(map(_reads_callbacks, core.jaxprs_in_params(eqn.params)))

    return any(map(reads, jaxpr.eqns))


@dataclass(frozen=True)
class Job:
    """Lane `setting * len(seeds) + s` runs that setting of `hyper` with seed `seeds[s]`.

    With folds, which all have one size, each seed stands once for each of them.
    """

    objective: Objective  # what `program` was traced from
    program: Program
    clock: Clock
    timeline: Timeline
    data: Rows  # of a loader, the first batch
    loader: Loader | None
    with_short_batch: Callable[[int], Program]  # which also takes a batch of so many rows
    validation: Rows  # with folds, this and `data` are those of the first
    test: Rows
    folds: Folds
    starts: tuple[Leaves, Leaves]  # params and state, with a leading axis of 1 or of the seeds
    hyper: Leaves  # each with a leading axis of settings
    loss_axes: tuple[int, ...]  # which of `hyper` the scores of the start can depend on
    seeds: np.ndarray
    score_names: tuple[str, ...]
    aux: dict[str, int]  # see `Staged` for both
    ranking: Ranking
    record_params: bool
    memory: int | None  # the budget; None under a JAX transformation
    fixed_rate: float | None  # built into the optimizer, if it needs a plain number
    opt_state: Any  # its structure, with a `Slot` into the leaves of a `Lane` for each of its own
    typical_round: tuple[int, int] | None  # the trials and seeds to plan for, if not its own
    dropped: np.ndarray | None = None  # the settings that were pruned on folds of another size
    has_hidden_loop: bool = False  # one of its own length, which JAX brings in as it lowers
    mixes_seeds: bool = False  # whether lanes with different batches may share a tile
    mixes_folds: bool = False

    @property
    def streams(self) -> bool:
        """Whether the data stays on the host."""
        return streams(self.data, self.memory)

    @property
    def has_windows(self) -> bool:
        """Whether each chunk brings its own rows."""
        return self.loader is not None or (self.streams and self.timeline.batching.size is not None)

    @property
    def fold_count(self) -> int:
        return max(1, len(self.folds))

    @property
    def tiles_by_seed(self) -> bool:
        return self.clock.depends_on_seed and not self.mixes_seeds

    @property
    def groups(self) -> int:
        """How many sets of lanes must have tiles of their own."""
        seeds = len(self.seeds) // self.fold_count if self.tiles_by_seed else 1
        return seeds * (1 if self.mixes_folds else self.fold_count)

    def group_of(self, lanes: np.ndarray) -> np.ndarray:
        """A place in `seeds`, whose clock and rows the lane's tile follows."""
        seed, fold = np.divmod(lanes % len(self.seeds), self.fold_count)
        return seed * self.tiles_by_seed * self.fold_count + fold * (not self.mixes_folds)

    def origin_of(self, lanes: chex.Numeric) -> Origin:
        fold = np.asarray(lanes % self.fold_count, np.int32) if self.folds else None
        return np.asarray(self.seeds[lanes % len(self.seeds)]), fold

    @property
    def lanes(self) -> int:
        return len(self.hyper[0]) * len(self.seeds)

    @property
    def score_dtype(self) -> Any:
        return self.program.on_data.traced.outputs[0].dtype

    @cached_property
    def are_losses(self) -> np.ndarray:
        """For each score. Each set of rows gives its loss, and then any metrics."""
        counts = [len(measure.traced.outputs) for measure in self.program.measures]
        return np.array(self.program.in_order([[*(np.arange(n) == 0)] for n in counts]))

    @cached_property
    def calls_back(self) -> bool:
        """Whether its programs call out to Python, which may raise."""
        return any("callback" in name for name in self.program.operation_names)

    @cached_property
    def reads_callbacks(self) -> bool:
        """Whether Python can hand them values, which no digest sees."""
        functions = filter(None, (*self.program.functions, self.clock.schedule))
        return any(_reads_callbacks(function.codes[0].jaxpr) for function in functions)

    @cached_property
    def ending(self) -> tuple[np.ndarray, np.ndarray, list[bool]]:
        """The last arguments of `core.ending.finish`."""
        drifting = drifting_state(self.program.gradient, *map(len, self.starts))
        if any(drifting):  # it matters only if evaluation reads it
            read = [arguments_read(m.traced)[len(self.starts[0]) :] for m in self.program.measures]
            drifting = [
                drifts and any(reads) for drifts, *reads in zip(drifting, *read, strict=False)
            ]
        return self.timeline.history_steps, self.are_losses, drifting

    @property
    def score_counts(self) -> tuple[int, int]:
        """How many scores the end of a run has, and how many an evaluation has."""
        evaluation = self.program.on_validation or self.program.on_data
        return len(self.are_losses), len(evaluation.traced.outputs)

    @property
    def first_start(self) -> Point:
        """The start of the first lane, with no axis of lanes."""
        return jax.tree.map(lambda leaf: leaf[0, ...], Point(*self.starts, self.hyper))

    def rows_of(self, fold: int) -> tuple[Rows, Rows]:
        return self.folds[fold] if self.folds else (self.data, self.validation)

    def shared(self, fold: int = 0) -> TileInputs:
        def placed(rows: Rows) -> Any:
            return rows.hosted() if streams(rows, self.memory) else rows.whole()

        if self.mixes_folds:
            data, held_out = map(subsets_of, zip(*self.folds, strict=True))
        else:
            data, held_out = map(placed, self.rows_of(fold))
        return TileInputs(self.program, data, held_out, placed(self.test))

    def start_of(self, lanes: np.ndarray) -> Point:
        setting, place = np.divmod(lanes, len(self.seeds))
        seed = place // self.fold_count
        params, state = jax.tree.map(lambda leaf: leaf[seed % len(leaf)], self.starts)
        return Point(params, state, [values[setting] for values in self.hyper])

    def feasible_start_of(self, lanes: np.ndarray) -> Point:
        """What a run is measured against, since no run can match a start outside its constraint."""
        if self.program.project is None:
            return self.start_of(lanes)
        args = (
            self.program,
            self.start_of(np.resize(lanes, 1 << max(3, len(lanes) - 1).bit_length())),
        )
        return jax.tree.map(lambda x: np.array(x)[: len(lanes)], compiled(_feasible, *args)(*args))


class Outcome(NamedTuple):
    """Arrays with a leading axis of lanes. `kept` has rows only for the lanes in `kept_lanes`."""

    status: chex.Array
    steps: chex.Numeric
    scores: chex.Array  # see `Program.in_order`
    start_scores: chex.Array
    losses: chex.Array  # summed over each slot of the history
    evaluations: chex.Array
    aux: chex.Array  # as `losses`, with a last axis of names
    best_steps: chex.Array  # -1 where format version 1 did not record it
    errors: chex.Array  # the UTF-8 of each failed run's; no bytes wide where none can fail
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
