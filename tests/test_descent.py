"""Single runs, against values worked out by hand and against theory."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdescent as jd
from tests.common import descend, distance, line_loss, q, regression, sweep_q

ROWS = np.array([0, 0, 0, 0, 10.0])


def bowl(t):
    return t[0] ** 2 + t[1] ** 2


def test_first_steps_down_a_bowl():
    history = descend(bowl, np.array([1.0, 3]), 0.1, steps=2, record_params=True).history
    np.testing.assert_allclose(history.params, [[1, 3], [0.8, 2.4], [0.64, 1.92]], rtol=1e-6)
    np.testing.assert_allclose(history.loss, [10, 6.4, 4.096], rtol=1e-6)
    assert history.step.tolist() == [0, 1, 2]


def test_a_bounce_is_never_converged():
    run = descend(bowl, np.array([1.0, 3]), 1, steps=101, tol=1e-3)
    assert (run.status, run.steps, run.params.tolist()) == ("finished", 101, [-1, -3])


def test_loss_is_at_the_params_returned():
    run = descend(steps=2)
    assert (run.params, run.loss, run.status, run.learning_rate) == (0.25, 0.03125, "finished", 0.5)


def test_a_finite_blow_up_is_diverged():
    run = descend(rate=2.5, steps=10)
    assert (run.status, run.loss) == ("diverged", np.inf) and np.isfinite(run.params)
    assert "smaller" in repr(run)


def test_params_of_a_diverged_run_are_from_before_it_failed():
    run = descend(rate=11.0, steps=200)
    assert run.status == "diverged" and 0 < run.steps < 20
    assert run.params == pytest.approx((-10.0) ** run.steps, rel=1e-5)


def test_infinite_params_under_a_saturating_loss_are_diverged():
    run = descend(lambda w: -jnp.tanh(1e30 * w), 0.0, 1e10, steps=3)
    assert (run.status, run.params) == ("diverged", 0)


def test_spikes_noise_and_negative_losses_are_not_divergence():
    spike = descend(steps=12, schedule=lambda step: jnp.where(step == 0, 200, 1))
    assert spike.status == "finished" and spike.history.loss.max() > 1000
    assert descend(lambda w: q(w) - 100, steps=5).status == "finished"
    for optimum in (0.0, 3.0):

        def noisy(w, key, training, optimum=optimum):
            return q(w - optimum + training * 0.01 * jax.random.normal(key))

        run = descend(noisy, optimum, 0.1, steps=50)
        assert run.status == "finished" and run.loss > 0


def from_a_plateau(w):
    return jnp.where(w > 1, (w - 2) ** 2, 1e20)


def counting(w, state):
    return (w - 1) ** 2 + state, state + 1


ENDINGS = [
    (lambda w: q(w - 500), 501.0, jd.sgd(2.5), {"steps": 12}, "diverged"),
    (lambda w: q(w) + 1e6, 1.0, jd.sgd(2.5), {"steps": 12}, "diverged"),
    (lambda w: 1e-9 * q(w), 1.0, jd.sgd(2.1e9), {"steps": 30}, "diverged"),
    (q, 1.0, jd.momentum(0.5, 1.05), {"steps": 200}, "diverged"),
    (from_a_plateau, 3.0, jd.sgd(4), {"steps": 9, "tol": 1e-3}, "diverged"),
    (from_a_plateau, 3.0, jd.sgd(4), {"steps": 9}, "diverged"),
    (lambda w: jnp.minimum(w**2, 99), 1.0, jd.sgd(9), {"steps": 9, "tol": 1e-3}, "diverged"),
    (counting, 0.0, jd.sgd(0.1), {"steps": 100, "state": 0}, "finished"),
    (counting, 0.0, jd.sgd(0.1), {"steps": 9999, "state": 0}, "finished"),
    (counting, 0.0, jd.sgd(1.3), {"steps": 12, "state": 0}, "diverged"),
    (lambda w: (w - 0.001) ** 2, 0.0, jd.adam(0.1), {"steps": 40}, "finished"),
    (lambda w: 1e6 * (w - 1e-6) ** 2, 0.0, jd.adam(0.1), {"steps": 40}, "finished"),
    (lambda w: (w - 1e-5) ** 2, 0.0, jd.rmsprop(0.1), {"steps": 200}, "finished"),
    (lambda w: (w - 7) ** 2, 7.0001, optax.lion(0.1), {"steps": 50}, "finished"),
    (q, 1.0, jd.sgd(2.0), {"steps": 50}, "finished"),
]


@pytest.mark.parametrize(("f", "start", "optimizer", "options", "status"), ENDINGS)
def test_steady_growth_and_huge_jumps_are_told_from_bounded_noise(
    f, start, optimizer, options, status
):
    def call():
        return jd.minimize(f, start, optimizer=optimizer, **options)

    run = call()
    assert run.status == status and jax.jit(lambda: call().status == status)()
    truth = f(run.params, run.state)[0] if "state" in options else f(run.params)
    assert run.loss == (np.inf if status == "diverged" else pytest.approx(float(truth), rel=1e-5))


def test_descent_diverges_exactly_above_two_over_l():
    curvatures = np.array([1.0, 4, 10])
    rates = 0.2 * np.array([0.5, 0.99, 1.01, 1.5])
    result = jd.sweep(
        lambda w: curvatures @ q(w), np.ones(3), optimizer="sgd", learning_rates=rates, steps=500
    )
    assert result.status[:, 0].tolist() == ["finished", "finished", "diverged", "diverged"]
    assert result.verdict.predicted_limit == pytest.approx(0.2, rel=1e-4)


def test_convergence_at_the_textbook_rates():
    def f(w):
        return np.array([1.0, 9]) @ q(w)

    def contraction(optimizer):
        path = jd.minimize(
            f, np.ones(2), optimizer=optimizer, steps=60, record_params=True
        ).history.params
        return (np.linalg.norm(path[60]) / np.linalg.norm(path[40])) ** (1 / 20)

    assert contraction(jd.sgd(2 / 10)) == pytest.approx(8 / 10, rel=1e-4)  # (k - 1) / (k + 1)
    assert contraction(jd.momentum(1 / 4, 1 / 4)) == pytest.approx(2 / 4, rel=0.03)  # with sqrt(k)


@pytest.mark.parametrize("batch_size", [None, 8, 1])
def test_a_line_fit_reaches_least_squares(batch_size):
    params, (X, y) = regression(rows=64)
    options = {"learning_rate": 0.05 if batch_size else 0.5, "schedule": "cosine", "epochs": 200}
    run = jd.fit(line_loss, params, (X, y), optimizer="sgd", batch_size=batch_size, **options)
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(64)]), y)[0]
    np.testing.assert_allclose([*run.params["w"], run.params["b"]], exact, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "steps", "w"),
    [
        ({"batch_size": 2}, 3, 5),
        ({"batch_size": 2, "drop_last": True}, 2, 0),
        ({"batch_size": 8}, 1, 1),
    ],
)
def test_the_short_last_batch(options, steps, w):
    run = jd.fit(
        distance, 0.0, ROWS, optimizer="sgd", learning_rate=0.5, epochs=1, shuffle=False, **options
    )
    assert (run.steps, run.params) == (steps, w)


def test_loss_weighs_every_row_alike():
    assert (
        jd.fit(distance, 0.0, ROWS, optimizer="sgd", learning_rate=0, batch_size=2, epochs=1).loss
        == 10
    )


@pytest.mark.parametrize(
    "schedule", [lambda step: 10.0**step, lambda step: [1, 10, 1e2, 1e3, 1e4, 1e5][step]]
)
def test_the_schedule_sees_each_step_once(schedule):
    options = {"batch_size": 2, "epochs": 2, "schedule": schedule}
    run = jd.fit(lambda w, _: -w, 0.0, ROWS, optimizer="sgd", learning_rate=1, **options)
    assert run.params == pytest.approx(111111, abs=0.1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", (1 + np.cos(np.pi * np.arange(20) / 20)) / 2),
        ("linear", 1 - np.arange(20) / 20),
        ("inverse_time", 1 / (1 + 9 * np.arange(20) / 20)),
        ("warmup_cosine", [1 / 3, 2 / 3, *(1 + np.cos(np.pi * np.arange(18) / 18)) / 2]),
    ],
)
def test_named_schedules_in_a_sweep(name, expected):
    options = {"optimizer": "sgd", "steps": 20, "schedule": name, "record_params": True}
    result = jd.sweep(lambda w: -w, 0.0, learning_rates=[1, 2], **options)
    np.testing.assert_allclose(np.diff(result[1, 0].history.params) / 2, expected, atol=1e-5)
    assert descend(steps=1, schedule=name).params == 0.5


def test_a_schedule_scales_a_built_optimizer():
    assert (
        jd.minimize(q, 1.0, optimizer=optax.sgd(1.0), schedule=lambda _: 0.5, steps=2).params
        == 0.25
    )


@pytest.mark.parametrize("engine", ["xla", "auto"])
def test_tol_stops_each_lane_where_it_met_it(engine):
    result = sweep_q([1, 0.5, 0.001] * 3, tol=1e-3, steps=50, engine=engine)
    assert result.steps[:3, 0].tolist() == [1, 10, 50]
    assert result.status[:3, 0].tolist() == ["converged", "converged", "finished"]
    assert result[1, 0].params == 0.5**10 and result[1, 0].history.step[-1] == 10


def test_tol_is_met_by_the_last_step_or_the_start():
    assert descend(steps=10, tol=1e-3).status == "converged"
    assert descend(start=0.0, steps=10, tol=1e-3).steps == 0


def test_tol_with_batches_is_the_full_gradient_each_epoch():
    rows = np.array([0.0, 0, 4, 4])  # the first batch's own gradient is 0 at the start
    options = {"batch_size": 2, "shuffle": False, "epochs": 500, "tol": 0.5}
    run = jd.fit(distance, 0.0, rows, optimizer="sgd", learning_rate=0.1, **options)
    w, epochs = 0.0, 0
    while abs(w - 2) >= 0.5:
        w, epochs = 0.81 * w + 0.4, epochs + 1
    assert (run.status, run.steps) == ("converged", 2 * epochs) and run.params == pytest.approx(w)


@pytest.mark.parametrize(
    "start", [[1, 3], (1, 3), np.array([1, 3]), jnp.array([1, 3]), {0: 1, 1: 3.0}]
)
def test_a_start_typed_as_integers_is_trained(start):
    params = descend(bowl, start, 0.1, steps=1).params
    np.testing.assert_allclose([params[0], params[1]], [0.8, 2.4], rtol=1e-6)


def test_a_list_is_a_vector_if_the_loss_takes_it_so():
    np.testing.assert_allclose(
        descend(lambda x: jnp.sum(x**2), [1, 3], 0.1, steps=1).params, [0.8, 2.4]
    )
    assert descend(lambda p: q(p["w"]), {"w": 1}, steps=1).params == {"w": 0.5}


def test_an_integer_used_as_a_size_stays_one():
    def f(p):
        return sum(q(p["w"]) for _ in range(p["terms"]))

    assert descend(f, {"w": 1, "terms": 2, "unused": 7}, 0.25, steps=1).params == {
        "w": 0.5,
        "terms": 2,
        "unused": 7,
    }


def test_the_callers_arrays_are_left_alone():
    x, y = jnp.ones(3), np.ones(3, np.float32)
    params = {"a": x, "b": x, "c": y}
    first, second = (
        descend(lambda p: jnp.sum(q(p["a"] + p["c"]) + p["b"]), params, steps=3) for _ in range(2)
    )
    chex.assert_trees_all_equal(first.params, second.params)
    assert x.tolist() == y.tolist() == [1, 1, 1] and first.params["b"][0] == -0.5


@settings(max_examples=10)
@given(
    st.integers(2, 9),
    st.integers(1, 9),
    st.integers(1, 1500),
    st.booleans(),
    st.sampled_from([3, 1000]),
)
def test_any_budget_takes_the_steps_of_a_plain_loop(rows, batch_size, steps, drop_last, length):
    data, drop_last = np.arange(rows, dtype=np.float32) ** 2, drop_last and batch_size <= rows
    options = {
        "batch_size": batch_size,
        "steps": steps,
        "drop_last": drop_last,
        "history_length": length,
    }
    run = jd.fit(distance, 9.0, data, optimizer="sgd", learning_rate=0.01, shuffle=False, **options)
    epoch = [
        data[i : i + batch_size] for i in range(0, rows - drop_last * (batch_size - 1), batch_size)
    ]
    w, losses = 9.0, []
    for step in range(steps):
        batch = epoch[step % len(epoch)]
        losses.append(np.mean((w - batch) ** 2) / 2)
        w -= 0.01 * (w - batch.mean())
    assert run.steps == steps and run.params == pytest.approx(w, rel=1e-4)
    means = [part.mean() for part in np.split(np.array(losses), run.history.step[1:-1])]
    np.testing.assert_allclose(run.history.loss[:-1], means, rtol=1e-3, atol=1e-4)
    assert len(means) <= length


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e6])
def test_a_status_does_not_depend_on_the_unit_of_the_loss(unit):
    def plateau(w):
        return unit * jnp.minimum((w - 1) ** 2, 1e4)

    assert descend(plateau, 0.0, 100 / unit, steps=40).status == "diverged"
    assert descend(plateau, 0.0, 100 / unit, steps=40, tol=1e-3 * unit).status == "diverged"
    near = jd.minimize(
        lambda w: unit * (w - 0.001) ** 2, 0.0, optimizer="rmsprop", learning_rate=0.1, steps=99
    )
    assert near.status == "finished"


@pytest.mark.parametrize("steps", [5, 10, 30, 100])
@pytest.mark.parametrize("schedule", [None, optax.linear_schedule(0, 1, 100)])
def test_a_drift_from_weight_decay_is_not_divergence(steps, schedule):
    def decayed(rate):
        return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate, 0.9))

    options = {"optimizer": decayed, "learning_rate": 1e-3, "steps": steps, "schedule": schedule}
    assert jd.minimize(lambda w: (w - 1) ** 2, 1.0, **options).status == "finished"


@pytest.mark.parametrize("steps", [8, 12, 50])
def test_instability_is_seen_however_little_the_params_move(steps):
    rate = 1 + 300 ** (1 / steps)
    assert descend(lambda w: q(w - 1e4), 1e4 + 1, rate, steps=steps).status == "diverged"


def test_a_state_that_follows_the_params_does_not_excuse_a_blow_up():
    run = descend(lambda w, state: ((w - state) ** 2, w), 1.0, 2.0, state=0.0, steps=20)
    assert run.status == "diverged"


def test_patience_waits_for_a_first_score():
    metrics = {"late": lambda w: jnp.where(w < 0.1, w, jnp.nan)}
    run = descend(steps=10, patience=2, metrics=metrics, select="late", mode="min")
    assert run.status == "finished" and run.params == 2**-10
