import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from tests.common import line_loss, optax_path, q, regression, sweep_q


def test_three_rates_by_hand():
    result = sweep_q([0.1, 0.5, 1], steps=3)
    np.testing.assert_allclose([run.params for run in result], [0.729, 0.125, 0], rtol=1e-6)
    assert result.loss.shape == result.status.shape == result.steps.shape == (3, 1)


def test_one_diverging_rate_leaves_the_others_alone():
    result = sweep_q([0.1, 1e20, 0.5], steps=5)
    assert (result.status == "diverged").ravel().tolist() == [False, True, False]
    assert result.best.learning_rate == 0.5 and result.learning_rates.tolist() == [0.1, 1e20, 0.5]
    assert result.loss[1, 0] == np.inf and np.isfinite(result[1, 0].params)


def test_with_no_survivor_best_says_what_to_try():
    result = sweep_q([30, 1e20], steps=5)
    with pytest.raises(ValueError, match="smaller rates"):
        _ = result.best
    assert "smaller rates" in repr(result)


def test_a_setting_with_a_diverged_seed_never_wins():
    def start(key):
        return jnp.where(jax.random.key_data(key)[-1] == 1, 3.0, 0.5)

    result = jd.sweep(
        lambda w: w**4, start, optimizer="sgd", learning_rates=[0.001, 0.5], steps=20, seeds=2
    )
    assert result.loss[1, 0] < result.loss[0].min() and result.best.learning_rate == 0.001


@pytest.mark.parametrize("engine", ["xla", "auto"])
def test_each_lane_matches_its_own_fit(engine):
    _, data = regression()

    def start(key):
        return {"w": jax.random.normal(key, (3,)), "b": 0.0}

    def loss(params, batch, key):
        return line_loss(
            params, (batch[0] * jax.random.bernoulli(key, 0.9, batch[0].shape), batch[1])
        )

    options = {"batch_size": 5, "epochs": 4, "schedule": "cosine"}
    rates = np.geomspace(1e-3, 0.3, 9)
    result = jd.sweep(
        loss, start, data, learning_rates=rates, seeds=[4, 0], engine=engine, **options
    )
    assert len(np.unique(result.loss)) == 18
    for i in (0, 5, 8):
        for s, seed in enumerate([4, 0]):
            alone = jd.fit(loss, start, data, learning_rate=rates[i], seed=seed, **options)
            chex.assert_trees_all_close(result[i, s].params, alone.params, rtol=1e-5, atol=1e-6)
            np.testing.assert_allclose(result[i, s].history.loss, alone.history.loss, rtol=1e-4)


def test_multi_start_finds_both_wells_and_best_is_the_deeper():
    def start(key):
        return jax.random.uniform(key, minval=-2, maxval=2)

    result = jd.sweep(
        lambda w: (w**2 - 1) ** 2 + w / 4,
        start,
        optimizer="sgd",
        learning_rates=[0.02],
        seeds=12,
        steps=300,
    )
    assert {round(float(result[0, s].params)) for s in range(12)} == {-1, 1}
    assert result.best.params < 0


def test_grid_reaches_the_optimizer_and_the_loss():
    params, data = regression()

    def loss(params, batch, l2=0.0):
        return line_loss(params, batch) + l2 * params["w"] @ params["w"]

    grid = {"momentum": [0.5, 0.9], "nesterov": [False, True], "l2": [0, 0.1, 1]}
    result = jd.sweep(
        loss,
        params,
        data,
        optimizer=optax.sgd,
        learning_rates=[0.01, 0.05],
        grid=grid,
        epochs=9,
        seeds=2,
    )
    assert result.loss.shape == (2, 2, 2, 3, 2) and len(np.unique(result.loss)) == 24
    for index in [(0, 1, 0, 2, 0), (1, 0, 1, 1, 1)]:
        run = result[index]
        l2, settings = run.settings["l2"], {k: v for k, v in run.settings.items() if k != "l2"}
        optimizer = optax.sgd(run.learning_rate, **settings)
        alone = jd.fit(
            lambda p, b, l2=l2: loss(p, b, l2), params, data, optimizer=optimizer, epochs=9
        )
        assert run.loss == result.loss[index] == pytest.approx(alone.loss, rel=1e-5)
    assert result.to_dataframe().loss.tolist() == result.loss.ravel().tolist()


def test_a_float_axis_that_cannot_be_traced_still_works():
    def f(w, scale):
        return q(w) * scale if scale > 0.7 else q(w)

    result = jd.sweep(
        f, 1.0, optimizer="sgd", learning_rates=[0.25], grid={"scale": [0.5, 2.0]}, steps=1
    )
    assert [result[0, i, 0].params for i in range(2)] == [0.75, 0.5]


def test_a_factory_that_needs_a_plain_number_as_its_rate():
    def factory(rate):
        return optax.sgd(min(rate, 0.5))

    assert jd.minimize(q, 1.0, optimizer=factory, learning_rate=3, steps=1).params == 0.5
    with pytest.warns(UserWarning, match="plain number.*schedule="):
        result = jd.sweep(q, 1.0, optimizer=factory, learning_rates=[0.25, 3], steps=1)
    assert [run.params for run in result] == [0.75, 0.5]


def test_a_factory_that_builds_a_schedule_from_its_rate():
    def factory(rate, b1):
        return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 2, 9), b1)

    with pytest.warns(UserWarning, match="plain number"):
        result = jd.sweep(
            q, 1.0, optimizer=factory, learning_rates=[0.1, 0.3], grid={"b1": [0.5, 0.9]}, steps=9
        )
    for rate, b1 in np.ndindex(2, 2):
        run = result[rate, b1]
        path = optax_path(
            lambda w, _: q(w), 1.0, [None] * 9, factory(run.learning_rate, **run.settings)
        )[0]
        assert run.params == pytest.approx(path[-1], rel=1e-5, abs=1e-6)


def test_a_grid_name_needs_exactly_one_taker():
    with pytest.raises(ValueError, match="'b3', which neither"):
        jd.sweep(q, 1.0, learning_rates=[1], grid={"b3": [1.0]}, steps=1)
    with pytest.raises(ValueError, match="'eps', which both"):
        jd.sweep(lambda w, eps: q(w), 1.0, learning_rates=[1], grid={"eps": [1.0]}, steps=1)


def test_indexing_needs_every_axis():
    result = sweep_q([0.1, 0.5], steps=1, seeds=2)
    assert result[-1, -1].seed == 1
    with pytest.raises(TypeError, match=r"\[rate, seed\]"):
        result[0]
    with pytest.raises(IndexError):
        result[2, 0]


def test_progress_is_shown_only_when_wanted(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # to import it is not to be in a notebook
    sweep_q([0.1], steps=3)
    assert capsys.readouterr().err == ""
    sweep_q([0.1], steps=3, progress=True)
    assert "%|" in capsys.readouterr().err


def test_users_text_stays_text_in_a_notebook():
    result = sweep_q([0.1, 0.5], steps=1, metrics={"<script>": q})
    for shown in (result._repr_html_(), result.best._repr_html_()):
        assert "<table>" in shown and "<script>" not in shown and "&lt;script&gt;" in shown


def test_argmin_never_picks_a_diverged_run():
    params, data = regression()
    options = {"optimizer": "sgd", "validation": data, "epochs": 9}
    result = jd.sweep(line_loss, params, data, learning_rates=[1e9, 0.1], **options)
    assert np.argmin(result.validation_loss) == 1 and result[0, 0].validation_loss == np.inf
