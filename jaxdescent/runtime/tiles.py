"""Groups lanes into tiles of an engine's width, and moves them between host and engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.backends.base import Engine
from jaxdescent.core.state import RUNNING, Lane, Point, first_lane
from jaxdescent.core.traced import Traced, shape_of
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job


def take(tree: chex.ArrayTree, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *trees) if trees[1:] else trees[0]


def padded(items: np.ndarray, width: int) -> np.ndarray:
    """Fill out a short tile with copies of its last lane."""
    return items[np.minimum(np.arange(width), len(items) - 1)]


def cut(groups: np.ndarray, width: int) -> Iterator[tuple[int, np.ndarray]]:
    """For each tile of lanes that are in these groups: its group, and its places among them."""
    order = np.argsort(groups, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        for start in range(0, len(places), width):
            yield int(groups[places[0]]), places[start : start + width]


@dataclass(eq=False)
class Tile:
    group: int
    lanes: np.ndarray  # without the padding
    state: Lane  # in the engine's layout
    live: np.ndarray  # which of `lanes` are running, as far as the host has read
    step: int  # it differs between tiles only while a chunk is under way, or was interrupted
    unread: Any = None  # the last chunk's log and segments, until they are entered

    def on_host(self, engine: Engine, part: Callable[[Lane], Any] = lambda lane: lane) -> Any:
        return take(engine.unload(part(self.state)), slice(len(self.lanes)))


def pack(job: Job, engine: Engine, lanes: np.ndarray, state: Lane, step: int) -> list[Tile]:
    """Tiles of these lanes, from their state on the host."""
    return [
        Tile(
            group,
            lanes[places],
            engine.load(take(state, padded(places, engine.width))),
            state.status[places] == RUNNING,
            step,
        )
        for group, places in cut(job.group_of(lanes), engine.width)
    ]


def lane_shapes(job: Job) -> Lane:
    start = job.first_start
    best = job.program.to_beat(np, np.zeros(job.score_counts[0], job.score_dtype))
    return shape_of(first_lane(start, job.program.init.outputs, best, job.origin_of(0)))


def _init_tile(init: Traced, starts: Point) -> Any:
    return jax.vmap(init)(starts)


def first_lanes(job: Job, width: int) -> Callable[[np.ndarray, np.ndarray], Lane]:
    """Gives `width` lanes before their first step, on the host, from their numbers and scores."""
    program = job.program
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((width, *x.shape), x.dtype), lane_shapes(job).now
    )
    init = compiled(_init_tile, program.init, shapes) if program.init.outputs else lambda *_: []

    def build(lanes: np.ndarray, scores: np.ndarray) -> Lane:
        starts = job.start_of(lanes)
        opt_state = jax.tree.map(np.asarray, init(program.init, starts))
        feasible = job.feasible_start_of(lanes) if program.project else None
        return first_lane(
            starts, opt_state, program.to_beat(np, scores), job.origin_of(lanes), feasible
        )

    return build
