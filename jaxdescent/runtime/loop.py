"""Runs a job: plans it, then takes it through its waves."""

import sys
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.timeline import ceil_div
from jaxdescent.runtime.checkpoint import Checkpoint
from jaxdescent.runtime.choice import choose_engine, with_seeds_mixed_if_faster
from jaxdescent.runtime.diagnosis import blame_data_for_the_start
from jaxdescent.runtime.ledger import Ledger, refuse_if_too_large
from jaxdescent.runtime.machine import Machine
from jaxdescent.runtime.plan import Plan, make_plan
from jaxdescent.runtime.wave import Waves
from jaxdescent.runtime.workers import Workers
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job


def _progress_bar(job: Job, progress: bool | None) -> Any:
    from tqdm.auto import tqdm  # importing it in a notebook is slow, and may warn

    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        total=job.lanes * job.timeline.steps,
        unit="step",
        unit_scale=True,
        delay=0 if progress else 1,
        leave=False,
        disable=not (watched if progress is None else progress),
    )


def _next_wave(ledger: Ledger, plan: Plan) -> np.ndarray:
    job = ledger.job
    left = np.flatnonzero(~ledger.done[:: len(job.seeds)])
    if job.timeline.rungs:  # a wave prunes on its own, so each must span all the settings
        left = left[:: ceil_div(len(left), plan.wave_settings)]
    settings = left[: plan.wave_settings, None]
    return (settings * len(job.seeds) + np.arange(len(job.seeds))).reshape(-1)


def _run_waves(waves: Waves, checkpoint: Checkpoint | None, bar: Any) -> None:
    job, ledger = waves.job, waves.ledger
    if checkpoint is not None:
        checkpoint.restore(waves)
    if len(left := np.flatnonzero(~ledger.done)):
        scores = ledger.outcome.start_scores[left] = waves.start_scorer.at_start(left)
        blame_data_for_the_start(job, scores)

    def after_chunk() -> None:
        bar.update(finished + len(waves.lanes) * waves.step - bar.n)
        if checkpoint is not None and waves.tiles and checkpoint.is_due():
            checkpoint.save(waves)

    try:
        while not ledger.done.all():
            finished = int(ledger.done.sum()) * job.timeline.steps
            if not len(waves.lanes):
                waves.begin(_next_wave(ledger, waves.plan))
            waves.run(after_chunk)
            waves.finish()
            if checkpoint is not None and (ledger.done.all() or checkpoint.is_due()):
                checkpoint.save(waves)
    except KeyboardInterrupt:
        if checkpoint is not None and waves.is_whole:
            checkpoint.save(waves)
        raise


def _out_of_memory(error: Exception) -> bool:
    words = ("RESOURCE_EXHAUSTED", "Out of memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


def run_job(job: Job, config: Config, machine: Machine, checkpoint: Checkpoint | None) -> Ledger:
    refuse_if_too_large(job, job.lanes, config.keep == "all", machine.host_memory)
    shared, ledger, refusal = job.shared(), Ledger(job, config.keep == "all"), ""
    with _progress_bar(job, config.progress) as bar, checkpoint or nullcontext():
        while True:
            waves = None
            try:
                asked = "xla" if refusal else config.engine
                tiled = with_seeds_mixed_if_faster(job, machine, asked)
                engine, reason = choose_engine(tiled, machine, asked)
                plan = make_plan(tiled, machine, engine)
                with Workers(plan.workers) as workers:
                    waves = Waves(tiled, plan, shared, ledger, workers)
                    _run_waves(waves, checkpoint, bar)
            except KeyboardInterrupt:
                ledger.was_interrupted = True
                if waves is not None:
                    waves.write_results()
            except UnsupportedError as error:
                refusal = f"the fused engine cannot run {error}"
                if config.engine == "fused":
                    raise ValueError(
                        f"engine is 'fused', but {refusal}; use engine='auto'"
                    ) from None
                continue
            except (MemoryError, jax.errors.JaxRuntimeError) as error:
                if not (_out_of_memory(error) and 0 < engine.width // 2 < machine.widest):
                    raise
                machine = machine._replace(widest=engine.width // 2, memory=machine.memory // 2)
                continue
            ledger.engine, ledger.engine_reason = engine.name, refusal or reason
            return ledger
