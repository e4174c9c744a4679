"""Whether `engine="auto"` picks well: `python -m benchmarks.engines`.

The cost model was fitted to the other benchmarks, so these have shapes of their own.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from benchmarks import timing
from benchmarks.speed import Contest
from benchmarks.workloads import Workload, class_data, classifier, linear, rosenbrock


def net(rows, *sizes, batch, lanes, seeds=1, activation=jax.nn.relu):
    name = f"{'-'.join(map(str, sizes))}, {rows:,} rows, batch {batch or 'all'}, {lanes} x {seeds}"

    def build():
        return classifier(class_data(rows, sizes[0], sizes[-1]), *sizes, activation=activation)

    return Workload(name, "held out", build, batch, lanes, optax.adam, (1e-4, 1e-3), seeds=seeds)


WORKLOADS = [
    net(20_000, 50, 64, 4, batch=None, lanes=1),
    net(20_000, 50, 64, 4, batch=None, lanes=6),
    net(50_000, 12, 3, batch=None, lanes=3),
    net(3000, 300, 2, batch=None, lanes=20),
    net(8000, 90, 200, 7, batch=1024, lanes=2),
    net(4000, 600, 600, 10, batch=32, lanes=1),
    net(4000, 150, 500, 500, 5, batch=256, lanes=3),
    net(4000, 5, 7, 7, 7, 3, batch=10, lanes=2, seeds=9, activation=jnp.tanh),
    net(4000, 33, 70, 9, batch=3, lanes=17, activation=jax.nn.gelu),
    net(50_000, 24, 2, batch=24, lanes=1),
    net(900, 6, 3, batch=5, lanes=4),
    Workload(
        "linear 48, batch 40, 3",
        "held out",
        lambda: linear(70_000, 48),
        40,
        3,
        optax.sgd,
        (1e-4, 1e-3),
    ),
    Workload(
        "Rosenbrock 3, 2", "held out", lambda: rosenbrock(3), None, 2, optax.sgd, (1e-5, 1e-4)
    ),
    net(6000, 2000, 3, batch=100, lanes=7),
    Workload(
        "linear 3, all rows, 1",
        "held out",
        lambda: linear(100_000, 3),
        None,
        1,
        optax.sgd,
        (1e-3, 1e-3),
    ),
    Workload(
        "Rosenbrock 5,000, 9",
        "held out",
        lambda: rosenbrock(5000),
        None,
        9,
        optax.adam,
        (1e-5, 1e-3),
    ),
]


def measure(workload, seconds):
    contests = [Contest(workload, engine) for engine in ("auto", "fused", "xla")]
    epochs = contests[0].epochs_for(seconds)
    calls = [contest.ours(epochs) for contest in contests]
    chosen, _, _ = (call().engine for call in calls)
    fused, xla = timing.alternate(calls[1:], 3)
    row = {"workload": workload.name, "chosen": chosen, "fused": fused, "xla": xla}
    row["loss"] = row[chosen] / min(fused, xla) - 1
    print(
        "{workload:48} {chosen:>6} {fused:6.2f}s {xla:6.2f}s {loss:5.0%}".format(**row), flush=True
    )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="of the hand-written baseline")
    parser.add_argument("--only", default="", help="time only workloads whose name holds this")
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), timing.machine()
    print("{device}, jax {jax}".format(**report), f"\n{'':48} chosen   fused     xla  loss")
    report["rows"] = [measure(w, options.seconds) for w in WORKLOADS if options.only in w.name]
    worst = max(row["loss"] for row in report["rows"])
    report["targets"] = [timing.target("auto against the better engine", worst, 0.15, most=True)]
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
