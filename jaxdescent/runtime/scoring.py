"""Evaluates lanes over the whole data, a tile at a time."""

from collections.abc import Callable

import numpy as np

from jaxdescent.backends.base import Engine
from jaxdescent.core.program import TileInputs
from jaxdescent.core.scan import evaluate
from jaxdescent.core.state import Point
from jaxdescent.runtime.tiles import padded, take
from jaxdescent.runtime.workers import Workers
from jaxdescent.trace.job import Job


class Scorer:
    def __init__(self, job: Job, engine: Engine, shared: TileInputs, workers: Workers):
        self.job, self.engine, self.shared, self.workers = job, engine, shared, workers
        self.kernel = engine.compile(evaluate, (job.first_start, job.seed_of(0)), shared)

    def scores(self, seeds: np.ndarray, points: Callable[[np.ndarray], Point]) -> np.ndarray:
        """The scores of lanes with these seeds. `points(places)` is asked for a tile at a time."""
        job, engine, placed = self.job, self.engine, self.engine.share(self.shared)
        scores = np.empty((len(seeds), job.score_counts[0]), job.score_dtype)

        def score_tile(first: int) -> None:
            places = np.arange(first, min(first + engine.width, len(seeds)))
            filled = padded(places, engine.width)
            tile = engine.load((points(filled), seeds[filled]))
            columns = engine.unload(self.kernel(tile, placed)[0])
            scores[places] = np.stack(columns, axis=-1)[: len(places)]

        self.workers.map(score_tile, range(0, len(seeds), engine.width))
        return scores

    def at(self, lanes: tuple[Point, np.ndarray]) -> np.ndarray:
        """The scores of these points, each with its seed."""
        return self.scores(lanes[1], lambda places: take(lanes[0], places))

    def at_start(self, lanes: np.ndarray) -> np.ndarray:
        """Each lane's scores at its start. Lanes that differ only in their optimizer share them."""
        job = self.job
        setting, seed = np.divmod(lanes, len(job.seeds))
        by_seed = job.program.has_keys or len(job.starts[0][0]) > 1
        kind = seed * by_seed
        for axis in job.loss_axes:
            kind = kind * len(lanes) + np.unique(job.hyper[axis][setting], return_inverse=True)[1]
            kind = np.unique(kind, return_inverse=True)[1]
        _, first, inverse = np.unique(kind, return_index=True, return_inverse=True)
        own = lanes[first]
        return self.scores(job.seed_of(own), lambda places: job.start_of(own[places]))[inverse]
