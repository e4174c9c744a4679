"""Saves a running job between two chunks, and puts it back."""

import glob
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxdescent.driver import archive, format1
from jaxdescent.driver.identity import (
    are_close,
    calls_back,
    identity_of,
    scores_still_hold,
    witness,
)
from jaxdescent.driver.tiles import lane_shapes
from jaxdescent.driver.wave import Waves
from jaxdescent.lane.job import Job
from jaxdescent.lane.state import Status

LEAST_SECONDS = 2.0  # between saves
MOST_SHARE = 0.025  # of the time that saving may take


@dataclass(frozen=True)
class Place:
    """Where a job's checkpoint goes. One call may run several jobs, each with its own `name`."""

    folder: Path
    name: str = "job"
    grid: str = ""  # the grid as the caller gave it: a job holds only its traced axes
    began_as: int = archive.VERSION  # the format version under which the call was first made

    def part(self, name: str, number: int) -> "Place":
        return replace(self, name=(name or self.name) + (f"-{number}" if number else ""))

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}{_host()}.safetensors"

    @property
    def has_version_1(self) -> bool:
        """Whether its file is still as that version wrote it. A finished one always stays so."""
        return (archive.header(self.path) or {}).get("version") == 1


def _host() -> str:
    return f"-host{jax.process_index()}" if jax.process_count() > 1 else ""


def place_in(folder: Path, grid: str) -> Place:
    documents = filter(None, map(archive.header, folder.glob("*.safetensors")))
    saved = [d["content"] for d in documents if d["content"]["kind"] == "checkpoint"]
    began_as = min((content.get("began_as", 1) for content in saved), default=archive.VERSION)
    return Place(folder, grid=grid, began_as=began_as)


class OtherCallError(ValueError):
    """The checkpoint was made by a call that differs from this one in `different`."""

    different: list[str]


class Checkpoint:
    """Holds the folder's lock for the length of a `with` block."""

    def __init__(self, place: Place, job: Job, keep_all: bool):
        if place.folder.exists() and not place.folder.is_dir():
            raise NotADirectoryError(f"checkpoint {str(place.folder)!r} is a file; give a folder")
        self._path = place.path
        self._lock = filelock.FileLock(place.folder / f".jaxdescent{_host()}.lock", timeout=0)
        self._identity, self._began_as = identity_of(job, place.grid, keep_all), place.began_as
        self._witness = witness(job) if calls_back(job) else None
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
        if len(waves.lanes):
            arrays["wave"] = waves.lanes
        if waves.tiles:
            arrays["live"], arrays["live_steps"], state = waves.live_state()
            arrays |= archive.numbered("lane", jax.tree.leaves(state))
        arrays |= archive.numbered("hyper", waves.job.hyper)
        arrays |= archive.numbered("outcome", jax.tree.leaves(waves.ledger.outcome))
        content = {
            "kind": "checkpoint",
            "identity": self._identity,
            "witness": self._witness,
            "began_as": self._began_as,
            "jax": jax.__version__,
            "step": waves.step,
            "seconds": waves.ledger.seconds,
        }
        archive.write(self._path, content, arrays | {"done": waves.ledger.done})
        now = time.monotonic()
        self._next_save = now + max(LEAST_SECONDS, (now - began) / MOST_SHARE)

    def _refuse(self, different: list[str], content: dict[str, Any]) -> None:
        version = [f"jax version ({content['jax']})"] * (content["jax"] != jax.__version__)
        error = OtherCallError(
            f"checkpoint {str(self._path.parent)!r} was made with different "
            f"{'; '.join(different + version)}. Repeat the original call to resume it, or give "
            "this call its own folder"
        )
        error.different = different
        raise error

    def _check_digests(self, job: Job, version: int, content: dict[str, Any]) -> list[str]:
        """Raises if it is another call's. Gives the parts that digests cannot vouch for."""
        unsure = ["loss, metrics or optimizer (a callback returns something else)"] * calls_back(
            job
        )
        for saved, ours in zip(content["identity"], self._identity, strict=True):
            different = [name for name in ours if saved[name] != ours[name]]
            if version == 1:
                different = [
                    n for n in different if not format1.is_same_in_blocks(job, n, saved[n])
                ]
                unsure += [name for name in different if format1.was_revised(job, name)]
            if different := [name for name in different if name not in unsure]:
                self._refuse(different, content)
        return unsure

    def restore(self, waves: Waves) -> None:
        """Put back what was saved, if anything."""
        if not self._path.exists():
            return
        version, content, arrays = archive.read(self._path)
        if content["kind"] != "checkpoint":
            raise ValueError(
                f"{str(self._path)!r} is a saved result; give checkpoint another folder"
            )
        job, ledger = waves.job, waves.ledger
        unsure = self._check_digests(job, version, content)
        outcome = jax.tree.structure(ledger.outcome).unflatten(archive.in_order("outcome", arrays))
        steps_alike = not content.get("witness") or are_close(self._witness, content["witness"])
        if unsure and not (steps_alike and scores_still_hold(job, outcome, arrays["done"])):
            self._refuse(unsure, content)
        outcome.scores[outcome.status == Status.DIVERGED, : job.loss_count] = np.inf  # 1 had NaN
        ledger.outcome, ledger.done, ledger.seconds = outcome, arrays["done"], content["seconds"]
        if "wave" in arrays:
            live, step = arrays.get("live", np.zeros(0, int)), content["step"]
            leaves = archive.in_order("lane", arrays)
            state = jax.tree.structure(lane_shapes(job)).unflatten(leaves) if leaves else None
            steps = arrays.get("live_steps", np.full(len(live), step))
            waves.resume(arrays["wave"], step, live, steps, state)
