"""`has_aux` and `step`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxdescent as jd
from tests.common import batches_of, descend, library, line_loss, optax_path, q, regression

PARAMS, DATA = regression()
HELD_OUT, TEST = regression(9, seed=1)[1], regression(7, seed=2)[1]
IN_ORDER = {"optimizer": jd.sgd, "batch_size": 8, "shuffle": False}


def errors(params, batch):
    return batch[0] @ params["w"] + params["b"] - batch[1]


def mae(params, batch):
    return jnp.abs(errors(params, batch)).mean()


def with_aux(params, batch):
    e = errors(params, batch)
    value = jnp.mean(e**2) / 2
    return value, {"mae": jnp.abs(e).mean(), "loss": value, "errors": e, "of": {"rows": len(e)}}


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_aux_has_its_means_in_training_and_is_a_metric(engine, tmp_path):
    call = {"learning_rate": 0.1, "validation": HELD_OUT, "test": TEST, "has_aux": True} | IN_ORDER
    run = jd.fit(with_aux, PARAMS, DATA, epochs=2, engine=engine, **call)
    batches = batches_of(DATA, 8, 2)
    path, _ = optax_path(line_loss, PARAMS, batches, optax.sgd(0.1))
    at = [jax.tree.map(lambda x, n=n: x[n], path) for n in range(7)]
    assert_allclose(run.history.aux["mae"], list(map(mae, at, [*batches, DATA])), rtol=1e-5)
    assert_allclose(run.history.aux["loss"], run.history.loss)
    assert run.history.aux["of/rows"].tolist() == [8, 8, 6, 8, 8, 6, 22]
    assert_allclose(run.history.metrics["mae"], [mae(at[n], HELD_OUT) for n in (3, 6)], rtol=1e-5)
    expected = {"aux/loss": run.validation_loss, "mae": float(mae(at[6], HELD_OUT)), "of/rows": 9}
    assert run.metrics == pytest.approx(expected, rel=1e-5)
    assert run.test_metrics["mae"] == pytest.approx(float(mae(at[6], TEST)), rel=1e-5)
    assert run.to_dataframe()["training_mae"].tolist() == run.history.aux["mae"].tolist()

    jd.fit(with_aux, PARAMS, DATA, epochs=1, engine=engine, **call).save(tmp_path / "half")
    again = jd.fit(
        with_aux, PARAMS, DATA, epochs=2, engine=engine, resume=tmp_path / "half", **call
    )
    assert_allclose(again.history.aux["mae"], run.history.aux["mae"])


def test_a_step_has_one_forward_pass():
    calls = []

    def counted(params, batch):
        jax.debug.callback(lambda: calls.append(len(batch[1])))
        return with_aux(params, batch)

    jd.fit(counted, PARAMS, DATA, learning_rate=0.1, has_aux=True, epochs=5, **IN_ORDER)
    assert calls.count(6) == 5


def test_select_can_name_an_aux():
    def f(w):
        return q(w), {"closeness": -jnp.abs(w - 0.5)}

    call = {"has_aux": True, "optimizer": "sgd", "steps": 1, "mode": "max"}
    result = jd.sweep(f, 1.0, learning_rates=[0.1, 0.5, 1], select="closeness", **call)
    assert result.best.learning_rate == 0.5
    assert_allclose(
        result.history.aux["closeness"][:, 0], [[-0.5, -0.4], [-0.5, 0], [-0.5, -0.5]], 1e-6
    )
    assert jd.tune(f, 1.0, select="closeness", **call).best.params == pytest.approx(0.5, abs=0.07)
    with pytest.raises(ValueError, match=r"select is 'closenes'.*closeness"):
        jd.sweep(f, 1.0, learning_rates=[0.1], select="closenes", **call)


def test_aux_state_and_step_together_and_under_jit():
    def f(w, state, step, training):
        return q(w), state + w, {"step": step, "sum": state} | ({"own": 2.0} if training else {})

    def fit():
        return descend(f, steps=3, state=0.0, has_aux=True)

    for run in fit(), jax.jit(fit)():
        assert run.state == 1.75 and run.metrics == {"step": 3, "sum": 1.75}
        assert run.history.aux["step"].tolist() == [0, 1, 2, 3]
        assert_allclose(run.history.aux["own"], [2, 2, 2, np.nan])
    assert fit().to_dataframe()["step"].tolist() == [0, 1, 2, 3]


def test_aux_with_linen_statistics():
    nn = library("flax.linen")
    model = nn.BatchNorm(momentum=0.0)
    variables, x = model.init(jax.random.key(0), np.ones((2, 1)), False), np.array([[1.0], [3.0]])

    def loss(variables, x):
        out, updates = model.apply(variables, x, False, mutable=["batch_stats"])
        return out.mean(), updates, {"top": out.max()}

    run = jd.fit(loss, variables, x, steps=1, has_aux=True)
    assert run.params["batch_stats"]["mean"] == 2 and "top" in run.metrics
    with pytest.raises(TypeError, match=r"\(value, updates, aux\)"):
        jd.fit(lambda v, x: loss(v, x)[:2], variables, x, steps=1, has_aux=True)


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (q, {"has_aux": True}, "has_aux is True but loss returned one value"),
        (lambda w: (w, {}), {}, "pass has_aux=True"),
        (lambda w, state: (w, {}), {"has_aux": True, "state": 0}, r"\(value, new_state, aux\)"),
        (lambda w: (w, {"a": w}), {"has_aux": True, "metrics": {"a": q}}, "both metrics and"),
        (lambda w, step=3: w, {}, "step=3.*functools.partial"),
    ],
)
def test_what_is_unclear_is_refused(f, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        descend(f, steps=1, **options)


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_an_annealed_weight(engine):
    def annealed(w, step):
        return q(w - jnp.minimum(1, step / 10))

    w, call = 0.0, {"engine": engine, "metrics": {"at": lambda w, step: step}, "eval_every": 4}
    for step in range(8):
        w -= 0.5 * (w - step / 10)
    run = descend(annealed, 0.0, steps=8, resume=descend(annealed, 0.0, steps=4, **call), **call)
    assert (run.params, run.loss) == pytest.approx((w, q(w - 0.8)))
    assert run.status == "finished" and run.history.metrics["at"].tolist() == [4, 8]


def ramped(w, step):
    return q(w - 1) * (1 + step), {"error": q(w - 1)}


@pytest.mark.parametrize("stop", [{"restore_best": True}, {"patience": 2}, {"tol": 1e-3}])
def test_comparing_an_annealed_loss_across_steps_is_refused(stop):
    with pytest.raises(ValueError, match=r"means something else at each step.*if training"):
        descend(ramped, steps=4, has_aux=True, **stop)


def test_each_way_out_of_that_refusal_works():
    def in_training(w, step, training):
        return q(w - 1) * (1 + step * training), {"step": step}

    call = {"steps": 3, "has_aux": True, "restore_best": True, "eval_every": 1}
    for loss, more in (ramped, {"select": "error", "mode": "min"}), (ramped, {"select": "loss"}):
        assert descend(loss, 0.0, **call, **more).params == 1
    assert descend(in_training, 0.0, **call, tol=1e-3).params == 1


def test_tol_waits_for_a_penalty_that_comes_in_late():
    def late(w, step, training):
        return q(w - 1) + (step > 50 if training else 1) * q(w)

    run = descend(late, 0.0, steps=99, tol=1e-4)
    assert run.status == "converged" and run.params == pytest.approx(0.5, abs=1e-4)


def test_batch_sizes_with_different_budgets_refuse_an_annealed_loss():
    with pytest.raises(ValueError, match="the ranking would compare it across steps"):
        jd.compare(
            lambda w, x, step: q(w - x.mean()) * step,
            0.0,
            np.ones(4),
            optimizer="sgd",
            batch_sizes=[2, 4],
            epochs=3,
        )


def test_aux_takes_no_column_of_a_table():
    def f(w, beta):
        return q(w) * beta, {"steps": 9, "beta": beta / 2}

    result = jd.sweep(f, 1.0, learning_rates=[0.1], steps=3, grid={"beta": [1.0]}, has_aux=True)
    columns = ["steps", "steps_metric", "beta", "beta_metric"]
    assert result.to_dataframe()[columns].to_numpy().tolist() == [[3, 9, 1, 0.5]]


def test_a_step_of_the_callers_own_stays_theirs():
    def shifted(w, step=0.25):
        return q(w - step)

    def asking(w, step):
        return q(w - step)

    assert descend(shifted, rate=1, steps=3).params == 0.25
    assert descend(functools.partial(asking, step=7), rate=1, steps=3).params == 7
    assert descend(asking, rate=1, steps=3, settings={"step": 5.0}).params == 5
    assert descend(lambda w, step=0: asking(w, step), rate=1, steps=3).params == 2


def test_make_step_gives_both():
    init, step = jd.make_step(lambda w, step: (q(w - step), {"w": w}), jd.sgd(1), has_aux=True)
    w, carry = 5.0, init(5.0)
    for _ in range(3):
        w, carry, (value, aux) = jax.jit(step)(w, carry)
    assert (w, value, aux) == (2, 0.5, {"w": 1})
