"""Runs one trial, and gives the `Run`."""

from typing import Any

import jax

from jaxdescent.core.state import Status
from jaxdescent.core.traced import is_transformed
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.run import Run, filled, run_of, traced_run
from jaxdescent.runtime.diagnosis import diagnose
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.loop import run_job
from jaxdescent.runtime.progress import SWEEP
from jaxdescent.runtime.pure import run_pure
from jaxdescent.search.earlier import read_resume
from jaxdescent.search.programs import Programs
from jaxdescent.search.study import Study
from jaxdescent.search.trials import Trials
from jaxdescent.trace.config import Config
from jaxdescent.trace.optimizers import Factory


def run_once(config: Config, factory: Factory, trials: Trials, resume: Any) -> Run:
    study, rate = Study(config, read_resume(resume)), trials.rates[0]
    job = Programs(study, factory, trials, 1).first
    values = {k: v[0] for k, v in trials.values.items()}
    shown_rate = None if factory.is_built or factory.has_own_rate else rate
    if is_transformed() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        of_host = config.checkpoint, resume, config.callback, config.loader
        if any(x is not None for x in of_host) or config.engine == "fused":
            raise ValueError(
                "checkpoint, resume, callback, a loader as data and engine='fused' need the host, "
                "and this call is inside a JAX transformation; leave them out, or move it outside"
            )
        outcome, lane = run_pure(job)
        return traced_run(
            study.part(job, outcome, None, None),
            shown_rate,
            filled(job.opt_state, jax.tree.leaves(lane)),
        )
    (earlier,) = study.earlier_work([job], SWEEP, trials.description, may_shrink=False)

    def view(ledger: Ledger, fault: str = "") -> Run:
        progress = ledger.lasting_progress()
        return run_of(
            study.part(job, ledger.outcome, None, progress),
            0,
            shown_rate,
            values,
            progress=(progress,),
            seed=int(job.seeds[0]),
            engine=ledger.engine,
            engine_reason=ledger.engine_reason,
            fault=fault,
        )

    ledger = run_job(job, config, study.machine, earlier, view)
    outcome = ledger.outcome
    got_worse = outcome.scores[0, 0] > outcome.start_scores[0, 0]
    got_worse |= outcome.status[0] == Status.DIVERGED  # perhaps from a start of NaN
    run = view(ledger, diagnose(job, outcome, study.machine.memory) if got_worse else "")
    if ledger.interruption:
        raise Interrupted(run, ledger.interruption)
    return run
