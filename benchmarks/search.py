"""How well `tune` picks, and how soon: `python -m benchmarks.search`."""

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
from benchmarks.studies import STUDIES
from benchmarks.workloads import OTHERS, SUITE
from jaxdescent.core.clock import Clock
from jaxdescent.core.timeline import Batching

NAMES = ("linear 32", "softmax digits", "MLP 64-32-10", "MLP 2-16-16-2", "autoencoder 64-12-64")
NAMES += ("matrix factorization", "Gaussian mixture", "logistic 100, L2")
LOW, HIGH, GRID = 1e-5, 10.0, 128
GRID_SEEDS, FRESH_SEEDS, TUNE_SEEDS = range(200, 216), range(100, 132), range(5)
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
    options = {"optimizer": workload.factory, "batch_size": workload.batch_size, "epochs": epochs}
    calls = contest.theirs(epochs), lambda: jd.tune(*problem, progress=False, **options)
    cold = timing.alternate(calls, 1, cold=True)
    best = calls[1]().best
    coarse = Contest(dataclasses.replace(contest.workload, lanes=32), "auto").theirs(epochs)
    timing.seconds(coarse)
    warm = timing.alternate([*calls, coarse], 3)
    row = {
        "problem": workload.name,
        "seconds": warm[1],
        "warm": warm[0] / warm[1],
        "cold": cold[0] / cold[1],
        "against_32": warm[2] / warm[1],
        "against_optuna": optuna_seconds(contest, epochs, best.loss) / warm[1],
    }
    print(
        "{problem:30} {seconds:7.2f}s {warm:6.1f}x {cold:5.1f}x {against_32:6.1f}x "
        "{against_optuna:6.1f}x".format(**row),
        flush=True,
    )
    return row


def full_runs(tuned):
    """What a search cost, its confirmation included, in runs of the whole budget."""
    confirming = 0 if tuned.confirmation is None else tuned.confirmation.merit.size
    return tuned.steps.sum() / tuned.made_by.steps + confirming


def regret(name, arguments):
    """How far `tune`'s pick from each of several seeds falls short of a dense grid's, afresh."""
    grid = jd.sweep(**arguments, learning_rates=np.geomspace(LOW, HIGH, GRID), seeds=GRID_SEEDS)
    tuned = [jd.tune(**arguments, seed=seed) for seed in TUNE_SEEDS]
    luckiest = [t.learning_rates[t.merit.mean(axis=-1).argmin()] for t in tuned]
    rates = [grid.best.learning_rate, *(t.best.learning_rate for t in tuned), *luckiest]
    of_grid, *others = jd.sweep(**arguments, learning_rates=rates, seeds=FRESH_SEEDS).merit
    deviations = (np.mean(others, axis=1) - of_grid.mean()) / of_grid.std(ddof=1)
    picks, unconfirmed = np.split(deviations, 2)
    row = {"problem": name, "grid_rate": rates[0], "rate": rates[1], "default": picks[0]}
    row |= {"worst": picks.max(), "unconfirmed": unconfirmed.max()}
    row["runs"] = statistics.mean(map(full_runs, tuned))
    text = (
        "{problem:30} {grid_rate:9.3g} {rate:9.3g} {default:7.1f} {worst:7.1f} {unconfirmed:12.1f}"
    )
    print((text + " {runs:5.1f}").format(**row), flush=True)
    return row


def picks(_):
    print(f"{'problem':30} grid rate tune rate  seed 0   worst  unconfirmed  runs")
    rows = [regret(name, arguments()) for name, arguments in STUDIES.items()]
    worst = max(row["worst"] for row in rows)
    return rows, [
        timing.target("worst pick against the grid's, in seed deviations", worst, 2, most=True),
        timing.target(
            "full runs, mean", statistics.mean(row["runs"] for row in rows), 10, most=True
        ),
    ]


def times(seconds):
    print(f"{'problem':30}     tune    warm   cold  32 rates  optuna")
    rows = [measure(w, seconds) for w in SUITE + OTHERS if w.name in NAMES]
    warm, cold = (statistics.geometric_mean(row[name] for row in rows) for name in ("warm", "cold"))
    return rows, [
        timing.target("sooner than the grid, warm, geometric mean", warm, 10),
        timing.target("sooner than the grid, cold, geometric mean", cold, 1),
        timing.target("sooner than Optuna, least", min(row["against_optuna"] for row in rows), 1),
    ]


def main():
    parts = {"picks": picks, "times": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seconds", type=float, default=2, help="of the hand-written grid")
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), timing.machine() | {"targets": []}
    print("{device}, jax {jax}".format(**report))
    for name in options.parts:
        report[name], targets = parts[name](options.seconds)
        report["targets"] += targets
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
