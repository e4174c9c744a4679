"""A setting reaches whoever names it, and each run is the `fit` with those values."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.trace import axes
from tests.common import distance, q, regression

DATA = regression()[1]


def start(key, width=2, scale=1.0):
    return {"w": scale * jax.random.normal(key, (3, width)), "v": jnp.ones(width) / width}


def loss(params, batch):
    return jnp.mean((batch[0] @ params["w"] @ params["v"] - batch[1]) ** 2)


@pytest.fixture(scope="module")
def shaped():
    grid = {"width": [1, 3], "batch_size": [11, None], "epochs": [2, 5]}
    options = {"seeds": 2, "validation": DATA, "optimizer": "sgd", "engine": "xla"}
    return jd.sweep(loss, start, DATA, learning_rates=[0.05, 0.001], grid=grid, **options)


def test_each_run_is_the_fit_with_its_width_batch_size_and_budget(shaped):
    for index in [(0, 0, 0, 0, 0), (1, 1, 0, 1, 1), (0, 1, 1, 0, 1)]:
        run = shaped[index]
        width, arguments = run.settings["width"], dict(list(run.settings.items())[1:])
        arguments |= {"optimizer": "sgd", "learning_rate": run.learning_rate, "seed": run.seed}
        alone = jd.fit(
            loss, functools.partial(start, width=width), DATA, validation=DATA, **arguments
        )
        chex.assert_trees_all_close(
            (run.params, run.history), (alone.params, alone.history), rtol=1e-4
        )
        assert run.made_by == alone.made_by


def test_best_by_gives_each_value_its_own_best_other_settings(shaped):
    means = shaped.validation_loss.mean(axis=-1)
    for place, (width, run) in enumerate(shaped.best_by("width").items()):
        rate, size, epochs = np.unravel_index(means[:, place].argmin(), (2, 2, 2))
        assert run.settings == {
            "width": width,
            "batch_size": [11, None][size],
            "epochs": [2, 5][epochs],
        }
        assert run.learning_rate == shaped.learning_rates[rate]
    with pytest.raises(ValueError, match="no setting 'depth'"):
        shaped.best_by("depth")


def test_a_sweeps_history_is_that_of_each_run_filled_out(shaped):
    for index in itertools.product(*map(range, shaped.shape)):
        own, history = shaped[index].history, shaped.history
        for name in ("step", "loss", "evaluation_step", "validation_loss"):
            row, expected = getattr(history, name)[index], getattr(own, name)
            np.testing.assert_array_equal(row[: len(expected)], expected)
            filling = expected[-1] if "step" in name else np.nan
            np.testing.assert_array_equal(row[len(expected) :], filling)


def test_a_sweeps_history_holds_the_recorded_params():
    result = jd.sweep(
        q, 1.0, optimizer="sgd", learning_rates=[0.5], grid={"steps": [1, 2]}, record_params=True
    )
    np.testing.assert_array_equal(
        result.history.params[0, :, 0], [[1, 0.5, np.nan], [1, 0.5, 0.25]]
    )


def test_runs_of_several_shapes_are_saved_and_resumed(shaped, tmp_path):
    shaped.save(tmp_path / "file")
    loaded = jd.load(tmp_path / "file", like=start)
    assert str(loaded) == str(shaped)
    chex.assert_trees_all_equal(loaded[0, 1, 0, 1, 1].params, shaped[0, 1, 0, 1, 1].params)
    grid = {"width": [3], "batch_size": [11], "epochs": [5, 6]}
    options = {"seeds": 2, "validation": DATA, "optimizer": "sgd", "engine": "xla"}
    more = jd.sweep(loss, start, DATA, learning_rates=[0.05], grid=grid, resume=loaded, **options)
    np.testing.assert_array_equal(more.loss[0, 0, 0, 0], shaped.loss[0, 1, 0, 1])


def ramp(step, warmup):
    return jnp.minimum(1, (step + 1) / warmup)


def by_python(step, warmup):
    return min(1, (step + 1) / warmup)


def by_optax(step, warmup):
    return optax.linear_schedule(1 / warmup, 1, warmup - 1)(step)


@pytest.mark.parametrize(("schedule", "jobs"), [(ramp, 1), (by_python, 5), (by_optax, 5)])
def test_a_schedule_gets_its_setting_and_shares_a_pass_where_it_can(schedule, jobs):
    warmups, rate = [1.0, 2.0, 3.0, 5.0, 9.0], 0.3
    result = jd.sweep(
        q,
        1.0,
        optimizer="sgd",
        learning_rates=[rate],
        steps=6,
        schedule=schedule,
        grid={"warmup": warmups},
    )
    expected = [np.prod([1 - rate * by_python(step, n) for step in range(6)]) for n in warmups]
    np.testing.assert_allclose(result.loss.ravel(), q(np.array(expected)), rtol=1e-5)
    assert len(result.parts) == jobs


def test_the_schedule_itself_can_be_a_setting():
    trials = {"learning_rate": [0.5] * 3, "schedule": [None, "linear", ramp], "warmup": [4.0] * 3}
    result = jd.sweep(q, 1.0, optimizer="sgd", trials=trials, steps=2)
    assert [result[n].params for n in range(3)] == [0.25, 0.5 * 0.75, 0.875 * 0.75]


def test_fit_takes_them_too():
    run = jd.fit(loss, start, DATA, settings={"width": 4, "batch_size": 2, "epochs": 2})
    assert run.params["v"].shape == (4,) and run.steps == 22


def test_a_name_goes_only_to_the_loss_if_the_argument_is_given():
    result = jd.sweep(
        lambda w, steps: q(w - steps),
        0.0,
        optimizer="sgd",
        learning_rates=[1],
        steps=1,
        grid={"steps": [3, 4]},
    )
    assert result.steps.ravel().tolist() == [1, 1] and result[0, 1, 0].params == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"batch_size": [2, 0]}, "epochs": 1}, "batch_size is 0"),
        ({"grid": {"batch_size": [2]}, "batch_size": 3, "epochs": 1}, "given as an argument too"),
        ({"grid": {"epochs": [2]}, "steps": 1}, "given as an argument too"),
        ({"grid": {"epochs": [2], "steps": [1]}}, "exactly one"),
        ({"grid": {"schedule": [None, "cosin"]}, "steps": 1}, "schedule is 'cosin'"),
        (
            {"grid": {"size": [1, 2]}, "steps": 1, "params": lambda key, size: 0.0},
            "no traced program",
        ),
        (
            {"grid": {"lag": [1.0, 2.0]}, "steps": 1, "schedule": lambda step, lag: 1},
            "no traced program",
        ),
    ],
)
def test_a_bad_setting_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.sweep(
            **{"loss": distance, "params": 0.0, "data": np.ones(4)} | arguments, learning_rates=[1]
        )


def test_code_that_cannot_test_a_type_is_not_traced_at_every_value(monkeypatch):
    def blind(w, c):
        return q(w - c)

    def catching(w, c):
        try:
            return q(w - (0 if c == 0.5 else c))
        except jax.errors.TracerBoolConversionError:
            return q(w - c)

    comparisons, alike = [], axes.compute_alike
    monkeypatch.setattr(axes, "compute_alike", lambda *a: comparisons.append(1) or alike(*a))
    call = {"optimizer": "sgd", "learning_rates": [1], "steps": 1}
    jd.sweep(blind, 9.0, grid={"c": np.linspace(0, 1, 101)}, **call)
    assert len(comparisons) == 4
    assert jd.sweep(catching, 9.0, grid={"c": [0.0, 0.5, 1.0]}, **call)[0, 1, 0].params == 0
