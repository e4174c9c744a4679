"""Evaluates lanes over the whole data, and passes the last word on them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdescent.driver.tiles import cut, padded, take
from jaxdescent.driver.workers import Workers
from jaxdescent.engines.base import Engine
from jaxdescent.engines.cache import compiled
from jaxdescent.lane.ending import blow_up_level, landmarks
from jaxdescent.lane.job import Job
from jaxdescent.lane.program import Shared, full_gradient
from jaxdescent.lane.rows import Rows
from jaxdescent.lane.scan import evaluate
from jaxdescent.lane.state import Point


class Scorer:
    def __init__(self, job: Job, engine: Engine, shared: Shared, workers: Workers):
        self.job, self.engine, self.shared, self.workers = (
            job,
            engine,
            shared,
            workers,
        )
        self._start = job.first_start
        self.kernel = engine.compile(evaluate, self._start, shared)

    def scores(self, lanes: np.ndarray, points: Callable[[np.ndarray], Point]) -> np.ndarray:
        """The scores of each lane. `points(lanes)` is asked for one tile at a time."""
        job, engine, placed = self.job, self.engine, self.engine.share(self.shared)
        scores = np.empty((len(lanes), job.score_counts[0]), job.score_dtype)

        def score_tile(tile: tuple[int, np.ndarray]) -> None:
            group, places = tile
            state = engine.load(points(padded(lanes[places], engine.width)))
            shared = placed._replace(seed=engine.share(np.asarray(job.seeds[group])))
            columns = engine.unload(self.kernel(state, shared)[0])
            scores[places] = np.stack(columns, axis=-1)[: len(places)]

        self.workers.map(score_tile, cut(job, lanes, engine.width, job.program.has_keys))
        return scores

    def at_landmark(self, lanes: np.ndarray, landmark: int) -> np.ndarray:
        """Each lane's scores at a landmark. Lanes that differ only in their optimizer share one."""
        job = self.job
        setting, seed = np.divmod(lanes, len(job.seeds))
        by_seed = job.program.has_keys or len(job.starts[0][0]) > 1
        kind = seed * by_seed
        for axis in job.loss_axes:
            kind = kind * len(lanes) + np.unique(job.hyper[axis][setting], return_inverse=True)[1]
            kind = np.unique(kind, return_inverse=True)[1]
        _, first, inverse = np.unique(kind, return_index=True, return_inverse=True)

        def points(some: np.ndarray) -> Point:
            start = job.start_of(some)
            return take(landmarks(np, start), landmark) if landmark else start

        return self.scores(lanes[first], points)[inverse]

    def blow_up_levels(self, lanes: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Other landmarks can only raise a level, so they are evaluated only where it matters."""
        with np.errstate(all="ignore"):
            level = blow_up_level(np, start, start, start)
            above = np.flatnonzero((end > level) & np.isfinite(end))
            others = (self.at_landmark(lanes[above], n)[:, 0] for n in (1, 2))
            if len(above):
                level[above] = blow_up_level(np, start[above], *others)
        return level

    def blame_data(self, start_scores: np.ndarray, all_diverged: bool) -> None:
        """Raise if NaN or infinity in the data, and not any rate, is why the loss fails."""
        job = self.job
        if job.validation.count and not np.isfinite(start_scores[:, 1]).any():
            _raise_if_found(_non_finite(job.validation))
        if not np.isfinite(start_scores[:, 0]).any():
            _raise_if_found(_non_finite(job.data))
        elif all_diverged and (found := _non_finite(job.data)):
            _, grads = compiled(full_gradient, self.shared, self._start)(self.shared, self._start)
            if not all(np.isfinite(g).all() for g in grads):
                _raise_if_found(found, "gradient")


def _non_finite(rows: Rows) -> list[str]:
    found: dict[str, str] = {}
    for piece in rows.pieces():
        for name, leaf in zip(rows.names, rows.read(piece), strict=True):
            if name not in found and (bad := ~np.isfinite(leaf)).any():
                place: Any = np.unravel_index(bad.argmax(), bad.shape)
                value = "NaN" if np.isnan(leaf[place]) else leaf[place]
                found[name] = f"{name} holds {value} in row {piece.start + place[0]}"
    return list(found.values())


def _raise_if_found(found: list[str], what: str = "loss") -> None:
    if found:
        raise ValueError(
            f"{' and '.join(found)}, and the {what} at the start is not finite; drop or fill "
            "such rows, or replace the values with jnp.where before the loss computes with them"
        )
