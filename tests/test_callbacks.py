import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxdescent as jd
from tests.common import cpu_only, line_loss, q, regression

PARAMS, DATA = regression()
TASK, CALL = (line_loss, PARAMS, DATA), {"optimizer": "sgd", "batch_size": 8, "epochs": 6}


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_it_sees_each_epoch_and_changes_nothing(engine):
    seen, call = [], CALL | {"learning_rate": 0.05, "validation": DATA, "engine": engine}
    run = jd.fit(*TASK, callback=lambda so_far: seen.append(so_far) or len(seen), **call)
    assert [r.steps for r in seen] == [3, 6, 9, 12, 15, 18]
    assert [r.status for r in seen] == ["interrupted"] * 5 + ["finished"]
    assert_allclose(run.params["w"], jd.fit(*TASK, **call).params["w"], rtol=1e-6)
    assert_allclose([r.validation_loss for r in seen], run.history.validation_loss, rtol=1e-6)
    assert_allclose(
        [line_loss(r.params, DATA) for r in seen], run.history.validation_loss, rtol=1e-5
    )
    means = run.history.loss[:-1].reshape(6, 3).mean(axis=1)
    assert_allclose([r.loss for r in seen], [*means[:-1], run.loss], rtol=1e-6)
    assert_allclose(jd.fit(*TASK, resume=seen[1], **call).params["w"], run.params["w"], rtol=1e-6)


def test_it_sees_evaluations_that_the_history_drops():
    seen = []
    call = {"steps": 12, "eval_every": 2, "history_length": 2, "optimizer": "sgd"}
    jd.minimize(q, 1.0, learning_rate=0.5, callback=lambda r: seen.append(r.loss), **call)
    assert_allclose(seen, q(0.5 ** np.arange(2, 13, 2)))


def test_true_ends_a_sweep_with_true_scores():
    rates, seen = [1e-3, 0.1, 1e30], []

    def enough(sweep):
        seen.append(sweep)
        return sweep.steps.max() >= 6

    result = jd.sweep(*TASK, learning_rates=rates, callback=enough, **CALL)
    assert result.status[:, 0].tolist() == ["interrupted", "interrupted", "diverged"]
    assert_allclose(
        result.loss, jd.sweep(*TASK, learning_rates=rates, **CALL | {"epochs": 2}).loss, rtol=1e-5
    )
    assert [s.steps.max() for s in seen] == [3, 6] and seen[0].loss[2] == np.inf
    assert seen[0].best.learning_rate == result.best.learning_rate == 0.1
    assert "interrupted" in str(seen[0]) and "It was interrupted" in str(result)


def test_true_ends_a_search_and_a_comparison():
    call = {"steps": 8, "eval_every": 4, "callback": lambda sweep: True}
    assert jd.tune(q, 1.0, optimizer="sgd", prune=False, **call).steps.max() == 4
    table = jd.compare(q, 1.0, optimizers=["sgd", "adam"], **call)
    assert list(table.sweeps) == ["sgd"] and "It was interrupted" in str(table)


@cpu_only
def test_an_exception_keeps_the_work(tmp_path):
    def full_disk(sweep):
        if sweep.steps.max() == 9:
            raise OSError("no space left")

    call, seen = CALL | {"learning_rates": [0.01, 0.1]}, []
    with pytest.raises(OSError, match="no space left") as caught:
        jd.sweep(*TASK, callback=full_disk, checkpoint=tmp_path, **call)
    assert (caught.value.partial.steps == 9).all() and np.isfinite(caught.value.partial.loss).all()
    result = jd.sweep(
        *TASK, callback=lambda s: seen.append(s.steps.max()), checkpoint=tmp_path, **call
    )
    assert seen == [12, 15, 18]
    assert_array_equal(result.history.loss, jd.sweep(*TASK, **call).history.loss)


def test_many_booleans_are_no_answer():
    with pytest.raises(ValueError, match=r"callback returned booleans of shape \(2, 1\)"):
        jd.sweep(q, 1.0, learning_rates=[0.1, 0.2], steps=3, callback=lambda s: s.loss < 1)


def test_a_comparison_goes_on_without_its_callback(tmp_path):
    def compare(**more):
        call = {"optimizers": ["sgd"], "steps": 64, "max_rates": 8, "checkpoint": tmp_path}
        return jd.compare(lambda w: (w - 3) ** 2, 0.0, **call, **more).standings[0].score

    assert compare(callback=lambda _: False) == compare()
