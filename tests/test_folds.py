"""`cv` and `test`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import model_selection

import jaxdescent as jd
from jaxdescent.runtime import choice, wave
from tests.common import cpu_only, distance, line_loss, regression

PARAMS, DATA = regression()
TEST = regression(rows=9, seed=1)[1]
FOLDS = list(model_selection.KFold(4, shuffle=True, random_state=0).split(DATA[0]))
METRICS = {"worst": lambda p, batch: jnp.abs(batch[0] @ p["w"] + p["b"] - batch[1]).max()}


def rows(numbers):
    return jax.tree.map(lambda x: x[numbers], DATA)


def results(run):
    return run.params, run.loss, run.validation_loss, run.metrics, run.test_loss, run.history


@pytest.mark.parametrize(
    ("engine", "way", "options"),
    [
        ("xla", 0, {"batch_size": 5}),
        ("xla", 1, {"batch_size": 5}),
        ("xla", -1, {"batch_size": 5, "patience": 1}),
        ("xla", -1, {"tol": 0.5}),
        pytest.param("fused", -1, {"batch_size": 8}, marks=cpu_only),
    ],
)
def test_each_run_is_the_fit_on_its_fold_however_tiles_are_shared(
    engine, way, options, monkeypatch
):
    tilings = choice._tilings
    call = {"epochs": 3, "metrics": METRICS, "test": TEST, "optimizer": "momentum"} | options
    with monkeypatch.context() as patch:
        patch.setattr(choice, "_tilings", lambda *args: [tilings(*args)[way]])
        result = jd.sweep(
            line_loss,
            PARAMS,
            DATA,
            learning_rates=[0.02, 0.1],
            cv=4,
            seeds=[3, 7],
            engine=engine,
            **call,
        )
    assert result.shape == (2, 8) and len(result.parts) == 2  # of 16 and of 17 rows
    for place in (0, 3, 5, 6):
        run, (training, held_out) = result[1, place], FOLDS[place % 4]
        assert (run.seed, run.fold) == ([3, 7][place // 4], place % 4)
        alone = jd.fit(
            line_loss,
            PARAMS,
            rows(training),
            validation=rows(held_out),
            learning_rate=0.1,
            seed=run.seed,
            engine="xla",
            **call,
        )
        chex.assert_trees_all_close(results(run), results(alone), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("memory", [10**5, 10**6])
def test_folds_of_data_that_is_streamed_or_taken_in_blocks(memory):
    data = np.random.default_rng(0).normal(size=(30_000, 1)).astype(np.float32)
    call = {"optimizer": "sgd", "learning_rates": [0.5], "steps": 1, "shuffle": False}
    result = jd.sweep(distance, 0.0, data, cv=6, memory=memory, engine="xla", **call)
    expected = jd.sweep(distance, 0.0, data, cv=6, engine="xla", **call)
    np.testing.assert_allclose(result.validation_loss, expected.validation_loss, rtol=1e-4)
    assert len(set(result.validation_loss.ravel())) == 6


def at_the_mean(data, **options):
    call = {"optimizer": "sgd", "learning_rates": [1], "steps": 1} | options
    return jd.sweep(lambda w, x: ((w - jax.tree.leaves(x)[0]) ** 2).mean() / 2, 0.0, data, **call)


def test_splitters_and_lists_of_folds():
    x, y = np.arange(12.0), np.arange(12) // 6
    for splitter in (model_selection.StratifiedKFold(3), model_selection.TimeSeriesSplit(2)):
        means = [x[training].mean() for training, _ in splitter.split(x, y)]
        for cv in (splitter, splitter.split(x, y)):
            result = at_the_mean((x, y), cv=cv)
            assert [result[0, n].params for n in range(len(means))] == pytest.approx(means)
    assert at_the_mean(x, cv=[(x < 3, x >= 3)])[0, 0].params == 1


def test_folds_are_averaged_and_never_ranked():
    x = np.array([1.0, 1, 1, 9])  # the last fold wants a high rate, and the others a low one
    result = at_the_mean(x, cv=4, shuffle=False, learning_rates=[0.27, 0.55, 1])
    assert (
        result.validation_loss.min(axis=1).argmin()
        == 0
        != result.validation_loss.mean(axis=1).argmin()
    )
    assert result.best.learning_rate == 0.55 and result.best.fold == 0
    assert result.to_dataframe().fold.tolist() == [0, 1, 2, 3] * 3 and "4 folds" in str(result)


@pytest.mark.parametrize("options", [{"prune": 1}, {"keep": "best"}])
def test_folds_of_two_sizes_share_one_choice(options):
    x = np.array([1.0, 1, 1, 1, 9])
    result = at_the_mean(
        x, cv=3, shuffle=False, steps=2, learning_rates=[0.05, 0.2, 0.5, 1], **options
    )
    assert (result.status == result.status[:, :1]).all()
    assert all(result[result.best_index[0], fold].params is not None for fold in range(3))


def test_folds_resume_with_more_seeds_and_steps_but_not_with_other_folds(tmp_path):
    call = {"loss": line_loss, "params": PARAMS, "data": DATA, "batch_size": 5, "cv": 2}
    call |= {"learning_rates": [0.1], "keep": "state", "engine": "xla"}
    jd.sweep(**call, epochs=1, checkpoint=tmp_path)
    longer = jd.sweep(**call, epochs=2, seeds=2, checkpoint=tmp_path)
    np.testing.assert_allclose(longer.loss, jd.sweep(**call, epochs=2, seeds=2).loss, rtol=1e-5)
    with pytest.raises(ValueError, match="different data"):
        jd.sweep(**call | {"cv": model_selection.KFold(2)}, epochs=2, resume=longer)


def test_test_rows_are_scored_on_every_run_and_choose_nothing(tmp_path):
    call = {"learning_rates": [0.01, 0.3, 1e9], "steps": 9, "metrics": METRICS, "optimizer": "sgd"}
    misleading = DATA[0], -DATA[1]
    result = jd.sweep(line_loss, PARAMS, DATA, test=misleading, **call)
    assert result.best.learning_rate == 0.3 and result.test_loss.argmin() == 0
    assert result.best.test_loss == pytest.approx(line_loss(result.best.params, misleading))
    worst = METRICS["worst"](result.best.params, misleading)
    assert (
        result.to_dataframe().test_worst[1]
        == result.best.test_metrics["worst"]
        == pytest.approx(worst)
    )
    assert result[2].test_loss == np.inf and "chose nothing" in str(result)
    result.best.save(tmp_path / "run")
    assert jd.load(tmp_path / "run").test_metrics == result.best.test_metrics


def test_test_rows_under_jit():
    run = jax.jit(lambda: jd.fit(distance, 3.0, np.full(2, 3.0), test=np.ones(5), steps=1))()
    assert run.test_loss == distance(3.0, np.ones(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cv": 1}, "cv is 1"),
        ({"cv": True}, "cv is True"),
        ({"cv": 23}, "22 rows"),
        ({"cv": "five"}, "count of folds"),
        ({"cv": []}, "no folds"),
        ({"cv": [([0, 1], [1])]}, "trains on row 1 and holds it out"),
        ({"cv": [([0, 22], [1])]}, "row 22"),
        ({"cv": [([0], [])]}, "held-out rows of fold 0"),
        ({"cv": [[0, 1, 2]]}, "not a pair"),
        ({"cv": model_selection.GroupKFold(2)}, r"cv=list\(splitter"),
        ({"cv": 2, "validation": DATA}, "both cv and validation"),
        ({"test": TEST, "select": "test_loss"}, "select is 'test_loss'"),
        ({"test": (TEST[0][:, :2], TEST[1])}, "test cannot be scored"),
    ],
)
def test_bad_folds_and_test_rows_are_refused_before_training(arguments, message, monkeypatch):
    monkeypatch.setattr(wave.Waves, "_advance", None)
    with pytest.raises((ValueError, TypeError), match=message):
        jd.sweep(line_loss, PARAMS, DATA, learning_rates=[0.1], steps=1, **arguments)
