"""Runs a table of trials, and gives the `Sweep`."""

import math
from functools import cached_property
from typing import Any

import jax

from jaxdescent.core.traced import is_transformed
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime.diagnosis import diagnose
from jaxdescent.runtime.hosts import run_on_hosts
from jaxdescent.runtime.landscape import Deferred, stability_limit
from jaxdescent.runtime.ledger import Ledger, refuse_if_too_large
from jaxdescent.search.earlier import SWEEP
from jaxdescent.search.programs import SLOW_FACTORY, Programs
from jaxdescent.search.study import Study
from jaxdescent.search.trials import Trials
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import merge
from jaxdescent.trace.optimizers import read_optimizer


class Search:
    """A call, traced once and ready to run its settings at any rates.

    `count` is that of all the trials that it will run, if these are only the first of them.
    """

    def __init__(self, config: Config, trials: Trials, count: int = 0, resume: Any = None):
        if is_transformed():
            raise TypeError(
                "a sweep runs on the host, and this call is inside a JAX transformation; move it "
                "outside, or use jax.vmap over jd.fit"
            )
        factory, count = read_optimizer(config.optimizer), count or trials.count
        if factory.is_built:
            raise TypeError(
                "optimizer is already built, so its rate cannot be swept; pass the factory: "
                "optax.adam rather than optax.adam(1e-3)"
            )
        self.config, self.trials, self.study = config, trials, Study(config, trials.values, resume)
        self._programs = Programs(self.study, factory, trials, count)
        lanes, limit = count * len(config.seeds), self.study.machine.host_memory
        refuse_if_too_large(self._programs.first, lanes, config.keep, limit)

    @cached_property
    def _stability_limit(self) -> Deferred:
        return stability_limit(self._programs.first)

    def run(self, trials: Trials, name: str = SWEEP, scores_only: bool = False) -> Sweep:
        """`name` is that of its checkpoint. `scores_only` spares what a verdict would need."""
        config, study, programs = self.config, self.study, self._programs
        jobs, numbers = zip(*programs.jobs(trials), strict=True)
        earlier = study.earlier_work(list(jobs), name, trials.description, may_shrink=True)
        ran: dict[int, Ledger] = {}
        # Those with earlier work go first, so that another call is refused before anything is done.
        for place in sorted(range(len(jobs)), key=lambda place: not earlier[place].exists):
            ran[place] = run_on_hosts(jobs[place], config, study.machine, earlier[place])
            if ran[place].was_interrupted:
                break
        ledgers = list(ran.values())
        everyone = [ran.get(n) or earlier[n].ledger(job, config) for n, job in enumerate(jobs)]
        outcome = merge([ledger.outcome for ledger in everyone], numbers)
        pairs = zip(everyone, numbers, strict=True)
        is_recorded = not scores_only and jax.process_count() == 1
        progress = [
            ledger.lasting_progress()._replace(outcome=None, numbers=n)
            for ledger, n in pairs
            if is_recorded
        ]
        reasons = [ledger.engine_reason for ledger in ledgers] + [
            SLOW_FACTORY
        ] * programs.is_per_rate
        result = Sweep(
            learning_rates=trials.rates,
            grid=trials.values if trials.places is None else {},
            trials=trials.listed,
            seeds=config.seeds,
            engine="+".join(dict.fromkeys(ledger.engine for ledger in ledgers)),
            engine_reason="; ".join(dict.fromkeys(reasons)),
            seconds=sum(ledger.seconds for ledger in ledgers),
            has_data=study.data.count > 0,
            is_plain_descent=not (programs.first.program.init.outputs or config.schedule),
            legend=study.legend(programs.first),
            ranking=study.ranking,
            outcome=outcome,
            stability_limit=Deferred.known(math.nan) if scores_only else self._stability_limit,
            is_random=any(study.is_random(job) for job in jobs),
            progress=tuple(progress),
            unranked=programs.unranked,
            fault="" if scores_only else diagnose(jobs[0], outcome, study.machine.memory),
        )
        if ledgers[-1].was_interrupted:
            raise Interrupted(result)
        return result
