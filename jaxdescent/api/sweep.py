"""`sweep`: many learning rates, seeds and other hyperparameters in one pass."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack

import numpy as np

from jaxdescent.api.arguments import Training, non_negative, one_of, whole_number
from jaxdescent.api.grid import SLOW_FACTORY, GridPlan, read_grid, route
from jaxdescent.api.optimizers import Factory, read_optimizer
from jaxdescent.api.study import Study
from jaxdescent.driver.diagnosis import diagnose
from jaxdescent.driver.hosts import run_on_hosts
from jaxdescent.driver.landscape import stability_limit
from jaxdescent.driver.ledger import Ledger, refuse_if_too_large
from jaxdescent.lane.job import merge
from jaxdescent.lane.traced import is_transformed
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep

DEFAULT_HALVINGS = 3


class Sweeper:
    """A study and its optimizer, ready to be run at any rates.

    One that is only `for_scores` spares itself what a verdict or a plot would need.
    """

    def __init__(self, study: Study, prune: Any, keep: Any, for_scores: bool = False):
        if is_transformed():
            raise TypeError(
                "a sweep runs on the host, and this call is inside a JAX transformation; move it "
                "outside, or use jax.vmap over jd.fit"
            )
        factory = read_optimizer(study.args["optimizer"])
        if factory.is_built:
            raise TypeError(
                "optimizer is already built, so its rate cannot be swept; pass the factory: "
                "optax.adam rather than optax.adam(1e-3)"
            )
        self.study, self._for_scores = study, for_scores
        self._limit: Callable[[], float] = lambda: math.nan
        self._plan: GridPlan | None = None
        self.factory: Factory = route(study, factory)
        self.keep_all = one_of("keep", keep, ["all", "best"]) == "all"
        if prune is None or isinstance(prune, bool):
            self.halvings = DEFAULT_HALVINGS if prune else 0
        else:
            self.halvings = whole_number("prune", prune, 0)

    def run(self, rates: np.ndarray, name: str = "", all_rates: int = 0) -> Sweep:
        """A call that makes several runs gives each a `name`, and says how many rates it has."""
        study = self.study
        if self._plan is None:
            lanes = (
                (all_rates or len(rates))
                * math.prod(map(len, study.grid.values()))
                * len(study.seeds)
            )
            self._plan = GridPlan(study, self.factory, rates[0], lanes, self.halvings)
            refuse_if_too_large(self._plan.first, lanes, self.keep_all, study.machine.host_memory)
            if not self._for_scores:
                self._limit = stability_limit(self._plan.first)
        first, jobs = self._plan.first, self._plan.jobs(rates)
        reports = []
        for number, (job, _) in enumerate(jobs):
            place = study.place and study.place.part(name, number)
            reports.append(run_on_hosts(job, study.options(place, self.keep_all)))
            if reports[-1].interrupted:
                break
        unstarted = [Ledger(job, self.keep_all).outcome for job, _ in jobs[len(reports) :]]
        outcomes = [report.outcome for report in reports] + unstarted
        outcome = merge(outcomes, [numbers for _, numbers in jobs])
        reasons = [report.reason for report in reports] + [SLOW_FACTORY] * self._plan.is_per_rate
        result = Sweep(
            learning_rates=rates,
            grid=study.grid,
            seeds=study.seeds,
            engine="+".join(dict.fromkeys(report.engine for report in reports)),
            engine_reason="; ".join(dict.fromkeys(reasons)),
            seconds=sum(report.seconds for report in reports),
            has_data=study.data.count > 0,
            is_plain_descent=not first.program.init.outputs,
            legend=study.legend(first),
            ranking=study.ranking,
            outcome=outcome,
            stability_limit=self._limit,
            is_random=any(study.is_random(job) for job, _ in jobs),
            unranked=self._plan.unranked,
            fault="" if self._for_scores else diagnose(jobs[0][0], outcome, study.machine.memory),
        )
        if reports[-1].interrupted:
            raise Interrupted(result)
        return result


def sweep(
    loss: Callable[..., Any],
    params: Any,
    data: Any = None,
    *,
    learning_rates: Any,
    seeds: int | Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    prune: bool | int = False,
    keep: Literal["all", "best"] = "all",
    **training: Unpack[Training],
) -> Sweep:
    """Run `fit`, or without data `minimize`, at each learning rate. It takes their arguments.

    Args:
        learning_rates: The rates, in any order.
        seeds: A count (3 is seeds 0, 1 and 2) or a list. All rates of a seed get the start,
            batches and keys that `fit(seed=...)` gets.
        grid: More axes, such as `{"b1": [0.8, 0.9]}`. Each goes by keyword to the optimizer's
            factory or to the loss, whichever names it.
        prune: Stop the worse half of the settings at an eighth, a quarter and half of the budget;
            or give the number of halvings. Short horizons can favour the wrong rate.
        keep: "best" holds on to the params of the best setting only.

    >>> result = jd.sweep(lambda w: w**2 / 2, 1.0, optimizer=jd.sgd, steps=5,
    ...                   learning_rates=[0.1, 1e20, 0.5])
    >>> result.status[:, 0].tolist(), result.best.learning_rate
    (['finished', 'diverged', 'finished'], 0.5)
    """
    rates = non_negative("learning_rates", learning_rates, 1)
    study = Study(loss, params, data, training, seeds, read_grid(grid))
    return Sweeper(study, prune, keep).run(rates)
