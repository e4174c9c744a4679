"""Tunes each variant of a comparison, then scores the winners on fresh seeds."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxdescent.results.comparison import Comparison
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.loading import read_result
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.programs import Programs, UnreadError
from jaxdescent.search.rates import rates_at
from jaxdescent.search.routing import left_open_by, named_by_others
from jaxdescent.search.running import prepare, run_trials
from jaxdescent.search.space import Space, names_in, values_of
from jaxdescent.search.trials import Trials
from jaxdescent.search.tuning import MOST_TRIALS, Search, prepare_search, run_search
from jaxdescent.trace.config import Config
from jaxdescent.trace.data import read_rows
from jaxdescent.trace.optimizers import read_optimizer

_CURVE_POINTS = 50
_SCAN = np.linspace(-3, 2, 16)  # decades around a winner's rate


def _earlier_tuning(resume: Any) -> dict[str, Sweep]:
    if isinstance(resume, str | os.PathLike):
        if (path := Path(resume).expanduser()).is_dir():
            raise ValueError(
                f"resume is the folder {str(path)!r}; pass it as checkpoint= to its own call"
            )
        resume = read_result(path)[0]
    if not isinstance(resume, Comparison | None):
        raise TypeError(f"resume is a {type(resume).__name__}; give a Comparison, or its file")
    return {} if resume is None else resume.sweeps


def prepare_variants(
    config: Config,
    variants: dict[str, tuple[Any, int | None]],
    grid: dict[str, list[Any]],
    space: Space,
    max_rates: Any,
    resume: Any,
) -> dict[str, Search]:
    """Each with the settings that it names and reads. Every one must serve some variant."""
    values = grid | {name: values_of(space, name) for name in names_in(space)}
    factories = {name: read_optimizer(optimizer) for name, (optimizer, _) in variants.items()}
    earlier, searches = _earlier_tuning(resume), {}
    of_some = set().union(*map(left_open_by, factories.values())) - named_by_others(config, values)
    unread: dict[str, UnreadError] = {}
    used: set[str] = set()
    tables: list[dict[str, Any]] = [grid, *space]
    max_rates = MOST_TRIALS if max_rates is None and names_in(space) else max_rates
    for number, (name, (optimizer, size)) in enumerate(variants.items(), 1):
        own, factory = replace(config, optimizer=optimizer, batch_size=size), factories[name]
        left_out = set() if factory.takes_any_name() else of_some - left_open_by(factory)
        while name not in searches:
            axes, *branches = ({n: x for n, x in b.items() if n not in left_out} for b in tables)
            try:
                searches[name] = prepare_search(
                    own, axes, branches, max_rates, earlier.get(name), f"variant{number}"
                )
            except UnreadError as error:
                unread[error.name] = error
                left_out.add(error.name)
        used |= values.keys() - left_out
    budgets = {rounds.programs.first.timeline.steps for rounds, _ in searches.values()}
    for rounds, _ in searches.values():
        rounds.programs.refuse_a_moving_score(len(budgets) > 1)
    for setting in unread.keys() - used:
        raise unread[setting]
    return searches


def _at_its_best(tuned: Sweep, is_version_1: bool) -> Trials:
    # A checkpoint of format version 1 may already hold the fresh runs of the lowest score.
    run = tuned.best if is_version_1 else tuned.recommended
    return Trials("grid", np.array([run.learning_rate]), {n: [x] for n, x in run.settings.items()})


def _score_afresh(
    programs: Programs, tuned: Sweep, seeds: np.ndarray, name: str
) -> tuple[Sweep, float]:
    """The winner on fresh seeds, and the seconds that a step takes in a single run."""
    config, is_version_1 = programs.study.config, programs.study.began_as == 1
    winner, config = _at_its_best(tuned, is_version_1), replace(config, halvings=0, keep="all")
    fresh = replace(config, seeds=seeds)
    if not (config.patience or config.eval_every):
        budget = tuned.part_of(tuned.best_lane).history_steps[-1]
        fresh = replace(fresh, eval_every=math.ceil(budget / _CURVE_POINTS))
    if is_version_1 and config.selected == "loss":
        fresh = replace(fresh, validation=read_rows(None))  # as it did then
    final = run_trials(prepare(fresh, winner, []), winner, f"{name}-fresh")
    one = replace(
        config, seeds=seeds[:1], folds=config.folds[:1], typical_round=None, callback=None
    )
    alone = run_trials(prepare(one, winner, []), winner, f"{name}-timed", explains=False)
    return final, alone.seconds / max(1, int(alone.steps.max()))


def _scan(programs: Programs, tuned: Sweep, name: str) -> Sweep:
    """The winner at other rates, which a table of trials does not show."""
    winner = _at_its_best(tuned, False)
    trials = winner.at_rates(rates_at(np.log10(winner.rates) + _SCAN))
    return run_trials(programs.changed(halvings=0, keep="best"), trials, f"{name}-scan")


def run_variants(searches: dict[str, Search], fresh_seeds: int, target: float | None) -> Comparison:
    result = Comparison({}, {}, {}, target)
    for number, (name, search) in enumerate(searches.items(), 1):
        programs, label = search[0].programs, f"variant{number}"
        own = programs.study.config.seeds
        fresh = np.setdiff1d(np.arange(len(own) + fresh_seeds, dtype=np.uint32), own)[:fresh_seeds]
        try:
            tuned = result.sweeps[name] = run_search(search)
            if tuned.best_index is None:
                continue
            if tuned.trials:
                result.scans[name] = _scan(programs, tuned, label)
            result.finals[name], result.step_seconds[name] = _score_afresh(
                programs, tuned, fresh, label
            )
        except KeyboardInterrupt as stop:
            if isinstance(stop, Interrupted):
                result.sweeps.setdefault(name, stop.partial)
            raise Interrupted(result, stop) from None
    return result
