import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.results.verdict import within_noise
from tests.common import line_loss, q, regression, sweep_q


@pytest.mark.parametrize(
    ("rates", "flags"),
    [
        ([0.1, 0.9, 1.3], set()),
        ([0.001, 0.01, 0.1], {"edge"}),
        ([0.01, 0.5, 3], {"cliff"}),
        ([0.01, 0.5, 2], {"cliff"}),  # at 2 it bounces: collapsed, though not diverged
        ([1e-12, 1e-11], {"no_progress", "edge"}),
    ],
)
def test_flags(rates, flags):
    assert sweep_q(rates, steps=10).verdict.flags == flags


def test_advice_points_the_right_way():
    assert "above 0.1" in str(sweep_q([0.1, 0.001], steps=10))
    assert "below 1.5" in str(sweep_q([1.5, 1.9], steps=10))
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
    assert within_noise(merit, 0).tolist() == [True, True, False, False]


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
