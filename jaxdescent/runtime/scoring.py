"""Evaluates lanes over the whole data, a tile at a time."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Protocol

import numpy as np

from jaxdescent.backends.base import Engine, Kernel
from jaxdescent.core.program import TileInputs
from jaxdescent.core.program import score as score_of_one
from jaxdescent.core.scan import evaluate
from jaxdescent.core.state import Leaves, Origin, Point
from jaxdescent.runtime.failures import sorted_out, tried
from jaxdescent.runtime.tiles import cut, padded, take
from jaxdescent.trace.cache import compiled
from jaxdescent.trace.job import Job


class Score(Protocol):
    def __call__(
        self,
        origins: Origin,
        points: Callable[[np.ndarray], Point],
        errors: dict[int, str] | None = None,
        rows: Leaves | None = None,
    ) -> np.ndarray:
        """The scores of lanes with these origins. It asks for their points by place, a tile at a
        time. A lane that raises gets NaN, and its place is entered in `errors`.
        `rows` stand in for a loader's first batch."""


def _without_test(job: Job, shared: TileInputs, point: Point, origin: Origin) -> np.ndarray:
    """With NaN on the test rows. They choose nothing, so what they raise must fail no run."""
    program = job.program
    args = (
        shared._replace(program=dataclasses.replace(program, on_test=None), test=[]),
        point,
        origin,
    )
    counts = [[m is program.on_test] * len(m.traced.outputs) for m in program.measures]
    is_of_test = np.array(program.in_order(counts))
    scores = np.full(len(is_of_test), np.nan, job.score_dtype)
    scores[~is_of_test] = compiled(score_of_one, *args)(*args)
    return scores


def scoring(
    job: Job, engine: Engine, shared: list[TileInputs], pool: Executor
) -> tuple[Score, Kernel]:
    """`shared` has the inputs of each fold, or one set of them for all."""
    kernel = engine.compile(evaluate, (job.first_start, job.origin_of(0)), shared[0])

    def score(
        origins: Origin,
        points: Callable[[np.ndarray], Point],
        errors: dict[int, str] | None = None,
        rows: Leaves | None = None,
    ) -> np.ndarray:
        seeds, folds = origins
        placed = engine.share(shared if rows is None else [shared[0]._replace(data=rows)])
        scores = np.full((len(seeds), job.score_counts[0]), np.nan, job.score_dtype)

        def score_tile(part: tuple[int, np.ndarray]) -> None:
            def attempt(places: np.ndarray) -> np.ndarray:
                filled = padded(places, engine.width)
                tile = engine.load((points(filled), take(origins, filled)))
                return np.stack(engine.unload(kernel(tile, placed[part[0]])[0]), axis=-1)

            def but_for_test(places: np.ndarray) -> np.ndarray | None:
                lane = take((points(places), take(origins, places)), (0, ...))
                found = tried(lambda: _without_test(job, placed[part[0]], *lane))
                return None if isinstance(found, str) else found

            for places, found in sorted_out(attempt, part[1]):
                if not isinstance(found, str):
                    scores[places] = found[: len(places)]
                elif job.program.on_test and (rest := but_for_test(places)) is not None:
                    scores[places] = rest
                elif errors is not None:
                    errors[int(places[0])] = found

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
    return score(job.origin_of(own), lambda places: job.feasible_start_of(own[places]))[inverse]
