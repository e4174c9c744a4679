"""Checks the arguments that the calls share, once, into a `Config`."""

import dataclasses
import difflib
import functools
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdescent.runtime.machine import this_machine
from jaxdescent.search.space import Space, names_in, read_space
from jaxdescent.search.trials import read_grid
from jaxdescent.trace.after_update import read_average
from jaxdescent.trace.checks import non_negative, one_of, whole_number
from jaxdescent.trace.config import SETTABLE, Config, checked_settable
from jaxdescent.trace.data import read_held_out, read_rows
from jaxdescent.trace.folds import read_folds
from jaxdescent.trace.loaders import Loader
from jaxdescent.trace.signatures import asks_for_step, requests
from jaxdescent.trace.sources import is_loader, joined

MOST_SEEDS = 2**20
DEFAULT_HALVINGS = 3
ENDLESS = 2**31 - 1  # as a patience
_COUNTS = ["eval_every", "eval_batch_size", "patience", "history_length", "memory"]


def _unknown(name: str, call: str, known: list[str]) -> str:
    if name in ("lr", "learning_rate", "learning_rates"):
        if own := [word for word in known if word.startswith("learning_rate")]:
            other = "jd.sweep" if own == ["learning_rate"] else "jd.fit"
            return f"unknown argument {name}; did you mean {own[0]}, or to call {other}?"
        return (
            f"{name} was given, but {call} tunes the rate itself; leave it out, or use jd.sweep to "
            "run rates of your own"
        )
    if name == "settings":
        return f"{call} takes settings as axes; write grid={{'name': [value]}}"
    close = difflib.get_close_matches(name, known, 1)
    hint = f"did you mean {close[0]}?" if close else f"see help(jaxdescent.{call})"
    return f"unknown argument {name}; {hint}"


def with_hints[**P, R](call: Callable[P, R]) -> Callable[P, R]:
    """Python's own error for an unknown argument does not say what to write instead."""
    known = list(inspect.signature(call).parameters)

    @functools.wraps(call)
    def hinting(*args: P.args, **named: P.kwargs) -> R:
        for name in named.keys() - known:
            raise TypeError(_unknown(name, call.__name__, known))
        return call(*args, **named)

    return hinting


def _seed_count(count: int) -> int:
    if count > MOST_SEEDS:
        raise ValueError(
            f"seeds gives {count:,} seeds, but a call takes at most {MOST_SEEDS:,}; give fewer, "
            "or for one particular seed write seed= or a list"
        )
    return count


def read_seeds(seeds: Any, seed: Any) -> Any:
    """The seeds as uint32, from `seeds` (a count or a list) or `seed`."""
    if seeds is not None and seed is not None:
        raise ValueError(f"both seed={seed!r} and seeds={seeds!r} were given; give one of them")
    if isinstance(seed, jax.core.Tracer):
        return seed.reshape(1)
    if seeds is None:
        values = [whole_number("seed", 0 if seed is None else seed, 0)]
    elif not isinstance(seeds, range) and np.ndim(seeds) == 0:
        return np.arange(_seed_count(whole_number("seeds", seeds)), dtype=np.uint32)
    else:
        _seed_count(len(seeds))
        values = [whole_number("an entry of seeds", value, 0) for value in seeds]
    if not values or len(set(values)) < len(values) or max(values) >= 2**32:
        name = "seed" if seeds is None else "seeds"
        raise ValueError(f"{name} gives {values}; seeds must be distinct and below 2**32")
    return np.array(values, np.uint32)


def _check_ranking(args: dict[str, Any], holds_out: bool) -> None:
    metrics = args["metrics"] = {} if args["metrics"] is None else args["metrics"]
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    ):
        raise TypeError(f"metrics is {metrics!r}; give a dict of names and functions like the loss")
    of_test = [f"test_{name}" for name in ("loss", *metrics) if args["test"] is not None]
    if taken := {"loss", "validation_loss", *of_test} & set(metrics):
        raise ValueError(f"metrics has the name {taken.pop()!r}, which is taken; rename it")
    losses = ["loss", "validation_loss"] if holds_out else ["loss"]
    select = losses[-1] if args["select"] is None else args["select"]
    if not (args["has_aux"] and isinstance(select, str)):  # only tracing shows the names of the aux
        one_of("select", select, [*losses, *metrics])
    if args["mode"] is None and select not in ("loss", "validation_loss"):
        raise ValueError(
            f"select is {select!r} but mode is not given; pass mode='max' if more is better, "
            "or mode='min' if less is"
        )
    args["mode"] = one_of("mode", args["mode"] or "min", ["min", "max"])
    if args["patience"] and select == "loss" and holds_out:
        raise ValueError(
            "select is 'loss', but patience and restore_best follow the validation data; select "
            "'validation_loss' or a metric, or leave validation out"
        )


def _varied(args: dict[str, Any], settings: Collection[str]) -> frozenset[str]:
    """The settings that stand for arguments that were left out."""
    has_budget = args["epochs"] is not None or args["steps"] is not None
    left_out = {name for name in SETTABLE if args[name] is None}
    left_out -= {"epochs", "steps"} if has_budget else set()
    left_out -= {"epochs", "batch_size"} if args["data"] is None else set()
    varied = frozenset(left_out.intersection(settings))
    if sum(args[name] is not None or name in varied for name in ("epochs", "steps")) != 1:
        got = (
            f"{n}={'<a setting>' if n in varied else repr(args[n])}" for n in ("epochs", "steps")
        )
        raise ValueError(f"got {' and '.join(got)}; give exactly one of them")
    return varied


def _read_loader(args: dict[str, Any]) -> Loader:
    """What a loader cannot serve is refused before a batch is taken from it."""
    fixes = dict.fromkeys(("batch_size", "drop_last"), "leave it to the loader")
    fixes |= dict.fromkeys(("cv", "tol"), "that needs all the rows at hand, so pass arrays")
    if args["validation"] is None:
        needing_rows = "metrics", "patience", "restore_best"
        fixes |= dict.fromkeys(needing_rows, "pass validation= for it to be scored on")
    for name, fix in fixes.items():
        value = args[name]
        if name in args["varied"] or not (value is None or value is False or value == {}):
            raise ValueError(
                f"{name} was given, but data is an iterator or loader of batches; {fix}"
            )
    by_epochs = args["epochs"] is not None or "epochs" in args["varied"]
    return Loader(
        args["data"], by_epochs, args["checkpoint"] is not None or args["resume"] is not None
    )


def _read_data(args: dict[str, Any], given: Mapping[str, Any]) -> None:
    data, cv = args["data"], given.get("cv")
    others = args | {name: given.get(name) for name in ("cv", "patience", "restore_best", "resume")}
    for name in ("epochs", "batch_size", "eval_batch_size", "validation", "test", "cv"):
        if others[name] is not None and data is None:
            fix = "give `steps` instead" if name == "epochs" else "leave it out"
            raise ValueError(f"{name} was given but there is no data; pass data, or {fix}")
    if cv is not None and args["validation"] is not None:
        raise ValueError(
            "both cv and validation were given; give one of them, and any rows that should choose "
            "nothing as test="
        )
    loader = args["loader"] = _read_loader(others) if is_loader(data) else None
    args["data"] = loader.first if loader else read_rows(data)
    example = loader.example if loader else data
    for name in ("validation", "test"):
        if is_batched := is_loader(rows := args[name]):
            rows = joined(rows, name, example, this_machine(args["memory"]).host_memory // 2)
        args[name] = read_held_out(rows, name, example)
        args[name].is_ordered = not is_batched
    args["has_recent_loss"] = bool(loader and "keep" in given and not args["validation"].count)
    args["folds"] = read_folds(cv, args["data"], args["shuffle"])


def read_axes(grid: Any, space: Any) -> tuple[dict[str, list[Any]], Space]:
    """Of a search."""
    axes, read = read_grid(np.ones(1), grid).values, read_space({} if space is None else space)
    if axes and names_in(read):
        raise ValueError(
            "both grid and space were given; put the grid's axes in space as lists, or keep only "
            "'learning_rate' in space"
        )
    return axes, read


def checked(given: Mapping[str, Any], settings: Collection[str]) -> Config:
    """`given` holds a call's arguments by name. Those that only it has are left to it."""
    args: dict[str, Any] = {
        field.name: given.get(field.name) for field in dataclasses.fields(Config)
    }
    loss, has_data = args["loss"], args["data"] is not None
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}; give a function, then the params")
    if args["state"] is not None and "state" not in requests(loss, has_data):
        raise TypeError(
            "state was given but loss has no `state` parameter; add one, and return "
            "(value, new_state)"
        )
    args["varied"] = _varied(args, settings)
    args |= {
        name: checked_settable(name, args[name]) for name in SETTABLE if args[name] is not None
    }
    restores = one_of("restore_best", given["restore_best"], [True, False])
    if args["patience"] == math.inf or (restores and args["patience"] is None):
        args["patience"] = ENDLESS
    for name in _COUNTS:
        if args[name] is not None:
            args[name] = whole_number(name, args[name])
    for name in ("drop_last", "shuffle", "record_params", "has_aux", "progress"):
        value = args[name].item() if isinstance(args[name], np.bool_) else args[name]
        args[name] = one_of(name, value, [True, False, *([None] if name == "progress" else [])])
    if args["tol"] is not None:
        args["tol"] = non_negative("tol", args["tol"], 0)
    for name, takes in ("projection", "the params"), ("callback", "the result so far"):
        if args[name] is not None and not callable(args[name]):
            raise TypeError(f"{name} is {args[name]!r}; give a function of {takes}")
    args["average"] = read_average(args["average"])
    if not isinstance(args["checkpoint"], str | os.PathLike | None):
        raise TypeError(f"checkpoint is {args['checkpoint']!r}; give the path of a folder")
    assumed = args["assume_same"] or ()
    names = assumed if isinstance(assumed, Iterable) and not isinstance(assumed, str) else [assumed]
    args["assume_same"] = frozenset(one_of("assume_same", n, ["data", "code"]) for n in names)
    one_of("engine", args["engine"], ["auto", "xla", "fused"])
    _check_ranking(args, args["validation"] is not None or given.get("cv") is not None)
    figures = {"loss": loss} | {f"metrics[{name!r}]": f for name, f in args["metrics"].items()}
    asking = (
        []
        if "step" in settings
        else [n for n, f in figures.items() if asks_for_step(f, has_data, n)]
    )
    args["counts_steps"] = bool(asking)
    args["checkpoint"] = (
        None if args["checkpoint"] is None else Path(args["checkpoint"]).expanduser()
    )
    args["seeds"] = read_seeds(args["seeds"], given["seed"])
    args["keep"] = one_of("keep", given.get("keep", "state"), ["all", "best", "state"])
    if (prune := given.get("prune")) is None or isinstance(prune, bool):
        args["halvings"] = DEFAULT_HALVINGS if prune else 0
    else:
        args["halvings"] = whole_number("prune", prune, 0)
    args["stops_hopeless"], args["traces"] = (
        given.get("prune", False) is None and "max_rates" in given,
        {},
    )
    _read_data(args, given)
    return Config(**args)
