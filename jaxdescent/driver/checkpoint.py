"""Saves a running job between two chunks, and puts it back."""

import glob
import hashlib
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxdescent.driver import archive
from jaxdescent.driver.tiles import lane_shapes
from jaxdescent.driver.wave import Waves
from jaxdescent.lane.job import Job
from jaxdescent.lane.rows import Rows
from jaxdescent.lane.traced import Traced, array_digest

LEAST_SECONDS = 2.0  # between saves
MOST_SHARE = 0.025  # of the time that saving may take


@dataclass(frozen=True)
class Place:
    """Where a job's checkpoint goes. One call may run several jobs, each with its own `name`."""

    folder: Path
    name: str = "job"
    grid: str = ""  # the grid as the caller gave it: a job holds only its traced axes

    def part(self, name: str, number: int) -> "Place":
        return Place(self.folder, (name or self.name) + (f"-{number}" if number else ""), self.grid)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _of_arrays(tree: Any) -> str:
    return _digest(map(array_digest, jax.tree.leaves(tree)))


def _of_rows(rows: Rows) -> str:
    return _digest(_of_arrays(rows.read(piece)) for piece in rows.pieces())


def _of_code(*functions: Traced | None) -> str:
    present = [function for function in functions if function is not None]
    return _digest([_of_arrays(present), *(c.lasting_digest for f in present for c in f.codes)])


def _identity(job: Job, place: Place, keep_all: bool) -> list[dict[str, str]]:
    """The caller's values, then the code, which also changes when the values' shapes do."""
    timeline, program = job.timeline, job.program
    batching, validation = timeline.batching, program.on_validation
    values = {
        "learning_rates": _of_arrays(job.hyper[0]),
        "grid": place.grid,
        "seeds": _of_arrays(job.seeds),
        "params or state": _of_arrays(job.starts),
        "data": _of_rows(job.data),
        "validation": _of_rows(job.validation),
        "batch_size, drop_last or shuffle": str(
            (batching.size, batching.drop_last, batching.shuffle)
        ),
        "epochs or steps": str(timeline.steps),
        "tol or patience": str((program.tol, program.patience)),
        "select or mode": str((job.ranking.column, job.ranking.sign)),
        "keep or record_params": str((keep_all, job.record_params)),
    }
    code = {
        "loss": _of_code(program.gradient),
        "optimizer": _of_code(program.init, program.update),
        "schedule": _of_code(job.clock.schedule),
        "eval_every": str(timeline.review_every),
        "prune": str(timeline.rungs),
        "history_length": str((timeline.stride, timeline.review_stride)),
    }
    return [
        values,
        code,
        {"metrics": _of_code(program.on_data.traced, validation.traced if validation else None)},
    ]


class Checkpoint:
    """Holds the folder's lock for the length of a `with` block."""

    def __init__(self, place: Place, job: Job, keep_all: bool):
        host = f"-host{jax.process_index()}" if jax.process_count() > 1 else ""
        if place.folder.exists() and not place.folder.is_dir():
            raise NotADirectoryError(f"checkpoint {str(place.folder)!r} is a file; give a folder")
        self._path = place.folder / f"{place.name}{host}.safetensors"
        self._lock = filelock.FileLock(place.folder / f".jaxdescent{host}.lock", timeout=0)
        self._identity = _identity(job, place, keep_all)
        self._next_save = time.monotonic() + LEAST_SECONDS

    def __enter__(self) -> "Checkpoint":
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"checkpoint {str(folder)!r} is in use by another running call; wait for it to "
                "end, or give this call its own folder"
            ) from None
        # A kill in mid-save leaves its scratch folder behind.
        for scratch in folder.glob(f"{archive.SCRATCH_PREFIX}*-{glob.escape(self._path.name)}"):
            shutil.rmtree(scratch)
        return self

    def __exit__(self, *_: Any) -> None:
        self._lock.release()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, waves: Waves) -> None:
        began, arrays = time.monotonic(), {}
        if waves.tiles:
            live, state = waves.live_state()
            arrays = {"wave": waves.lanes, "live": live}
            arrays |= archive.numbered("lane", jax.tree.leaves(state))
        arrays |= archive.numbered("outcome", jax.tree.leaves(waves.ledger.outcome))
        content = {
            "kind": "checkpoint",
            "identity": self._identity,
            "jax": jax.__version__,
            "step": waves.step,
            "seconds": waves.ledger.seconds,
        }
        archive.write(self._path, content, arrays | {"done": waves.ledger.done})
        now = time.monotonic()
        self._next_save = now + max(LEAST_SECONDS, (now - began) / MOST_SHARE)

    def _check_same_call(self, content: dict[str, Any]) -> None:
        if content["kind"] != "checkpoint":
            raise ValueError(
                f"{str(self._path)!r} is a saved result; give checkpoint another folder"
            )
        for saved, ours in zip(content["identity"], self._identity, strict=True):
            if different := [name for name in ours if saved[name] != ours[name]]:
                if content["jax"] != jax.__version__:
                    different.append(f"jax version ({content['jax']})")
                raise ValueError(
                    f"checkpoint {str(self._path.parent)!r} was made with different "
                    f"{'; '.join(different)}. Repeat the original call to resume it, or give "
                    "this call its own folder"
                )

    def restore(self, waves: Waves) -> bool:
        """Put back what was saved, if anything. True if that leaves a wave under way."""
        if not self._path.exists():
            return False
        content, arrays = archive.read(self._path)
        self._check_same_call(content)
        ledger = waves.ledger
        outcome = archive.in_order("outcome", arrays)
        ledger.outcome = jax.tree.structure(ledger.outcome).unflatten(outcome)
        ledger.done, ledger.seconds = arrays["done"], content["seconds"]
        if "wave" in arrays:
            tree = jax.tree.structure(lane_shapes(waves.job))
            state = tree.unflatten(archive.in_order("lane", arrays))
            waves.resume(arrays["wave"], content["step"], arrays["live"], state)
        return "wave" in arrays
