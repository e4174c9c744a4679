"""Gets a search ready, so that all that is wrong with it is found before anything runs."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep
from jaxdescent.search.designs import ROUND, search_space
from jaxdescent.search.earlier import read_resume
from jaxdescent.search.rates import opening_powers, rates_at, search_rates
from jaxdescent.search.rounds import Rounds
from jaxdescent.search.routing import defaults_of
from jaxdescent.search.running import prepare
from jaxdescent.search.space import Space, names_in, values_of
from jaxdescent.search.trials import Trials, listed_trials, read_grid
from jaxdescent.trace.checks import whole_number
from jaxdescent.trace.config import Config
from jaxdescent.trace.optimizers import read_optimizer

MOST_RATES, MOST_TRIALS = 32, 96  # by default: of the rate alone, and with other settings
RATES_IN_A_ROUND = 4

# Its rounds, none of which has run yet, and what runs them.
Search = tuple[Rounds, Callable[[Rounds], Sweep]]


def _filled(space: Space, config: Config) -> Space:
    """A branch that leaves a setting out gets its default."""
    filled = [dict(branch) for branch in space]
    for name in dict.fromkeys(name for branch in space for name in branch):
        for branch in (branch for branch in filled if name not in branch):
            defaults = list(defaults_of(name, config, read_optimizer(config.optimizer)))
            if not defaults:
                raise ValueError(
                    f"only some of the dicts in space have {name!r}, and it has no default; give "
                    "it in each of them"
                )
            branch[name] = defaults[:1]
    return filled


def _every_value(space: Space) -> Trials:
    """A short table in which each listed value, and each level of a distribution, has a row."""
    columns: dict[str, list[Any]] = {name: [] for name in names_in(space)}
    for branch in space:
        own = {name: values_of([branch], name) for name in columns}
        for name, values in own.items():
            columns[name] += [values[n % len(values)] for n in range(max(map(len, own.values())))]
    return listed_trials("space", np.full(len(next(iter(columns.values()))), 1e-3), columns)


def _opening_rates(space: Space, most: int) -> tuple[np.ndarray, tuple[float, float]]:
    """With the bounds of any further rates."""
    given = values_of(space, "learning_rate")
    if not given:
        return rates_at(opening_powers(min(most, MOST_RATES))), (0, math.inf)
    if not any(callable(branch.get("learning_rate")) for branch in space):
        rates = np.unique(np.array(given, float))
        places = np.linspace(0, len(rates) - 1, min(len(rates), most)).round().astype(int)
        return rates[places], (0, 0)  # a list allows no others
    low, high = min(given), max(given)
    count = min(most // 2, max(3, math.ceil(2 * math.log10(high / low)) + 1))
    rates = rates_at(np.log10(np.geomspace(low, high, count)))
    return np.unique(np.clip(rates, low, high)), (low, high)


def prepare_search(
    config: Config, grid: Any, space: Space, max_rates: Any, resume: Any, name: str
) -> Search:
    if config.keep == "state":
        raise ValueError(
            "keep is 'state', but a search cannot go on to a longer budget; give 'all' or 'best', "
            "or pass the winning settings to jd.sweep with keep='state'"
        )
    names, resumed = names_in(space), read_resume(resume, is_search=True)
    usual = MOST_TRIALS if names else MOST_RATES
    most = usual if max_rates is None else whole_number("max_rates", max_rates, 8)
    search: Callable[[Rounds], Sweep]
    if names:
        space = _filled(space, config)
        trials, points, typical = _every_value(space), 1, ROUND
        search = functools.partial(search_space, space=space, most=most)
    else:
        rates, bounds = _opening_rates(space, most)
        trials = read_grid(rates, grid)
        points = math.prod(trials.shape[1:])
        typical = RATES_IN_A_ROUND * points
        search = functools.partial(search_rates, opening=trials, most=most, bounds=bounds)
    config = dataclasses.replace(config, typical_round=(typical, len(config.seeds)))
    programs = prepare(config, trials, resumed, most * points)
    if programs.study.began_as == 1:  # which ran every rate to the end
        programs = programs.changed(stops_hopeless=False)
    return Rounds(programs, name), search


def run_search(search: Search) -> Sweep:
    rounds, run = search
    try:
        return run(rounds)
    except KeyboardInterrupt as stop:
        if not rounds.count:
            raise
        raise Interrupted(rounds.so_far(), stop) from None
