"""Evaluates lanes over the whole data, a tile at a time."""

from collections.abc import Callable

import numpy as np

from jaxdescent.backends.base import Engine
from jaxdescent.core.program import TileInputs
from jaxdescent.core.scan import evaluate
from jaxdescent.core.state import Point
from jaxdescent.runtime.tiles import cut, padded
from jaxdescent.runtime.workers import Workers
from jaxdescent.trace.job import Job


class Scorer:
    def __init__(self, job: Job, engine: Engine, shared: TileInputs, workers: Workers):
        self.job, self.engine, self.shared, self.workers = job, engine, shared, workers
        self.kernel = engine.compile(evaluate, (job.first_start, job.seed_of(0)), shared)

    def scores(self, lanes: np.ndarray, points: Callable[[np.ndarray], Point]) -> np.ndarray:
        """The scores of each lane. `points(lanes)` is asked for one tile at a time."""
        job, engine, placed = self.job, self.engine, self.engine.share(self.shared)
        scores = np.empty((len(lanes), job.score_counts[0]), job.score_dtype)

        def score_tile(places: np.ndarray) -> None:
            filled = padded(lanes[places], engine.width)
            tile = engine.load((points(filled), job.seed_of(filled)))
            columns = engine.unload(self.kernel(tile, placed)[0])
            scores[places] = np.stack(columns, axis=-1)[: len(places)]

        self.workers.map(score_tile, (places for _, places in cut(job, lanes, engine.width, False)))
        return scores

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
        return self.scores(lanes[first], job.start_of)[inverse]
