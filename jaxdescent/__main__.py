"""Find out which learning rate and which optimizer to use."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optax

import jaxdescent as jd
from jaxdescent import problems
from jaxdescent.api.study import Study
from jaxdescent.methods.rules import RULES
from jaxdescent.methods.schedules import SCHEDULES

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
        add("--save", metavar="FILE", type=Path, default=None, help="for jaxdescent.load")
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
    if flags["command"] == "sweep":
        (low, high), count = flags.get("rates", (1e-5, 10)), flags.get("count", 256)
        if not 0 < low <= high < np.inf or count < 1:
            raise ValueError(
                f"--rates is {low} {high} and --count {count}; give 0 < LOW <= HIGH, and 1 or more"
            )
        chosen = rates is None or "rates" in flags or "count" in flags
        arguments["learning_rates"] = np.geomspace(low, high, count) if chosen else rates
    return arguments


def _test_scores(best: jd.Run, arguments: dict[str, Any], rows: Any) -> dict[str, float]:
    given = {"steps": 1, "state": best.state, "metrics": arguments.get("metrics")}
    grid = {name: [value] for name, value in best.settings.items()}
    return Study(arguments["loss"], best.params, rows, given, grid=grid).start_scores()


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
    arguments = _arguments(problems.find(flags["problem"]), flags)
    test_rows, test = arguments.pop("test", None), {}
    result = getattr(jd, flags["command"])(**arguments)
    has_best = (
        bool(result.finals) if isinstance(result, jd.Comparison) else result.best_index is not None
    )
    if isinstance(result, jd.Sweep) and has_best and test_rows is not None:
        test = _test_scores(result.best, arguments, test_rows)
    print(_as_json(result, test) if flags["json"] else result)
    if test and not flags["json"]:
        scores = ", ".join(f"{name} {value:.4g}" for name, value in test.items())
        print(f"On held-out test rows, which chose nothing: {scores}.")
    if flags["save"]:
        result.save(flags["save"])
    if flags["plot"]:
        result.plot(ax=figure.subplots())
        figure.savefig(flags["plot"], dpi=120)
    return 0 if has_best else 1


def main(argv: Sequence[str] | None = None) -> int:
    flags = vars(_parser().parse_args(argv))
    try:
        return _run(flags)
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        print(f"jaxdescent: error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        hint = "; install jaxdescent's `demo` extra" * (error.name in ("sklearn", "matplotlib"))
        print(f"jaxdescent: error: {error}{hint}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
