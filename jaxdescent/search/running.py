"""Runs a table of trials, and gives the `Sweep`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxdescent.core.state import Status
from jaxdescent.core.traced import is_transformed
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime.bad_batches import batch_at_fault
from jaxdescent.runtime.diagnosis import diagnose, lowered_its_loss
from jaxdescent.runtime.hosts import run_on_hosts
from jaxdescent.runtime.landscape import Deferred, stability_limit
from jaxdescent.runtime.ledger import Ledger, refuse_if_too_large
from jaxdescent.runtime.loop import Earlier
from jaxdescent.runtime.progress import SWEEP, Progress
from jaxdescent.runtime.pruning import hopeless_rungs
from jaxdescent.search.earlier import round_of
from jaxdescent.search.programs import SLOW_FACTORY, Programs
from jaxdescent.search.study import Study
from jaxdescent.search.trials import Trials, listed_trials
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job
from jaxdescent.trace.optimizers import read_optimizer


def prepare(config: Config, trials: Trials, resumed: list[Progress], count: int = 0) -> Programs:
    """`count` is that of all the trials that will run, if these are only the first of them."""
    if is_transformed():
        raise TypeError(
            "a sweep runs on the host, and this call is inside a JAX transformation; move it "
            "outside, or use jax.vmap over jd.fit"
        )
    factory = read_optimizer(config.optimizer)
    if factory.is_built:
        raise TypeError(
            "optimizer is already built, so its rate cannot be swept; pass the factory: "
            "optax.adam rather than optax.adam(1e-3)"
        )
    if config.callback is not None and jax.process_count() > 1:
        raise ValueError(
            "callback was given, but the runs are shared among several hosts, so none has the "
            "sweep so far; leave it out"
        )
    programs = Programs(Study(config, resumed), factory, trials, count or trials.count)
    limit = programs.study.machine.host_memory
    refuse_if_too_large(programs.first, programs.lanes, config.keep, limit)
    return programs


def _refuse_what_cannot_be_one_sweep(jobs: list[Job]) -> None:
    first = jobs[0]
    if len(jobs) > 1 and first.loader and first.loader.is_one_shot:
        raise ValueError(
            "data is an iterator, which can be read only once, but these settings need "
            f"{len(jobs)} passes, as they are compiled apart; pass a loader, or a function that "
            "returns a fresh iterator"
        )
    for job in jobs:
        if odd := {*job.score_names, *job.aux} ^ {*first.score_names, *first.aux}:
            raise ValueError(
                f"the loss's aux has {min(odd)!r} only at some settings; give it the same scalars "
                "at all of them"
            )


def _run_jobs(
    study: Study,
    jobs: list[Job],
    earlier: list[Earlier],
    view: Callable[[dict[int, Ledger]], Sweep],
) -> dict[int, Ledger]:
    """By their places, until one is interrupted."""
    ran: dict[int, Ledger] = {}
    # Those with earlier work go first, so that another call is refused before anything is done.
    for place in sorted(range(len(jobs)), key=lambda place: not earlier[place].exists):
        job, leader = jobs[place], ran.get(place - place % len(study.fold_sets))
        if leader is not None and job.timeline.rungs:  # all the folds of a setting share its fate
            is_pruned = leader.outcome.status.reshape(len(job.hyper[0]), -1) == Status.PRUNED
            job = dataclasses.replace(job, dropped=is_pruned.any(axis=1))

        def so_far(ledger: Ledger, place: int = place) -> Sweep:
            return view(ran | {place: ledger})

        ran[place] = run_on_hosts(job, study.config, study.machine, earlier[place], so_far)
        if ran[place].interruption:
            break
    return ran


def _fault(
    study: Study, jobs: Sequence[Job], ledgers: Sequence[Ledger], has_no_winner: bool
) -> str:
    """It must hold at both ends of the table."""
    if any(lowered_its_loss(ledger.outcome) for ledger in ledgers):
        return batch_at_fault(jobs[-1], ledgers[-1].outcome) if has_no_winner else ""
    highest = max(job.fixed_rate or 0 for job in jobs)
    places = [n for n, job in enumerate(jobs) if (job.fixed_rate or 0) == highest]
    ends = {
        diagnose(jobs[n], ledgers[n].outcome, study.machine.memory) for n in {places[0], places[-1]}
    }
    return ends.pop() if len(ends) == 1 else ""


def run_trials(
    programs: Programs,
    trials: Trials,
    name: str = SWEEP,
    *,
    is_wide: bool = False,
    explains: bool = True,
) -> Sweep:
    """`name` is that of its checkpoint. `is_wide` says that some of the rates must be hopeless.

    Unless it `explains`, it spares what only a verdict would need.
    """
    study, config = programs.study, programs.study.config
    jobs, numbers = map(list, zip(*programs.jobs(trials), strict=True))
    for place, job in enumerate(jobs if is_wide and config.stops_hopeless else []):
        timeline = dataclasses.replace(job.timeline, rungs=hopeless_rungs(job.timeline.steps))
        jobs[place] = dataclasses.replace(job, timeline=timeline)
    _refuse_what_cannot_be_one_sweep(jobs)
    if config.loader and (len(jobs) > 1 or name != SWEEP):
        config.loader.is_shared = True
    earlier = study.earlier_work(jobs, name, trials.description, may_shrink=True)
    untouched = functools.cache(lambda place: earlier[place].ledger(jobs[place], config))
    is_random = any(study.is_random(job) for job in jobs)

    def view(ran: dict[int, Ledger]) -> Sweep:
        parts = []
        for place, (job, own) in enumerate(zip(jobs, numbers, strict=True)):
            ledger, is_whole = ran.get(place) or untouched(place), jax.process_count() == 1
            progress = ledger.lasting_progress(round=round_of(name)) if is_whole else None
            parts.append(study.part(job, ledger.outcome, own, progress))
        reasons = [ledger.engine_reason for ledger in ran.values()]
        return Sweep(
            learning_rates=trials.rates,
            grid=trials.values if trials.places is None else {},
            trials=trials.listed,
            seeds=config.seeds,
            folds=len(config.folds),
            engine="+".join(dict.fromkeys(ledger.engine for ledger in ran.values())),
            engine_reason="; ".join(dict.fromkeys(reasons + [SLOW_FACTORY] * programs.is_per_rate)),
            seconds=sum(ledger.seconds for ledger in ran.values()),
            has_data=config.data.count > 0,
            is_plain_descent=not any(j.program.init.outputs or j.clock.schedule for j in jobs),
            ranking=jobs[0].ranking,
            parts=tuple(parts),
            stability_limit=Deferred.known(math.nan),
            is_random=is_random,
            drifts=any(any(job.ending[2]) for job in jobs),
            is_averaged=any(job.program.to_evaluate for job in jobs),
            unranked=programs.unranked,
            fault="",
        )

    ran = _run_jobs(study, jobs, earlier, view)
    result = view(ran)
    if explains:
        best = jobs[result.places[0][result.best_lane]] if len(jobs) > 1 else jobs[0]
        ledgers = [ran.get(n) or untouched(n) for n in range(len(jobs))]
        fault = _fault(study, jobs, ledgers, result.best_index is None)
        result = dataclasses.replace(result, stability_limit=stability_limit(best), fault=fault)
    for reason in filter(None, (ledger.interruption for ledger in ran.values())):
        raise Interrupted(result, reason)
    return result


def trials_among(sweep: Sweep, settings: Sequence[int]) -> Trials:
    """The settings with these numbers, as a table."""
    rows = [sweep.settings_of(setting) for setting in settings]
    rates = np.array([row.pop("learning_rate") for row in rows])
    return listed_trials("trials", rates, {name: [row[name] for row in rows] for name in rows[0]})


def holding_its_best(programs: Programs, sweep: Sweep, name: str) -> Sweep:
    """With the params of the best setting. With `keep="best"`, each job held only its own best."""
    if programs.study.config.keep != "best" or sweep.best_index is None:
        return sweep
    repeats = sweep.shape[-1]
    setting = sweep.best_lane // repeats
    if sweep.is_held.reshape(-1, repeats)[setting].all():
        return sweep
    whole, trials = (
        programs.changed(halvings=0, keep="all", callback=None),
        trials_among(sweep, [setting]),
    )
    try:
        again = run_trials(whole, trials, f"{name}-winner", explains=False)
    except Interrupted as stop:
        raise Interrupted(sweep, stop) from None
    parts = [p._replace(numbers=p.numbers + setting * repeats, progress=None) for p in again.parts]
    return dataclasses.replace(sweep, parts=(*sweep.parts, *parts))
