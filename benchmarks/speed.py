"""Times the public calls against the hand-written baseline: `python -m benchmarks.speed`."""

import argparse
import dataclasses
import functools
import inspect
import json
import statistics
from pathlib import Path

import jax
import numpy as np

import jaxdescent as jd
from benchmarks import baseline, timing
from benchmarks.everyday import FEW, MODELS, SEEDS
from benchmarks.workloads import OTHERS, RESEARCH, SINGLE, SUITE
from jaxdescent.core.cost import cost_of
from jaxdescent.core.traced import trace

GROUPS = {"suite": SUITE, "research": RESEARCH, "others": OTHERS, "single": SINGLE}
GROUPS |= {"seeds": SEEDS, "few": FEW, "models": MODELS}


class Contest:
    """One workload, set up for both sides."""

    def __init__(self, workload, engine):
        self.workload, self.engine = workload, engine
        self.loss, self.params, data = workload.build()
        self.data, self.validation = jax.device_put(data), None
        if workload.validates:
            self.validation = jax.tree.map(lambda x: x[-360:], self.data)
            self.data = jax.tree.map(lambda x: x[:-360], self.data)
        self.is_noisy = "key" in inspect.signature(self.loss).parameters
        self.rates = np.geomspace(*workload.rate_range, workload.lanes, dtype=np.float32)

    def theirs(self, epochs, shuffle=True):
        w = self.workload
        recipe = self.loss, w.factory, w.batch_size, epochs
        train = (
            baseline.nnx_trainer(*recipe, self.params) if w.is_nnx else baseline.trainer(*recipe)
        )
        seeds = shuffle and w.seeds > 1  # in order, all seeds are the same run
        run = baseline.vectorized(train, w.lanes > 1, seeds)
        rates = self.rates if w.lanes > 1 else self.rates[0]
        params = None if w.is_nnx else jax.device_put(self.params)
        key = jax.random.key(0) if shuffle else None
        key = jax.random.split(key, w.seeds) if seeds else key
        return functools.partial(run, rates, params, self.data, key, self.validation)

    def ours(self, epochs, shuffle=True):
        w, problem = self.workload, (self.loss, self.params, self.data)
        options = {"steps" if self.data is None else "epochs": epochs}
        options |= {"optimizer": w.factory, "batch_size": w.batch_size, "shuffle": shuffle}
        options |= {"validation": self.validation, "engine": self.engine, "progress": False}
        if w.seeds > 1 and shuffle:
            options["seeds"] = w.seeds
        elif w.lanes == 1:
            return lambda: jd.fit(*problem, learning_rate=self.rates[0], **options)
        return lambda: jd.sweep(*problem, learning_rates=self.rates, **options)

    def epochs_for(self, seconds):
        """The budget that keeps the baseline busy for about this long."""
        epochs = 1 if self.workload.batch_size else 16
        while True:
            call = self.theirs(epochs)
            timing.seconds(call)
            taken = timing.seconds(call)
            if taken > seconds / 5:
                return max(1, round(epochs * seconds / taken))
            epochs = max(2 * epochs, round(epochs * seconds / 3 / taken))

    def check_agreement(self):
        """The sides shuffle differently, so they are compared tightly on rows in order."""
        epochs = 1 if self.workload.batch_size else 50
        theirs, ours = self.theirs(epochs, False)()[2], self.ours(epochs, False)().loss
        rtol = 2e-2 if self.is_noisy else 5e-3  # their noise differs too
        np.testing.assert_allclose(np.ravel(ours), np.ravel(theirs), rtol=rtol, atol=1e-5)

    def matmul_flops(self, epochs):
        if self.data is None or self.workload.is_nnx:
            return 0
        key = [jax.random.PRNGKey(0)] * self.is_noisy
        gradient = trace(jax.grad(self.loss), self.params, self.data, *key)
        return cost_of(gradient).flops * epochs * self.workload.lanes * self.workload.seeds


def measure(workload, options, peak):
    contest = Contest(workload, options.engine)
    epochs = contest.epochs_for(options.seconds)
    calls = contest.theirs(epochs, options.shuffle), contest.ours(epochs, options.shuffle)
    cold = timing.alternate(calls, options.cold_repeats, cold=True)
    theirs, ours = np.asarray(calls[0]()[2]), calls[1]()
    warm = timing.alternate(calls, options.repeats)
    assert np.isfinite(theirs).all() and np.isfinite(ours.loss).all(), "a rate diverged"
    contest.check_agreement()
    if workload.seeds > 1:
        np.testing.assert_allclose(ours.loss.mean(), theirs.mean(), rtol=0.25)
    row = {
        "workload": workload.name,
        "kind": workload.kind,
        "engine": ours.engine,
        "epochs": epochs,
        "baseline_seconds": warm[0],
        "seconds": warm[1],
        "warm": warm[0] / warm[1],
        "cold": cold[0] / cold[1],
        "share_of_peak": contest.matmul_flops(epochs) / warm[1] / peak,
    }
    print(
        "{workload:30} {engine:6} {baseline_seconds:8.2f}s {seconds:7.2f}s "
        "{warm:6.2f}x {cold:6.2f}x {share_of_peak:6.0%}".format(**row),
        flush=True,
    )
    return row


def summarize(rows, engine):
    if jax.default_backend() != "cpu":
        goals = {"small": (5, 1), "large": (1, 1)}
    elif engine == "xla":
        goals = {"small large": (1.4, 1)}
    else:
        goals = {"small": (7, 3), "large": (2, 1.3)}
        goals |= {"seeds": (4, 2.5), "few": (2.5, 1.3), "models": (3.5, 1.5)}
    targets = []
    for kinds, (mean, least) in (
        goals | dict.fromkeys(("research", "other", "single"), (1, 1))
    ).items():
        # XLA's convolutions are so slow on the CPU that this one would carry its group.
        fair = (row for row in rows if row["workload"] != "convolutional digits")
        if chosen := [row for row in fair if row["kind"] in kinds.split()]:
            name, warm = kinds.replace(" ", " and "), [row["warm"] for row in chosen]
            cold = statistics.geometric_mean(row["cold"] for row in chosen)
            targets += [
                timing.target(
                    f"{name}, warm, geometric mean", statistics.geometric_mean(warm), mean
                ),
                timing.target(f"{name}, warm, least", min(warm), least),
                timing.target(f"{name}, cold, geometric mean", cold, 1),
                timing.target(f"{name}, cold, least", min(row["cold"] for row in chosen), 1),
            ]
    return targets


def parser():
    parser = argparse.ArgumentParser(description=__doc__)
    groups = [*GROUPS, "context"]
    parser.add_argument(
        "--groups", nargs="+", choices=groups, default=["suite", "research", "context"]
    )
    parser.add_argument("--only", default="", help="time only workloads whose name holds this")
    parser.add_argument("--engine", choices=["auto", "xla", "fused"], default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="of one baseline call")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold-repeats", type=int, default=1)
    parser.add_argument("--shuffle", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rates-times", type=int, default=1, help="multiply the number of rates")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    return parser


def run(options):
    with jax.default_matmul_precision("highest"):
        report = timing.machine() | {"matmul_peak": timing.matmul_peak()}
        print(
            "{device}, jax {jax}; matmul peak {0:.0f} GFLOP/s".format(
                report["matmul_peak"] / 1e9, **report
            )
        )
        print(f"{'workload':30} engine  baseline     ours    warm    cold   peak")
        report["rows"] = []
        workloads = [w for group in options.groups for w in GROUPS.get(group, [])]
        for workload in (w for w in workloads if options.only in w.name):
            scaled = dataclasses.replace(workload, lanes=workload.lanes * options.rates_times)
            try:
                with jax.enable_x64(scaled.is_wide):
                    report["rows"].append(measure(scaled, options, report["matmul_peak"]))
            except ImportError as error:  # Flax lags behind the newest JAX at times
                print(f"{workload.name:30} not run: {error}")
        report["targets"] = summarize(report["rows"], options.engine)
        if "context" in options.groups and not options.only:
            from benchmarks import context  # it alone needs Optuna

            report["context"] = context.run(options.engine)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))
    return report


if __name__ == "__main__":
    run(parser().parse_args())
