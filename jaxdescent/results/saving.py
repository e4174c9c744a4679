"""Writes results to files. `docs/saving.md` describes the format."""

import os
from pathlib import Path
from typing import Any

from jaxdescent.results.codec import Encoder
from jaxdescent.runtime import archive
from jaxdescent.trace.frameworks import unpack

# These lists are the format: a change to them needs a new version, and a migration.
RUN = [
    "loss",
    "validation_loss",
    "metrics",
    "status",
    "steps",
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
    "engine",
    "engine_reason",
    "seconds",
    "has_data",
    "is_plain_descent",
    "is_random",
    "unranked",
    "fault",
    "trials",
]
_HISTORY = ["step", "loss", "evaluation_step", "validation_loss", "metrics"]
_LEGEND = ["score_names", "history_steps", "evaluation_steps"]
_OUTCOME = [
    "status",
    "steps",
    "scores",
    "start_scores",
    "losses",
    "evaluations",
    "path",
    "kept",
    "kept_lanes",
]


def _fields(source: Any, names: list[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _parts(params: Any, state: Any) -> tuple[Any, ...]:
    return (*unpack(params)[1:], state)


def _as_dict(fields: Any) -> dict[str, Any] | None:
    return None if fields is None else fields._asdict()


def _described_progress(result: Any) -> list[dict[str, Any]]:
    parts = [progress._asdict() for progress in result.progress]
    return [
        part | {"paused": list(part["paused"]), "outcome": _as_dict(part["outcome"])}
        for part in parts
    ]


def described_run(run: Any) -> dict[str, Any]:
    return {
        "kind": "run",
        **_fields(run, RUN),
        "made_by": _as_dict(run.made_by),
        "progress": _described_progress(run),
        "history": _fields(run.history, _HISTORY),
        "model": _parts(run.params, run.state),
        "path": _parts(run.history.params, None),
    }


def described_sweep(sweep: Any) -> dict[str, Any]:
    layout = sweep.legend.layout
    leaves = [slot.value if slot.role == "constant" else slot for slot in layout.slots]
    return {
        "kind": "sweep",
        **_fields(sweep, SWEEP),
        "made_by": _as_dict(sweep.made_by),
        "progress": _described_progress(sweep),
        "legend": _fields(sweep.legend, _LEGEND),
        "outcome": _fields(sweep.outcome, _OUTCOME),
        "ranking": list(sweep.ranking),
        "confirmation": _as_dict(sweep.confirmation),
        "stability_limit": sweep.stability_limit(),
        "model": layout.tree.unflatten(leaves),
    }


def described_comparison(comparison: Any) -> dict[str, Any]:
    return {
        "kind": "comparison",
        "sweeps": {name: described_sweep(sweep) for name, sweep in comparison.sweeps.items()},
        "finals": {name: described_sweep(sweep) for name, sweep in comparison.finals.items()},
        **_fields(comparison, ["step_seconds", "asked_target"]),
    }


def save(described: dict[str, Any], path: str | os.PathLike[str]) -> None:
    encode = Encoder()
    content = {"kind": "result", "result": encode(described)}
    archive.write(Path(path).expanduser(), content, encode.arrays)
