"""Validation, patience, and losses over data too large to take at once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdescent as jd
from tests.common import compilations, distance, line_loss, regression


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


def contrastive(w, x):
    return jd.losses.softmax_cross_entropy(w * x @ x.T, jnp.arange(len(x)))


def test_a_loss_that_couples_its_rows_is_taken_whole_or_refused_or_averaged_on_request():
    x = np.random.default_rng(0).standard_normal((1520, 4), np.float32)
    run = jd.fit(contrastive, 0.0, x, batch_size=50, steps=2)
    assert run.loss == pytest.approx(float(contrastive(run.params, x)), rel=1e-5)
    with compilations() as seen, pytest.raises(MemoryError, match=r"loss on data.*eval_batch_size"):
        jd.fit(contrastive, 0.0, x, batch_size=50, steps=2, memory=10**7)
    assert not seen
    options = {"batch_size": 50, "steps": 2, "memory": 10**7, "eval_batch_size": 100}
    run = jd.fit(contrastive, 0.0, x, validation=x[:250], tol=1e-9, **options)
    for figure, rows in ((run.loss, x), (run.validation_loss, x[:250])):
        batches = [rows[start : start + 100] for start in range(0, len(rows), 100)]
        losses = [contrastive(run.params, batch) for batch in batches]
        assert figure == pytest.approx(
            np.average(losses, weights=list(map(len, batches))), rel=1e-5
        )
    inside = jax.jit(lambda: jd.fit(contrastive, 0.0, x, **options).loss)()
    assert inside == pytest.approx(run.loss, rel=1e-5)
    with pytest.raises(MemoryError, match=r"gradient on data.*batch_size"):
        jd.fit(contrastive, 0.0, x, **options | {"batch_size": None})


@pytest.fixture(scope="module")
def rare_rows():
    X = np.zeros((1_000_000, 16), np.float32)
    X[500_000:500_100] = 1
    return X


PLACES = [{"engine": "xla"}, {"engine": "fused"}, {"memory": 10**7}]  # the last one streams


@pytest.mark.parametrize("place", PLACES)
def test_rare_rows_count_in_the_gradient_and_in_every_figure(rare_rows, place):
    def loss(w, X):
        return jnp.average(jnp.sum((w - X) ** 2, 1) / 2, weights=1 + 9998 * X[:, 0])

    metrics = {
        "root": lambda w, X: jnp.sqrt(jnp.mean((w - X) ** 2)),
        "count": lambda w, X: X[:, 0].sum(),
    }
    options = {"optimizer": "sgd", "learning_rates": [0, 1], "steps": 1, "metrics": metrics}
    start, stepped = jd.sweep(loss, np.zeros(16), rare_rows, **options, **place)
    np.testing.assert_allclose([*stepped.params, stepped.loss], [0.5] * 16 + [2], rtol=1e-4)
    assert start.metrics == pytest.approx({"root": 0.01, "count": 100}, rel=1e-5)


def test_a_penalty_counts_once():
    def loss(w, X):
        return jnp.sum((w - X) ** 2) + 10 * jnp.sum(w**2)

    run = jd.fit(loss, np.zeros(16), np.ones((10**6, 16), "f"), optimizer=jd.sgd(5e-7), steps=1)
    assert run.loss == pytest.approx(160, rel=1e-4)


# Each takes every row's error and the batch, and is positive.
REDUCTIONS = [
    lambda e, b: e.mean(),
    lambda e, b: e.sum() / 1000,
    lambda e, b: jnp.average(e, weights=1 + 500 * b["rare"]),
    lambda e, b: jnp.mean(e, where=b["rare"]),
    lambda e, b: e @ b["x"][:, 0] ** 2 / 1000,
    lambda e, b: e.max(),
    lambda e, b: e.std(),
    lambda e, b: jnp.sum((e > 1) & b["rare"]) / b["rare"].sum() + 0.5,
]
COMBINATIONS = [
    lambda a, b, w: a + b,
    lambda a, b, w: a / (b + 1),
    lambda a, b, w: jnp.sqrt(a),
    lambda a, b, w: jnp.maximum(a, b),
    lambda a, b, w: a + 3 * w @ w,
]
formulas = st.recursive(
    st.sampled_from(range(len(REDUCTIONS))),
    lambda parts: st.tuples(st.sampled_from(range(len(COMBINATIONS))), parts, parts),
    max_leaves=4,
)


def built(formula):
    def figure(w, batch, part=formula):
        if isinstance(part, int):
            return REDUCTIONS[part]((jnp.tanh(batch["x"] * w).sum(1) - batch["y"]) ** 2, batch)
        return COMBINATIONS[part[0]](figure(w, batch, part[1]), figure(w, batch, part[2]), w)

    return lambda w, batch: figure(w, batch)


@settings(max_examples=10)
@given(formulas, formulas, st.integers(3000, 6000), st.sampled_from(["xla", "fused", "streamed"]))
def test_any_loss_and_metric_equal_plain_jax_on_all_the_rows(first, second, rows, place):
    rng = np.random.default_rng(rows)
    rare = np.abs(np.arange(rows) - rng.integers(rows)) < 4
    x = np.sort(rng.standard_normal((rows, 5), np.float32), axis=0)
    data = {"x": x, "y": x[:, 0] + np.float32(9) * rare, "rare": rare}
    loss, metric, start = built(first), built(second), np.linspace(0.1, 0.5, 5, dtype="f")
    options = {"memory": 10**5} if place == "streamed" else {"memory": 4 * 10**5, "engine": place}
    run = jd.fit(
        loss, start, data, optimizer=jd.sgd(1e-3), steps=1, metrics={"m": metric}, **options
    )
    gradient = jax.jit(jax.grad(loss))(start, data)
    np.testing.assert_allclose(run.params, start - 1e-3 * gradient, rtol=1e-5, atol=1e-6)
    expected = jax.jit(lambda w, rows: (loss(w, rows), metric(w, rows)))(run.params, data)
    np.testing.assert_allclose([run.loss, run.metrics["m"]], expected, rtol=1e-4)


def test_batch_statistics_and_noise_in_batch_descent_survive_streaming():
    def loss(w, batch, state, key):
        h = batch[0] @ w["w"] + jax.random.uniform(key)
        return jnp.mean((jax.nn.standardize(h) + w["b"] - batch[1]) ** 2), (state + h.mean()) / 2

    params, data = regression(rows=9001)
    options = {"optimizer": jd.sgd(0.1), "steps": 3, "state": 0.0, "tol": 1e-9}
    whole, streamed = (jd.fit(loss, params, data, memory=m, **options) for m in (None, 10**5))
    chex.assert_trees_all_close(
        *((r.params, r.state, r.loss) for r in (whole, streamed)), rtol=1e-4
    )


@pytest.mark.parametrize("run", [lambda f: f(), lambda f: jax.jit(f)()], ids=["host", "jit"])
def test_with_patience_the_start_has_been_seen_too(run):
    def result():
        options = {"validation": np.zeros(4), "patience": 2, "epochs": 9}
        found = jd.fit(distance, 0.0, np.ones(4), optimizer=jd.sgd(0.2), **options)
        return found.params, found.validation_loss, found.steps, found.status == "stalled"

    assert run(result) == (0, 0, 2, True)
