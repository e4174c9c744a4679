"""Saves results, and loads them. `docs/saving.md` describes the format."""

import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdescent.driver import archive
from jaxdescent.lane.frameworks import unpack
from jaxdescent.lane.job import Outcome, Ranking
from jaxdescent.lane.layout import Layout, Packaging, Slot, path_names
from jaxdescent.lane.state import Status
from jaxdescent.results.codec import Decoder, Encoder, Unsaved
from jaxdescent.results.comparison import Comparison
from jaxdescent.results.noise import Confirmation
from jaxdescent.results.run import History, Legend, Run
from jaxdescent.results.sweep import Sweep

# These lists are the format: a change to them needs a new version, and a migration.
_RUN = [
    "loss",
    "validation_loss",
    "metrics",
    "status",
    "steps",
    "learning_rate",
    "settings",
    "seed",
    "engine",
    "engine_reason",
    "fault",
]
_HISTORY = ["step", "loss", "evaluation_step", "validation_loss", "metrics"]
_SWEEP = [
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
]
_LEGEND = ["score_names", "history_steps", "review_steps"]
_OUTCOME = [
    "status",
    "steps",
    "scores",
    "start_scores",
    "losses",
    "reviews",
    "path",
    "kept",
    "holders",
]


def _fields(source: Any, names: list[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _parts(params: Any, state: Any) -> tuple[Any, ...]:
    return (*unpack(params)[1:], state)


def _describe(result: Run | Sweep | Comparison) -> dict[str, Any]:
    if isinstance(result, Run):
        return {
            "kind": "run",
            **_fields(result, _RUN),
            "history": _fields(result.history, _HISTORY),
            "model": _parts(result.params, result.state),
            "path": _parts(result.history.params, None),
        }
    if isinstance(result, Sweep):
        layout = result.legend.layout
        leaves = [slot.value if slot.role == "constant" else slot for slot in layout.slots]
        return {
            "kind": "sweep",
            **_fields(result, _SWEEP),
            "legend": _fields(result.legend, _LEGEND),
            "outcome": _fields(result.outcome, _OUTCOME),
            "ranking": [result.ranking.column, result.ranking.sign],
            "confirmation": result.confirmation and result.confirmation._asdict(),
            "stability_limit": result.stability_limit(),
            "model": layout.tree.unflatten(leaves),
        }
    return {
        "kind": "comparison",
        "sweeps": {name: _describe(sweep) for name, sweep in result.sweeps.items()},
        "finals": {name: _describe(sweep) for name, sweep in result.finals.items()},
        "step_seconds": result.step_seconds,
        "asked_target": result.asked_target,
    }


def save(result: Run | Sweep | Comparison, path: str | os.PathLike[str]) -> None:
    encode = Encoder()
    content = {"kind": "result", "result": encode(_describe(result))}
    archive.write(Path(path).expanduser(), content, encode.arrays)


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It recorded less, and gave a diverged run a validation loss of NaN."""
    if saved["kind"] == "run":
        has_nan = saved["status"] == "diverged" and saved["validation_loss"] is not None
        return saved | {"fault": ""} | ({"validation_loss": math.inf} if has_nan else {})
    if saved["kind"] == "sweep":
        outcome, seeds = saved["outcome"], len(saved["seeds"])
        if "validation_loss" in saved["legend"]["score_names"]:
            outcome["scores"][outcome["status"] == Status.DIVERGED, 1] = np.inf
        losses = outcome["scores"][:, 0].reshape(-1, seeds)
        is_random = bool((losses != losses[:, :1]).any()) if seeds > 1 else saved["has_data"]
        return saved | {"is_random": is_random, "unranked": (), "fault": "", "confirmation": None}
    parts = {part: saved[part] for part in ("sweeps", "finals")}
    return saved | {
        part: {k: _from_version_1(v) for k, v in s.items()} for part, s in parts.items()
    }


class _Merged(Packaging):
    """With no model to follow, its weights and inner state are merged into one nested dict."""

    def join(self, weights: Any, inner: Any) -> Any:
        if not (isinstance(weights, dict) and isinstance(inner, dict)):
            return inner if weights is None else weights
        return {name: self.join(weights.get(name), inner.get(name)) for name in weights | inner}


def _shaped_like(template: Any, saved: Any, argument: str, shape_of: Callable[[Any], Any]) -> Any:
    """The saved leaves in the template's structure, with its code in place of stand-ins."""
    leaves = {path_names(path): leaf for path, leaf in jax.tree.leaves_with_path(saved)}
    wanted = {path_names(path) for path, _ in jax.tree.leaves_with_path(template)}
    if odd := sorted(wanted ^ leaves.keys()):
        side = "the file" if odd[0] in leaves else argument
        raise ValueError(
            f"{argument} does not match what was saved: only {side} has {'/'.join(odd[0])!r}; "
            "give one built like the original"
        )

    def choose(path: Any, own: Any) -> Any:
        leaf = leaves[path_names(path)]
        if hasattr(own, "shape") and shape_of(leaf) not in (None, own.shape):
            raise ValueError(
                f"{argument} does not match what was saved: its {'/'.join(path_names(path))!r} has "
                f"shape {own.shape}, but the file's has {shape_of(leaf)}; give one built like the "
                "original"
            )
        return own if isinstance(leaf, Unsaved) else leaf

    return jax.tree.map_with_path(choose, template)


class _Builder:
    def __init__(self, like: Any, like_state: Any):
        self.like, self.like_state = like, like_state

    def layout(self, parts: tuple[Any, ...], kept: Any = None, is_path: bool = False) -> Layout:
        """`kept` holds the arrays of a sweep's slots."""

        def shape_of(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                stacked = kept[leaf.role == "carried"][leaf.index]
                return None if leaf.key_impl else stacked.shape[1:]
            return None if is_path else getattr(leaf, "shape", None)

        weights, inner, state = parts
        packaging: Packaging = _Merged()
        if self.like is not None and weights is not None:
            packaging, *templates = unpack(self.like)
            weights, inner = (
                _shaped_like(t, s, "like", shape_of) for t, s in zip(templates, parts, strict=False)
            )
        if self.like_state is not None and state is not None:
            state = _shaped_like(self.like_state, state, "like_state", shape_of)
        leaves, tree = jax.tree.flatten((weights, inner, state))
        slots = (
            leaf if isinstance(leaf, Slot) else Slot("constant", value=leaf) for leaf in leaves
        )
        return Layout(tree, tuple(slots), packaging)

    def result(self, saved: dict[str, Any]) -> Any:
        if saved["kind"] == "run":
            params, state = self.layout(saved["model"]).rebuild([], [])
            history = History(
                params=self.layout(saved["path"], is_path=True).rebuild([], [])[0],
                **saved["history"],
            )
            return Run(
                params, state, history=history, surface=None, **{name: saved[name] for name in _RUN}
            )
        if saved["kind"] == "sweep":
            return Sweep(
                **{name: saved[name] for name in _SWEEP},
                legend=Legend(
                    self.layout(saved["model"], saved["outcome"]["kept"]), **saved["legend"]
                ),
                ranking=Ranking(*saved["ranking"]),
                outcome=Outcome(**saved["outcome"]),
                stability_limit=np.float64(saved["stability_limit"]).item,
                confirmation=saved["confirmation"] and Confirmation(**saved["confirmation"]),
            )
        sweeps, finals = (
            {name: self.result(sweep) for name, sweep in saved[part].items()}
            for part in ("sweeps", "finals")
        )
        return Comparison(sweeps, finals, saved["step_seconds"], saved["asked_target"])


def load(path: str | os.PathLike[str], *, like: Any = None, like_state: Any = None) -> Any:
    """Read a `Run`, `Sweep` or `Comparison` that its `save` wrote.

    A file holds data and no code. For params of a class of their own, such as a Flax or Equinox
    model, pass any instance as `like` (and for such a state, `like_state`). Without it they come
    back as nested dicts of the same arrays.
    """
    version, content, arrays = archive.read(Path(path).expanduser())
    if content["kind"] != "result":
        raise ValueError(
            f"path {str(path)!r} is a checkpoint; repeat the call that made it to get its result"
        )
    decode = Decoder(arrays)
    saved = decode(content["result"])
    result = _Builder(like, like_state).result(_from_version_1(saved) if version == 1 else saved)
    if decode.stand_ins and like is None and like_state is None:
        warnings.warn(
            f"the file cannot hold the code of {', '.join(sorted(decode.stand_ins))}, so dicts and "
            "names stand in for them; pass like=<a model built the same way> to get them back",
            stacklevel=2,
        )
    return result
