"""Runs whose own code raises at run time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxdescent as jd
from tests.common import descend, library, q


def guarded(w, least=-np.inf, most=100):
    def check(w):
        if ((np.abs(w) > most) | (np.abs(w) < least)).any():
            raise OverflowError(f"w is out of range\n\nand more: {w}")
        return np.zeros_like(w)

    seen = jax.lax.stop_gradient(w)
    return q(w) + jax.pure_callback(check, seen, seen, vmap_method="expand_dims")


def test_the_others_finish(tmp_path, capfd, caplog):
    rates = np.array([0.1, 3, 0.5, 1e9, 1.5, 0.2])
    call = {"optimizer": "sgd", "learning_rates": rates, "steps": 20}
    result = jd.sweep(guarded, 1.0, checkpoint=tmp_path / "folder", **call)
    assert not capfd.readouterr().err and not caplog.records
    result.save(tmp_path / "sweep")
    again = jd.sweep(guarded, 1.0, checkpoint=tmp_path / "folder", **call)
    for each in result, jd.load(tmp_path / "sweep"), again:
        failed = each.status[:, 0] == "failed"
        assert failed.tolist() == [False, True, False, True, False, False]
        assert_allclose(
            each.loss[:, 0], np.where(failed, np.inf, q((1 - rates * ~failed) ** 20)), rtol=1e-4
        )
        assert each.error[1, 0] == each[3].error == "OverflowError: w is out of range"
        assert (each[1].steps, each[1].params, each[0].error) == (7, -128, None)
    assert "2 runs failed; at rate 3, with OverflowError" in str(result)
    assert result.verdict.regimes[1] == "failed" and result.verdict.diverges_from == 3
    assert result.to_dataframe()["error"].notna().sum() == 2


def test_failing_at_the_start_or_in_the_last_evaluation():
    for run in descend(guarded, 1000.0, steps=3), descend(guarded, rate=3, steps=7):
        assert run.status == "failed" and "OverflowError" in str(run)
    result = jd.sweep(guarded, 1000.0, learning_rates=[0.1, 1], steps=3)
    assert "raises even at the start" in str(result) and "OverflowError" in str(result)


def test_a_run_that_had_stopped_does_not_fail():
    run = descend(lambda w: guarded(w, least=1e-3), steps=30, tol=0.1)
    assert (run.status, run.steps, run.error) == ("converged", 4, None)


def test_what_the_test_rows_raise_chooses_nothing():
    def loss(w, rows):
        return q(w - 1) + 0 * guarded(w * rows[0])

    call = {"optimizer": "sgd", "steps": 1, "learning_rates": [0.01, 1], "test": np.full(1, 1e3)}
    result = jd.sweep(loss, 0.0, np.ones(1), **call)
    assert result.best.loss == 0 and np.isnan(result.test_loss[:, 0]).tolist() == [False, True]


def test_a_check_on_a_setting_fails_only_its_runs():
    eqx = library("equinox")

    def f(w, shift):
        return q(w - eqx.error_if(jnp.asarray(shift), shift < 0, "shift is negative"))

    result = jd.sweep(f, 0.0, learning_rates=[0.1], steps=2, grid={"shift": [-1.0, 1.0]})
    assert result.status.ravel().tolist() == ["failed", "finished"]


def test_an_ode_solver_that_throws():
    diffrax = library("diffrax")

    def misfit(k):
        term = diffrax.ODETerm(lambda t, y, k: -k * y)
        control = diffrax.PIDController(1e-4, 1e-6)
        solved = diffrax.diffeqsolve(
            term, diffrax.Bosh3(), 0, 1, 0.1, 1.0, k, stepsize_controller=control, max_steps=64
        )
        return (solved.ys[0] - jnp.exp(-2.0)) ** 2

    result = jd.tune(misfit, 1.0, steps=60)
    assert result.best.params == pytest.approx(2, abs=0.05)
    assert result[-1].status == "failed" and "maximum number of solver steps" in result[-1].error
