"""State, randomness, frozen params and unusual types."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from tests.common import descend, distance, line_loss, q, regression


def test_leaves_that_are_not_floats_pass_through():
    params = {"w": 1.0, "k": jnp.int32(3), "on": True, "b": None, "act": jnp.tanh}
    after = descend(lambda p: q(p["w"]), params, steps=1).params
    assert after == params | {"w": 0.5} and after["k"].dtype == jnp.int32 and after["on"] is True


def test_bfloat16_keeps_small_updates():
    run = descend(lambda w: w, jnp.ones((), jnp.bfloat16), 0.001, steps=100)
    assert run.params.dtype == jnp.bfloat16 and float(run.params) == pytest.approx(0.9, abs=0.005)


@pytest.mark.parametrize("optimizer", [jd.adam, optax.adam])
def test_float16_adam_with_no_gradient_stands_still(optimizer):
    run = jd.minimize(
        lambda w: 0 * w, jnp.ones((), jnp.float16), optimizer=optimizer, learning_rate=0.1, steps=3
    )
    assert run.params == 1 and run.params.dtype == jnp.float16 and run.status == "finished"


@pytest.mark.parametrize("optimizer", [jd.sgd, optax.sgd])
def test_complex_params_go_downhill(optimizer):
    run = jd.minimize(
        lambda z: abs(z - (1 + 2j)) ** 2, 0j, optimizer=optimizer, learning_rate=0.25, steps=1
    )
    assert complex(run.params) == pytest.approx(0.5 + 1j)


@pytest.mark.parametrize("name", ["adam", "rmsprop", "adagrad"])
def test_adaptive_rules_on_complex_params_match_optax(name):
    ours, theirs = (
        jd.minimize(
            lambda z: abs(z - (1 + 2j)) ** 2,
            0j,
            optimizer=getattr(m, name),
            learning_rate=0.1,
            steps=5,
        )
        for m in (jd, optax)
    )
    assert complex(ours.params) == pytest.approx(complex(theirs.params), rel=1e-5) and ours.loss < 5


def test_a_frozen_param_keeps_its_bits():
    params, trainable = {"a": 1.0, "b": {"c": np.float64(0.1)}}, {"a": True, "b": False}
    run = jd.minimize(
        lambda p: q(p["a"] + p["b"]["c"]),
        params,
        optimizer=jd.adamw(0.1, weight_decay=0.5),
        steps=10,
        trainable=trainable,
    )
    assert run.params["b"]["c"] == 0.1 and run.params["a"] < 0.5


def test_each_seed_keeps_its_own_frozen_params():
    def start(key):
        return {"w": 0.0, "goal": jax.random.normal(key)}

    options = {"optimizer": "sgd", "steps": 1, "seeds": 3, "trainable": {"w": True, "goal": False}}
    result = jd.sweep(lambda p: q(p["w"] - p["goal"]), start, learning_rates=[1], **options)
    for seed in range(3):
        assert (
            result[0, seed].params["w"]
            == result[0, seed].params["goal"]
            == start(jax.random.key(seed))["goal"]
        )


def test_state_advances_only_in_training():
    def loss(w, rows, state):
        return distance(w, rows), {"count": state["count"] + 1, "half": state["half"] + 0.5}

    rows = np.arange(5.0)
    options = {"batch_size": 2, "epochs": 2, "validation": rows, "state": {"count": 0, "half": 0}}
    state = jd.fit(loss, 0.0, rows, optimizer=jd.adamw(0.1, weight_decay=0.5), **options).state
    assert state == {"count": 6, "half": 3.0} and state["count"].dtype == jnp.int32


def test_keys_are_fresh_in_training_and_fixed_in_evaluation():
    def noise(w, key):
        return 0 * w + jax.random.uniform(key)

    first, second = (descend(noise, steps=200, seed=s, metrics={"noise": noise}) for s in (0, 1))
    assert len({*first.history.loss, *second.history.loss}) == 402
    assert abs(first.history.loss.mean() - 0.5) < 0.1
    assert set(first.history.metrics["noise"]) == {first.loss}


def test_training_is_false_in_evaluation():
    run = descend(lambda w, training: 0 * w + (1 if training else 2), steps=2)
    assert run.history.loss.tolist() == [1, 1, 2]


def test_fit_under_jit_and_vmap_matches_the_driver():
    params, data = regression()
    options = {
        "batch_size": 5,
        "steps": 1003,
        "validation": data,
        "eval_every": 7,
        "schedule": "cosine",
        "tol": 1e-2,
    }

    def train(rate, data):
        return jd.fit(line_loss, params, data, optimizer="sgd", learning_rate=rate, **options)

    rates = [1e-3, 0.05, 50.0]
    runs = jax.jit(jax.vmap(train, (0, None)))(jnp.array(rates), data)
    for i, status in enumerate(["finished", "converged", "diverged"]):
        alone = train(rates[i], data)
        assert (
            alone.status == status and (runs.status == status)[i] and runs.steps[i] == alone.steps
        )
        assert runs.loss[i] == pytest.approx(alone.loss, rel=1e-4)
        chex.assert_trees_all_close(runs.params["w"][i], alone.params["w"], rtol=1e-3)


def test_fit_inside_jit_with_nothing_traced():
    assert jax.jit(lambda: descend(steps=2).params)() == 0.25


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_hypergradient_matches_finite_differences(optimizer):
    with jax.enable_x64(True):
        params, (X, y) = regression(dtype=np.float64)
        X[:, 0] = 0  # its gradient is always 0, where Adam's square root has no derivative

        def final_loss(rate):
            return jd.fit(
                line_loss,
                params,
                (X, y),
                optimizer=optimizer,
                learning_rate=rate,
                batch_size=5,
                epochs=3,
            ).loss

        slope = (final_loss(0.05 + 1e-6) - final_loss(0.05 - 1e-6)) / 2e-6
        assert jax.grad(final_loss)(0.05) == pytest.approx(slope, rel=1e-6)


def test_gradient_through_a_closure_and_the_start():
    def end(start, goal):
        return descend(lambda w: q(w - goal), start, steps=2).params

    assert jax.grad(end, (0, 1))(1.0, 3.0) == (0.25, 0.75)


def test_a_loss_may_close_over_a_key():
    key = jax.random.key(7)
    result = jd.sweep(
        lambda w: q(w - jax.random.uniform(key)),
        0.0,
        optimizer="sgd",
        learning_rates=np.ones(8),
        steps=1,
    )
    assert result.best.params == jax.random.uniform(key)


def test_the_seed_can_be_mapped_over():
    def loss_of(seed):
        return jd.fit(
            line_loss, *regression(), learning_rate=0.1, batch_size=5, epochs=1, seed=seed
        ).loss

    np.testing.assert_allclose(
        jax.vmap(loss_of)(jnp.arange(2)), [loss_of(0), loss_of(1)], rtol=1e-5
    )


def test_strict_promotion_rules_are_no_obstacle():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        run = jd.fit(
            distance, 0.0, np.ones(5, "f"), optimizer=jd.sgd(0.5), batch_size=2, epochs=1, tol=1e-9
        )
    assert run.params == 0.875
