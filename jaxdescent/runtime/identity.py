"""Tells whether earlier work was done by the same call as the one that would go on from it."""

import re
from typing import Any

import chex
import jax
import numpy as np
import xxhash

from jaxdescent.core.rows import Rows
from jaxdescent.core.traced import Traced, once_for_each
from jaxdescent.runtime.tiles import take
from jaxdescent.trace.config import Config, Folds
from jaxdescent.trace.job import Job
from jaxdescent.trace.objective import Axes
from jaxdescent.trace.tally import row_digests

START = "params or state"


class OtherCallError(ValueError):
    """The earlier work was done by a call that differs from this one in `different`."""

    def __init__(self, source: str, different: list[str], if_same: str = "", was: str = "was"):
        super().__init__(
            f"{source} {was} made with different {'; '.join(different)}. Repeat the original call "
            f"to go on from it, or start afresh{if_same and '. '}{if_same}"
        )
        self.different, self._parts = different, (source, different, if_same, was)

    def __reduce__(self) -> tuple[Any, ...]:
        return OtherCallError, self._parts


def _digest(tree: chex.ArrayTree, text: str = "") -> int:
    """Every call takes one of all its data, so it must be far faster than a cryptographic hash."""
    state = xxhash.xxh3_64(text.encode())
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(leaf, order="C")
        state.update(f"{array.dtype}{array.shape}".encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.intdigest()


@once_for_each
def _of_rows(rows: Rows) -> int:
    if not rows.is_ordered:
        return _digest(np.sort(row_digests(rows.leaves)))
    if rows.source is not None:
        return _digest(rows.chosen, str(_of_rows(rows.source)))
    return _digest([], str([_digest(rows.read(piece)) for piece in rows.pieces()]))


def _of_code(*functions: Traced | None) -> int:
    present = [function for function in functions if function is not None]
    return _digest(present, str([code.lasting_digest for f in present for code in f.codes]))


def start_digests(job: Job) -> np.ndarray:
    each = [_digest(take(job.starts, (row, ...))) for row in range(len(job.starts[0][0]))]
    return np.resize(np.repeat(np.array(each, np.uint64), job.fold_count), len(job.seeds))


def job_key(axes: Axes, fixed_rate: float | None, folds: Folds) -> str:
    """Tells a job from the others of its call, in any process."""
    sizes = "".join(f" {rows.count}" for rows in folds[0]) if folds else ""
    return re.sub(r" at 0x\w+", "", f"{axes.traced} {dict(axes.fixed)} {fixed_rate}{sizes}")


def describe(job: Job, config: Config, key: str) -> dict[str, Any]:
    """As JSON. `identity` has the caller's values, then the code, which their shapes change too."""
    timeline, program, batching = job.timeline, job.program, job.timeline.batching
    values = {
        "data": (job.data.shapes(1), batching.steps_per_epoch)
        if job.loader
        else _of_rows(job.data),
        "validation": _of_rows(job.validation),
        "batch_size, drop_last or shuffle": (batching.size, batching.drop_last, batching.shuffle),
        "tol, patience or restore_best": (program.tol, program.patience),
        "select or mode": (job.ranking.column, job.ranking.sign),
        "keep or record_params": (config.keep == "best", job.record_params),
        "eval_every or eval_batch_size": (config.eval_every, config.eval_batch_size),
        "prune or history_length": (config.halvings, config.history_length),
    }
    optional = {
        "cv": job.folds and _digest([], str([list(map(_of_rows, fold)) for fold in job.folds])),
        "test": job.test.count and _of_rows(job.test),
        "prune": config.stops_hopeless,
        "average": config.average is not None,
    }
    values |= {name: value for name, value in optional.items() if value}
    code = {
        "loss": _of_code(program.gradient),
        "optimizer or average": _of_code(program.init, program.update),
        "schedule": _of_code(job.clock.schedule, program.schedule),
    }
    code |= {"projection": _of_code(program.project)} if program.project else {}
    measures = (measure.traced for measure in program.measures)
    parts = values, code, {"metrics": _of_code(*measures)}
    return {
        "identity": [{name: str(value) for name, value in part.items()} for part in parts],
        "first_batch": _digest(row_digests(job.data.leaves)) if job.loader else None,
        "key": key,
        "traced": list(job.objective.axes.traced),
        "steps": timeline.steps,
        "stride": timeline.stride,
        "evaluation_stride": timeline.evaluation_stride,
        "jax": jax.__version__,
    }


def differences(earlier: dict[str, Any], call: dict[str, Any], parts: int = 3) -> list[str]:
    """The names of what differs, in the first part of the identity where anything does."""
    for theirs, ours in zip(earlier["identity"][:parts], call["identity"], strict=False):
        if different := [name for name in ours | theirs if theirs.get(name) != ours.get(name)]:
            return ["projection"] if "projection" in different else different
    return []


def is_from_another_jax(call: dict[str, Any]) -> bool:
    """It traced other programs, and may have rounded a random start in its own way."""
    return bool(call["jax"] != jax.__version__)
