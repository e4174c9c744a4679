"""Times `tune` against a hand-written 128-rate grid and Optuna: `python -m benchmarks.search`."""

import argparse
import dataclasses
import json
import math
import statistics
import time
from pathlib import Path

import jax
import numpy as np
import optax
import optuna

import jaxdescent as jd
from benchmarks import baseline, timing
from benchmarks.speed import Contest
from benchmarks.workloads import OTHERS, SUITE
from jaxdescent.lane.clock import Clock
from jaxdescent.lane.timeline import Batching

NAMES = ("linear 32", "softmax digits", "MLP 64-32-10", "MLP 2-16-16-2", "autoencoder 64-12-64")
NAMES += ("matrix factorization", "Gaussian mixture", "logistic 100, L2")
LOW, HIGH, GRID = 1e-5, 10.0, 128
FRESH_SEEDS = range(100, 116)
OPTUNA_TRIALS = 128


def optuna_seconds(contest, epochs, goal):
    """Until TPE with a median pruner first ends a trial within 1% of `goal`: a median of three."""
    w, loss, data = contest.workload, contest.loss, contest.data
    # It gets the batches that tune had, ready made, so that a rate gives both the same loss.
    rows = len(jax.tree.leaves(data)[0])
    shuffle = jax.jit(Clock(None, Batching(rows, rows, False, True), False).ticks, static_argnums=2)
    orders = list(shuffle(np.uint32(0), np.int32(0), epochs).rows)

    @jax.jit
    def one_epoch(rate, carry, order):
        def step(carry, rows):
            batch = jax.tree.map(lambda x: x[rows], data)
            value, grads = jax.value_and_grad(loss)(carry[0], batch)
            updates, state = w.factory(rate).update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        return baseline.epoch_of_batches(step, carry, order, w.batch_size)

    start = jax.device_put(contest.params)
    start, final_loss = (start, w.factory(1.0).init(start)), jax.jit(loss)

    def objective(trial):
        rate, carry = trial.suggest_float("rate", LOW, HIGH, log=True), start
        for epoch in range(epochs):
            carry, mean = one_epoch(rate, carry, orders[epoch])
            if epoch % math.ceil(epochs / 8) == 0:
                trial.report(float(mean), epoch)
                if trial.should_prune() or not math.isfinite(mean):
                    raise optuna.TrialPruned
        value = float(final_loss(carry[0], data))
        if value <= goal + 0.01 * abs(goal):
            trial.study.stop()
        return value if math.isfinite(value) else math.inf

    def one_study(seed, trials=OPTUNA_TRIALS):
        sampler = optuna.samplers.TPESampler(seed=seed)
        study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner())
        began = time.perf_counter()
        study.optimize(objective, trials)
        return time.perf_counter() - began

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    one_study(9, 3)  # compiles
    return statistics.median(one_study(seed) for seed in range(3))


def measure(workload, seconds):
    contest = Contest(dataclasses.replace(workload, lanes=GRID, rate_range=(LOW, HIGH)), "auto")
    epochs = contest.epochs_for(seconds)
    problem = contest.loss, contest.params, contest.data
    options = {"optimizer": workload.optimizer, "batch_size": workload.batch_size, "epochs": epochs}
    calls = contest.theirs(epochs), lambda: jd.tune(*problem, progress=False, **options)
    cold = timing.alternate(calls, 1, cold=True)
    best = calls[1]().best
    picks = [contest.rates[np.nanargmin(calls[0]()[2])], best.learning_rate]
    warm = timing.alternate(calls, 3)
    of_grid, of_tune = jd.sweep(*problem, learning_rates=picks, seeds=FRESH_SEEDS, **options).loss
    row = {
        "problem": workload.name,
        "grid_rate": float(picks[0]),
        "rate": picks[1],
        "deviations": float((of_tune.mean() - of_grid.mean()) / of_grid.std(ddof=1)),
        "seconds": warm[1],
        "warm": warm[0] / warm[1],
        "cold": cold[0] / cold[1],
        "against_optuna": optuna_seconds(contest, epochs, best.loss) / warm[1],
    }
    print(
        "{problem:22} {grid_rate:9.3g} {rate:9.3g} {deviations:10.1f} {seconds:7.2f}s "
        "{warm:6.1f}x {cold:5.1f}x {against_optuna:6.1f}x".format(**row),
        flush=True,
    )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of the hand-written grid")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    report = timing.machine()
    print("{device}, jax {jax}".format(**report))
    print(f"{'problem':22} grid rate  tune rate deviations    tune    warm   cold  optuna")
    rows = [measure(w, options.seconds) for w in SUITE + OTHERS if w.name in NAMES]
    warm, cold = (statistics.geometric_mean(row[name] for row in rows) for name in ("warm", "cold"))
    targets = [
        timing.target(
            "worst loss against the grid's, in seed deviations",
            max(r["deviations"] for r in rows),
            2,
            most=True,
        ),
        timing.target("sooner than the grid, warm, geometric mean", warm, 10),
        timing.target("sooner than the grid, cold, geometric mean", cold, 1),
        timing.target("sooner than Optuna, least", min(row["against_optuna"] for row in rows), 1),
    ]
    if options.json:
        options.json.write_text(json.dumps(report | {"rows": rows, "targets": targets}, indent=2))


if __name__ == "__main__":
    main()
