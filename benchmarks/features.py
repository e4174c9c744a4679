"""What folds and further axes keep of the engine's speed: `python -m benchmarks.features`.

Each is timed against the hand-written loop with one more `vmap`, on 40 runs in all.
"""

import argparse
import json
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdescent as jd
from benchmarks import baseline, timing
from benchmarks import workloads as w

MODELS = {  # with epochs that take the baseline a second or two
    "logistic 40": lambda: (w.classifier(w.class_data(2000, 40, 2), 40, 2), 32, 400),
    "MLP 24-32-4": lambda: (w.classifier(w.class_data(2000, 24, 4), 24, 32, 4), 32, 150),
    "MLP 120-96-8": lambda: (w.classifier(w.class_data(2000, 120, 8), 120, 96, 8), 64, 25),
}
RUNS, FOLDS = 40, 5


def rates(count):
    return np.geomspace(1e-4, 1e-2, count, dtype=np.float32)


def ramp(step, warmup):
    return jnp.minimum(1, (step + 1) / warmup)


def sides(problem, batch_size, epochs):
    """For each feature: the baseline, and our call. Both give each run's loss."""
    loss, params, data = problem
    (params, data), key = jax.device_put((params, data)), jax.random.key(0)
    options = {"optimizer": optax.adam, "batch_size": batch_size, "epochs": epochs}

    def ours(count, **more):
        return lambda: (
            jd.sweep(
                loss, params, data, learning_rates=rates(count), progress=False, **options | more
            ).loss
        )

    def by_hand(factory, count, values=None, rows_of=lambda _: (data, None)):
        def run(rate, value):
            train = baseline.trainer(loss, lambda rate: factory(rate, value), batch_size, epochs)
            training, held_out = rows_of(value)
            return train(rate, params, training, key, held_out)

        inner = run if values is None else jax.vmap(run, (None, 0))
        call = jax.jit(jax.vmap(inner, (0, None)))
        return lambda: call(rates(count), values)[2]

    def adam(rate, _):
        return optax.adam(rate)

    def warming(rate, warmup):
        return optax.adam(lambda step: rate * ramp(step, warmup))

    def fold(numbers):
        return [jax.tree.map(lambda x, n=n: x[n], data) for n in numbers]

    held_out = np.arange(len(data[0])).reshape(FOLDS, -1)
    training = np.array([np.delete(held_out, n, axis=0).ravel() for n in range(FOLDS)])
    cv, five = list(zip(training, held_out, strict=True)), RUNS // FOLDS
    decays, warmups = np.linspace(0.5, 0.9, 5), np.geomspace(10, 1000, 5)
    return {
        "rates alone": (by_hand(adam, RUNS), ours(RUNS)),
        "5 folds": (by_hand(adam, five, (training, held_out), fold), ours(five, cv=cv)),
        "5 of b1": (by_hand(optax.adam, five, decays), ours(five, grid={"b1": decays})),
        "5 warm-ups": (
            by_hand(warming, five, warmups),
            ours(five, schedule=ramp, grid={"warmup": warmups}),
        ),
    }


def measure(model, feature, calls):
    cold, warm = timing.alternate(calls, 1, cold=True), timing.alternate(calls, 4)
    theirs, ours = (np.median(call()) for call in calls)
    np.testing.assert_allclose(ours, theirs, rtol=0.25, atol=0.01)  # their shuffles differ
    row = {"model": model, "feature": feature, "warm": warm[0] / warm[1], "cold": cold[0] / cold[1]}
    print("{model:16} {feature:12} {warm:5.1f}x {cold:5.1f}x".format(**row), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), timing.machine()
    print("{device}, jax {jax}".format(**report), f"\n{'':29}   warm   cold")
    rows = report["rows"] = [
        measure(model, feature, calls)
        for model, build in MODELS.items()
        for feature, calls in sides(*build()).items()
    ]
    features = dict.fromkeys(row["feature"] for row in rows)
    means = {
        f: statistics.geometric_mean(r["warm"] for r in rows if r["feature"] == f) for f in features
    }
    plain = means.pop("rates alone")
    report["targets"] = [
        timing.target(f"{f}, share of the ratio of rates alone", x / plain, 0.85)
        for f, x in means.items()
    ]
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
