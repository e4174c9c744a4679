"""A job's `Progress` in a file, saved between two chunks."""

import glob
import re
import shutil
import time
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from jaxdescent.runtime import archive
from jaxdescent.runtime.progress import NONE_PAUSED, Paused, Progress
from jaxdescent.trace.job import Outcome

LEAST_SECONDS = 2.0  # between saves
MOST_SHARE = 0.025  # of the time that saving may take


def _host() -> str:
    return f"-host{jax.process_index()}" if jax.process_count() > 1 else ""


def calls_in(folder: Path, name: str = ".*") -> dict[Path, dict[str, Any]]:
    """What each of this host's checkpoints under this name says of its call."""
    files = (
        f
        for f in sorted(folder.glob("*.safetensors"))
        if re.fullmatch(rf"{name}(-\d+)?{_host()}", f.stem)
    )
    contents = {file: (archive.header(file) or {}).get("content", {}) for file in files}
    return {file: c for file, c in contents.items() if c.get("kind") == "checkpoint"}


def newer_fields(losses: np.ndarray) -> list[np.ndarray]:
    """The `aux`, `best_steps` and `errors` of an outcome of format version 1."""
    lanes = len(losses)
    return [
        losses[..., None][..., :0],
        np.full(lanes, -1, np.int32),
        np.zeros((lanes, 0), np.uint8),
    ]


def read_progress(path: Path) -> Progress:
    version, call, arrays = archive.read(path)
    if call["kind"] != "checkpoint":
        raise ValueError(f"{str(path)!r} is a saved result; give checkpoint another folder")
    *by_lane, kept_lanes = archive.in_order("outcome", arrays)
    lanes = arrays.get("live", NONE_PAUSED.lanes)
    steps = arrays["live_steps"] if version > 1 else np.full(len(lanes), call["step"])
    if version == 1:
        call["version_1"] = call.pop("identity")
    # The leaves of the path and of what is kept go in one list until a job gives them a structure.
    if version == 1:
        by_lane[6:6] = newer_fields(by_lane[4])
    count = Outcome._fields.index("path")
    outcome = Outcome(*by_lane[:count], by_lane[count:], ([], []), kept_lanes)  # type: ignore[call-arg, arg-type]
    return Progress(
        call,
        archive.in_order("hyper", arrays),
        arrays.get("seeds", NONE_PAUSED.lanes),
        arrays.get("starts", NONE_PAUSED.lanes),
        arrays["done"],
        arrays.get("wave", NONE_PAUSED.lanes),
        Paused(lanes, steps, archive.in_order("lane", arrays)),
        outcome,
        rows=arrays.get("rows"),
    )


class Checkpoint:
    """One job's file. It holds the folder's lock for the length of a `with` block.

    `settings` describes those of the whole call, as format version 1 did.
    """

    def __init__(self, path: Path, settings: str, began_as: int, may_grow: bool):
        if path.parent.exists() and not path.parent.is_dir():
            raise NotADirectoryError(f"checkpoint {str(path.parent)!r} is a file; give a folder")
        self._path, self._settings = path, settings
        self._began_as, self.may_grow = began_as, may_grow
        self._lock = filelock.FileLock(path.parent / f".jaxdescent{_host()}.lock", timeout=0)
        self._next_save = time.monotonic() + LEAST_SECONDS

    @staticmethod
    def file(folder: Path, name: str) -> Path:
        return folder / f"{name}{_host()}.safetensors"

    def __str__(self) -> str:
        return f"checkpoint {str(self._path.parent)!r}"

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

    def exists(self) -> bool:
        return self._path.exists()

    def read(self) -> Progress:
        progress = read_progress(self._path)
        return progress._replace(call=progress.call | {"settings": self._settings})

    def save(self, progress: Progress) -> None:
        began, paused = time.monotonic(), progress.paused
        arrays = {name: getattr(progress, name) for name in ("seeds", "starts", "done", "wave")}
        arrays |= {"live": paused.lanes, "live_steps": paused.steps}
        arrays |= {} if progress.rows is None else {"rows": progress.rows}
        arrays |= archive.numbered("lane", paused.state) | archive.numbered("hyper", progress.hyper)
        arrays |= archive.numbered("outcome", jax.tree.leaves(progress.outcome))
        archive.write(
            self._path, progress.call | {"kind": "checkpoint", "began_as": self._began_as}, arrays
        )
        now = time.monotonic()
        self._next_save = now + max(LEAST_SECONDS, (now - began) / MOST_SHARE)
