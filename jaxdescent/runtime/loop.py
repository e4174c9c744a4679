"""Runs a job: plans it, then takes it through its waves."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from jaxdescent.backends.gpu import GpuEngine
from jaxdescent.core.errors import Halted, UnevenLoopError, UnsupportedError
from jaxdescent.core.timeline import ceil_div
from jaxdescent.runtime.checkpoint import Checkpoint
from jaxdescent.runtime.choice import arrange
from jaxdescent.runtime.diagnosis import blame_data_for_the_start
from jaxdescent.runtime.failures import is_out_of_memory
from jaxdescent.runtime.ledger import Ledger, refuse_if_too_large
from jaxdescent.runtime.machine import Machine, this_machine
from jaxdescent.runtime.plan import Plan, make_plan
from jaxdescent.runtime.progress import Progress
from jaxdescent.runtime.reporting import call_back, progress_bar
from jaxdescent.runtime.resuming import RESUME, restore
from jaxdescent.runtime.scoring import start_scores
from jaxdescent.runtime.wave import Waves
from jaxdescent.runtime.workers import workers
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job, Outcome

View = Callable[[Ledger], Any]  # makes the call's result from a job's ledger


def _next_wave(ledger: Ledger, plan: Plan) -> np.ndarray:
    job = ledger.job
    left = np.flatnonzero(~ledger.done.reshape(-1, len(job.seeds)).all(axis=1))
    if job.timeline.rungs:  # a wave prunes on its own, so each must span all the settings
        left = left[:: ceil_div(len(left), plan.wave_settings)]
    settings = left[: plan.wave_settings, None]
    lanes = (settings * len(job.seeds) + np.arange(len(job.seeds))).reshape(-1)
    return lanes[~ledger.done[lanes]]


def _run_waves(waves: Waves, checkpoint: Checkpoint | None, bar: Any, view: View) -> None:
    job, ledger, callback = waves.job, waves.ledger, waves.ledger.config.callback
    left = np.flatnonzero(~ledger.done)
    scores = ledger.outcome.start_scores[left] = start_scores(job, waves.kernels.score_start, left)
    blame_data_for_the_start(job, scores)

    def save(always: bool) -> None:
        if checkpoint is not None and (always or checkpoint.is_due()):
            checkpoint.save(ledger.progress(waves.running()))

    def after_chunk() -> None:
        bar.update(finished + len(ledger.wave) * waves.step - bar.n)
        if waves.tiles:
            save(always=False)
        if callback and waves.is_due_to_report:
            call_back(callback, view(waves.so_far()))

    try:
        while not ledger.done.all():
            finished = int(ledger.done.sum()) * job.timeline.steps
            waves.begin(ledger.wave if len(ledger.wave) else _next_wave(ledger, waves.plan))
            waves.run(after_chunk)
            waves.finish()
            save(always=bool(ledger.done.all()))
            if callback:
                call_back(callback, view(ledger.copy()))
    except KeyboardInterrupt as stop:
        if waves.is_whole:
            save(always=True)
        waves.put_down()
        if isinstance(stop, Halted):
            waves.score_unfinished()
        raise


def _refusal(error: Exception, config: Config) -> str:
    """Why the job goes to XLA after all. A launch on a GPU may fail at any time."""
    what = (
        error if isinstance(error, UnsupportedError) else f"this program: it failed with {error!r}"
    )
    refusal = f"the fused engine cannot run {what}"
    if config.engine == "fused":
        raise ValueError(f"engine is 'fused', but {refusal}; use engine='auto'") from None
    return refusal


class Earlier(NamedTuple):
    """What a job goes on from: its checkpoint if that has been written, else what it resumes."""

    key: str
    checkpoint: Checkpoint | None
    resumed: Progress | None
    may_shrink: bool  # whether the job may leave out runs of what it resumes

    @property
    def exists(self) -> bool:
        return self.resumed is not None or (
            self.checkpoint is not None and self.checkpoint.exists()
        )

    def ledger(self, job: Job, config: Config) -> Ledger:
        def rerun(part: Job) -> Outcome:
            quietly = replace(config, callback=None, progress=False, checkpoint=None)
            afresh = Earlier("", None, None, False)
            done = run_job(part, quietly, this_machine(config.memory), afresh, lambda _: None)
            if done.interruption:
                raise done.interruption
            return done.outcome

        ledger, checkpoint = Ledger(job, config, self.key), self.checkpoint
        if checkpoint is not None and checkpoint.exists():
            saved = checkpoint.read()
            restore(ledger, saved, str(checkpoint), checkpoint.may_grow, False, rerun)
            # The file is replaced, so state that it once kept must not be dropped.
            ledger.keeps_state |= saved.call.get("keeps_state", False)
        elif self.resumed is not None:
            restore(ledger, self.resumed, RESUME, True, self.may_shrink, rerun)
        return ledger


def run_job(job: Job, config: Config, machine: Machine, earlier: Earlier, view: View) -> Ledger:
    refuse_if_too_large(job, job.lanes, config.keep, machine.host_memory)
    checkpoint, refusal = earlier.checkpoint, ""
    with progress_bar(job, config.progress) as bar, checkpoint or nullcontext():
        ledger = earlier.ledger(job, config)
        while True:
            try:
                tiled, engine, reason = arrange(job, machine, "xla" if refusal else config.engine)
                ledger.engine, ledger.engine_reason = engine.name, refusal or reason
                plan = make_plan(tiled, machine, engine)
                if job.loader and plan.wave_settings < len(job.hyper[0]):
                    job.loader.is_shared = True
                if not ledger.done.all():
                    with workers(plan.workers) as pool:
                        waves = Waves(tiled, plan, ledger, pool)
                        with threadpool_limits(1, "blas") if plan.limits_blas else nullcontext():
                            _run_waves(waves, checkpoint, bar, view)
                elif checkpoint is not None and not checkpoint.exists():
                    checkpoint.save(ledger.progress())
            except KeyboardInterrupt as stop:
                ledger.interruption = stop
            except UnsupportedError as error:
                if isinstance(error, UnevenLoopError) and not job.has_hidden_loop:
                    job = replace(job, has_hidden_loop=True)
                else:
                    refusal = _refusal(error, config)
                ledger = earlier.ledger(job, config)
                continue
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                if is_out_of_memory(error) and 0 < engine.width // 2 < machine.widest:
                    machine = machine._replace(widest=engine.width // 2, memory=machine.memory // 2)
                elif isinstance(engine, GpuEngine):
                    refusal = _refusal(error, config)
                else:
                    raise
                ledger = earlier.ledger(job, config)
                continue
            return ledger
