"""Tunes each variant of a comparison, then scores the winners on fresh seeds."""

import math
from dataclasses import replace

import numpy as np

from jaxdescent.results.comparison import Comparison
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.rounds import run_search
from jaxdescent.search.running import Search
from jaxdescent.search.trials import at_one_point

_CURVE_POINTS = 50


def _score_afresh(
    search: Search, tuned: Sweep, seeds: np.ndarray, name: str
) -> tuple[Sweep, float]:
    """The winner on fresh seeds, and the seconds that a step takes in a single run."""
    # A checkpoint of format version 1 may already hold the fresh runs of the lowest score.
    run = tuned.best if search.study.began_as == 1 else tuned.recommended
    winner = at_one_point(np.array([run.learning_rate]), run.settings)
    fresh = config = replace(search.config, seeds=seeds, halvings=0, keep="all")
    if not config.patience and not config.eval_every:
        fresh = replace(fresh, eval_every=math.ceil(tuned.legend.history_steps[-1] / _CURVE_POINTS))
    if config.selected == "loss":  # so that the evaluations follow the training loss
        fresh = replace(fresh, validation=None)
    final = Search(fresh, winner).run(winner, f"{name}-fresh")
    alone = Search(replace(config, seeds=seeds[:1]), winner).run(
        winner, f"{name}-timed", scores_only=True
    )
    return final, alone.seconds / max(1, int(alone.steps.max()))


def run_variants(
    searches: dict[str, Search], max_rates: int, fresh_seeds: int, target: float | None
) -> Comparison:
    result = Comparison({}, {}, {}, target)
    for number, (name, search) in enumerate(searches.items(), 1):
        config, label = search.config, f"variant{number}"
        fresh = np.setdiff1d(
            np.arange(len(config.seeds) + fresh_seeds, dtype=np.uint32), config.seeds
        )[:fresh_seeds]
        try:
            tuned = result.sweeps[name] = run_search(search, max_rates, label)
            if tuned.best_index is not None:
                result.finals[name], result.step_seconds[name] = _score_afresh(
                    search, tuned, fresh, label
                )
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                result.sweeps.setdefault(name, stop.partial)
            raise Interrupted(result) from None
    return result
