"""`tune`, pruning and `compare`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.core.clock import key_data
from tests.common import line_loss, q, regression, sweep_q


@pytest.mark.parametrize("power", [-9, -8.2, -6.5, -3, -0.3, 0, 2.4, 5, 7.7, 9])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_tune_finds_the_best_rate_at_any_scale(power, optimizer):
    best = 10.0**power  # one step at this rate lands on the minimum
    size = np.array([best], np.float32)
    if optimizer == "sgd":
        result = jd.tune(lambda w: q(w) / size[0], 1.0, optimizer="sgd", steps=1)
    else:
        result = jd.tune(lambda w: q(w - size[0]) / size[0], 0.0, steps=1)
    assert len(set(result.learning_rates)) == len(result) <= 32
    assert result.best.learning_rate == pytest.approx(best, rel=0.3)
    assert "edge" not in result.verdict.flags


def test_tune_returns_every_run_whole_and_in_order():
    params, data = regression()
    options = {"batch_size": 5, "epochs": 3, "seeds": 2, "grid": {"b1": [0.5, 0.9]}}
    tuned = jd.tune(line_loss, params, data, max_rates=11, **options)
    swept = jd.sweep(line_loss, params, data, learning_rates=tuned.learning_rates, **options)
    assert (
        tuned.shape[1:] == (2, 2) and len(tuned) <= 11 and (np.diff(tuned.learning_rates) > 0).all()
    )
    assert (tuned.steps[tuned.status == "finished"] == 15).all()
    np.testing.assert_allclose(tuned.loss, swept.loss, rtol=1e-3)
    np.testing.assert_allclose(
        tuned.best.params["w"], swept[tuned.best_index].params["w"], rtol=1e-4
    )


def test_pruning_halves_the_field_and_leaves_survivors_as_they_were():
    rates = np.geomspace(1e-4, 1e-2, 16)
    whole, pruned = (sweep_q(rates, steps=80, prune=prune) for prune in (False, True))
    assert pruned.steps[:, 0].tolist() == [10] * 8 + [20] * 4 + [40] * 2 + [80] * 2
    assert pruned.status[:, 0].tolist() == ["pruned"] * 14 + ["finished"] * 2
    assert pruned.best.params == whole.best.params
    assert pruned[0, 0].params == pytest.approx((1 - 1e-4) ** 10)


def test_a_pruned_setting_never_wins():
    result = sweep_q([0.45, 0.55], steps=8, schedule=lambda s: jnp.where(s < 4, 1, 5.8), prune=1)
    assert result.status[:, 0].tolist() == ["pruned", "finished"]
    assert result.loss[0, 0] < result.loss[1, 0] and result.best.learning_rate == 0.55
    result = sweep_q([0.45, 0.55], steps=8, schedule=lambda s: jnp.where(s < 4, 1, 99), prune=1)
    with pytest.raises(ValueError, match="without prune"):
        _ = result.best


@pytest.fixture(scope="module")
def comparison():
    params, data = regression(rows=40)
    optimizers = {"ours": jd.sgd, "theirs": optax.sgd, "stuck": lambda rate: optax.scale(0 * rate)}
    return jd.compare(
        line_loss,
        params,
        data,
        optimizers=optimizers,
        batch_size=8,
        epochs=3,
        max_rates=16,
        target=0.5,
    )


def test_compare_calls_a_tie_a_tie(comparison):
    assert comparison.ranks == {"ours": 1, "theirs": 1, "stuck": 3} or comparison.ranks == {
        "theirs": 1,
        "ours": 1,
        "stuck": 3,
    }
    assert "A tie" in str(comparison) and "<table>" in comparison._repr_html_()


def test_compare_scores_on_fresh_seeds(comparison):
    params, data = regression(rows=40)
    row = comparison.to_dataframe().set_index("variant").loc["ours"]
    assert (
        comparison.sweeps["ours"].seeds.tolist()
        == comparison.sweeps["stuck"].seeds.tolist()
        == [0, 1, 2]
    )
    options = {"optimizer": "sgd", "learning_rate": row.learning_rate, "batch_size": 8, "epochs": 3}
    runs = [
        jd.fit(line_loss, params, data, seed=seed, record_params=True, **options)
        for seed in range(3, 8)
    ]
    losses = [run.loss for run in runs]
    assert row.score == pytest.approx(np.mean(losses), rel=1e-3)
    assert row.interval == pytest.approx(2.776 * np.std(losses, ddof=1) / 5**0.5, rel=0.01)
    paths = [
        [line_loss({k: v[s] for k, v in run.history.params.items()}, data) for s in range(16)]
        for run in runs
    ]
    assert row.steps_to_target == np.median((np.array(paths) <= 0.5).argmax(axis=1))
    assert row.seconds_to_target > 0 and 0.3 < row.decades < 2
    assert np.isnan(comparison.standings[-1].steps_to_target)


def test_compare_crosses_optimizers_with_batch_sizes_and_survives_a_hopeless_one(tmp_path):
    params, data = regression()
    optimizers = {"sgd": "sgd", "broken": lambda rate: optax.scale(rate * np.nan)}
    result = jd.compare(
        line_loss,
        params,
        data,
        optimizers=optimizers,
        batch_sizes=[None, 11],
        epochs=2,
        max_rates=8,
        seeds=1,
        fresh_seeds=2,
    )
    assert list(result.sweeps) == [
        "sgd, batch all",
        "sgd, batch 11",
        "broken, batch all",
        "broken, batch 11",
    ]
    assert list(result.ranks.values())[2:] == [3, 3] and "Every rate diverged" in str(result)
    result.save(tmp_path / "table")
    assert str(jd.load(tmp_path / "table")) == str(result)


@pytest.mark.parametrize("kind", ["scores", "curves", "rates"])
def test_comparison_plots(comparison, kind):
    ax = comparison.plot(kind)
    ax.figure.canvas.draw()
    texts = ax.get_yticklabels() if kind == "scores" else ax.get_legend().get_texts()
    assert {text.get_text() for text in texts} == set(comparison.sweeps)


def lucky(w, key, training):
    """One step from 0 ends at the rate. Around 1 it is a gamble, which seed 0 always wins."""
    if training:
        return -w
    is_lucky = jnp.all(jax.random.key_data(key) == key_data(0, -1))
    steady = 1 + jnp.log10(w / 0.03 + 1e-9) ** 2 + 0.01 * jax.random.uniform(key)
    return jnp.where((w > 0.2) & (w < 2), jnp.where(is_lucky, jnp.abs(w - 1), 3), steady)


@pytest.mark.parametrize("options", [{}, {"keep": "best"}, {"grid": {"momentum": [0.1, 0.5]}}])
def test_tune_is_not_taken_in_by_a_lucky_seed(options):
    tuned = jd.tune(lucky, 0.0, optimizer="sgd", steps=1, **options)
    assert tuned.loss.min() < 0.1 and tuned.shape[-1] == 1
    assert tuned.best.learning_rate == tuned.verdict.best_rate == pytest.approx(0.03, rel=0.2)
    assert tuned.best.params == pytest.approx(tuned.best.learning_rate)
    assert "erratic" in tuned.verdict.regimes and "seeds=3" not in str(tuned)


def test_a_leader_must_beat_each_rival_allowing_for_their_number(monkeypatch):
    def ranks(**gaps):
        merits = {"leader": np.zeros(5), **gaps}
        monkeypatch.setattr(jd.Comparison, "_merit", lambda self, name: merits[name])
        return jd.Comparison(dict.fromkeys(merits), {}, {}, None).ranks

    noise = np.array([-2, -1, 0, 1, 2]) / 0.5**0.5  # its standard error is 1
    assert ranks(second=5.6 + noise, third=9 + 9 * noise) == {"leader": 1, "third": 1, "second": 3}
    assert ranks(second=3 + noise) == {"leader": 1, "second": 2}  # p = 0.04
    assert set(ranks(second=3 + noise, third=3 - noise).values()) == {1}


def test_a_comparison_shows_the_settings_that_won():
    table = jd.compare(q, 1.0, optimizers=["momentum"], grid={"momentum": [0.0, 2.0]}, steps=20)
    assert table.to_dataframe().momentum.tolist() == [0] and table.standings[0].settings == {
        "momentum": 0
    }
    assert "seeds do not change" in str(table) and "±" not in str(table)


def test_tune_traces_the_loss_no_more_often_than_a_sweep():
    traced = []

    def loss(w, rows):
        traced.append(None)
        return ((w - rows) ** 2).mean()

    call = {"loss": loss, "params": 0.0, "data": np.arange(8.0), "batch_size": 2, "epochs": 2}
    jd.sweep(**call, learning_rates=[0.1])
    once = len(traced)
    assert jd.tune(**call).confirmation is not None and len(traced) == 2 * once


@pytest.mark.parametrize("space", [None, {"b1": [0.5, 0.9]}])
def test_a_small_search_goes_on_to_what_a_larger_one_finds(space):
    def tune(most, **more):
        return jd.tune(lambda w: (w - 3) ** 2, 0.0, steps=64, space=space, max_rates=most, **more)

    resumed, fresh = tune(24, resume=tune(12)), tune(24)
    assert resumed.learning_rates.tolist() == fresh.learning_rates.tolist()
    np.testing.assert_array_equal(resumed.loss, fresh.loss)
