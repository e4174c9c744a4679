"""Evaluates lanes over the whole data, a tile at a time."""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from jaxdescent.backends.base import Engine, Kernel
from jaxdescent.core.program import TileInputs
from jaxdescent.core.scan import evaluate
from jaxdescent.core.state import Origin, Point
from jaxdescent.runtime.tiles import cut, padded, take
from jaxdescent.trace.job import Job

# The scores of lanes with these origins. It asks for their points by place, a tile at a time.
Score = Callable[[Origin, Callable[[np.ndarray], Point]], np.ndarray]


def scoring(
    job: Job, engine: Engine, shared: list[TileInputs], pool: Executor
) -> tuple[Score, Kernel]:
    """`shared` has the inputs of each fold, or one set of them for all."""
    kernel = engine.compile(evaluate, (job.first_start, job.origin_of(0)), shared[0])

    def score(origins: Origin, points: Callable[[np.ndarray], Point]) -> np.ndarray:
        (seeds, folds), placed = origins, engine.share(shared)
        scores = np.empty((len(seeds), job.score_counts[0]), job.score_dtype)

        def score_tile(part: tuple[int, np.ndarray]) -> None:
            fold, places = part
            filled = padded(places, engine.width)
            tile = engine.load((points(filled), take(origins, filled)))
            columns = engine.unload(kernel(tile, placed[fold])[0])
            scores[places] = np.stack(columns, axis=-1)[: len(places)]

        groups = np.asarray(folds) if len(placed) > 1 else np.zeros(len(seeds), int)
        list(pool.map(score_tile, cut(groups, engine.width)))
        return scores

    return score, kernel


def start_scores(job: Job, score: Score, lanes: np.ndarray) -> np.ndarray:
    """Lanes that differ only in their optimizer share them."""
    setting, place = np.divmod(lanes, len(job.seeds))
    by_seed = job.program.has_keys or len(job.starts[0][0]) > 1
    kind = place if by_seed else place % job.fold_count
    for axis in job.loss_axes:
        kind = kind * len(lanes) + np.unique(job.hyper[axis][setting], return_inverse=True)[1]
        kind = np.unique(kind, return_inverse=True)[1]
    _, first, inverse = np.unique(kind, return_index=True, return_inverse=True)
    own = lanes[first]
    return score(job.origin_of(own), lambda places: job.start_of(own[places]))[inverse]
