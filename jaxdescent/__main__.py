"""Find out which learning rate and which optimizer to use."""

import argparse
import ast
import importlib
import json
import re
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax
from scipy import stats

import jaxdescent as jd
from jaxdescent import problems
from jaxdescent.methods.rules import RULES
from jaxdescent.methods.schedules import SCHEDULES
from jaxdescent.results import export
from jaxdescent.runtime import archive
from jaxdescent.trace.config import SETTABLE

_PASSED_ON = ("epochs", "steps", "seeds", "schedule", "engine", "checkpoint", "max_rates")
_RANGES: dict[str, Any] = {
    "loguniform": stats.loguniform,
    "uniform": lambda low, high: stats.uniform(low, high - low),
    "randint": lambda low, high: stats.randint(low, high + 1),
}


def optimizer(name: str) -> Any:
    found = RULES.get(name) or getattr(optax, name, None) or getattr(optax.contrib, name, None)
    if not callable(found):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(RULES)}, nor in optax")
    return found


def batch_size(text: str) -> int | None:
    return None if text == "all" else int(text)


def _value(text: str) -> Any:
    """A number or a constant as Python or JSON writes it, or else the text itself."""
    words = {"all": None, "none": None, "null": None, "true": True, "false": False}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def axis(text: str) -> tuple[str, list[Any]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    items = [item.strip() for item in listed.strip("[]").split(",")]
    if not name or not all(items):
        raise argparse.ArgumentTypeError(f"got {text!r}; write NAME=A,B,C, such as b1=0.8,0.9")
    return name, list(map(_value, items))


def range_or_axis(text: str) -> tuple[str, Any]:
    """Both bounds are included, which in scipy holds only for `loguniform`."""
    name, _, entry = (part.strip() for part in text.partition("="))
    if not re.match(r"\w+\s*[:(]|[^,]*:", entry):
        return axis(text)
    kind, *bounds = map(_value, re.split(r"[\s:(,]+", entry.rstrip(" )")))
    are_numbers = len(bounds) == 2 and all(type(x) in (int, float) for x in bounds)
    if kind not in _RANGES or not are_numbers or not bounds[0] < bounds[1]:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; write NAME=KIND:LOW:HIGH with KIND one of {', '.join(_RANGES)} "
            "and LOW below HIGH, such as weight_decay=loguniform:1e-4:1, or NAME=A,B,C"
        )
    return name, _RANGES[kind](*bounds)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxdescent", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("sweep", "run a range of learning rates"),
        ("tune", "find the best learning rate and other settings"),
        ("compare", "rank optimizers and batch sizes, each at its best rate"),
    ):
        command = commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS)
        add, many = command.add_argument, name == "compare"
        add("problem", metavar="PROBLEM", help=f"{', '.join(problems.READY)}, or file.py:name")
        several: dict[str, Any] = {"nargs": "+", "action": "extend"}
        plural: dict[str, Any] = {"nargs": "+"} if many else {}
        add("--optimizer" + "s" * many, type=optimizer, help="one of ours or of optax's", **plural)
        add("--batch-size" + "s" * many, type=batch_size, help="rows, or 'all'", **plural)
        if name == "sweep":
            add("--rates", nargs=2, type=float, metavar=("LOW", "HIGH"), help="default: 1e-5 10")
            add("--count", type=int, help="of rates; default: 256")
        else:
            add("--max-rates", type=int, help="the most trials; default: 32, or 96 with --space")
            ranges = "such as eps=loguniform:1e-9:1 b1=uniform:0.5:0.99 width=8,32"
            add("--space", type=range_or_axis, help=ranges, metavar="NAME=RANGE", **several)
        add("--grid", type=axis, help="such as width=32,128", metavar="NAME=A,B", **several)
        add("--cv", type=int, metavar="FOLDS", help="in place of the problem's validation rows")
        budget = command.add_mutually_exclusive_group()
        budget.add_argument("--epochs", type=int)
        budget.add_argument("--steps", type=int)
        add("--seeds", type=int, help="how many; default: 3")
        add("--schedule", choices=SCHEDULES)
        add("--engine", choices=["auto", "xla", "fused"])
        add("--checkpoint", metavar="FOLDER", help="the same command again resumes from it")
        add("--save", metavar="FILE", type=Path, default=None, help="a .csv, or else for jd.load")
        add("--plot", metavar="FILE", type=Path, default=None, help="a .png, .svg or .pdf picture")
        add("--json", action="store_true", default=False, help="print JSON instead of a table")
    return parser


def _arguments(problem: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The problem's own arguments, overruled by the flags."""
    arguments = dict(problem)
    axes: dict[str, Any] = {name: dict(flags[name]) for name in ("grid", "space") if name in flags}
    for name, given in axes.items():
        if len(given) < len(flags[name]):
            raise ValueError(f"--{name} names a setting twice; give all its values in one place")
        replaced = given.keys() & {*SETTABLE} - flags.keys()
        replaced |= {"epochs", "steps"} if replaced & {"epochs", "steps"} else set()
        arguments = {k: v for k, v in arguments.items() if k not in {*replaced, "grid", "space"}}
    arguments |= axes
    for rivals in (
        ("epochs", "steps"),
        ("validation", "cv"),
        ("seed", "seeds"),
        ("optimizer", "optimizers"),
        ("batch_size", "batch_sizes"),
    ):
        if given := {name: flags[name] for name in rivals if name in flags}:
            arguments = {k: v for k, v in arguments.items() if k not in rivals} | given
    arguments |= {name: flags[name] for name in _PASSED_ON if name in flags}
    if "seed" not in arguments:
        arguments.setdefault("seeds", 3)
    rates = arguments.pop("learning_rates", None)
    if flags["command"] == "sweep" and "trials" not in arguments:
        (low, high), count = flags.get("rates", (1e-5, 10)), flags.get("count", 256)
        if not 0 < low <= high < np.inf or count < 1:
            raise ValueError(
                f"--rates is {low} {high} and --count {count}; give 0 < LOW <= HIGH, and 1 or more"
            )
        chosen = rates is None or "rates" in flags or "count" in flags
        arguments["learning_rates"] = np.geomspace(low, high, count) if chosen else rates
    return arguments


def _as_json(result: jd.Sweep | jd.Comparison) -> str:
    if isinstance(result, jd.Comparison):
        rows = [standing._asdict() for standing in result.standings]
        document = {"select": result.select, "target": result.target, "variants": rows}
    else:
        verdict = result.verdict
        names: tuple[str, ...] = ("best_rate", "near_best", "diverges_from", "regimes", "advice")
        document = {name: getattr(verdict, name) for name in names} | {
            "flags": sorted(verdict.flags)
        }
        names = ("learning_rates", "grid", "trials", "seeds", "folds", "engine", "select", "scores")
        document |= {name: getattr(result, name) for name in (*names, "status", "steps")}
        run, test = None if result.best_index is None else result.recommended, {}
        if run is not None and run.test_loss is not None:
            test = {"loss": run.test_loss, **run.test_metrics}
        document |= {"settings": run and run.settings, "matters": verdict.matters, "test": test}
    text = json.dumps(document, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return json.dumps(json.loads(text, parse_constant=lambda _: None))  # JSON has no NaN


def _run(flags: dict[str, Any]) -> int:
    if flags["plot"]:  # checked first, so that a mistake does not cost the whole run
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        formats = figure.canvas.get_supported_filetypes()
        if flags["plot"].suffix[1:].lower() not in formats:
            raise ValueError(
                f"--plot is {str(flags['plot'])!r}; give a name ending in .png, .svg or .pdf"
            )
        flags["plot"].parent.mkdir(parents=True, exist_ok=True)
    as_table = flags["save"] and flags["save"].suffix.lower() == ".csv"
    if as_table:
        importlib.import_module("pandas")
    if flags["save"]:
        (export if as_table else archive).refuse_to_replace_others(flags["save"])
        flags["save"].parent.mkdir(parents=True, exist_ok=True)
    arguments = _arguments(problems.find(flags["problem"]), flags)
    result = getattr(jd, flags["command"])(**arguments)
    has_best = (
        bool(result.finals) if isinstance(result, jd.Comparison) else result.best_index is not None
    )
    print(_as_json(result) if flags["json"] else result)
    if as_table:
        export.refuse_to_replace_others(flags["save"])
        result.to_csv(flags["save"])
    elif flags["save"]:
        result.save(flags["save"])
    if flags["plot"]:
        result.plot(ax=figure.subplots())
        figure.savefig(flags["plot"], dpi=120)
    return 0 if has_best else 1


def _described(error: BaseException, problem: str) -> str:
    """With the place in the problem's own file, if it was raised there."""
    if isinstance(error, ModuleNotFoundError) and error.name in ("sklearn", "matplotlib", "pandas"):
        return f"{error}; install jaxdescent's `demo` extra"
    file = Path(problem.rpartition(":")[0]).expanduser()
    own = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) == file]
    if own:
        return f"{file}, line {own[-1].lineno}: {type(error).__name__}: {error}"
    is_ours = isinstance(error, ValueError | TypeError | OSError | MemoryError | RuntimeError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    flags = vars(_parser().parse_args(argv))
    try:
        return _run(flags)
    except (Exception, SystemExit) as error:  # the problem's own code can raise anything
        lines = _described(error, flags["problem"]), *getattr(error, "__notes__", ())
        print("jaxdescent: error:", "\n".join(lines), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
