"""Saves a running job between two chunks, and puts it back."""

import glob
import shutil
import time
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxdescent.core.state import Status
from jaxdescent.runtime import archive, format1
from jaxdescent.runtime.identity import (
    are_close,
    calls_back,
    identity_of,
    scores_still_hold,
    witness,
)
from jaxdescent.runtime.tiles import lane_shapes
from jaxdescent.runtime.wave import Waves
from jaxdescent.trace.job import Job

LEAST_SECONDS = 2.0  # between saves
MOST_SHARE = 0.025  # of the time that saving may take


def _host() -> str:
    return f"-host{jax.process_index()}" if jax.process_count() > 1 else ""


def has_version_1(folder: Path, name: str) -> bool:
    """Whether this file is still as that version wrote it. A finished one always stays so."""
    return (archive.header(folder / f"{name}{_host()}.safetensors") or {}).get("version") == 1


def first_version_in(folder: Path) -> int:
    """The format version under which the folder's call was first made."""
    documents = filter(None, map(archive.header, folder.glob("*.safetensors")))
    saved = [d["content"] for d in documents if d["content"]["kind"] == "checkpoint"]
    return min((content.get("began_as", 1) for content in saved), default=archive.VERSION)


class OtherCallError(ValueError):
    """The checkpoint was made by a call that differs from this one in `different`."""

    different: list[str]


class Checkpoint:
    """One job's file. It holds the folder's lock for the length of a `with` block.

    A call may run several jobs, each with its own `name`. `settings` describes all of the call's.
    """

    def __init__(self, folder: Path, name: str, settings: str, began_as: int):
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"checkpoint {str(folder)!r} is a file; give a folder")
        self._path = folder / f"{name}{_host()}.safetensors"
        self._lock = filelock.FileLock(folder / f".jaxdescent{_host()}.lock", timeout=0)
        self._settings, self._began_as = settings, began_as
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
            arrays |= archive.numbered("lane", jax.tree.leaves(state._replace(seed=None)))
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
        """Put back what was saved, if anything. It comes before any `save`."""
        job, ledger = waves.job, waves.ledger
        self._identity = identity_of(job, self._settings, ledger.keep_all)
        self._witness = witness(job) if calls_back(job) else None
        if not self._path.exists():
            return
        version, content, arrays = archive.read(self._path)
        if content["kind"] != "checkpoint":
            raise ValueError(
                f"{str(self._path)!r} is a saved result; give checkpoint another folder"
            )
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
            tree = jax.tree.structure(lane_shapes(job))
            state = tree.unflatten([*leaves, job.seed_of(live)]) if leaves else None
            steps = arrays.get("live_steps", np.full(len(live), step))
            waves.resume(arrays["wave"], step, live, steps, state)
