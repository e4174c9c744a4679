"""Writes results to files. `docs/saving.md` describes the format."""

import os
from pathlib import Path
from typing import Any

from jaxdescent.results.codec import Encoder
from jaxdescent.results.record import Part
from jaxdescent.runtime import archive
from jaxdescent.runtime.progress import Progress
from jaxdescent.trace.frameworks import unpack

# These lists are the format: a change to them needs a new version, and a migration.
RUN = [
    "loss",
    "validation_loss",
    "metrics",
    "test_loss",
    "test_metrics",
    "fold",
    "status",
    "steps",
    "best_step",
    "error",
    "learning_rate",
    "settings",
    "opt_state",
    "seed",
    "engine",
    "engine_reason",
    "fault",
]
SWEEP = [
    "learning_rates",
    "grid",
    "seeds",
    "folds",
    "engine",
    "engine_reason",
    "seconds",
    "has_data",
    "is_plain_descent",
    "is_random",
    "drifts",
    "is_averaged",
    "unranked",
    "fault",
    "trials",
]
COMPARED = ["sweeps", "scans", "finals"]
_HISTORY = ["step", "loss", "evaluation_step", "validation_loss", "metrics", "aux"]
PART = ["score_names", "history_steps", "evaluation_steps", "numbers", "aux", "has_test"]


def _fields(source: Any, names: list[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _parts(params: Any, state: Any) -> tuple[Any, ...]:
    return (*unpack(params)[1:], state)


def _as_dict(fields: Any) -> dict[str, Any] | None:
    return None if fields is None else fields._asdict()


def _described_progress(progress: Progress) -> dict[str, Any]:
    parts = {"paused": list(progress.paused), "outcome": progress.outcome._asdict()}
    return progress._asdict() | parts


def _described_part(part: Part) -> dict[str, Any]:
    leaves = [slot.value if slot.role == "constant" else slot for slot in part.layout.slots]
    return {
        **_fields(part, PART),
        "made_by": _as_dict(part.made_by),
        "progress": part.progress and _described_progress(part.progress),
        "outcome": part.outcome._asdict(),
        "model": part.layout.tree.unflatten(leaves),
    }


def described_run(run: Any) -> dict[str, Any]:
    return {
        "kind": "run",
        **_fields(run, RUN),
        "made_by": _as_dict(run.made_by),
        "progress": list(map(_described_progress, run.progress)),
        "history": _fields(run.history, _HISTORY),
        "model": _parts(run.params, run.state),
        "path": _parts(run.history.params, None),
    }


def described_sweep(sweep: Any) -> dict[str, Any]:
    return {
        "kind": "sweep",
        **_fields(sweep, SWEEP),
        "parts": list(map(_described_part, sweep.parts)),
        "ranking": list(sweep.ranking),
        "confirmation": _as_dict(sweep.confirmation),
        "stability_limit": sweep.stability_limit(),
    }


def described_comparison(comparison: Any) -> dict[str, Any]:
    return {
        "kind": "comparison",
        **{
            field: {name: described_sweep(sweep) for name, sweep in sweeps.items()}
            for field, sweeps in _fields(comparison, COMPARED).items()
        },
        **_fields(comparison, ["step_seconds", "asked_target"]),
    }


def save(described: dict[str, Any], path: str | os.PathLike[str]) -> None:
    encode = Encoder()
    content = {"kind": "result", "result": encode(described)}
    archive.write(Path(path).expanduser(), content, encode.arrays)
