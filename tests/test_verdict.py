import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, model_selection

import jaxdescent as jd
from jaxdescent.results.reading import Reading
from tests.common import distance, line_loss, q, regression, sweep_q


@pytest.mark.parametrize(
    ("rates", "flags"),
    [
        ([0.1, 0.9, 1.3], set()),
        ([0.001, 0.01, 0.1], {"edge", "short_budget"}),
        ([0.01, 0.9, 3], {"cliff"}),
        ([0.01, 0.9, 2], {"cliff"}),  # at 2 it bounces: collapsed, though not diverged
        ([1e-12, 1e-11], {"no_progress", "edge"}),
    ],
)
def test_flags(rates, flags):
    assert sweep_q(rates, steps=10).verdict.flags == flags


def test_advice_points_the_right_way():
    assert "above 0.1" in str(sweep_q([0.1, 0.001], steps=10))
    assert "below 1.5" in str(sweep_q([1.5, 1.9], steps=10))
    assert "below 1.5" in str(sweep_q([1.5, 19], steps=10))
    assert "above 1e-11" in str(sweep_q([1e-12, 1e-11], steps=10))


def test_too_slow_is_told_from_oscillating():
    result = jd.sweep(
        lambda w: jnp.abs(w) + 1e-3 * q(w),
        1.0,
        optimizer="sgd",
        learning_rates=[0.7, 1e-3, 0.02, 1e38],
        steps=100,
    )
    assert result.verdict.regimes == ("oscillating", "too slow", "good", "diverged")
    assert result.verdict.diverges_from == 1e38


def test_ranking_on_the_training_data_is_flagged():
    params, data = regression()
    options = {"learning_rates": [0.01, 0.1], "epochs": 2}
    assert "training_loss" in jd.sweep(line_loss, params, data, **options).verdict.flags
    assert (
        "training_loss"
        not in jd.sweep(line_loss, params, data, validation=data, **options).verdict.flags
    )


def test_an_erratic_rate_does_not_widen_the_noise():
    merit = np.array([[1.0, 1.01, 0.99], [1.01, 1.02, 1.0], [1.1, 1.11, 1.09], [0.5, 30, 1]])
    sweep = jd.sweep(lambda w: w**2, 10.0, learning_rates=[0.1, 0.2, 0.3, 0.4], seeds=3, steps=2)
    (part,) = sweep.parts
    part = part._replace(outcome=part.outcome._replace(scores=merit.reshape(-1, 1)))
    reading = Reading(dataclasses.replace(sweep, parts=(part,)), (0,))
    assert reading.within(0).tolist() == [True, True, False, False]


def test_rates_within_seed_noise():
    def noisy(w, key):
        return q(w) + 0.01 * jax.random.normal(key)

    result = jd.sweep(
        noisy, 1.0, optimizer="sgd", learning_rates=[0.01, 0.5, 1, 1.5, 1.99], steps=10, seeds=4
    )
    assert result.verdict.near_best == (0.5, 1.5) and "Within seed noise of it: 0.5 to 1.5" in str(
        result
    )
    assert sweep_q([0.5, 1], steps=1).verdict.near_best is None


@pytest.mark.parametrize("rows", [200, 60_000])
def test_the_predicted_limit_is_two_over_the_largest_eigenvalue(rows):
    params, (X, y) = regression(rows=rows, features=20)
    X[:, 0] *= 3
    design = np.column_stack([X, np.ones(rows)])
    limit = 2 / np.linalg.eigvalsh(design.T @ design / rows)[-1]
    result = jd.sweep(
        line_loss,
        params,
        (X, y),
        optimizer="sgd",
        learning_rates=[limit * 0.9, limit * 1.2],
        epochs=40,
    )
    assert result.verdict.predicted_limit == pytest.approx(limit, rel=0.01 if rows == 200 else 0.05)
    assert result.verdict.diverges_from == limit * 1.2 and "predicts instability" in str(result)


def verdict_of(f, start, rates, **options):
    return jd.sweep(f, start, learning_rates=rates, **{"optimizer": "sgd"} | options).verdict


def test_a_rate_that_reaches_the_minimum_is_good_wherever_it_stands():
    verdict = verdict_of(q, 1.0, [0.001, 0.3, 0.5, 1], steps=100)
    assert verdict.regimes == ("too slow", "good", "good", "good") and verdict.advice.startswith(
        "Next: use"
    )


def test_a_constant_loss_does_not_oscillate():
    verdict = verdict_of(lambda w: jnp.minimum(w**2, 4), 1.0, [0.01, 0.5, 3], steps=100)
    assert verdict.regimes == ("too slow", "good", "too high")


def test_a_rate_that_rests_in_a_worse_valley_is_stuck():
    verdict = verdict_of(lambda w: (w**2 - 1) ** 2 + w / 2, 1.8, [1e-4, 0.02, 0.16], steps=200)
    assert verdict.regimes == ("too slow", "stuck", "good")


def test_a_large_constant_hides_no_progress():
    verdict = verdict_of(lambda w: q(w) + 1e6, 1.0, [0.001, 0.1, 1], steps=100)
    assert "no_progress" not in verdict.flags and verdict.regimes == ("too slow", "good", "good")


def test_a_state_that_raises_the_loss_hides_no_progress():
    verdict = verdict_of(
        lambda w, state: (q(w) + state, state + 1), 3.0, [1e-3, 0.5], steps=20, state=0
    )
    assert "no_progress" not in verdict.flags and verdict.best_rate == 0.5


def test_fitting_the_training_rows_better_and_the_others_worse_is_overfitting():
    # The training rows pull w to 3 and the validation rows want 2, which rate 0.011 just reaches.
    options = {"data": np.full(4, 3.0), "validation": np.full(4, 2.0), "steps": 100}
    verdict = verdict_of(distance, 0.0, [0.001, 0.011, 0.1, 1], **options)
    assert verdict.regimes == ("too slow", "good", "overfits", "overfits")
    assert "Overfits: 0.1 to 1." in str(verdict)

    # The same with the order reversed: the factory turns a low rate into the longest step.
    verdict = verdict_of(
        distance, 0.0, [0.011, 1], optimizer=lambda r: jd.sgd(0.011 / r), **options
    )
    assert verdict.regimes == ("overfits", "good")


@pytest.mark.parametrize(
    ("f", "start", "optimizer", "words"),
    [
        (
            lambda p: jnp.sqrt(p["w"] ** 2) + q(p["w"] - 3 + p["v"]),
            {"v": 0.0, "w": 0.0},
            "sgd",
            "gradient of params['w'] is NaN",
        ),
        (lambda w: jnp.sqrt(w) + q(w - 3), 0.0, "adam", "gradient of params is infinite"),
        (lambda w: w**2, 0.0, "sgd", "already stationary"),
        (lambda w: jnp.round(w) ** 2, 5.0, "adam", "already stationary"),
        (q, 1.0, lambda rate: optax.scale(rate), "steps up the gradient"),
        (lambda w: q(w - 1e-6) + 1, 0.0, "adam", "at or near a minimum"),
        (q, 1.0, lambda rate: optax.MultiSteps(optax.adam(rate), 11), "no run moved"),
        (q, 1.0, lambda rate: optax.sgd(lambda step: rate * (step > 40)), "no run moved"),
    ],
)
def test_a_fault_of_the_start_is_named_and_no_rate_is_blamed(f, start, optimizer, words):
    tuned = jd.tune(f, start, optimizer=optimizer, steps=10)
    assert words in tuned.verdict.advice and "try rates" not in str(tuned).lower()
    assert tuned.learning_rates.min() > 1e-10 and tuned.learning_rates.max() < 1e9


def test_a_counter_that_raises_the_loss_does_not_make_low_rates_harmful():
    def rising(w, rows, state):
        return distance(w, rows) + 0.1 * state, state + 1

    call = {"loss": rising, "params": 3.0, "data": np.ones(4), "state": 0.0, "optimizer": "sgd"}
    swept = jd.sweep(**call, steps=64, learning_rates=[1e-9, 1e-5, 0.1])
    assert swept.verdict.regimes == ("too slow", "too slow", "good")
    assert "below" not in swept.verdict.advice + jd.tune(**call, steps=64).verdict.advice


def test_rounding_at_an_optimum_is_no_progress():
    params, (X, y) = regression()
    best = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    start = dict(params, w=best[:-1], b=best[-1])
    assert "no_progress" in jd.tune(line_loss, start, (X, y), steps=99).verdict.flags


def test_beside_a_cliff_a_lower_rate_that_does_as_well_is_advised():
    assert "cliff: use 0.5," in verdict_of(q, 1.0, [1.0, 0.5, 9], steps=30).advice


def test_a_counter_that_lowers_the_loss_does_not_make_the_budget_short():
    def falling(w, state):
        return q(w) - 0.01 * state, state + 1

    assert "short_budget" not in verdict_of(falling, 1.0, [0.1, 0.3], steps=999, state=0.0).flags


def test_a_schedule_that_is_0_throughout_is_named():
    idle = sweep_q([0.1, 1, 2], steps=30, schedule=lambda step: 1.0 * (step > 40))
    assert "schedule is not 0" in idle.verdict.advice
    assert not sweep_q([2], steps=30).fault  # it swings back to its start
    assert "try rates above" in sweep_q([1e-12, 1e-11], steps=3).verdict.advice


def test_weight_decay_that_pulls_away_from_the_start_is_named_unless_it_helps():
    def decayed(rate):
        return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate))

    call = {"loss": distance, "params": 1.001, "data": np.ones(4), "optimizer": decayed}
    call |= {"learning_rates": [0.01, 0.1, 0.5], "steps": 30}
    assert "lower the decay" in jd.sweep(**call).verdict.advice
    assert "decay" not in str(jd.sweep(**call, validation=np.full(4, 0.9)))


def test_tune_looks_below_when_every_rate_does_harm_without_diverging():
    tuned = jd.tune(lambda w: jnp.minimum(5e9 * w**2, 9e9), 1.0, optimizer="sgd", steps=3)
    assert tuned.best.learning_rate == pytest.approx(1e-10, rel=0.5)


def test_a_rate_too_low_to_get_anywhere_is_slow_and_not_stuck():
    verdict = verdict_of(lambda w: q(w - 300), 1.0, [1e-6, 1e-5, 1], optimizer="adam", steps=2000)
    assert verdict.regimes == ("too slow", "too slow", "good")


def test_seeds_are_advised_only_where_they_change_something():
    params, data = regression()

    def noisy(w, key):
        return q(w - jax.random.uniform(key))

    for expected, f, start, options in [
        (False, line_loss, params, {"data": data}),
        (False, line_loss, params, {"data": data, "batch_size": 5, "shuffle": False}),
        (False, lambda w, key: q(w), 1.0, {}),
        (True, line_loss, params, {"data": data, "batch_size": 5}),
        (True, noisy, 9.0, {}),
        (True, q, jax.random.normal, {}),
    ]:
        assert (
            "seeds=3" in verdict_of(f, start, [0.01, 0.1], steps=5, **options).advice
        ) == expected


@pytest.mark.parametrize(("rate", "is_short"), [(0.0015, False), (0.003, True), (0.9, False)])
def test_a_short_budget_is_a_fall_of_a_tenth_in_the_last_quarter(rate, is_short):
    # One param is done at once. Over 25 steps, the other's loss falls by 7%, 14%, and from 1e-150.
    def factory(rate):
        return optax.scale(-jnp.stack([rate, 1]))

    verdict = verdict_of(
        lambda w: q(w).sum(), np.array([1.0, 9]), [rate], steps=100, optimizer=factory
    )
    assert ("short_budget" in verdict.flags) == is_short == ("budget" in verdict.advice)


@pytest.mark.parametrize(
    ("decays", "advice"),
    [
        ([0.01, 0.1], "above 0.1"),
        ([2.0, 4.0], "below 2"),
        ([0.1, 1.0, 3.0], None),
        ([0, 9.0], None),
    ],
)
def test_the_edge_of_any_axis_is_flagged(decays, advice):
    # Training settles at 4 / (1 + weight_decay), and the validation rows want 2.
    def factory(rate, weight_decay):
        return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(rate))

    options = {
        "data": np.full(2, 4.0),
        "validation": np.full(2, 2.0 if decays[0] else 4.0),
        "steps": 200,
    }
    verdict = verdict_of(
        distance, 0.0, [0.1, 0.15], optimizer=factory, grid={"weight_decay": decays}, **options
    )
    named = re.findall(r"weight_decay is at the edge.*values (.*)\.", verdict.advice)
    assert named == [advice] * bool(advice) and (not advice or "edge" in verdict.flags)


def test_a_lone_dip_is_not_recommended():
    rates = np.geomspace(1e-3, 10, 9)
    losses = jnp.array([0.9, 0.3, 0.11, 0.1, 0.12, 0.7, 0.01, 0.8, 0.9])

    def factory(rate):  # one step then ends at the loss in the table
        return optax.sgd(1 - jnp.sqrt(losses[jnp.argmin(jnp.abs(rates - rate))]))

    result = jd.sweep(q, 2**0.5, optimizer=factory, learning_rates=rates, steps=1)
    verdict = result.verdict
    assert (result.best.learning_rate, verdict.best_rate) == (rates[6], rates[3])
    assert verdict.flags == {"lone_dip"} and verdict.advice == "Next: use 0.0316."
    assert "lone_dip" not in verdict_of(q, 1.0, [0.1, 0.5, 0.9, 1, 1.1, 1.5], steps=1).flags


@settings(max_examples=25)
@given(st.floats(-3, 3), st.floats(1, 100), st.sampled_from([0.0, 5.0, -5.0]), st.integers(0, 99))
def test_every_word_is_true_of_a_quadratic(power, spread, offset, seed):
    curvatures = (10**power * np.array([1, spread])).astype("f")
    rates = np.sort(10 ** np.random.default_rng(seed).uniform(-3, 0.6, 16)) / curvatures[1]
    floor = np.array([offset], "f") * curvatures[0]
    verdict = verdict_of(lambda w: curvatures @ q(w) + floor[0], np.ones(2), rates, steps=60)
    factors = (1 - rates[:, None] * curvatures) ** 2
    excess, start = factors**60 @ curvatures / 2, curvatures.sum() / 2
    for word, rate, left in zip(verdict.regimes, rates, excess, strict=True):
        stability = rate * curvatures[1]
        assert {
            "good": left - excess.min() <= 2e-3 * start,
            "too slow": stability < 2 and left > excess.min(),
            "too high": stability > 1,
            "diverged": stability > 2,
        }[word]
        assert word == "diverged" or left < 100 * start
    assert excess[list(rates).index(verdict.best_rate)] <= excess.min() + 1e-5 * start
    spans = re.findall(r"(?:slow|high): ([\d.e+-]+)(?: to ([\d.e+-]+))?\.", str(verdict))
    ends = [float(end) for span in spans for end in span if end]
    assert all(low <= high for low, high in itertools.pairwise(ends))


def test_with_tol_every_rate_that_met_it_is_good_and_the_quickest_is_advised():
    result = sweep_q([0.1, 0.7, 0.95, 1.4], steps=500, tol=1e-3)
    assert result.verdict.regimes == ("good",) * 4
    assert result.recommended.steps == result.steps.min() and result.verdict.best_rate == 0.95


def test_tune_looks_below_a_lucky_landing_on_a_plateau():
    def f(w):
        return jnp.where(jnp.abs(w) < 1e9, 5e11 * w**2, 4e11)

    assert jd.tune(f, 1.0, optimizer="sgd", steps=2).best.learning_rate == pytest.approx(
        1e-12, rel=0.5
    )


def test_noise_in_the_loss_does_not_make_a_tiny_rate_oscillate():
    verdict = verdict_of(lambda w, key: q(w - jax.random.normal(key)), 3.0, [1e-6, 0.05], steps=200)
    assert verdict.regimes[0] == "too slow"


def test_a_far_cliff_asks_for_rates_in_between():
    assert "between 0.1 and that" in verdict_of(q, 1.0, [0.01, 0.1, 9], steps=9).advice
    assert "safer" in verdict_of(q, 1.0, [0.01, 0.9, 2.5], steps=19).advice


def test_an_offset_loss_prints_its_digits():
    result = jd.sweep(lambda w: q(w) + 1e4, 1.0, optimizer="sgd", learning_rates=[0.5, 1], steps=1)
    assert "10000.12" in str(result)


def test_advice_to_go_lower_names_the_limit_of_plain_descent():
    result = jd.sweep(
        lambda w: 5e9 * w**2, 1.0, optimizer="sgd", learning_rates=[0.01, 1], steps=50
    )
    assert "below 2e-10" in result.verdict.advice


@pytest.mark.parametrize("drift", [lambda count: 0.9**count, lambda count: count])
def test_a_counter_in_the_loss_is_neither_gain_nor_rest(drift):
    def f(w, state):
        return (w - 1) ** 2 / 2 + drift(state), state + 1

    rates = [1e-4, 1e-3, 1e-2]
    verdict = jd.sweep(f, 0.0, state=0.0, optimizer="sgd", steps=30, learning_rates=rates).verdict
    assert verdict.regimes == ("too slow", "too slow", "good") and "above 0.01" in verdict.advice


@pytest.mark.parametrize("split", [0, 2, 10])
def test_batch_descent_is_not_sent_to_a_chaotic_rate_that_ended_well(split, tmp_path):
    X, y = datasets.load_iris(return_X_y=True)
    parts = model_selection.train_test_split(X, y, test_size=0.3, random_state=split, stratify=y)
    X, held = ((x - parts[0].mean(0)) / parts[0].std(0) for x in parts[:2])

    def loss(p, rows):
        logits = rows[0] @ p[0] + p[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[1]).mean()

    problem = loss, (np.zeros((4, 3)), np.zeros(3)), (X, parts[2])
    call = {"validation": (held, parts[3]), "optimizer": "sgd", "steps": 200}
    tuned = jd.tune(*problem, **call)
    swept = jd.sweep(*problem, learning_rates=np.geomspace(1, 2000, 40), **call)
    tuned.save(tmp_path / "file")
    for run in tuned.best, jd.load(tmp_path / "file").recommended, swept.recommended:
        assert run.loss < 0.1 and np.ptp(run.history.loss[-20:]) < 0.02
    assert "but by luck" in str(swept.verdict)


def test_a_late_fall_that_has_since_stopped_is_no_short_budget():
    def flags(begins):
        call = {"optimizer": "sgd", "steps": 200, "schedule": lambda s: 1.0 * (s > begins)}
        return jd.sweep(lambda w: 1 + q(w), 3.0, learning_rates=[0.2], **call).verdict.flags

    assert "short_budget" not in flags(150) and "short_budget" in flags(194)


def test_a_blow_up_that_patience_stops_is_too_high():
    X, y = np.random.default_rng(0).normal(size=(2, 64, 4))
    call = {"validation": (X[:8], y[:8]), "batch_size": 8, "epochs": 60, "patience": 30}
    result = jd.sweep(
        lambda w, batch: jnp.mean((jnp.tanh(batch[0] @ w[0]) @ w[1] - batch[1]) ** 2),
        np.full((2, 4, 4), 0.1),
        (X, y),
        learning_rates=[1e-3, 1e-2, 1e4, 1e6],
        **call,
    )
    assert set(result.verdict.regimes[2:]) <= {"too high", "diverged"}


def towards_one(rates, **call):
    """Training pulls w from 0 to 3, and the held-out rows want it at 1."""
    rows = {"data": np.full(4, 3.0), "validation": np.ones(4), "optimizer": "sgd", "steps": 40}
    return jd.sweep(lambda w, x: ((w - x) ** 2).mean(), 0.0, learning_rates=rates, **rows | call)


def test_a_lowest_rate_that_has_barely_begun_is_not_told_to_go_lower():
    advice = towards_one([1e-3, 0.1, 0.3]).verdict.advice
    assert "between 0.001 and 0.1" in advice and "below" not in advice
    assert "rates below 0.008 too" in towards_one([8e-3, 0.1, 0.3]).verdict.advice


def test_a_longer_budget_is_advised_with_the_best_params_kept_where_it_could_overfit():
    advice = towards_one([0.01, 0.02], data=np.full(4, 0.8)).verdict.advice
    assert "train for longer with restore_best=True" in advice
    assert "train for longer, and" in towards_one([0.01, 0.02], data=np.ones(4)).verdict.advice


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize(("other", "limit"), [(1.0, 0.02), (-1.0, np.inf)])
def test_a_sharp_downward_curvature_sets_the_limit_if_any_is_upward(size, other, limit):
    curvatures = np.append(-100.0, other * np.linspace(1, 2, size - 1))
    call = {"optimizer": "sgd", "learning_rates": [1e-3], "steps": 2}
    result = jd.sweep(lambda w: curvatures @ w**2 / 2, np.ones(size), **call)
    assert result.verdict.predicted_limit == pytest.approx(limit, rel=0.01)


def least_squares():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 5)).astype(np.float32)
    y = X @ np.array([1, -2, 3, 0.5, 0], np.float32) + rng.standard_normal(400, np.float32) / 2
    return (X[:300], y[:300]), (X[300:], y[300:])


def residuals(w, rows):
    return rows[0] @ w - rows[1]


def test_an_average_does_not_pay_for_the_swings_of_the_plain_params():
    task = lambda *args: abs(residuals(*args)).max(), np.zeros(5), least_squares()[0]
    call = {"optimizer": "sgd", "steps": 300, "average": "polyak"}
    dense = jd.sweep(*task, learning_rates=np.geomspace(0.03, 3, 21), **call)
    for result in dense, jd.tune(*task, **call):
        assert result.recommended.loss < 1.03 * dense.loss.min() and "luck" not in str(result)


@pytest.mark.parametrize(
    ("reduce", "call"),
    [
        (jnp.mean, {"learning_rates": [0.1, 0.2, 0.4], "steps": 100, "average": "polyak"}),
        (jnp.sum, {"learning_rates": [1e-4, 3e-4, 1e-3], "steps": 60, "batch_size": 2}),
    ],
)
def test_a_score_that_is_still_falling_is_not_stuck(reduce, call):
    task = lambda *args: reduce(residuals(*args) ** 2), np.zeros(5), least_squares()[0]
    assert jd.sweep(*task, optimizer="sgd", **call).verdict.regimes[:2] == ("too slow",) * 2


def valley(w):
    return (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2


def test_an_average_of_params_that_stand_still_is_no_harm():
    call = {"average": 0.999, "steps": 200, "learning_rates": [1e-20, 1e-3]}
    assert jd.sweep(valley, [-1.0, 1.0], **call).loss[0] == 4


def test_a_rate_that_is_called_safer_does_better_than_the_start():
    result = jd.tune(valley, [-1.0, 1.0], average=0.999, steps=200)
    for rate in re.findall(r"(?:about|use) ([\d.]*\d)", result.verdict.advice) or ["nan"]:
        call = {"average": 0.999, "steps": 200, "learning_rate": float(rate)}
        assert jd.minimize(valley, [-1.0, 1.0], **call).loss < 2


def test_a_slow_rate_below_one_that_diverges_is_not_sent_lower():
    task = lambda *args: (residuals(*args) ** 2).mean(), np.zeros(5), least_squares()[0]
    result = jd.sweep(*task, optimizer="sgd", learning_rates=[0.01, 1], steps=30)
    assert "try rates between 0.01 and 1" in result.verdict.advice
