"""The keyword arguments that all the calls share, with their defaults and checks."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, TypedDict

import jax
import numpy as np

from jaxdescent.methods.schedules import SCHEDULES

MOST_STEPS = 2**31 - 2**20  # the clock counts in 32 bits, and reads a chunk ahead
MOST_SEEDS = 2**20


class Training(TypedDict, total=False):
    """See `jaxdescent.fit`."""

    optimizer: Any
    batch_size: int | None
    drop_last: bool
    shuffle: bool
    epochs: int | None
    steps: int | None
    seed: int | None
    schedule: str | Callable[[Any], Any] | None
    tol: float | None
    validation: Any
    metrics: Mapping[str, Callable[..., Any]] | None
    eval_every: int | None
    eval_batch_size: int | None
    patience: int | None
    select: str | None
    mode: Literal["min", "max"] | None
    state: Any
    trainable: Any
    record_params: bool
    history_length: int | None
    engine: Literal["auto", "xla", "fused"]
    memory: int | None
    progress: bool | None
    checkpoint: str | os.PathLike[str] | None


DEFAULTS: dict[str, Any] = dict.fromkeys(Training.__annotations__) | {
    "optimizer": "adam",
    "drop_last": False,
    "shuffle": True,
    "record_params": False,
    "engine": "auto",
}


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Accepts 1e4 and NumPy's integers, as people write them."""
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; give a whole number, {least} or more")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} is {value!r}; give a whole number, {least} or more")
    return value if isinstance(value, int) else int(float(value))


def one_of(name: str, value: Any, choices: Collection[Any], otherwise: str = "") -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} is {value!r}; give one of {listed}{otherwise}")
    return value


def non_negative(name: str, values: Any, ndim: int) -> Any:
    """A finite number of 0 or more, or with `ndim=1` a list of them."""
    wanted = "a list of numbers" if ndim else "one number"
    if isinstance(values, jax.core.Tracer) and values.ndim == ndim:
        return values
    if callable(values):
        raise TypeError(f"{name} is a function; give {wanted}, and pass the function as `schedule`")
    try:
        array = np.array(values, np.float64, ndmin=ndim)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {values!r}; give {wanted}") from None
    if array.ndim != ndim or not array.size:
        raise ValueError(f"{name} has shape {array.shape}; give {wanted}")
    if (bad := ~(np.isfinite(array) & (array >= 0))).any():
        raise ValueError(f"{name} holds {array[bad].flat[0]}; give {wanted}, finite and 0 or more")
    return array


def _seed_count(count: int) -> int:
    if count > MOST_SEEDS:
        raise ValueError(
            f"seeds gives {count:,} seeds, but a call takes at most {MOST_SEEDS:,}; give fewer, "
            "or for one particular seed write seed= or a list"
        )
    return count


def refuse_rates(given: Mapping[str, Any], call: str) -> None:
    for name in given.keys() & {"learning_rate", "learning_rates", "lr"}:
        raise TypeError(
            f"{name} was given, but {call} tunes the rate itself; leave it out, or use jd.sweep "
            "to run rates of your own"
        )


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


def _check_ranking(args: dict[str, Any]) -> None:
    metrics = args["metrics"] = {} if args["metrics"] is None else args["metrics"]
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and callable(metric) for name, metric in metrics.items()
    ):
        raise TypeError(f"metrics is {metrics!r}; give a dict of names and functions like the loss")
    if taken := {"loss", "validation_loss"} & set(metrics):
        raise ValueError(f"metrics has the name {taken.pop()!r}, which is taken; rename it")
    losses = ["loss"] if args["validation"] is None else ["loss", "validation_loss"]
    select = args["select"] = losses[-1] if args["select"] is None else args["select"]
    one_of("select", select, [*losses, *metrics])
    if args["mode"] is None and select in metrics:
        raise ValueError(
            f"select is {select!r} but mode is not given; pass mode='max' if more is better, "
            "or mode='min' if less is"
        )
    args["mode"] = one_of("mode", args["mode"] or "min", ["min", "max"])
    if args["patience"] and select == "loss" and args["validation"] is not None:
        raise ValueError(
            "select is 'loss', but patience follows the validation data; select "
            "'validation_loss' or a metric, or leave validation out"
        )


def checked(given: Mapping[str, Any], has_data: bool) -> dict[str, Any]:
    """The arguments with their defaults, each of the right kind."""
    for name in given.keys() - DEFAULTS.keys():
        aliases = {"lr": "learning_rate", "learning_rate": "learning_rates"}
        aliases["learning_rates"] = "learning_rate, or to call jd.sweep"
        close = difflib.get_close_matches(name, [*DEFAULTS, "learning_rate"], 1)
        hint = f"did you mean {aliases.get(name) or close[0]}?" if name in aliases or close else ""
        raise TypeError(f"unknown argument {name}; {hint or 'see help(jaxdescent.fit)'}")
    args = DEFAULTS | dict(given)
    if (args["epochs"] is None) == (args["steps"] is None):
        raise ValueError(
            f"got epochs={args['epochs']!r} and steps={args['steps']!r}; give exactly one of them"
        )
    for name in ("epochs", "batch_size", "eval_batch_size", "validation"):
        if args[name] is not None and not has_data:
            fix = "give `steps` instead" if name == "epochs" else "leave it out"
            raise ValueError(f"{name} was given but there is no data; pass data, or {fix}")
    counts = "epochs", "steps", "batch_size", "eval_every", "patience", "history_length", "memory"
    for name in (*counts, "eval_batch_size"):
        if args[name] is not None:
            args[name] = whole_number(name, args[name])
    for name in ("drop_last", "shuffle", "record_params", "progress"):
        value = args[name].item() if isinstance(args[name], np.bool_) else args[name]
        args[name] = one_of(name, value, [True, False, *([None] if name == "progress" else [])])
    if args["tol"] is not None:
        args["tol"] = non_negative("tol", args["tol"], 0)
    if args["schedule"] is not None and not callable(args["schedule"]):
        one_of("schedule", args["schedule"], SCHEDULES, ", or a function from step to factor")
    if not isinstance(args["checkpoint"], str | os.PathLike | None):
        raise TypeError(f"checkpoint is {args['checkpoint']!r}; give the path of a folder")
    one_of("engine", args["engine"], ["auto", "xla", "fused"])
    _check_ranking(args)
    return args
