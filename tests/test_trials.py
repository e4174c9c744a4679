"""Tables of trials, `settings`, and results as plain data."""

import gc
import inspect
import pickle
import weakref

import chex
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdescent as jd
from tests.common import batches_of, compilations, line_loss, optax_path, q, regression

PARAMS, DATA = regression()
TABLE = {"learning_rate": [0.1, 0.01, 0.1], "b1": [0.5, 0.9, 0.7], "nesterov": [True, False, False]}
OPTIONS = {"optimizer": optax.adam, "batch_size": 5, "epochs": 2, "shuffle": False}


@pytest.mark.parametrize("form", [dict, lambda t: pd.DataFrame(t, index=[7, 3, 5])])
def test_each_row_of_a_table_is_a_trial(form, tmp_path):
    result = jd.sweep(line_loss, PARAMS, DATA, trials=form(TABLE), seeds=2, **OPTIONS)
    assert result.loss.shape == (3, 2) and result.to_dataframe().b1.tolist()[::2] == TABLE["b1"]
    for row, (rate, b1, nesterov) in enumerate(zip(*TABLE.values(), strict=True)):
        optimizer = optax.adam(rate, b1, nesterov=nesterov)
        path = optax_path(line_loss, PARAMS, batches_of(DATA, 5, 2), optimizer)[0]
        np.testing.assert_allclose(result[row, 1].params["w"], path["w"][-1], rtol=1e-4)
        assert result[row, 1].settings == {"b1": b1, "nesterov": nesterov}
    assert f"use trial {result.loss[:, 0].argmin()}" in str(result) and "slow" not in str(result)
    result.save(tmp_path / "file")
    assert str(jd.load(tmp_path / "file")) == str(result) and result.plot().lines


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trials": {"b1": [0.5]}}, "add one named 'learning_rate'"),
        ({"trials": TABLE | {"b1": [0.5]}}, "3 rates but 1 values of 'b1'"),
        ({"trials": TABLE | {"b3": [1, 2, 3]}}, "trials has 'b3', which neither"),
        ({"trials": TABLE, "learning_rates": [0.1]}, "make those its columns"),
        ({"trials": 3}, "trials is 3"),
        ({}, "learning_rates is missing"),
    ],
)
def test_a_bad_table_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.sweep(line_loss, PARAMS, DATA, **OPTIONS, **change)


def test_a_new_setting_compiles_nothing_and_reaches_whoever_names_it():
    def fit(centre, times, decay):
        return jd.minimize(
            lambda w, centre, times: times * q(w - centre),
            1.0,
            optimizer=lambda rate, decay: optax.chain(
                optax.add_decayed_weights(decay), optax.sgd(rate)
            ),
            learning_rate=0.25,
            metrics={"shifted": lambda w, shift: w + shift},
            settings={"centre": centre, "times": times, "decay": decay, "shift": 10.0},
            steps=1,
        )

    assert fit(3.0, 2, 0.5).params == 1.875
    with compilations() as seen:
        run = fit(5.0, 1, 1.0)
    assert not seen and (run.params, run.metrics["shifted"], run.settings["times"]) == (
        1.75,
        11.75,
        1,
    )
    assert jax.grad(lambda centre: fit(centre, 2, 0.5).params)(3.0) == 0.5


@pytest.mark.parametrize("value", [0.5, 3, True])
def test_a_setting_that_nobody_reads_is_an_error(value):
    with pytest.raises(ValueError, match="settings has 'unused', but no traced program"):
        jd.minimize(lambda w, unused: q(w), 1.0, settings={"unused": value}, steps=1)


def test_a_factory_with_its_own_rate_takes_settings():
    run = jd.minimize(
        q, 1.0, optimizer=lambda size=9: optax.sgd(size), settings={"size": 0.25}, steps=1
    )
    assert run.params == 0.75 and run.learning_rate is None


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (jd.fit, {"record_params": True}),
        (jd.sweep, {"learning_rates": [0.1, 9]}),
        (jd.compare, {"max_rates": 8, "seeds": 1}),
    ],
)
def test_a_result_pickles_and_holds_none_of_the_data(call, options):
    rows = np.linspace(0, 1, 50_000, dtype="f")
    result = call(lambda w, x: q(w - x).mean(), 0.0, rows, optimizer="adam", epochs=2, **options)
    alive, text = weakref.ref(rows), str(result)
    del rows
    gc.collect()
    pickled = pickle.dumps(result)
    assert alive() is None and len(pickled) < 50_000 and str(pickle.loads(pickled)) == text
    if call is jd.sweep:
        chex.assert_trees_all_equal(pickle.loads(pickled).best, result.best)
        assert pickle.loads(pickled).verdict.predicted_limit == pytest.approx(2, rel=1e-3)


def test_a_saved_result_says_what_made_it(tmp_path):
    jd.fit(line_loss, PARAMS, DATA, learning_rate=0.1, schedule="cosine", **OPTIONS).save(
        tmp_path / "run"
    )
    made_by = jd.load(tmp_path / "run").made_by
    assert made_by[:5] == ("adam", 5, "cosine", 2, 10) and jax.__version__ in made_by.versions


def test_every_call_shows_the_options_of_fit_with_the_same_defaults():
    common = dict(inspect.signature(jd.fit).parameters)
    own = {"loss", "params", "data", "learning_rate", "settings", "optimizer", "resume", "callback"}
    for call in (jd.minimize, jd.sweep, jd.tune, jd.compare):
        theirs = inspect.signature(call).parameters
        assert all(theirs[name] == common[name] for name in common.keys() - own)
