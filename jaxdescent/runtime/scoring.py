"""Evaluates lanes over the whole data, a tile at a time."""

from collections.abc import Callable

import numpy as np

from jaxdescent.backends.base import Engine
from jaxdescent.core.program import TileInputs
from jaxdescent.core.scan import evaluate
from jaxdescent.core.state import Origin, Point
from jaxdescent.runtime.tiles import cut, padded, take
from jaxdescent.runtime.workers import Workers
from jaxdescent.trace.job import Job


class Scorer:
    """`shared` has the inputs of each fold, or one set of them for all."""

    def __init__(self, job: Job, engine: Engine, shared: list[TileInputs], workers: Workers):
        self.job, self.engine, self.shared, self.workers = job, engine, shared, workers
        self.kernel = engine.compile(evaluate, (job.first_start, job.origin_of(0)), shared[0])

    def scores(self, origins: Origin, points: Callable[[np.ndarray], Point]) -> np.ndarray:
        """Of lanes with these origins. `points(places)` is asked for a tile at a time."""
        job, engine, placed = self.job, self.engine, self.engine.share(self.shared)
        seeds, folds = origins
        scores = np.empty((len(seeds), job.score_counts[0]), job.score_dtype)

        def score_tile(part: tuple[int, np.ndarray]) -> None:
            fold, places = part
            filled = padded(places, engine.width)
            tile = engine.load((points(filled), take(origins, filled)))
            columns = engine.unload(self.kernel(tile, placed[fold])[0])
            scores[places] = np.stack(columns, axis=-1)[: len(places)]

        groups = np.asarray(folds) if len(placed) > 1 else np.zeros(len(seeds), int)
        self.workers.map(score_tile, cut(groups, engine.width))
        return scores

    def at(self, lanes: tuple[Point, Origin]) -> np.ndarray:
        return self.scores(lanes[1], lambda places: take(lanes[0], places))

    def at_start(self, lanes: np.ndarray) -> np.ndarray:
        """Each lane's scores at its start. Lanes that differ only in their optimizer share them."""
        job = self.job
        setting, place = np.divmod(lanes, len(job.seeds))
        by_seed = job.program.has_keys or len(job.starts[0][0]) > 1
        kind = place if by_seed else place % job.fold_count
        for axis in job.loss_axes:
            kind = kind * len(lanes) + np.unique(job.hyper[axis][setting], return_inverse=True)[1]
            kind = np.unique(kind, return_inverse=True)[1]
        _, first, inverse = np.unique(kind, return_index=True, return_inverse=True)
        own = lanes[first]
        return self.scores(job.origin_of(own), lambda places: job.start_of(own[places]))[inverse]
