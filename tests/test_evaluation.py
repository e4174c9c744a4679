"""Validation, patience, and losses over data too large to take at once."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from tests.common import distance, line_loss, regression


def scripted(values, **options):
    """After step n, w and the state are n, and the validation loss is `values[n - 1]`."""

    def loss(w, batch, state, training):
        return -w if training else jnp.array([9.0, *values])[state], state + 1

    rows = np.zeros(1)
    return jd.fit(
        loss,
        0.0,
        rows,
        optimizer=jd.sgd(1.0),
        epochs=len(values),
        validation=rows,
        state=0,
        **options,
    )


def test_patience_returns_the_best_params_and_state():
    run = scripted([3, 2, 2, 2, 1], patience=2)
    assert (run.status, run.steps, run.params, run.state, run.validation_loss) == (
        "stalled",
        4,
        2,
        2,
        2,
    )
    assert run.history.validation_loss.tolist() == [3, 2, 2, 2]
    assert run.history.evaluation_step.tolist() == [1, 2, 3, 4]


def test_nan_is_never_best_and_a_spent_budget_also_returns_the_best():
    run = scripted([np.nan, 2, np.nan, 3], patience=3)
    assert (run.status, run.steps, run.params) == ("finished", 4, 2)
    assert scripted([1, 2, 3]).params == 3


def test_select_and_mode_decide_the_best():
    options = {
        "optimizer": "sgd",
        "learning_rates": [0.1, 0.5, 1],
        "steps": 1,
        "validation": np.array([5.0]),
    }
    options["metrics"] = {"small": lambda w, _: -w}
    picks = [
        jd.sweep(distance, 0.0, np.array([10.0]), **options, **choice).best.learning_rate
        for choice in ({}, {"select": "loss"}, {"select": "small", "mode": "max"})
    ]
    assert picks == [0.5, 1, 0.1]


def test_eval_every_need_not_divide_the_epoch():
    params, data = regression()
    held = regression(rows=9, seed=1)[1]
    run = jd.fit(
        line_loss,
        params,
        data,
        learning_rate=0.1,
        batch_size=5,
        steps=11,
        eval_every=4,
        validation=held,
        record_params=True,
    )
    assert run.history.evaluation_step.tolist() == [4, 8, 11]
    expected = [
        line_loss({k: v[s] for k, v in run.history.params.items()}, held) for s in (4, 8, 11)
    ]
    np.testing.assert_allclose(run.history.validation_loss, expected, rtol=1e-5)
    assert run.to_dataframe().validation_loss.notna().sum() == 3


def errors(params, batch):
    return batch[0] @ params["w"] + params["b"] - batch[1]


NOT_ALL_MEANS = {
    "mean": line_loss,
    "sum": lambda p, b: jnp.sum(errors(p, b) ** 2),
    "root": lambda p, b: jnp.sqrt(line_loss(p, b)),
    "largest": lambda p, b: jnp.abs(errors(p, b)).max(),
    "weighted": lambda p, b: jnp.average(errors(p, b) ** 2, weights=b[0][:, 0] > 0),
    "sum and penalty": lambda p, b: jnp.sum(errors(p, b) ** 2) + 1e4 * p["w"] @ p["w"],
}


@pytest.mark.parametrize("name", NOT_ALL_MEANS)
def test_the_reported_loss_is_the_loss_over_all_the_rows(name):
    params, data = regression(rows=300_007)
    data[1][-7:] += 300  # the short last block stands out
    loss = NOT_ALL_MEANS[name]
    run = jd.fit(
        loss, params, data, batch_size=64, steps=2, validation=data, metrics={"mean": line_loss}
    )
    assert run.loss == run.validation_loss == pytest.approx(float(loss(run.params, data)), rel=1e-4)
    assert run.metrics["mean"] == pytest.approx(float(line_loss(run.params, data)), rel=1e-4)


def test_a_contrastive_loss_is_taken_whole_or_the_caller_is_told():
    def contrastive(w, x):
        return jd.losses.softmax_cross_entropy(w * x @ x.T, jnp.arange(len(x)))

    x = np.random.default_rng(0).standard_normal((1500, 4), np.float32)
    run = jd.fit(contrastive, 0.0, x, batch_size=50, steps=2)
    assert run.loss == pytest.approx(float(contrastive(run.params, x)), rel=1e-5)
    with pytest.warns(UserWarning, match="loss is not a mean or a sum.*batches of 50"):
        run = jd.fit(contrastive, 0.0, x, batch_size=50, steps=2, memory=10**7)
    assert run.loss == pytest.approx(
        np.mean([contrastive(run.params, b) for b in np.split(x, 30)]), rel=1e-5
    )
