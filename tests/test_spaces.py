"""`tune` and `compare` with a `space`, and what the verdict says of each setting."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.stats import loguniform, randint, uniform

import jaxdescent as jd
from jaxdescent.runtime import wave
from tests.common import distance, line_loss, q, regression

PARAMS, DATA = regression(rows=40)
SPACE = {
    "a": loguniform(1e-3, 1e3),
    "b": uniform(0, 1),
    "idle": uniform(0, 1),
    "flip": [False, True],
}


def landing(rate, a, b, idle, flip):
    """One step from 0 up a unit slope ends at 1 plus the squared distances from the best values."""
    miss = jnp.log10(rate / 0.02) ** 2 + jnp.log10(a / 5) ** 2 / 4 + 4 * (b - 0.3) ** 2
    return optax.scale(-jnp.exp(-miss - 0.5 * flip) + 1e-9 * idle)


def tuned_landing(space=SPACE, **options):
    return jd.tune(lambda w: 2 - w, 0.0, optimizer=landing, steps=1, space=space, **options)


@pytest.fixture(scope="module")
def tuned():
    return tuned_landing()


def test_tune_finds_a_known_best_in_five_dimensions(tuned):
    best = tuned.best
    assert tuned.shape == (96, 1) and best.loss < 1.02 and best.settings["flip"] is False
    assert best.learning_rate == pytest.approx(0.02, rel=0.3)
    assert all(1e-3 <= a <= 1e3 for a in tuned.trials["a"])
    again = jd.minimize(
        lambda w: 2 - w,
        0.0,
        optimizer=landing,
        steps=1,
        learning_rate=best.learning_rate,
        settings=best.settings,
    )
    assert again.loss == pytest.approx(best.loss) and f"a={best.settings['a']}," in str(tuned)


def test_the_verdict_tells_which_settings_matter(tuned):
    assert tuned.verdict.matters == {"a": True, "b": True, "idle": False, "flip": True}
    assert f"the best trial at True has loss {tuned.best_by('flip')[True].loss:.4g}" in str(tuned)
    assert "edge" not in tuned.verdict.flags


def test_a_range_that_stops_short_is_an_edge_and_a_rate_keeps_to_its_bounds():
    short = tuned_landing(
        SPACE | {"b": uniform(0.5, 0.5), "learning_rate": loguniform(1e-3, 1)}, max_rates=64
    )
    assert "the best b is at the edge of its axis: try values below 0.5" in short.verdict.advice
    assert (
        len(short) == 64 and 1e-3 <= short.learning_rates.min() <= short.learning_rates.max() <= 1
    )


@pytest.mark.parametrize("entry", [loguniform(1e-3, 0.1), [0.001, 0.01, 0.1]])
def test_the_rate_alone_can_be_bounded(entry):
    result = jd.tune(q, 1.0, optimizer="sgd", steps=3, space={"learning_rate": entry})
    assert result.learning_rates.min() >= 1e-3 and result.best.learning_rate == pytest.approx(
        0.1, rel=0.02
    )


def test_what_cannot_be_traced_is_tried_at_a_few_values():
    space = {"size": randint(1, 100), "steps": [1, 2]}
    result = jd.tune(
        lambda w: q(w).sum(),
        lambda key, size: jnp.ones(size),
        optimizer="sgd",
        space=space,
        max_rates=16,
        seeds=9,
        engine="xla",
    )
    assert (
        set(result.trials["size"]) <= {1, 25, 50, 75, 99}
        and type(result.best.settings["size"]) is int
    )


def test_a_list_of_spaces_gives_each_trial_one_of_them():
    space = [{"momentum": uniform(0.1, 0.2)}, {"momentum": [0.9], "nesterov": [True]}]
    trials = jd.tune(q, 1.0, optimizer="momentum", steps=9, space=space, max_rates=24).trials
    pairs = set(zip(trials["nesterov"], (m == 0.9 for m in trials["momentum"]), strict=True))
    assert pairs == {(False, False), (True, True)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {"b1": 0.9}}, r"space\['b1'\] is 0.9"),
        ({"space": {"b1": (0.5, 0.9)}}, "a range or two values"),
        ({"space": {"b1": loguniform}}, "call it"),
        ({"space": {"b1": loguniform(0, 1)}}, "not finite"),
        ({"space": {"b3": [1, 2]}}, "neither the loss nor the optimizer"),
        ({"space": {"learning_rate": [0, 1]}}, "above 0"),
        ({"space": {"schedule": [None, "cosine", "cosin"]}}, "schedule is 'cosin'"),
        ({"space": {"b1": [0.5]}, "grid": {"b2": [0.5]}}, "both grid and space"),
        ({"space": "b1"}, "space is 'b1'"),
    ],
)
@pytest.mark.parametrize("call", [jd.tune, jd.compare])
def test_a_bad_space_is_refused_before_training(call, arguments, message, monkeypatch):
    monkeypatch.setattr(wave.Waves, "_advance", None)
    with pytest.raises((ValueError, TypeError), match=message):
        call(q, 1.0, steps=1, optimizer="adam", **arguments)


def test_an_interrupted_search_goes_on_from_its_checkpoint_or_its_result(tmp_path, monkeypatch):
    call = functools.partial(
        jd.tune,
        line_loss,
        PARAMS,
        DATA,
        batch_size=8,
        epochs=13,
        cv=2,
        max_rates=24,
        space={"b1": uniform(0, 0.9)},
        engine="xla",
    )
    finish, finished, stop_at = wave.Waves.finish, [], [None]

    def counting(waves):
        if len(finished) == stop_at[0]:
            raise KeyboardInterrupt
        finished.append(finish(waves))

    monkeypatch.setattr(wave.Waves, "finish", counting)
    whole, waves = call(), len(finished)
    finished.clear()
    stop_at[0] = 2
    with pytest.raises(jd.Interrupted) as stop:
        call(checkpoint=tmp_path)
    assert "interrupted" in stop.value.partial.status and "trial" in str(stop.value.partial)
    stop_at[0] = None
    for earlier in ({"checkpoint": tmp_path}, {"resume": stop.value.partial}):
        finished.clear()
        pd.testing.assert_frame_equal(
            call(**earlier).to_dataframe(), whole.to_dataframe(), rtol=1e-4
        )
        assert len(finished) == waves - 2
    with pytest.raises(ValueError, match=r"made by jd\.tune"):
        jd.sweep(line_loss, PARAMS, DATA, learning_rates=[0.1], epochs=1, resume=whole)


def test_hopeless_rates_stop_early_and_the_pick_is_that_of_full_runs():
    def valley(x):
        return (x[0] ** 2 + 30 * x[1] ** 2) / 2

    cheap, full = (
        jd.tune(valley, [1, 1], optimizer="sgd", steps=64, prune=p) for p in (None, False)
    )
    for result in (cheap, full):  # to the finest gap of a search
        assert abs(np.log10(result.best.learning_rate / (2 / 31))) < 0.07
    assert cheap.steps.sum() < 13 * 64 < full.steps.sum() and "pruned" not in full.status


def test_a_rate_that_was_stopped_can_still_win():
    def late(step):  # the rates that lead early end up blown apart
        return jnp.where(step < 32, 0.01, 1.0)

    assert 0.3 < jd.tune(q, 1.0, optimizer="sgd", steps=64, schedule=late).best.learning_rate < 1.7


def test_tune_looks_past_a_plateau_that_high_rates_reach_sooner():
    x = np.array([1, 2, 3, 5, 7, 10.0])

    def misfit(b):  # a high rate saturates the exponential, and fits only the mean
        return jnp.sum((b[0] * (1 - jnp.exp(-b[1] * x)) - 214 * (1 - np.exp(-0.55 * x))) ** 2)

    dense = jd.sweep(misfit, [1, 1], steps=1000, learning_rates=np.geomspace(0.01, 100, 33))
    assert jd.tune(misfit, [1, 1], steps=1000).best.loss < dense.best.loss + dense.loss[28, 0] / 10


def test_the_verdict_on_a_grid_of_known_truth():
    def f(w, width, shift):
        return q(w) * width + 0 * shift + 1e-9 * shift

    def start(key, width):
        return 1.0

    result = jd.sweep(
        f,
        start,
        optimizer="sgd",
        steps=1,
        select="loss",
        learning_rates=2.0 ** np.arange(-8, 2),
        grid={"width": [2, 8, 32], "shift": [1.0, 2.0]},
    )
    assert "falls with width, roughly as its power -1.0: 0.5 at 2, 0.125 at 8, 0.0312 at 32" in str(
        result
    )
    assert "shown at width=" in str(result)


def test_the_verdict_claims_nothing_that_pruning_or_noise_hides():
    call = {"optimizer": "momentum", "learning_rates": np.geomspace(1e-3, 1, 4), "steps": 16}
    pruned = jd.sweep(q, 1.0, grid={"momentum": [0.1, 0.9]}, prune=True, **call)
    assert pruned.verdict.matters == {"momentum": None} and "every momentum" not in str(pruned)

    def noisy(w, key, training, depth):
        return q(w) + (1 - training) * (
            1 + depth / 100 + jax.random.uniform(jax.random.fold_in(key, depth))
        )

    unsure = jd.sweep(noisy, 2.0, grid={"depth": [2, 3]}, seeds=3, select="loss", **call)
    assert unsure.verdict.matters == {"depth": None} and "try values" not in str(unsure)


def test_a_value_at_which_all_rates_tie_has_no_best_rate():
    call = {"schedule": lambda step, on: 1.0 * (step >= on), "grid": {"on": [0.0, 2.0, 9.0]}}
    result = jd.sweep(q, 1.0, optimizer="sgd", learning_rates=[0.01, 0.1, 1], steps=4, **call)
    assert "1 is as good as any other rate" in str(result)


def test_a_value_that_starts_at_its_minimum_does_not_speak_for_the_others():
    result = jd.sweep(
        lambda w, c: q(w - c), 0.0, steps=9, learning_rates=[0.01, 0.1], grid={"c": [0.0, 1.0]}
    )
    assert "At c=0, no rate beat" in str(result) and "rates above" not in str(result)


def test_none_is_named_and_a_bad_value_is_too():
    call = {"loss": line_loss, "params": PARAMS, "data": DATA, "learning_rates": [0.1], "steps": 2}
    result = jd.sweep(**call, grid={"batch_size": [8, None]}, engine="xla")
    assert " at None" in str(result) and "\n0.1,8,0," in result.to_csv()
    with pytest.raises(TypeError, match=r"with b1='O\.9'"):
        jd.sweep(**call, grid={"b1": [0.8, "O.9"]})


@pytest.fixture(scope="module")
def comparison():
    optimizers = {
        "=a_b|c & $d$": "sgd",
        "adam": "adam",
        "fixed": functools.partial(jd.adam, b1=0.5),
        "plain": "adagrad",
    }
    space = {"momentum": uniform(0, 0.9), "b1": uniform(0, 0.9)}
    metrics = {"slope": lambda p, _: p["w"][0]}
    call = {
        "batch_size": 8,
        "epochs": 2,
        "validation": DATA,
        "test": DATA,
        "metrics": metrics,
        "engine": "xla",
    }
    return call, jd.compare(
        line_loss,
        PARAMS,
        DATA,
        optimizers=optimizers,
        space=space,
        max_rates=10,
        seeds=1,
        fresh_seeds=2,
        **call,
    )


def test_each_variant_tunes_what_it_names_and_its_row_can_be_run_again(comparison):
    call, table = comparison
    assert {s.variant[-4:]: list(s.settings) for s in table.standings} == {
        " $d$": ["momentum"],
        "adam": ["b1"],
        "ixed": [],
        "lain": [],
    }
    row = pd.read_csv(io.StringIO(table.to_csv())).set_index("variant").loc["adam"]
    again = jd.sweep(
        line_loss,
        PARAMS,
        DATA,
        learning_rates=[row.learning_rate],
        grid={"b1": [row.b1]},
        seeds=[1, 2],
        **call,
    )
    assert [row.score, row.test_slope] == pytest.approx(
        [again.validation_loss.mean(), again.metrics["slope"].mean()], rel=1e-4
    )
    assert f" {row.b1} " in str(table) and row.decades > 0


def test_exports_keep_names_as_text(comparison, tmp_path):
    table = comparison[1]
    assert r"=a\_b\|c \& \$d\$" in table.to_markdown() and "'=a_b|c" in table.to_csv()
    assert table.to_latex(tmp_path / "t.tex") == (tmp_path / "t.tex").read_text()
    assert r"=a\_b$|$c \& \$d\$" in table.to_latex() and table.to_latex().isascii()
    table.save(tmp_path / "file")
    assert jd.load(tmp_path / "file").to_markdown() == table.to_markdown()


def test_a_setting_that_one_variant_cannot_use_is_left_to_the_others():
    options = {"steps": 9, "max_rates": 8, "space": {"nesterov": [False, True]}}
    table = jd.compare(q, 1.0, optimizers=["sgd", "momentum"], **options)
    assert [list(sweep.trials) for sweep in table.sweeps.values()] == [[], ["nesterov"]]
    with pytest.raises(ValueError, match="no traced program reads it"):
        jd.compare(q, 1.0, optimizers=["sgd"], **options)


def test_the_batches_of_a_run_that_never_moved_are_no_rise():
    rows = np.repeat([0.0, 3.0], 4)
    result = jd.tune(distance, 0.0, rows, optimizer="sgd", batch_size=4, shuffle=False, epochs=16)
    assert result.status[0] == "pruned" and "raised the loss" not in str(result)
