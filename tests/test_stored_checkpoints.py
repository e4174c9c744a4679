"""Checkpoints that release 0.1.0 wrote. They are never made again: every release resumes them."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.runtime import format1, wave
from jaxdescent.runtime.ledger import Ledger
from tests.common import ROOT, cpu_only
from tests.stored_calls import CALLS, table

STORED = ROOT / "tests" / "format-1" / "checkpoints"
RESULTS = json.loads((STORED / "results.json").read_text())  # of the unbroken runs
pytestmark = cpu_only


@pytest.mark.parametrize("stage", ["half", "finished"])
@pytest.mark.parametrize("name", CALLS)
def test_a_checkpoint_of_format_version_1_resumes(name, stage, tmp_path):
    folder = shutil.copytree(STORED / f"{name}-{stage}", tmp_path / "folder")
    result, expected = CALLS[name](checkpoint=folder), RESULTS[name]
    run = result if isinstance(result, jd.Run) else result.best
    rates = getattr(result, "learning_rates", run.learning_rate)
    np.testing.assert_allclose(np.ravel(rates), expected["rates"])
    np.testing.assert_allclose(np.ravel(result.loss), expected["loss"], rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(np.ravel(run.params), expected["params"], rtol=1e-3, atol=1e-5)
    assert np.ravel(result.steps).tolist() == expected["steps"]


@pytest.mark.parametrize("name", CALLS)
def test_its_work_is_not_done_again_and_it_opens_again_once_resumed(name, tmp_path, monkeypatch):
    half, finished = (
        shutil.copytree(STORED / f"{name}-{s}", tmp_path / s) for s in ("half", "finished")
    )
    advance, begins = wave.Waves._advance, []

    def spying(waves, *args):
        if waves.ledger.config.checkpoint:  # and not the runs that check the call
            begins.append(waves.step)
        advance(waves, *args)

    monkeypatch.setattr(wave.Waves, "_advance", spying)
    resumed = CALLS[name](checkpoint=half)
    assert begins[0] > 0
    begins.clear()
    np.testing.assert_array_equal(CALLS[name](checkpoint=half).loss, resumed.loss)
    CALLS[name](checkpoint=finished)
    assert not begins


@pytest.mark.parametrize("name", ["large_data", "one_hot"])
def test_another_loss_is_still_refused(name, tmp_path, monkeypatch):
    folder, fit = shutil.copytree(STORED / f"{name}-half", tmp_path / "folder"), jd.fit
    monkeypatch.setattr(
        jd, "fit", lambda f, *args, **more: fit(lambda w, b: 2 * f(w, b), *args, **more)
    )
    with pytest.raises(ValueError, match=r"different.*loss"):
        CALLS[name](checkpoint=folder)


@pytest.mark.parametrize(
    "change", [{"optimizer": functools.partial(jd.adam, b1=0.5)}, {"schedule": "linear"}]
)
def test_other_steps_are_refused_whatever_the_version_of_jax(change, tmp_path, monkeypatch):
    folder, fit = shutil.copytree(STORED / "fit-half", tmp_path / "folder"), jd.fit
    monkeypatch.setattr(jd, "fit", lambda *args, **more: fit(*args, **more | change))
    with pytest.raises(ValueError, match=f"different.*{next(iter(change))}"):
        CALLS["fit"](checkpoint=folder)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_version_1_is_known_by_its_trace_of_a_loss_that_has_been_revised(batch_size, monkeypatch):
    def ledger_of(cross_entropy):
        data = table(50)[0], np.eye(2, dtype=np.float32)[np.arange(50) % 2]
        loss = jax.jit(lambda w, batch: cross_entropy(batch[0] @ w, batch[1]))
        jd.fit(loss, np.zeros((3, 2)), data, batch_size=batch_size, steps=1)
        return ledgers[-1]

    ledgers, progress = [], Ledger.progress
    monkeypatch.setattr(Ledger, "progress", lambda x: ledgers.append(x) or progress(x))
    then = ledger_of(lambda *args: optax.losses.softmax_cross_entropy(*args).mean())
    call = {"version_1": format1._identity(then.job, "", True), "settings": ""}
    call["jax"] = jax.__version__
    now = ledger_of(jd.losses.softmax_cross_entropy)
    assert format1._identity(now.job, "", True) != call["version_1"]
    assert format1.differences(now.job, now.config, call) == ([], [])
    other = ledger_of(lambda *args: 2 * jd.losses.softmax_cross_entropy(*args))
    assert format1.differences(other.job, other.config, call) == (["loss"], [])


def as_of_another_jax(run, *parts):
    call = run.progress[0].call
    call["jax"] = "0.1"
    call["identity"][1] |= dict.fromkeys(parts or call["identity"][1], "traced otherwise")
    return run


@pytest.mark.parametrize(
    "late",
    [
        lambda at: {"learning_rate": 0.01, "schedule": lambda s: 1 - 0.5 * (s > at)},
        lambda at: {"optimizer": optax.adam(optax.piecewise_constant_schedule(0.01, {at: 0.5}))},
    ],
)
def test_another_jax_sees_a_schedule_that_differs_only_later(late):
    def run(at, steps, **more):
        return jd.minimize(lambda w: (w - 3) ** 2, 0.0, steps=steps, **late(at), **more)

    first = as_of_another_jax(run(150, 200))
    assert run(150, 250, resume=first).params == run(150, 250).params
    with pytest.raises(ValueError, match=r"different.*under jax 0.1"):
        run(180, 250, resume=first)


def in_a_double_well(scale, steps, rates, **more):
    call = {"optimizer": "sgd", "schedule": lambda s: 1.0, "keep": "state", "steps": steps}
    return jd.sweep(
        lambda w: scale * (w**2 - 1) ** 2 / 2, 0.3, learning_rates=rates, **call, **more
    )


@pytest.mark.parametrize("rates", [[0.95], [0.1, 0.95]])
def test_a_chaotic_run_that_another_jax_rounds_in_another_way_needs_the_callers_word(rates):
    first = as_of_another_jax(in_a_double_well(1.0, 200, rates))
    with pytest.raises(ValueError, match="use that version or pass assume_same='code'"):
        in_a_double_well(1.0000002, 210, rates, resume=first)
    longer = in_a_double_well(1.0000002, 210, rates, resume=first, assume_same="code")
    assert longer.steps.min() == 210


def test_another_jax_sees_a_change_in_the_last_step_alone():
    def run(last, **more):
        call = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 5}
        return jd.minimize(jnp.square, 1.0, schedule=lambda s: 1 + last * (s == 4), **call, **more)

    with pytest.raises(ValueError, match=r"different.*schedule"):
        run(2.0, resume=as_of_another_jax(run(0.0)))


def test_another_jax_sees_that_a_run_no_longer_diverges():
    def sweep(bound, **more):
        def loss(w):
            return w**2 + jnp.where(w > bound, jnp.nan, 0)

        return jd.sweep(loss, -1.0, optimizer="sgd", learning_rates=[0.1, 0.9], steps=9, **more)

    first = as_of_another_jax(sweep(0.5))
    assert sweep(0.5, resume=first).status.ravel().tolist() == ["finished", "diverged"]
    with pytest.raises(ValueError, match="different loss"):
        sweep(5.0, resume=first)


def test_no_word_of_the_callers_passes_what_can_be_seen_to_differ():
    first, both = in_a_double_well(1.0, 20, [0.1]), ["code", "data"]
    with pytest.raises(ValueError, match="different loss"):
        in_a_double_well(2.0, 20, [0.1], resume=first, assume_same=both)


def test_another_jax_sees_a_change_to_any_one_run():
    def sweep(odd_one, **more):
        call = {"optimizer": "sgd", "learning_rates": [0.1], "grid": {"k": np.arange(40.0)}}

        def loss(w, k):  # the same at the start and at rest
            return (w - 3) ** 2 + (k == odd_one) * (w * (3 - w)) ** 2 / 20

        return jd.sweep(loss, 0.0, steps=100, **call, **more)

    first = as_of_another_jax(sweep(-1))
    assert sweep(-1, resume=first).steps.min() == 100
    with pytest.raises(ValueError, match="different loss"):
        sweep(38, resume=first)


def test_another_jax_sees_a_schedule_that_differs_after_the_best_run_has_come_to_rest():
    def sweep(at, **more):
        call = {"optimizer": "sgd", "schedule": lambda s: 1 - 0.5 * (s > at), "steps": 200}
        return jd.sweep(lambda w: (w - 3) ** 2, 0.0, learning_rates=[0.005, 0.5], **call, **more)

    with pytest.raises(ValueError, match=r"different.*under jax 0.1"):
        sweep(180, resume=as_of_another_jax(sweep(150)))


def test_another_jax_goes_on_from_a_start_outside_the_constraint():
    def run(steps, **more):
        call = {"learning_rate": 0.1, "projection": optax.projections.projection_non_negative}
        return jd.minimize(lambda w: (w - 3) ** 2, -1.0, steps=steps, **call, **more)

    assert run(8, resume=as_of_another_jax(run(4))).params == run(8).params


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"projection": lambda w: w.clip(max=2)}),
        ({}, {"average": "polyak"}),
        ({"average": 0.9}, {}),
        ({"average": 0.9}, {"average": 0.999}),
    ],
)
def test_another_jax_sees_what_acts_late_or_beside_the_loss(before, after):
    def run(**more):
        return jd.minimize(lambda w: (w - 3) ** 2, 0.0, learning_rate=0.01, steps=400, **more)

    with pytest.raises(ValueError, match=r"different.*under jax 0.1"):
        run(resume=as_of_another_jax(run(**before)), **after)


@pytest.mark.parametrize("kind", ["aux", "metric"])
def test_another_jax_sees_another_figure_of_a_run_under_way(kind):
    def run(power, **more):
        def loss(w, rows):
            return ((w - rows) ** 2).mean(), {"size": w ** (power if kind == "aux" else 1)}

        metrics = {"m": lambda w, _: w ** (power if kind == "metric" else 1)}
        call = {"has_aux": True, "metrics": metrics, "validation": np.ones(2), "eval_every": 5}
        return jd.fit(loss, 0.0, np.ones(2), learning_rate=0.01, steps=20, **call, **more)

    first = as_of_another_jax(run(1, callback=lambda so_far: so_far.steps == 10))
    assert run(1, resume=first).steps == 20
    with pytest.raises(ValueError, match="differed when they were computed again"):
        run(2, resume=first)


@pytest.mark.parametrize(
    ("start", "more"), [([1.0, 1.0], {"trainable": [True, False]}), ([np.ones(2), 1.0], {})]
)
def test_another_jax_sees_a_model_of_other_shapes(start, more):
    def run(start, **more):
        return jd.minimize(lambda w: (w[0] ** 2).sum() + w[1] ** 2, start, steps=4, **more)

    with pytest.raises(ValueError, match="different params or state"):
        run(start, resume=as_of_another_jax(run([1.0, 1.0])), **more)


def test_another_jax_may_round_the_start_in_another_way():
    def run(start, steps, **more):
        return jd.minimize(lambda w: w**2, start, learning_rate=0.01, steps=steps, **more)

    first = as_of_another_jax(run(1.0, 4))
    assert run(1.0000002, 8, resume=first).params == run(1.0, 8).params
    with pytest.raises(ValueError, match="different params or state"):
        run(-1.0, 8, resume=first)


def test_a_result_of_another_jax_goes_on_if_it_begins_alike():
    def run(steps, power=2, **more):
        return jd.minimize(lambda w: abs(w) ** power, 1.0, learning_rate=0.1, steps=steps, **more)

    first = as_of_another_jax(run(4), "loss")
    assert run(8, resume=first).params == run(8).params
    with pytest.raises(ValueError, match=r"different loss\. .*under jax 0.1"):
        run(8, power=3, resume=first)
