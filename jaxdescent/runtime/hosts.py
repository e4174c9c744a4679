"""Shares a job's settings among the processes of `jax.distributed`."""

import dataclasses

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.loop import Earlier, View, run_job
from jaxdescent.runtime.machine import Machine
from jaxdescent.trace.config import Config
from jaxdescent.trace.job import Job, Outcome, merge


def _gather(array: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Each host's array; `counts` holds their lengths. They travel as bytes, so no type narrows."""
    padded = np.zeros((counts.max(), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    if not padded.size:
        return [padded[:count] for count in counts]
    parts = multihost_utils.process_allgather(padded.reshape(-1).view(np.uint8))
    shaped = [np.array(part).view(array.dtype).reshape(padded.shape) for part in parts]
    return [part[:count] for part, count in zip(shaped, counts, strict=True)]


def run_on_hosts(
    job: Job, config: Config, machine: Machine, earlier: Earlier, view: View
) -> Ledger:
    """Each host runs its share on its own devices, and every host gets the whole outcome."""
    hosts, settings = jax.process_count(), len(job.hyper[0])
    if hosts == 1 or settings == 1:
        return run_job(job, config, machine, earlier, view)
    # With more hosts than settings, the spare ones repeat a share, which is then left out.
    sharers, me = min(hosts, settings), jax.process_index()
    lanes = np.arange(job.lanes).reshape(settings, -1)
    shares = [lanes[host::sharers].reshape(-1) for host in range(sharers)]
    hyper = [values[me % sharers :: sharers] for values in job.hyper]
    dropped = None if job.dropped is None else job.dropped[me % sharers :: sharers]
    ledger = run_job(
        dataclasses.replace(job, hyper=hyper, dropped=dropped), config, machine, earlier, view
    )
    own = ledger.outcome
    facts = np.array([len(own.status), len(own.kept_lanes), bool(ledger.interruption)], np.int32)
    counts, kept_lanes, interrupted = multihost_utils.process_allgather(facts).T
    gathered = (
        *jax.tree.map(lambda array: tuple(_gather(array, counts)), own[:-2]),
        *jax.tree.map(lambda array: tuple(_gather(array, kept_lanes)), own[-2:]),
    )
    structure = jax.tree.structure(tuple(own))
    columns = structure.flatten_up_to(gathered)
    outcomes = [
        Outcome(*structure.unflatten([c[host] for c in columns])) for host in range(sharers)
    ]
    ledger.outcome = merge(outcomes, shares)
    if interrupted.any():
        ledger.interruption = ledger.interruption or KeyboardInterrupt()
    return ledger
