"""`tune(space=...)` against 100 trials of Optuna's TPE: `python -m benchmarks.spaces`.

Each problem has four settings, the rate among them. Optuna runs over an already compiled scan.
"""

import argparse
import functools
import inspect
import json
import math
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna
from scipy.stats import loguniform, uniform

import jaxdescent as jd
from benchmarks import baseline, studies, timing
from benchmarks import workloads as w
from benchmarks.search import HIGH, LOW
from benchmarks.studies import study

TRIALS, SEARCHES, FRESH_SEEDS = 100, 3, range(100, 132)
ADAMW = {"weight_decay": loguniform(1e-4, 1), "b1": uniform(0.5, 0.49), "b2": uniform(0.8, 0.199)}
ADAM = {"b1": uniform(0.5, 0.49), "b2": uniform(0.8, 0.199), "eps": loguniform(1e-8, 0.1)}
LION = {"b1": uniform(0.5, 0.49), "b2": uniform(0.8, 0.199), "weight_decay": loguniform(1e-4, 1)}
RMSPROP = {
    "decay": uniform(0.5, 0.499),
    "eps": loguniform(1e-10, 0.1),
    "momentum": uniform(0, 0.95),
}
SGD = {"momentum": uniform(0, 0.99), "nesterov": [False, True], "decay": loguniform(1e-6, 0.1)}
CLIPPED = {"clip": loguniform(0.01, 100), "momentum": uniform(0, 0.99), "nesterov": [False, True]}
PENALTIES = {"l1": loguniform(1e-6, 0.1), "l2": loguniform(1e-6, 0.1), "b1": uniform(0.5, 0.49)}


def decayed(rate, momentum, nesterov, decay):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum, nesterov))


def clipped(rate, clip, momentum, nesterov):
    return optax.chain(optax.clip_by_global_norm(clip), optax.sgd(rate, momentum, nesterov))


def penalized():
    loss, params, data = w.classifier(w.class_data(1500, 60, 5), 60, 24, 5)

    def with_penalties(params, batch, l1=0.0, l2=0.0, training=True):
        sizes = (l1 * jnp.abs(x).sum() + l2 * (x**2).sum() for x, _ in params)
        return loss(params, batch) + sum(sizes) if training else loss(params, batch)

    return with_penalties, params, data


PROBLEMS = {
    "softmax digits, AdamW": lambda: (study(studies.softmax(), optax.adamw, 32, 100, 300), ADAMW),
    "MLP 64-32-10, AdamW": lambda: (study(studies.network(), optax.adamw, 32, 40, 300), ADAMW),
    "MLP 64-32-10, SGD": lambda: (study(studies.network(), decayed, 32, 40, 300), SGD),
    "MLP 2-16-16-2, RMSprop": lambda: (study(studies.rings(), optax.rmsprop, 32, 60, 200), RMSPROP),
    "MLP 60-24-5, L1 and L2": lambda: (study(penalized(), optax.adam, 32, 50, 500), PENALTIES),
    "autoencoder, Adam": lambda: (study(w.autoencoder(), optax.adam, 20, 30), ADAM),
    "factorization, Lion": lambda: (study(w.factorization(), optax.lion, 64, 30, 500), LION),
    "Gaussian mixture, clipped": lambda: (study(w.mixture(), clipped, 100, 40), CLIPPED),
    "sine net, Adam": lambda: (study(w.sine_fit(), optax.adam, 50, 200), ADAM),
}


def by_hand(arguments, space):
    """`(settings, seed) -> score`, as one scan that is compiled for each listed value."""
    loss, factory = arguments["loss"], arguments["optimizer"]
    of_loss = inspect.signature(loss).parameters
    params, data, held_out = jax.device_put(
        [arguments.get(n) for n in ("params", "data", "validation")]
    )

    @functools.partial(jax.jit, static_argnames=[n for n in space if isinstance(space[n], list)])
    def score(key, learning_rate, **settings):
        train = baseline.trainer(
            functools.partial(loss, **{n: x for n, x in settings.items() if n in of_loss}),
            functools.partial(factory, **{n: x for n, x in settings.items() if n not in of_loss}),
            arguments["batch_size"],
            arguments["epochs"],
        )
        trained, _, final = train(learning_rate, params, data, key)
        return final if held_out is None else loss(trained, held_out)

    return lambda settings, seed: float(score(jax.random.key(seed), **settings))


def suggested(trial, name, entry):
    if isinstance(entry, list):
        return trial.suggest_categorical(name, entry)
    return trial.suggest_float(name, *map(float, entry.support()), log=entry.dist.name != "uniform")


def with_optuna(score, space, seed, trials=TRIALS):
    def objective(trial):
        entries = {"learning_rate": loguniform(LOW, HIGH), **space}
        value = score({name: suggested(trial, name, x) for name, x in entries.items()}, seed)
        return value if math.isfinite(value) else math.inf

    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    search.optimize(objective, trials)
    return search.best_params


def with_tune(arguments, space, seed):
    best = jd.tune(**arguments, space=space, seed=seed).best
    return {"learning_rate": best.learning_rate, **best.settings}


def afresh(arguments, picks):
    """Each pick's score on each fresh seed."""
    table = {name: [pick[name] for pick in picks] for name in picks[0]}
    return jd.sweep(**arguments, trials=table, seeds=FRESH_SEEDS).merit


def measure(name, arguments, space):
    score = by_hand(arguments, space)

    timing.forget_programs()
    with_optuna(score, space, 9, 10)  # compiles
    cold = timing.seconds(lambda: with_tune(arguments, space, 9))
    picks, seconds = [], []
    for seed in range(SEARCHES):
        for search in (
            functools.partial(with_optuna, score),
            functools.partial(with_tune, arguments),
        ):
            began = time.perf_counter()
            picks.append(search(space, seed))
            seconds.append(time.perf_counter() - began)
    scores = afresh(arguments, picks)
    theirs, ours = (np.median(scores[side::2].mean(axis=1)) for side in (0, 1))
    optuna_seconds, own_seconds = (statistics.median(seconds[side::2]) for side in (0, 1))
    row = {"problem": name, "optuna": theirs, "tune": ours, "seconds": own_seconds}
    row["deviations"] = (ours - theirs) / np.median(scores[::2].std(axis=1, ddof=1))
    row |= {"warm": optuna_seconds / own_seconds, "cold": optuna_seconds / cold}
    text = "{problem:28} {optuna:9.4g} {tune:9.4g} {deviations:10.1f} {seconds:6.2f}s"
    text += " {warm:5.1f}x {cold:5.1f}x"
    print(text.format(**row), flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), timing.machine()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("{device}, jax {jax}".format(**report))
    print(f"{'problem':28}    optuna      tune deviations    tune   warm   cold")
    rows = report["rows"] = [measure(name, *build()) for name, build in PROBLEMS.items()]
    worst = max(row["deviations"] for row in rows)
    sooner = statistics.geometric_mean(row["warm"] for row in rows)
    report["targets"] = [
        timing.target("worst pick against Optuna's, in seed deviations", worst, 1, most=True),
        timing.target("sooner than Optuna, geometric mean", sooner, 10),
    ]
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
