"""Asking for more does only the missing work, and gives what an unbroken call would."""

import pickle

import chex
import jax
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.runtime import wave
from tests.common import batches_of, cpu_only, line_loss, optax_path, q, regression

pytestmark = cpu_only
PARAMS, DATA = regression()


def noisy(params, batch, key, state):
    kept = jax.random.bernoulli(key, 0.9, batch[0].shape)
    return line_loss(params, (batch[0] * kept, batch[1])), state + 1


def start(key):
    return {"w": jax.random.normal(key, (3,)), "b": 0.0}


CALL = {"loss": noisy, "params": start, "data": DATA, "state": 0, "batch_size": 5}
CALL |= {"validation": DATA, "record_params": True, "engine": "xla"}


@pytest.fixture
def work(monkeypatch):
    """A list of the steps that live lanes take in each chunk."""
    counts, advance = [], wave.Waves._advance

    def counting(self, tile, ready):
        segments = ready.segments
        counts.append(int(tile.live.sum() * (segments.full + segments.tail).sum()))
        advance(self, tile, ready)

    monkeypatch.setattr(wave.Waves, "_advance", counting)
    return counts


def by_way_of(way, call, first, folder):
    """The arguments that go on from a call with the `first` ones."""
    result = call(**first, checkpoint=folder / "folder")
    result.save(folder / "file")
    return {
        "memory": {"resume": result},
        "pickle": {"resume": pickle.loads(pickle.dumps(result))},
        "loaded": {"resume": pickle.loads(pickle.dumps(jd.load(folder / "file")))},
        "file": {"resume": folder / "file"},
        "folder": {"resume": str(folder / "folder")},
        "checkpoint": {"checkpoint": folder / "folder"},
    }[way]


WAYS = ["memory", "pickle", "loaded", "file", "folder", "checkpoint"]


@pytest.mark.parametrize("way", WAYS)
def test_a_longer_fit_has_the_bits_and_history_of_an_unbroken_one(way, work, tmp_path):
    call = CALL | {"learning_rate": 0.05, "patience": 99}
    unbroken = jd.fit(**call, epochs=7)
    more = by_way_of(way, jd.fit, call | {"epochs": 3}, tmp_path)
    work.clear()
    longer = jd.fit(**call, epochs=7, **more)
    assert sum(work) == 4 * 5
    chex.assert_trees_all_equal(jax.tree.leaves(longer), jax.tree.leaves(unbroken))


@pytest.mark.parametrize(
    ("budgets", "engine"),
    [((7, 23), "fused"), ((3, 900, 2500), "fused"), ((7, 23), "xla"), ((1100, 1300, 9000), "xla")],
)
def test_any_budgets_add_up(budgets, engine):
    call, run = CALL | {"learning_rate": 0.01, "engine": engine}, None
    for steps in budgets:
        run = jd.fit(**call, steps=steps, resume=run)
    unbroken = jd.fit(**call, steps=budgets[-1], history_length=10**4)
    chex.assert_trees_all_equal(*((r.params, r.opt_state, r.loss) for r in (run, unbroken)))
    ours, every = run.history, unbroken.history
    means = [part.mean() for part in np.split(every.loss[:-1], ours.step[1:-1])]
    np.testing.assert_allclose(ours.loss[:-1], means, rtol=1e-5)
    np.testing.assert_array_equal(ours.params["w"], every.params["w"][ours.step])
    places = np.searchsorted(every.evaluation_step, ours.evaluation_step)
    np.testing.assert_array_equal(ours.validation_loss, every.validation_loss[places])
    assert len(ours.step) <= 1001


@pytest.mark.parametrize("way", WAYS)
def test_more_rates_settings_seeds_and_steps_at_once(way, work, tmp_path):
    call = CALL | {"optimizer": "momentum", "keep": "state"}
    first = {"learning_rates": [0.01, 1e30], "seeds": 2, "epochs": 2}
    first["grid"] = {"momentum": [0.5], "nesterov": [True]}
    wider = {"learning_rates": [0.03, 1e30, 0.01], "seeds": 3, "epochs": 3}
    wider["grid"] = {"momentum": [0.9, 0.5], "nesterov": [False, True]}
    expected, whole = jd.sweep(**call, **wider), sum(work)
    more = by_way_of(way, jd.sweep, call | first, tmp_path)
    work.clear()
    result = jd.sweep(**call, **wider, **more)
    assert sum(work) <= whole - 2 * 2 * 5 and (result.status == expected.status).all()
    for index in np.ndindex(result.shape):
        if result.status[index] != "diverged":
            ours, theirs = (
                jax.tree.leaves((r.params, r.history, r.opt_state))
                for r in (result[index], expected[index])
            )
            chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-6)


def test_more_seeds_need_no_state_and_old_runs_are_untouched(work):
    first = jd.sweep(**CALL, learning_rates=[0.01, 0.1], seeds=2, epochs=2)
    before = pickle.dumps(first)
    work.clear()
    wider = jd.sweep(**CALL, learning_rates=[0.1], seeds=3, epochs=2, resume=first)
    assert sum(work) == 10 and wider.loss[0, :2].tolist() == first.loss[1].tolist()
    assert pickle.dumps(first) == before and first.best.opt_state is None


def test_opt_state_is_the_optimizers_own():
    state = optax_path(line_loss, PARAMS, batches_of(DATA, None, 3), optax.adam(0.1))[1]
    for options in (
        {"optimizer": optax.adam(0.1)},
        {"optimizer": optax.adam, "learning_rate": 0.1},
    ):

        def fit(options=options):
            return jd.fit(line_loss, PARAMS, DATA, epochs=3, **options).opt_state

        chex.assert_trees_all_close(fit(), jax.jit(fit)(), state, rtol=1e-4)


def test_a_run_that_has_converged_stays_so(work):
    call = {"optimizer": "sgd", "learning_rate": 0.5, "tol": 1e-3}
    first = jd.minimize(q, 1.0, steps=20, **call)
    work.clear()
    again = jd.minimize(q, 1.0, steps=90, resume=first, **call)
    assert (again.status, again.steps, again.params, work) == ("converged", 10, first.params, [])


@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        ({}, {"data": (DATA[0], DATA[1] + 1)}, "different data"),
        ({}, {"loss": lambda p, b: 2 * line_loss(p, b)}, "different loss"),
        ({}, {"optimizer": "sgd"}, "different optimizer"),
        ({}, {"params": PARAMS | {"b": 1.0}}, "different params"),
        ({}, {"learning_rate": 0.2}, "different learning_rate"),
        ({}, {"seed": 1}, "different seed"),
        ({}, {"settings": {"b1": 0.5}}, "different grid, trials or settings"),
        ({}, {"steps": 3}, "budget of 7 steps"),
        ({"schedule": "cosine"}, {}, "named schedule is fitted to its budget"),
        ({"patience": 9}, {}, "between two evaluations"),
    ],
)
@pytest.mark.parametrize("way", ["memory", "checkpoint"])
def test_another_call_is_refused_by_name(first, change, message, way, work, tmp_path):
    call = {"loss": line_loss, "params": PARAMS, "data": DATA, "batch_size": 5} | first
    more = by_way_of(way, jd.fit, call | {"learning_rate": 0.1, "steps": 7}, tmp_path)
    saved, work[:] = (tmp_path / "folder" / "job.safetensors").read_bytes(), []
    with pytest.raises(ValueError, match=message):
        jd.fit(**call | {"learning_rate": 0.1, "steps": 20} | change, **more)
    assert not work and (tmp_path / "folder" / "job.safetensors").read_bytes() == saved


def test_what_cannot_be_resumed_says_why():
    call = {"loss": q, "params": 1.0, "learning_rates": [0.1, 0.2], "steps": 8}
    first = jd.sweep(**call)
    with pytest.raises(ValueError, match="keep='state'"):
        jd.sweep(**call | {"steps": 9}, resume=first)
    with pytest.raises(ValueError, match="prune or keep='best'"):
        jd.sweep(**call, prune=1, seeds=2, resume=jd.sweep(**call, prune=1))
    with pytest.raises(ValueError, match="one run of a sweep"):
        jd.minimize(q, 1.0, steps=9, resume=first.best)
    with pytest.raises(TypeError, match="resume is a float"):
        jd.sweep(**call, resume=1.0)


def test_a_folder_that_kept_state_goes_on_keeping_it(tmp_path):
    call = {
        "loss": q,
        "params": 1.0,
        "optimizer": "sgd",
        "learning_rates": [0.5],
        "checkpoint": tmp_path,
    }
    jd.sweep(**call, steps=1, keep="state")
    assert [jd.sweep(**call, steps=n).best.params for n in (2, 3)] == [0.25, 0.125]
