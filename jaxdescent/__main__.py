"""Find out which learning rate and which optimizer to use."""

import argparse
import importlib
import inspect
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxdescent as jd
from jaxdescent import problems
from jaxdescent.api.arguments import checked
from jaxdescent.methods.rules import RULES
from jaxdescent.methods.schedules import SCHEDULES
from jaxdescent.results import export
from jaxdescent.runtime import archive
from jaxdescent.search.study import Study
from jaxdescent.search.trials import read_grid
from jaxdescent.trace.data import read_held_out

_PASSED_ON = ("epochs", "steps", "seeds", "schedule", "engine", "checkpoint", "max_rates")


def optimizer(name: str) -> Any:
    found = RULES.get(name) or getattr(optax, name, None) or getattr(optax.contrib, name, None)
    if not callable(found):
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(RULES)}, nor in optax")
    return found


def batch_size(text: str) -> int | None:
    return None if text == "all" else int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxdescent", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("sweep", "run a range of learning rates"),
        ("tune", "find the best learning rate, with no grid"),
        ("compare", "rank optimizers and batch sizes, each at its best rate"),
    ):
        command = commands.add_parser(name, help=summary, argument_default=argparse.SUPPRESS)
        add, many = command.add_argument, name == "compare"
        add("problem", metavar="PROBLEM", help=f"{', '.join(problems.READY)}, or file.py:name")
        plural: dict[str, Any] = {"nargs": "+"} if many else {}
        add("--optimizer" + "s" * many, type=optimizer, help="one of ours or of optax's", **plural)
        add("--batch-size" + "s" * many, type=batch_size, help="rows, or 'all'", **plural)
        if name == "sweep":
            add("--rates", nargs=2, type=float, metavar=("LOW", "HIGH"), help="default: 1e-5 10")
            add("--count", type=int, help="of rates; default: 256")
        else:
            add("--max-rates", type=int, help="default: 32")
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
    for rivals in (
        ("epochs", "steps"),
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


def _scores(arguments: dict[str, Any], rows: Any, best: jd.Run | None) -> dict[str, float]:
    """On these rows: of the best run, or with None, of the start."""
    names = ("metrics", "state", "trainable", "batch_size", "eval_batch_size", "memory")
    given = {name: p.default for name, p in inspect.signature(jd.fit).parameters.items()}
    given |= {name: arguments[name] for name in ("loss", "params", *names) if name in arguments}
    given |= {"data": rows, "steps": 1}
    values = read_grid(np.ones(1), arguments.get("grid") or arguments.get("trials")).values
    values.pop("learning_rate", None)
    if best is not None:
        given |= {"params": best.params, "state": best.state}
        values = {name: [value] for name, value in best.settings.items()}
    return Study(checked(given), values).start_scores()


def _checked_test_rows(test: Any, arguments: dict[str, Any]) -> Any:
    if arguments.get("data") is None:
        raise ValueError("the problem has 'test' rows but no 'data'; give both, or neither")
    rows = read_held_out(test, "test", arguments["data"])
    test = rows.tree.unflatten(rows.leaves)
    try:
        rows.whole()
        if not np.isfinite(loss := _scores(arguments, test, None)["loss"]):
            raise ValueError(f"the loss at the start is {loss}")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the problem's 'test' rows cannot be scored ({error}); give them the shapes and "
            "labels of 'data', with nothing missing"
        ) from None
    return test


def _as_json(result: jd.Sweep | jd.Comparison, test: dict[str, float]) -> str:
    if isinstance(result, jd.Comparison):
        rows = [standing._asdict() for standing in result.standings]
        document = {"select": result.select, "target": result.target, "variants": rows}
    else:
        verdict = result.verdict
        names: tuple[str, ...] = ("best_rate", "near_best", "diverges_from", "regimes", "advice")
        document = {name: getattr(verdict, name) for name in names} | {
            "flags": sorted(verdict.flags)
        }
        names = ("learning_rates", "grid", "seeds", "engine", "select", "scores", "status", "steps")
        document |= {name: getattr(result, name) for name in names} | {"test": test}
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
    test_rows, test = arguments.pop("test", None), {}
    if test_rows is not None:
        test_rows = _checked_test_rows(test_rows, arguments)
    result = getattr(jd, flags["command"])(**arguments)
    has_best = (
        bool(result.finals) if isinstance(result, jd.Comparison) else result.best_index is not None
    )
    if isinstance(result, jd.Sweep) and has_best and test_rows is not None:
        run = result.best if result.recommended.params is None else result.recommended
        test = _scores(arguments, test_rows, run)
    print(_as_json(result, test) if flags["json"] else result)
    if test and not flags["json"]:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in test.items())
        print(f"On held-out test rows, which chose nothing: {scores}.")
    if as_table:
        export.write_csv(result.to_dataframe(), flags["save"])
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
        print(f"jaxdescent: error: {_described(error, flags['problem'])}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
