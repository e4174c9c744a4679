"""Bad input is refused by name before anything compiles, and ordinary input just works."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdescent as jd
from tests.common import compilations, descend, distance, line_loss, q, regression

PARAMS, (X, y) = regression(rows=5)
FRAME = pd.DataFrame(X, columns=list("xyz"))
GOOD = {"loss": line_loss, "params": PARAMS, "data": (X, y), "learning_rate": 0.1, "epochs": 1}
BAD = [
    ({"data": (X, y[:4])}, r"data\[0\] has 5 rows but data\[1\] has 4"),
    ({"data": (X[:0], y[:0])}, "data has no rows"),
    ({"data": (X, ["a"] * 5)}, r"data\[1\].*numbers"),
    ({"data": (X, 3.0)}, r"data\[1\] is a single value"),
    ({"data": (X, np.full(5, 2**32 + 5))}, r"data\[1\] holds 4294967301"),
    ({"data": (X * np.float64(1e40), y)}, r"data\[0\] holds .*e\+3?\d+.*float32"),
    ({"validation": X}, "validation holds .* same structure"),
    ({"loss": lambda p, b: b[0] @ p["w"]}, r"loss returned an array of shape \(5,\)"),
    ({"loss": lambda p, b: (p["b"], {})}, "loss returned a tuple"),
    ({"loss": PARAMS}, "loss is a dict"),
    ({"params": {"w": "text"}}, "params.*nothing to train"),
    ({"params": {"w": np.full(3, np.nan), "b": 0.0}}, r"params\['w'\] holds nan"),
    ({"learning_rate": -0.1}, "learning_rate holds -0.1"),
    ({"learning_rate": np.nan}, "learning_rate holds nan"),
    ({"learning_rate": [0.1, 0.2]}, r"learning_rate has shape \(2,\)"),
    ({"learning_rate": optax.constant_schedule(1)}, "learning_rate is a function.*schedule"),
    ({"learning_rate": None, "optimizer": "sgd"}, "learning_rate is missing"),
    ({"optimizer": optax.sgd(1)}, "learning_rate is 0.1 but optimizer is already built"),
    ({"optimizer": "adma"}, "optimizer is 'adma'.*'adam'"),
    ({"steps": 3}, "epochs=1 and steps=3"),
    ({"epochs": None}, "epochs=None and steps=None"),
    ({"epochs": 1.5}, "epochs is 1.5"),
    ({"epochs": 10**10}, "epochs gives 10,000,000,000 steps"),
    ({"batch_size": 0}, "batch_size is 0"),
    ({"batch_size": 8, "drop_last": True}, "batch_size is 8 but data has 5 rows"),
    ({"shuffle": "no"}, "shuffle is 'no'"),
    ({"schedule": "cos"}, "schedule is 'cos'.*'cosine'"),
    ({"seed": -1}, "seed is -1"),
    ({"tol": -1}, "tol holds -1"),
    ({"engine": "fast"}, "engine is 'fast'"),
    ({"select": "f1"}, "select is 'f1'"),
    ({"metrics": {"m": line_loss}, "select": "m"}, "mode is not given"),
    ({"state": 0}, "loss has no `state` parameter"),
    ({"trainable": {"w": True}}, "trainable gives .* for the param 'b'"),
    ({"eval_batch_size": 0}, "eval_batch_size is 0"),
    ({"data": (X, 1.7e9 + np.arange(5.0))}, r"data\[1\] runs from 1700000000.0.*float32"),
    ({"data": (X + np.array([0, 1e9, 0]), y)}, r"column 1 of data\[0\] runs from"),
    (
        {"validation": (FRAME.astype(float).assign(z=1e9 + y.astype(float)), y)},
        "column 'z' of valid",
    ),
    ({"data": (X * np.float64(1e-50), y)}, r"column 0 of data\[0\]"),
    ({"data": (FRAME, y), "validation": (FRAME.rename(columns=str.upper), y)}, "columns.*'X'.*'x'"),
    ({"params": {"w": np.array([0, 0, 0]), "b": np.zeros(())}}, r"params\['w'\].*`trainable`"),
    ({"optimizer": optax.lookahead}, "optax's lookahead, which takes no learning rate"),
    ({"optimizer": optax.scale_by_adam}, "scale_by_adam, which takes no learning rate"),
    ({"optimizer": lambda rate: optax.lookahead(optax.sgd(rate), 5, 0.5)}, "optax.lookahead"),
    ({"learning_rates": [0.1]}, "learning_rates.*jd.sweep"),
    ({"batchsize": 2}, "unknown argument batchsize; did you mean batch_size"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_bad_input_is_named(change, message):
    with compilations() as seen, pytest.raises((ValueError, TypeError), match=message):
        jd.fit(**GOOD | change)
    assert not seen


@pytest.mark.parametrize("rates", [[], [0.1, -1], [np.nan], [[0.1, 0.2]], [1e40], "fast"])
def test_bad_rates_are_named(rates):
    with pytest.raises((ValueError, TypeError), match="learning_rate"):
        jd.sweep(line_loss, PARAMS, (X, y), learning_rates=rates, epochs=1)


def test_data_as_people_hold_it(tmp_path):
    np.save(tmp_path / "X.npy", X.astype(float))
    frame = pd.DataFrame(X, index=[9, 8, 7, 6, 5]).astype({0: "Float64"})
    forms = [
        (jnp.asarray(X), jnp.asarray(y)),
        (X.tolist(), y.tolist()),
        [np.asfortranarray(X), y.astype(">f4")],
        (frame, pd.Series(y)),
        (np.load(tmp_path / "X.npy", mmap_mode="r"), y),
    ]
    options = GOOD | {"batch_size": np.int64(2), "epochs": 2.0}
    expected = jd.fit(**options).loss
    assert [jd.fit(**options | {"data": data}).loss for data in forms] == [expected] * len(forms)


@pytest.mark.parametrize("argument", ["data", "validation"])
def test_nan_in_the_data_is_named_and_not_blamed_on_the_rates(argument):
    spoilt = np.where(np.arange(5) == 3, np.nan, y)
    arguments = {"data": (X, y), "validation": (X, y), argument: (X, spoilt)}
    with pytest.raises(ValueError, match=rf"{argument}\[1\] holds NaN in row 3"):
        jd.sweep(line_loss, PARAMS, learning_rates=[0.1, 0.01], epochs=2, **arguments)


def test_a_loss_that_masks_its_nans_works_and_a_leaky_mask_is_named():
    rows = np.array([1, np.nan, 3])

    def masked(w, rows):
        return distance(w, jnp.where(jnp.isnan(rows), w, rows))

    options = {"optimizer": "sgd", "epochs": 50}
    assert jd.fit(masked, 0.0, rows, learning_rate=1, **options).params == pytest.approx(2)
    assert jd.fit(masked, 0.0, rows, learning_rate=1e9, **options).status == "diverged"
    with pytest.raises(ValueError, match="data holds NaN in row 1, and the gradient"):
        jd.fit(
            lambda w, rows: jnp.nanmean((w - rows) ** 2), 0.0, rows, learning_rate=0.1, **options
        )


def test_with_x64_each_float_keeps_its_width():
    with jax.enable_x64(True):
        params = {"w": np.zeros(3, np.float32), "b": np.float64(0)}
        run = jd.fit(
            line_loss, params, (X, y + np.float64(0)), learning_rate=0.1, epochs=2, batch_size=2
        )
        assert (run.params["w"].dtype, run.params["b"].dtype) == (np.float32, np.float64)
        huge = jd.fit(distance, 0.0, np.array([2**32 + 5]), optimizer=jd.sgd(1.0), steps=1)
        assert huge.params == 2**32 + 5
    assert not jax.config.jax_enable_x64


def test_a_validation_frame_is_matched_by_name():
    run = jd.fit(**GOOD | {"data": (FRAME, y), "validation": (FRAME[["z", "x", "y"]], y)})
    assert run.validation_loss == run.loss


def test_narrowing_that_loses_only_noise_or_tails_is_fine():
    columns = [[0.1 + 0.2, 0.3, 0.3], [1e-60, 1e-70, 0], [1.7e9, 1.71e9, np.nan], [7, 7, 7]]
    run = jd.fit(
        lambda w, rows: distance(w, rows[:, 3]),
        0.0,
        np.array(columns).T,
        optimizer=jd.sgd(1.0),
        steps=1,
    )
    assert run.params == pytest.approx(7)


def test_trainable_settles_an_integer_array_and_indices_and_labels_need_nothing():
    def f(p):
        return q(p["a"] + p["b"][p["order"]] - 1).sum() + jnp.sum(p["labels"] == 1)

    start = {
        "a": np.array([0, 0]),
        "b": np.zeros(2),
        "order": np.array([1, 0]),
        "labels": np.arange(2),
    }
    for mark, expected in ((True, [0.5, 0.5]), (False, [0, 0])):
        params = descend(
            f, start, steps=1, trainable=dict.fromkeys(start, True) | {"a": mark}
        ).params
        assert params["a"].tolist() == expected and params["b"].tolist() == [0.5, 0.5]
        assert params["order"].dtype == params["labels"].dtype == int


@pytest.mark.parametrize("factory", [optax.adadelta, optax.adafactor, optax.lbfgs])
def test_a_factory_whose_rate_defaults_to_none_descends(factory):
    assert jd.minimize(q, 1.0, optimizer=factory, steps=1).loss < 0.5


def test_a_built_optimizer_that_climbs_is_named():
    assert "steps up the gradient" in str(jd.minimize(q, 1.0, optimizer=optax.adadelta(), steps=9))


def test_a_closed_over_float64_array_with_x64_off():
    with jax.enable_x64(True):
        centre = jnp.array([1.0, 2.0])
    assert descend(lambda w: q(w - centre).sum(), np.zeros(2), 1, steps=1).params.tolist() == [1, 2]


@pytest.mark.parametrize(("seeds", "size"), [(10**8, 1), (range(10**12), 1), (10**6, 10**5)])
def test_too_many_seeds_are_refused_at_once(seeds, size):
    calls = []

    def start(key):
        calls.append(key)
        return np.zeros(size)

    with pytest.raises((ValueError, MemoryError), match="seeds"):
        jd.sweep(lambda w: q(w).sum(), start, learning_rates=[1], seeds=seeds, steps=1)
    assert len(calls) <= 1


@pytest.mark.parametrize("name", ["learning_rate", "learning_rates"])
@pytest.mark.parametrize("call", [jd.tune, jd.compare])
def test_a_search_takes_no_rates(call, name):
    with pytest.raises(TypeError, match=f"{call.__name__} tunes the rate"):
        call(q, 1.0, steps=1, **{name: 0.1})
