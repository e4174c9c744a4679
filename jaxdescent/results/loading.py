"""Reads saved results, of any format version. `docs/saving.md` describes the format."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import chex
import jax
import numpy as np

from jaxdescent.core.layout import Layout, Packaging, Slot, path_names
from jaxdescent.core.state import Ranking, Status
from jaxdescent.results.codec import Decoder, Unsaved
from jaxdescent.results.comparison import Comparison
from jaxdescent.results.noise import Confirmation
from jaxdescent.results.record import History, Part, Recipe
from jaxdescent.results.run import Run
from jaxdescent.results.saving import COMPARED, PART, RUN, SWEEP
from jaxdescent.results.sweep import Sweep
from jaxdescent.runtime import archive
from jaxdescent.runtime.checkpoint import newer_fields
from jaxdescent.runtime.landscape import Deferred
from jaxdescent.runtime.progress import Paused, Progress
from jaxdescent.trace.config import Tree
from jaxdescent.trace.frameworks import unpack
from jaxdescent.trace.job import Outcome
from jaxdescent.trace.signatures import given_its_settings
from jaxdescent.trace.start import is_drawn


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It recorded less, and gave a diverged run a validation loss of NaN."""
    if saved["kind"] == "run":
        has_nan = saved["status"] == "diverged" and saved["validation_loss"] is not None
        return (
            saved
            | {"fault": "", "made_by": None, "opt_state": None, "progress": []}
            | {"test_loss": None, "test_metrics": {}, "fold": None}
            | {"best_step": None, "error": None, "history": saved["history"] | {"aux": {}}}
            | ({"validation_loss": math.inf} if has_nan else {})
        )
    if saved["kind"] == "sweep":
        outcome, seeds = saved["outcome"], len(saved["seeds"])
        outcome["evaluations"] = outcome.pop("reviews")
        outcome["kept_lanes"] = outcome.pop("holders")
        outcome["aux"], outcome["best_steps"], outcome["errors"] = newer_fields(outcome["losses"])
        saved["legend"]["evaluation_steps"] = saved["legend"].pop("review_steps")
        part = saved["legend"] | {
            "outcome": outcome,
            "model": saved["model"],
            "aux": {},
            "has_test": False,
        }
        part |= {"numbers": np.arange(len(outcome["status"])), "made_by": None, "progress": None}
        saved |= {"trials": {}, "folds": 0, "drifts": False, "is_averaged": False, "parts": [part]}
        if "validation_loss" in saved["legend"]["score_names"]:
            outcome["scores"][outcome["status"] == Status.DIVERGED, 1] = np.inf
        losses = outcome["scores"][:, 0].reshape(-1, seeds)
        is_random = bool((losses != losses[:, :1]).any()) if seeds > 1 else saved["has_data"]
        return saved | {"is_random": is_random, "unranked": (), "fault": "", "confirmation": None}
    parts = {part: saved[part] for part in ("sweeps", "finals")}
    return (
        saved
        | {"scans": {}}
        | {part: {k: _from_version_1(v) for k, v in s.items()} for part, s in parts.items()}
    )


def _progress(saved: dict[str, Any]) -> Progress:
    outcome = Outcome(**saved["outcome"])
    return Progress(**saved)._replace(paused=Paused(*saved["paused"]), outcome=outcome)


class _Merged(Packaging):
    """With no model to follow, its weights and inner state are merged into one nested dict."""

    def join(self, weights: chex.ArrayTree, inner: chex.ArrayTree) -> Any:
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
    def __init__(self, like: Tree, like_state: Tree):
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

    def at(self, settings: dict[str, Any]) -> "_Builder":
        """`like` may be the function that made the params, since settings can shape them."""
        if not is_drawn(self.like):
            return self
        return _Builder(given_its_settings(self.like, settings)(jax.random.key(0)), self.like_state)

    def part(self, saved: dict[str, Any], sweep: Sweep) -> Part:
        own = self.at(sweep.settings_of(saved["numbers"][0] // sweep.shape[-1]))
        return Part(
            own.layout(saved["model"], saved["outcome"]["kept"]),
            made_by=saved["made_by"] and Recipe(**saved["made_by"]),
            outcome=Outcome(**saved["outcome"]),
            progress=saved["progress"] and _progress(saved["progress"]),
            **{name: saved[name] for name in PART},
        )

    def result(self, saved: dict[str, Any]) -> Any:
        if saved["kind"] == "run":
            own = self.at(saved["settings"])
            params, state = own.layout(saved["model"]).rebuild([], [])
            history = History(
                params=own.layout(saved["path"], is_path=True).rebuild([], [])[0],
                **saved["history"],
            )
            return Run(
                params,
                state,
                history=history,
                made_by=saved["made_by"] and Recipe(**saved["made_by"]),
                progress=tuple(map(_progress, saved["progress"])),
                surface=None,
                **{name: saved[name] for name in RUN},
            )
        if saved["kind"] == "sweep":
            sweep = Sweep(
                **{name: saved[name] for name in SWEEP},
                parts=(),
                ranking=Ranking(*saved["ranking"]),
                stability_limit=Deferred.known(saved["stability_limit"]),
                confirmation=saved["confirmation"] and Confirmation(**saved["confirmation"]),
            )
            return replace(sweep, parts=tuple(self.part(part, sweep) for part in saved["parts"]))
        sweeps, scans, finals = (
            {name: self.result(sweep) for name, sweep in saved[field].items()} for field in COMPARED
        )
        return Comparison(sweeps, finals, saved["step_seconds"], saved["asked_target"], scans)


def read_result(path: Path, like: Any = None, like_state: Any = None) -> tuple[Any, set[str]]:
    """With the names of the classes and functions that could not be rebuilt."""
    version, content, arrays = archive.read(path)
    if content["kind"] != "result":
        raise ValueError(
            f"path {str(path)!r} is a checkpoint; repeat the call that made it to get its result"
        )
    decode = Decoder(arrays)
    saved = decode(content["result"])
    result = _Builder(like, like_state).result(_from_version_1(saved) if version == 1 else saved)
    return result, decode.stand_ins


def load(path: str | os.PathLike[str], *, like: Any = None, like_state: Any = None) -> Any:
    """Read a `Run`, `Sweep` or `Comparison` that its `save` wrote.

    A file holds data and no code. For params of a class of their own, such as a Flax or Equinox
    model, pass any instance or the function that made them as `like` (and for such a state,
    `like_state`). Without it they come back as nested dicts of the same arrays.
    """
    result, stand_ins = read_result(Path(path).expanduser(), like, like_state)
    if stand_ins and like is None and like_state is None:
        warnings.warn(
            f"the file cannot hold the code of {', '.join(sorted(stand_ins))}, so dicts and "
            "names stand in for them; to get a model's back, pass like=<one built the same way>",
            stacklevel=2,
        )
    return result
