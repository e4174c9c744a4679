"""A lane's traced parts, and all that a lane does with them. Every function here is pure."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.clock import key_data
from jaxdescent.core.descent import descend, norm, value_and_ascent
from jaxdescent.core.rewriting import operation_names
from jaxdescent.core.rows import Data, in_fold
from jaxdescent.core.state import RUNNING, Lane, Leaves, Origin, Point, Status
from jaxdescent.core.traced import Traced

_STATIC = {"static": True}
# So many small leaves are handled as one array. Copying a larger one would slow every step.
MANY_LEAVES, SMALL_LEAF = 96, 2**14


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measure:
    """`(point, batch, key) -> [loss, *metrics, *aux]`, and how to take it over a whole data set."""

    traced: Traced
    blocks: Blocks | None = field(metadata=_STATIC)

    def __call__(self, point: Point, data: Data, key: chex.PRNGKey | None) -> Leaves:
        return over_rows(lambda batch: self.traced(point, batch, key), data, self.blocks)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    init: Traced  # (point) -> opt_state
    gradient: Traced  # (point, batch, key) -> value, state, grads, *aux
    update: Traced  # (point, opt_state, value, grads, factor, loss_inputs) -> params, opt_state
    to_evaluate: Traced | None  # (params, opt_state) -> params to evaluate, where they differ
    project: Traced | None  # (point) -> params; `update` already ends with it
    on_data: Measure  # holds the metrics too, when there is no validation
    on_validation: Measure | None
    on_test: Measure | None
    schedule: Traced | None  # (point, step) -> factor, where it reads a traced setting
    tol: Any  # an array, or None
    patience: chex.Array | None
    gradient_blocks: Blocks | None = field(metadata=_STATIC)
    tol_blocks: Blocks | None = field(metadata=_STATIC)
    update_calls_loss: bool = field(metadata=_STATIC)
    steps_test_tol: bool = field(metadata=_STATIC)  # or else only `check` does
    counts_steps: bool = field(metadata=_STATIC)
    has_keys: bool = field(metadata=_STATIC)
    watched: int = field(metadata=_STATIC)  # which of an evaluation's scores patience follows
    sign: int = field(metadata=_STATIC)  # -1 if that score is to be maximised

    @property
    def measures(self) -> list[Measure]:
        return [m for m in (self.on_data, self.on_validation, self.on_test) if m]

    @property
    def functions(self) -> list[Traced]:
        steps = self.init, self.gradient, self.update, self.to_evaluate, self.project, self.schedule
        return [*filter(None, steps), *(measure.traced for measure in self.measures)]

    def factor(self, point: Point, tick: chex.Array | None) -> chex.Array | None:
        """On the rate. The clock gives that, or for a lane with its own schedule, the step."""
        return tick if self.schedule is None else self.schedule(point, tick)

    @property
    def operation_names(self) -> frozenset[str]:
        return frozenset().union(*(operation_names(f.codes[0].jaxpr) for f in self.functions))

    def descend(
        self,
        now: Point,
        opt_state: Leaves,
        batch: Data,
        key: chex.PRNGKey | None,
        factor: chex.Array | None,
    ) -> tuple[Point, Leaves, Leaves, Leaves]:
        def gradient(point: Point, batch: Data, key: chex.PRNGKey | None) -> Any:
            return over_rows(
                lambda rows: self.gradient(point, rows, key), batch, self.gradient_blocks
            )

        def update(*args: Any) -> Any:  # the last is the batch and key, which few updates read
            return self.update(*args[:-1], args[-1] if self.update_calls_loss else None)

        return descend(gradient, update, now, opt_state, batch, key, self.factor(now, factor))

    def feasible(self, point: Point) -> Point:
        return point if self.project is None else point._replace(params=self.project(point))

    def in_order(self, of_each_measure: list[list[Any]]) -> list[Any]:
        """The loss, any validation loss, the metrics, the same on any test rows, and last, if the
        metrics are held out, the aux on the training rows."""
        first, *others = of_each_measure
        lead = 1 if self.on_validation else len(first)
        return [*first[:lead], *(x for scores in others for x in scores), *first[lead:]]

    def evaluation_key(self, seed: chex.Array) -> chex.PRNGKey | None:
        return key_data(seed, -1) if self.has_keys else None

    def to_beat(self, xp: ModuleType, start_scores: chex.Array) -> Any:
        """With patience, the start has been seen too: its score, with lower being better."""
        if self.patience is None:
            return None
        score = self.sign * start_scores[..., self.watched + (self.on_validation is not None)]
        return xp.where(xp.isnan(score), xp.inf, score).astype(score.dtype)


class TileInputs(NamedTuple):
    """What is the same for all lanes of a tile, and for the whole run."""

    program: Program
    data: Data
    validation: Data
    test: Data


def evaluation_point(program: Program, lane: Lane) -> Point:
    if program.to_evaluate is None:
        return lane.now
    params = program.to_evaluate(lane.now.params, lane.opt_state)
    return program.feasible(lane.now._replace(params=params))


def _keep(lane: Lane, when: chex.Array, point: Point) -> Lane:
    current = (point.params, point.state)
    kept = jax.tree.map(lambda new, old: jnp.where(when, new, old), current, lane.kept)
    return lane._replace(kept=kept)


def stop(lane: Lane, when: chex.Array, status: Status) -> Lane:
    """Give a lane that is still running its last status."""
    return lane._replace(
        status=jnp.where(when & (lane.status == RUNNING), int(status), lane.status)
    )


def projected_gradient(program: Program, point: Point, grads: Leaves) -> Leaves:
    """`p - projection(p - g)`. Where nothing binds that is `g`, which rounding could lose."""
    if program.project is None:
        return grads
    moved = [p - g for p, g in zip(point.params, grads, strict=True)]
    parts = zip(
        point.params, grads, moved, program.project(point._replace(params=moved)), strict=True
    )
    return [jnp.where(back == free, g, p - back) for p, g, free, back in parts]


def _converge(
    program: Program, lane: Lane, value: chex.Array, grads: Leaves, steps: chex.Numeric
) -> Lane:
    point = evaluation_point(program, lane)
    is_flat = norm(projected_gradient(program, point, grads)) < program.tol
    met = (lane.status == RUNNING) & is_flat & jnp.isfinite(value)
    lane = _keep(lane, met, point)
    return stop(lane._replace(steps=jnp.where(met, steps, lane.steps)), met, Status.CONVERGED)


def step(
    program: Program,
    lane: Lane,
    batch: Data,
    factor: chex.Array | None,
    key: chex.PRNGKey | None,
    number: chex.Numeric,
) -> tuple[Lane, Leaves]:
    """One update, with the loss and its aux before it."""
    now = lane.now
    if program.counts_steps:  # the loop's own count, so that lanes share what is worked out from it
        now = now._replace(state=[*now.state[:-1], number])
    now, opt_state, figures, grads = program.descend(now, lane.opt_state, batch, key, factor)
    if program.steps_test_tol:
        lane = _converge(program, lane, figures[0], grads, number)
    return lane._replace(now=now, opt_state=opt_state), figures


def are_finite(leaves: Leaves) -> jax.Array:
    if len(leaves) >= MANY_LEAVES:  # one test compiles far sooner than so many
        small = [leaf.ravel() for leaf in leaves if leaf.size <= SMALL_LEAF]
        leaves = [leaf for leaf in leaves if leaf.size > SMALL_LEAF]
        leaves += [jnp.concatenate(small)] if small else []
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in leaves]).all()


def snapshot(program: Program, lane: Lane, steps: chex.Numeric) -> Lane:
    """Stop a lane whose params are no longer finite; otherwise they are the ones to return."""
    point = evaluation_point(program, lane)
    # A saturating loss can stay finite when the params have not.
    lane = stop(lane, ~are_finite(point.params), Status.DIVERGED)
    running = lane.status == RUNNING
    lane = lane._replace(steps=jnp.where(running, steps, lane.steps))
    return lane if program.patience is not None else _keep(lane, running, point)


def loss_gradient(
    measure: Traced, point: Point, rows: Leaves, key: chex.PRNGKey | None
) -> tuple[jax.Array, Leaves]:
    """The loss in evaluation mode, and its gradient."""

    def loss(params: Leaves) -> tuple[jax.Array, None]:
        return measure(point._replace(params=params), rows, key)[0], None

    (value, _), grads = value_and_ascent(loss, point.params)
    return value, grads


def check(shared: TileInputs, lane: Lane, steps: chex.Numeric) -> Lane:
    """Stop a lane whose gradient over all the data is below `tol`."""
    program, point = shared.program, evaluation_point(shared.program, lane)
    key = program.evaluation_key(lane.origin[0])
    value, grads = over_rows(
        lambda rows: loss_gradient(program.on_data.traced, point, rows, key),
        in_fold(shared.data, lane.origin[1]),
        program.tol_blocks,
    )
    return _converge(shared.program, lane, value, grads, steps)


def evaluation(shared: TileInputs, lane: Lane) -> tuple[Lane, Leaves]:
    """Evaluate on the held-out data, or else the training data, and apply patience."""
    program, point = shared.program, evaluation_point(shared.program, lane)
    seed, fold = lane.origin
    rows = shared.data if program.on_validation is None else shared.validation
    measure = program.on_validation or program.on_data
    scores = measure(point, in_fold(rows, fold), program.evaluation_key(seed))
    if program.patience is None:
        return lane, scores
    score = program.sign * scores[program.watched]
    # A score such as a precision may be NaN at first. Patience begins once there is one to beat.
    running = lane.status == RUNNING
    gained = running & ((score < lane.best) | jnp.isposinf(lane.best))
    lane = _keep(lane, gained, point)._replace(
        best=jnp.where(gained, jnp.fmin(score, lane.best), lane.best),
        waits=jnp.where(gained, 0, lane.waits + running),
    )
    return stop(lane, lane.waits >= program.patience, Status.STALLED), scores


def score(shared: TileInputs, point: Point, origin: Origin) -> Leaves:
    """All the figures of a run, as `Program.in_order` has them."""
    (program, *sets), (seed, fold) = shared, origin
    measures, key = (
        (program.on_data, program.on_validation, program.on_test),
        program.evaluation_key(seed),
    )
    pairs = zip(measures, sets, strict=True)
    return program.in_order([m(point, in_fold(rows, fold), key) for m, rows in pairs if m])
