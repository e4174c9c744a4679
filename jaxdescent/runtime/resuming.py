"""Enters earlier work in a job's ledger, so that only what is missing is done."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdescent.core.state import Leaves, Status
from jaxdescent.core.timeline import marks
from jaxdescent.runtime import format1
from jaxdescent.runtime.identity import (
    START,
    OtherCallError,
    differences,
    is_from_another_jax,
    start_digests,
)
from jaxdescent.runtime.ledger import Ledger
from jaxdescent.runtime.progress import SWEEP, Progress
from jaxdescent.runtime.recheck import changed_values
from jaxdescent.trace.job import Job, Outcome
from jaxdescent.trace.tally import Used

RESUME = "resume"  # the source that the caller has named, as against a checkpoint
_BUDGET = "epochs or steps"


def _places(old: Leaves, new: Leaves) -> np.ndarray:
    """For each row of the old columns, an equal row of the new ones, or -1. None is used twice."""
    if len(old) != len(new):
        return np.full(len(old[0]), -1)
    free: dict[tuple[float, ...], list[int]] = {}
    for place, row in reversed(list(enumerate(zip(*(c.tolist() for c in new), strict=True)))):
        free.setdefault(row, []).append(place)
    rows = zip(*(column.tolist() for column in old), strict=True)
    return np.array([free[row].pop() if free.get(row) else -1 for row in rows])


def _why_not_longer(job: Job, progress: Progress, old: np.ndarray) -> str:
    steps, status = progress.call["steps"], progress.outcome.status
    finished = old[progress.done[old] & (status[old] == Status.FINISHED)]
    if job.timeline.steps < steps:
        return (
            f"it had a budget of {steps} steps, and this call has only {job.timeline.steps}; give "
            "at least that budget, or start a new call from its params"
        )
    if progress.call.get("round", SWEEP) != SWEEP:
        return "a search keeps no state; start it afresh, or sweep its winning settings for longer"
    if not np.isin(finished, progress.paused.lanes).all():
        return (
            "some of its runs were made without keep='state', so their optimizer's state is gone; "
            "start them afresh with it"
        )
    if job.program.patience is not None and steps % job.timeline.evaluate_every:
        return (
            f"its {steps} steps ended between two evaluations, which would upset patience and "
            "restore_best; give "
            "budgets that are multiples of eval_every"
        )
    return ""


def _copy_course(
    job: Job, progress: Progress, ours: Outcome, old: np.ndarray, new: np.ndarray
) -> None:
    """Each slot of the old history falls inside one of the new."""
    theirs, call, timeline = progress.outcome, progress.call, job.timeline
    for name in ("status", "steps", "best_steps", "errors", "scores", "start_scores", "kept"):
        for to, source in zip(
            *(jax.tree.leaves(getattr(o, name)) for o in (ours, theirs)), strict=True
        ):
            to[new] = source[old]
    slots = (marks(call["steps"], call["stride"]) - 1) // timeline.stride
    firsts = np.flatnonzero(np.diff(slots, prepend=-1))
    for to, source in (ours.losses, theirs.losses), (ours.aux, theirs.aux):
        to[new, : len(firsts)] = np.add.reduceat(source[old], firsts, axis=1)
    lasts = np.flatnonzero(np.diff(slots, append=-1))
    for to, source in zip(ours.path, theirs.path, strict=True):
        to[new, 1 : 1 + len(lasts)] = source[old][:, 1 + lasts]
    if timeline.evaluate_every:
        slots = (marks(call["steps"], call["evaluation_stride"]) - 1) // timeline.evaluation_stride
        lasts = np.flatnonzero(np.diff(slots, append=-1))
        ours.evaluations[new, : len(lasts)] = theirs.evaluations[old][:, lasts]


def _chooses_among_all(ledger: Ledger) -> bool:
    return bool(ledger.job.timeline.rungs) or not ledger.keep_all


def _extend(
    ledger: Ledger, progress: Progress, settings: np.ndarray, seeds: np.ndarray, source: str
) -> None:
    job, paused = ledger.job, progress.paused
    # For each old lane, its number in this job, or -1.
    new = (settings[:, None] * len(job.seeds) + seeds).ravel()
    new[((settings[:, None] < 0) | (seeds < 0)).ravel()] = -1
    is_paused = np.isin(np.arange(len(new)), paused.lanes)
    old = np.flatnonzero((new >= 0) & (progress.done | is_paused))
    is_longer = job.timeline.steps != progress.call["steps"]
    if _chooses_among_all(ledger):
        raise ValueError(
            f"{source} cannot be extended with prune or keep='best', which choose among all the "
            "runs; repeat the original call, or start afresh"
        )
    if is_longer and (reason := _why_not_longer(job, progress, old)):
        raise ValueError(f"{source} cannot go on to these epochs or steps: {reason}")
    _copy_course(job, progress, ledger.outcome, old, new[old])
    ledger.done[new[old]] = progress.done[old] & ~(is_paused[old] & is_longer)
    ledger.outcome.scores[~ledger.done] = np.nan
    going_on = paused.where(new[paused.lanes] >= 0)
    ledger.pause(going_on._replace(lanes=new[going_on.lanes]))


def _take_over(ledger: Ledger, progress: Progress) -> None:
    """The job is the same, so even a wave that was under way goes on."""
    job, saved = ledger.job, (progress.outcome, progress.done, progress.wave)
    ledger.outcome, ledger.done, ledger.wave = jax.tree.map(np.array, saved)
    ledger.pause(progress.paused)
    unsaved = ~ledger.done & ~ledger.is_paused(np.arange(job.lanes))
    unsaved[ledger.wave] = False
    ledger.outcome.losses[unsaved] = ledger.outcome.aux[unsaved] = 0  # they start again
    ledger.outcome.errors[unsaved], ledger.outcome.scores[~ledger.done] = 0, np.nan


def _changes(
    job: Job, progress: Progress, settings: np.ndarray, seeds: np.ndarray
) -> dict[str, bool]:
    """How the job's table and budget differ from the earlier ones, and whether that loses runs."""
    has_all_rates = len(job.hyper) > 1 and np.isin(progress.hyper[0], job.hyper[0]).all()
    table = "grid, trials or settings" if has_all_rates else "learning_rates"
    changes = {
        name: bool(places.min() < 0)
        for name, places, count in (
            (table, settings, len(job.hyper[0])),
            ("seeds", seeds, len(job.seeds)),
        )
        if not np.array_equal(places, np.arange(count))
    }
    return changes | ({} if progress.call["steps"] == job.timeline.steps else {_BUDGET: False})


def _other_batches(ledger: Ledger, progress: Progress, adds_runs: bool, is_named: bool) -> str:
    """How the loader differs from the earlier one, and what to do. `is_named` is for `resume=`."""
    job, call, loader = ledger.job, progress.call, ledger.job.loader
    assert loader is not None
    loader.is_resumed, used = True, Used(*call["used"])
    if not used.batches:
        return ""
    begins_alike = call["first_batch"] == ledger.call["first_batch"]
    if "data" in ledger.config.assume_same:
        loader.assume(used, begins_alike)
        return ""
    waiting = ~progress.done
    waiting[np.concatenate([progress.wave, progress.paused.lanes]).astype(int)] = False
    start = 0 if adds_runs or waiting.any() else progress.paused.steps.min(initial=call["steps"])
    vouching = _vouching(ledger, "data")
    # Work that has had several orders cannot be given any one of them again.
    fix = f"make it anew with the seed that it had, or {vouching}" if used.order else vouching
    if (loader.is_one_shot and not begins_alike) or not loader.recognises(
        used, progress.rows, int(start) if begins_alike else used.batches, job.timeline.steps
    ):
        return (
            "A loader must give the batches that were trained on, from its start. If it is the "
            f"same data, but drops, samples or augments rows at random, {fix}"
        )
    # To go on from named work is right in any order. A checkpoint stands for an unbroken run.
    goes_on = is_named and not adds_runs and (progress.paused.steps < job.timeline.steps).any()
    if loader.is_reshuffled and not goes_on:
        return f"The loader has the same rows in another order. If it is only shuffled anew, {fix}"
    return ""


def _compared(
    ledger: Ledger, progress: Progress, seeds: np.ndarray, different: list[str]
) -> tuple[list[str], list[str]]:
    """What shows that the work is another call's, and what only its values can tell."""
    call, kept = progress.call, np.flatnonzero(seeds >= 0)
    if "version_1" in call:
        return format1.differences(ledger.job, ledger.config, call)
    starts = start_digests(ledger.job).take(seeds[kept])
    start = [] if np.array_equal(progress.starts[kept], starts) else [START]
    if is_from_another_jax(call):
        different = different or differences(call, ledger.call, parts=1)
        return different, start + differences(call, ledger.call)
    return different + start or differences(call, ledger.call), []


def _has_other_shapes(ours: Outcome, theirs: Outcome) -> bool:
    """In the model or its figures. The leaves of a checkpoint's model are in one list."""

    def shapes(outcome: Outcome) -> list[Any]:
        model = jax.tree.leaves((outcome.path, outcome.kept))
        ends = [leaf.shape[1 + (n < len(ours.path)) :] for n, leaf in enumerate(model)]
        return [outcome.scores.shape[-1], outcome.aux.shape[-1], *ends]

    return shapes(ours) != shapes(theirs)


def _if_same_call(call: dict[str, Any]) -> str:
    if not is_from_another_jax(call):
        return ""
    return (
        f"It began under jax {call['jax']}, which traces and rounds in its own way; if nothing "
        "else has changed, use that version"
    )


def _vouching(ledger: Ledger, name: str) -> str:
    names = sorted({name, *ledger.config.assume_same})
    return f"pass assume_same={names if len(names) > 1 else name!r}"


def restore(
    ledger: Ledger,
    progress: Progress,
    source: str,
    may_grow: bool,
    may_shrink: bool,
    rerun: Callable[[Job], Outcome],
) -> None:
    """Raises, with nothing changed, unless the job is the earlier one, or differs as it may.

    To grow is to have more steps, seeds or settings; to shrink is to leave out seeds or settings.
    """
    job, timeline = ledger.job, ledger.job.timeline
    strides = {"stride": timeline.stride, "evaluation_stride": timeline.evaluation_stride}
    if "version_1" in progress.call:  # it recorded these only in its digests, which must all match
        call = progress.call | strides | {"steps": timeline.steps}
        progress = format1.migrated(job, progress, call)
    settings, seeds = _places(progress.hyper, job.hyper), _places([progress.seeds], [job.seeds])
    call, changes = progress.call, _changes(job, progress, settings, seeds)
    different = [n for n, loses in changes.items() if not may_grow or (loses and not may_shrink)]
    different, unsure = _compared(ledger, progress, seeds, different)
    may_be_fitted = (
        not different and "schedule" in unsure and isinstance(ledger.config.schedule, str)
    )
    if (different == ["schedule"] or may_be_fitted) and _BUDGET in changes:
        raise ValueError(
            f"{source} cannot go on to these epochs or steps: a named schedule is fitted to its "
            "budget, so its earlier steps would change. Give a schedule of your own that does not "
            "depend on the budget, or start afresh"
        )
    if different := different or unsure * _has_other_shapes(ledger.outcome, progress.outcome):
        is_search = not may_grow and "version_1" not in call
        growing = "To add trials or optimizers to a search, pass its result as resume=" * is_search
        raise OtherCallError(source, different, _if_same_call(call) or growing)
    outcome = jax.tree.structure(ledger.outcome).unflatten(jax.tree.leaves(progress.outcome))
    progress = progress._replace(outcome=outcome)
    different, why = changed_values(ledger, progress, seeds, unsure, rerun)
    if different:
        if_same = f"{_if_same_call(call)} or" if _if_same_call(call) else "If nothing has changed,"
        way_out = f"{why}. {if_same} {_vouching(ledger, 'code')}"
        raise OtherCallError(source, different, way_out, "may have been")
    adds_runs = (settings >= 0).sum() * (seeds >= 0).sum() < job.lanes
    if job.loader and (why := _other_batches(ledger, progress, adds_runs, source == RESUME)):
        raise OtherCallError(source, ["data"], why)
    has_only_other_trials = changes and changes.keys().isdisjoint(["seeds", _BUDGET])
    if has_only_other_trials and call.get("round", SWEEP) != SWEEP and _chooses_among_all(ledger):
        return  # a search runs such a round again
    ledger.seconds = call["seconds"]
    if changes or any(call[name] != stride for name, stride in strides.items()):
        _extend(ledger, progress, settings, seeds, source)
    else:
        _take_over(ledger, progress)
