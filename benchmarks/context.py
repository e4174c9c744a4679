"""Other ways that people do the same job, and the fixed cost of a call."""

import jax
import numpy as np
import optax
import optuna
from sklearn.linear_model import SGDRegressor

import jaxdescent as jd
from benchmarks import baseline, timing
from benchmarks.workloads import classifier, digits, linear

RATES, EPOCHS, BATCH = np.geomspace(1e-4, 1e-1, 32), 20, 32


def python_loop(loss, params, data):
    @jax.jit
    def step(params, state, rate, batch):
        updates, state = optax.adam(rate).update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    def train(rate):
        rng, carry = np.random.default_rng(0), (params, optax.adam(rate).init(params))
        for _ in range(EPOCHS):
            order = rng.permutation(len(data[0]))
            for rows in np.split(order, range(BATCH, len(order), BATCH)):
                carry = step(*carry, rate, (data[0][rows], data[1][rows]))
        return carry

    return lambda: [train(rate) for rate in RATES]


def optuna_over_scan(loss, params, data):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    train, data = jax.jit(baseline.trainer(loss, optax.adam, BATCH, EPOCHS)), jax.device_put(data)

    def objective(trial):
        rate = trial.suggest_float("rate", RATES[0], RATES[-1], log=True)
        return float(train(rate, params, data, jax.random.key(0))[2])

    def search():
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(objective, n_trials=len(RATES))

    return search


def against(name, theirs, ours):
    theirs(), ours()
    slow, fast = timing.alternate([theirs, ours], 3)
    print(f"{name:58} {slow:6.2f}s {fast:7.3f}s {slow / fast:6.1f}x")
    return {"name": name, "their_seconds": slow, "seconds": fast, "warm": slow / fast}


def run(engine):
    options = {"engine": engine, "progress": False}
    problem = classifier(digits(), 64, 10)

    def sweep():
        return jd.sweep(*problem, learning_rates=RATES, batch_size=BATCH, epochs=EPOCHS, **options)

    loss, start, data = linear(20_000, 16)
    regressor = SGDRegressor(
        penalty=None, learning_rate="constant", eta0=1e-3, max_iter=50, tol=None
    )

    def one_run():
        return jd.fit(
            loss,
            start,
            data,
            optimizer=jd.sgd,
            learning_rate=1e-3,
            batch_size=1,
            epochs=50,
            **options,
        )

    rows = [
        against("Python loop over a jitted step, 32 rates on digits", python_loop(*problem), sweep),
        against(
            "Optuna over a jitted scan, 32 trials on digits", optuna_over_scan(*problem), sweep
        ),
        against(
            "scikit-learn's SGDRegressor, a million steps", lambda: regressor.fit(*data), one_run
        ),
    ]
    np.testing.assert_allclose(one_run().params["w"], regressor.coef_, atol=0.03)
    network = classifier(digits(), 64, 32, 10)

    def one_step():
        return jd.fit(*network, batch_size=BATCH, steps=1, **options)

    one_step()
    fixed = timing.alternate([one_step], 21)[0] * 1e3
    return [
        *rows,
        timing.target("one run against scikit-learn", rows[-1]["warm"], 1),
        timing.target("fixed cost of a warm call on an MLP, ms", fixed, 50, most=True),
    ]
