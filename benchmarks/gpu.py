"""`make gpu-check`: within nine minutes, a smoke test, the headline ratio, then the rest.

Each part runs in its own process and has its share of the time, so one failure ends nothing else.
The report is written again after every row. With `--compile-only`, no card is needed.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.everyday import FEW, MODELS, SEEDS
from benchmarks.speed import Contest
from benchmarks.workloads import SUITE
from jaxdescent.runtime import choice

SMALL, LARGE = ([w for w in SUITE if w.kind == kind] for kind in ("small", "large"))
CROWDED = [dataclasses.replace(w, lanes=16 * w.lanes) for w in SMALL]
# What each contender changes in `choice`.
ENGINES = {"fused": {}, "xla": {}}
VARIANTS = {
    "xla": {},
    "xla, loops on the host": {"COMMAND_BUFFERS": ()},
    "xla, tiles within the L2 cache": {"GPU_TILE_BYTES": 24 * 2**20},
}
# name: (seconds, workloads, contenders). The smoke test checks results and times nothing.
PARTS = {
    "smoke": (55, [SMALL[3], SMALL[0]], ENGINES),
    "headline": (115, SMALL, {"fused": {}}),
    "small, on xla": (60, SMALL, {"xla": {}}),
    "large and seeds": (90, LARGE + SEEDS, ENGINES),
    "tests": (110, [], {}),
    "16 times the rates": (50, CROWDED, ENGINES),
    "variants": (45, [SMALL[3], LARGE[2], MODELS[-1]], VARIANTS),
}
BEYOND_THE_KERNEL = "of shared memory"


def measure(workload, name, changes, epochs_for):
    contest = Contest(workload, name.partition(",")[0])
    usual = {key: getattr(choice, key) for key in changes}
    vars(choice).update(changes)
    try:
        contest.check_agreement()
        if epochs_for is None:
            return {"agrees": True}
        epochs = epochs_for(workload)
        calls = contest.theirs(epochs), contest.ours(epochs)
        cold, warm = timing.alternate(calls, 1, cold=True), timing.alternate(calls, 2)
        return {"baseline_seconds": warm[0], "warm": warm[0] / warm[1], "cold": cold[0] / cold[1]}
    except Exception as error:
        if BEYOND_THE_KERNEL in str(error):
            return {"left_to_xla": "a lane does not fit in shared memory, so XLA is right for it"}
        return {"error": traceback.format_exc()[-1500:]}
    finally:
        vars(choice).update(usual)


def in_words(row):
    if "warm" in row:
        return f"{row['warm']:.2f}x the baseline's speed warm, {row['cold']:.2f}x cold"
    return row.get("error") or row.get("left_to_xla") or "agrees with the baseline"


def summary(rows):
    ratios = {}
    for row in rows:
        if "warm" in row:
            ratios.setdefault(f"{row['contender']}: {row['kind']}", []).append(row["warm"])
    return {
        name: {"workloads": len(x), "geometric_mean": statistics.geometric_mean(x), "least": min(x)}
        for name, x in ratios.items()
    }


def record(path, **entries):
    """Replace the report in one step, since the part that writes it may be killed."""
    report = json.loads(path.read_text()) | entries
    scratch = path.with_name(f"{path.name}.part")
    scratch.write_text(json.dumps(report, indent=2))
    scratch.replace(path)
    return report


def run_part(name, path, seconds):
    _, workloads, contenders = PARTS[name]
    left, rows = [(w, contender) for w in workloads for contender in contenders], []
    epochs_for = functools.cache(lambda workload: Contest(workload, "xla").epochs_for(seconds))
    with jax.default_matmul_precision("highest"):
        while True:
            missed = [f"{workload.name} ({contender})" for workload, contender in left]
            part = {"summary": summary(rows), "rows": rows, "not_reached": missed}
            record(path, **timing.machine(), **{name: part})
            if not left:
                return 0
            workload, contender = left.pop(0)
            row = {"workload": workload.name, "kind": workload.kind, "contender": contender}
            timed = None if name == "smoke" else epochs_for
            rows.append(row | measure(workload, contender, contenders[contender], timed))
            print(f"{name}: {workload.name} ({contender}): {in_words(rows[-1])}", flush=True)


def within(seconds, *arguments):
    """How a Python process ended. Its children end with it."""
    command = ["timeout", "--signal=KILL", str(seconds), sys.executable, *map(str, arguments)]
    status = subprocess.run(command, check=False).returncode
    return {0: "finished", -9: "out of time", 137: "out of time"}.get(status, f"failed ({status})")


def check(options):
    options.json.write_text("{}")
    began, allowed, endings = time.monotonic(), 0, {}
    for name, (share, *_) in PARTS.items():
        allowed += share * (options.rehearse or 1)  # what a part leaves goes to the next
        command = ["-m", "benchmarks.gpu", "--part", name, "--json", options.json]
        command += ["--seconds", options.seconds]
        if name == "tests":
            command = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", 12, *options.tests]
        endings[name] = within(max(1, began + allowed - time.monotonic()), *command)
        report = record(options.json, endings=endings, seconds=time.monotonic() - began)
    parts = {name: report.get(name, {}) for name in PARTS}
    faults = [f"{name} {ending}" for name, ending in endings.items() if ending.startswith("failed")]
    for name, part in parts.items():
        faults += [f"{name}: {row['workload']}" for row in part.get("rows", []) if "error" in row]
        print(
            f"{name}: {endings[name]}; not reached: {', '.join(part.get('not_reached', [])) or '-'}"
        )
    for figures in parts["headline"].get("summary", {}).values():
        print(
            f"On {report['device']}, over {figures['workloads']} of {len(SMALL)} small workloads:"
        )
        timing.target("the fused engine, warm, geometric mean", figures["geometric_mean"], 5)
        timing.target("the fused engine, warm, least", figures["least"], 1)
    print(f"Failed: {'; '.join(faults) or 'nothing'}. The report is in {options.json}.")
    return int(bool(faults))


def compile_only(options):
    jax.config.update("jax_platforms", "cpu")
    from benchmarks import h100

    rows, faults, workloads = [], [], SUITE + SEEDS + FEW + MODELS
    for workload in workloads:
        if not options.only or any(word.lower() in workload.name.lower() for word in options.only):
            rows.append(h100.compile_workload(workload))
            faults += h100.faults(rows[-1])
            print(h100.line(rows[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps({"jax": jax.__version__, "rows": rows}, indent=2))
    if not rows:
        return f"--only matches none of: {'; '.join(workload.name for workload in workloads)}"
    return "\n".join(faults) or print("Each has one training program, and no loop that waits.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--json", type=Path, help="by default gpu-report.json, or gpu-rehearsal.json"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.4,
        help="how long a baseline call should take (%(default)s)",
    )
    parser.add_argument(
        "--compile-only",
        action="store_true",
        help="for an H100, with no card; `make h100` installs its needs",
    )
    parser.add_argument(
        "--only", nargs="+", help="with --compile-only: words in the workloads' names"
    )
    parser.add_argument("--tests", nargs="+", default=[], help="run only these of the tests")
    parser.add_argument(
        "--rehearse",
        type=float,
        metavar="SHARE",
        help="run on the CPU, allowing SHARE times the nine minutes",
    )
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.compile_only:
        return compile_only(options)
    options.json = options.json or Path(f"gpu-{'rehearsal' if options.rehearse else 'report'}.json")
    if options.part:
        return run_part(options.part, options.json, options.seconds)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    if jax.default_backend() != "gpu" and not options.rehearse:
        parser.error(
            "JAX sees no GPU; install the `cuda` extra, or see --rehearse and --compile-only"
        )
    return check(options)


if __name__ == "__main__":
    sys.exit(main())
