"""The tests, the suite and the XLA variants on a GPU, within nine minutes: `make gpu-check`.

Each part runs in its own process and has its share of the time. Workloads that it did not reach
are listed in the report, as are those that failed.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import timing
from benchmarks.speed import Contest
from benchmarks.workloads import SUITE
from jaxdescent.runtime import choice

WHOLE_LOOPS = (
    ("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE"),
    ("xla_gpu_graph_min_graph_size", 1),
)
TUNINGS = {
    "xla, unrolled 4 times": choice.Tuning(4),
    "xla, loops in command buffers": choice.Tuning(1, WHOLE_LOOPS),
    "xla, unrolled command buffers": choice.Tuning(
        1, (*WHOLE_LOOPS, ("xla_gpu_command_buffer_unroll_loops", True))
    ),
}
PLAIN = {"xla": choice.Tuning(), "fused": choice.Tuning()}
# name: (seconds, workloads, multiple of the rates, contenders)
PARTS = {
    "suite": (140, SUITE, 1, PLAIN),
    "suite with 16 times the rates": (140, SUITE, 16, PLAIN),
    "variants": (70, [SUITE[3], SUITE[0], SUITE[8]], 1, TUNINGS),
}
TEST_SECONDS = 170


def measure(workload, contenders, seconds):
    contest = Contest(workload, "xla")
    epochs = contest.epochs_for(seconds)
    theirs = contest.theirs(epochs)
    cold_baseline = timing.seconds(theirs)
    for name, tuning in contenders.items():
        choice.GPU_TUNING, contest.engine = tuning, name.partition(",")[0]
        row, ours = (
            {"workload": workload.name, "kind": workload.kind, "contender": name},
            contest.ours(epochs),
        )
        try:
            row["cold"] = cold_baseline / timing.seconds(ours)
            slow, fast = timing.alternate([theirs, ours], 2)
            contest.check_agreement()
            yield row | {"baseline_seconds": slow, "warm": slow / fast}
        except (ValueError, RuntimeError, AssertionError) as error:
            yield row | {"error": str(error)[:1000]}


def run_part(name, rows_file, seconds):
    _, workloads, times, contenders = PARTS[name]
    with jax.default_matmul_precision("highest"), rows_file.open("a", buffering=1) as file:
        for workload in workloads:
            for row in measure(
                dataclasses.replace(workload, lanes=workload.lanes * times), contenders, seconds
            ):
                print(row)
                print(json.dumps(row), file=file)


def within(seconds, *arguments):
    """The exit status of a Python process, or None if it ran out of time."""
    command = ["timeout", "--signal=KILL", str(seconds), sys.executable, *map(str, arguments)]
    status = subprocess.run(command, check=False).returncode
    return None if status in (-9, 137) else status


def summary(rows):
    ratios = {}
    for row in rows:
        if "warm" in row:
            ratios.setdefault(f"{row['contender']}: {row['kind']}", []).append(row["warm"])
    return {
        name: {
            "workloads": len(values),
            "geometric_mean": statistics.geometric_mean(values),
            "least": np.min(values),
        }
        for name, values in ratios.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=0.4, help="of one baseline call")
    parser.add_argument(
        "--rehearse", type=float, metavar="SHARE", help="without a GPU, in this share of the time"
    )
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    if options.part:
        return run_part(options.part, options.json, options.seconds)
    if jax.default_backend() != "gpu" and not options.rehearse:
        parser.error("JAX sees no GPU; install the `cuda` extra")
    share, report = options.rehearse or 1, timing.machine()
    with tempfile.TemporaryDirectory() as folder:
        status = within(
            TEST_SECONDS * share, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12"
        )
        report["tests"] = {0: "passed", None: "out of time"}.get(status, "failed")
        for name, (seconds, workloads, *_) in PARTS.items():
            (file := Path(folder, name)).touch()
            within(
                seconds * share,
                "-m",
                "benchmarks.gpu",
                "--part",
                name,
                "--json",
                file,
                "--seconds",
                options.seconds,
            )
            rows = [json.loads(line) for line in file.read_text().splitlines()]
            missed = sorted({w.name for w in workloads} - {row["workload"] for row in rows})
            report[name] = {"summary": summary(rows), "rows": rows, "not_reached": missed}
            options.json.write_text(
                json.dumps(report | {"seconds": time.monotonic() - began}, indent=2)
            )
    return int(report["tests"] != "passed")


if __name__ == "__main__":
    sys.exit(main())
