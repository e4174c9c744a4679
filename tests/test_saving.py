import collections
import errno

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.runtime import archive
from tests.common import ROOT, descend, distance, q, sweep_q

Pair = collections.namedtuple("Pair", "left right")
ODD = {
    "w": jnp.ones(2, jnp.bfloat16),
    "z": 1j,
    "fixed": {
        "key": jax.random.key(3),
        "none": None,
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "more": (Pair(True, "text"), [], jnp.tanh, {1: np.inf, 2: np.int8(3)}),
    },
}
OPTIONS = {
    "steps": 3,
    "record_params": True,
    "state": jax.random.key(1),
    "trainable": {"w": True, "z": True, "fixed": False},
}


def odd_loss(params, state):
    return q(params["w"]).sum() + abs(params["z"]) ** 2, jax.random.split(state)[0]


def described(tree):
    def describe(leaf):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return "key", jax.random.key_data(leaf).tolist()
        return (
            (type(leaf), leaf.dtype, leaf.shape, leaf.tobytes()) if hasattr(leaf, "dtype") else leaf
        )

    return [
        (path, describe(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree, lambda x: x is None)
    ]


def test_a_run_comes_back_whole(tmp_path):
    run = jd.minimize(
        odd_loss, ODD, learning_rate=0.1, metrics={"m": lambda p: p["w"][0]}, **OPTIONS
    )
    run.save(tmp_path / "new folder" / "run")
    loaded = jd.load(tmp_path / "new folder" / "run")
    assert described(loaded) == described(run) and repr(loaded) == repr(run)
    assert (
        loaded.params["fixed"]["more"] == ODD["fixed"]["more"]
        and loaded.engine_reason == run.engine_reason
    )


def test_a_sweep_comes_back_whole_and_saves_again(tmp_path):
    grid = {"nesterov": [False, True]}
    result = jd.sweep(
        odd_loss,
        ODD,
        optimizer="momentum",
        learning_rates=[0.1, 1e30],
        grid=grid,
        seeds=2,
        **OPTIONS,
    )
    result.save(tmp_path / "sweep")
    jd.load(tmp_path / "sweep").save(tmp_path / "sweep")
    loaded = jd.load(tmp_path / "sweep")
    assert str(loaded) == str(result) and loaded.verdict == result.verdict
    for index in np.ndindex(result.shape):
        assert described(loaded[index]) == described(result[index])
    assert [path.name for path in tmp_path.iterdir()] == ["sweep"]


def test_float64_is_not_narrowed_by_loading(tmp_path):
    with jax.enable_x64(True):
        sweep_q([0.1], steps=1).save(tmp_path / "sweep")
    assert jd.load(tmp_path / "sweep").best.params == np.float64(0.9)


def test_any_damage_is_an_error(tmp_path):
    path = tmp_path / "run"
    descend(steps=2).save(path)
    whole = path.read_bytes()
    flipped = [
        whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))
    ]
    for damaged in [*flipped, whole[:-1], whole[: len(whole) // 2], b"", whole + b"0"]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            jd.load(path)


def test_saving_never_destroys_what_is_not_ours(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in (tmp_path / "notes", tmp_path):
        with pytest.raises(FileExistsError, match="not a jaxdescent file"):
            descend(steps=1).save(path)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_full_disk_keeps_the_last_file(tmp_path, monkeypatch):
    def fill_up(_, path, __):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    descend(steps=1).save(tmp_path / "run")
    monkeypatch.setattr(archive, "save_file", fill_up)
    with pytest.raises(OSError, match=r"No space left.*intact"):
        descend(steps=2).save(tmp_path / "run")
    assert jd.load(tmp_path / "run").steps == 1 and len(list(tmp_path.iterdir())) == 1


def test_a_later_format_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", 99)
        descend(steps=1).save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        jd.load(tmp_path / "run")


def test_files_of_format_version_1_open():
    """These files are never made again: every release must open them as they are."""
    run, sweep, table = (
        jd.load(ROOT / "tests" / "format-1" / f"{n}.safetensors")
        for n in ("run", "sweep", "comparison")
    )
    assert (run.params, run.state, run.status, run.steps, run.loss) == (
        {"w": 0.25, "none": None},
        2,
        "finished",
        2,
        0.03125,
    )
    chex.assert_trees_all_equal(run.history.params["w"], np.array([1, 0.5, 0.25], np.float32))
    assert sweep.status[:, 0, 0].tolist() == ["finished", "diverged"] and sweep.grid == {
        "momentum": [0.0, 0.5]
    }
    assert sweep[0, 0, 1].params == 1.5 and sweep.validation_loss[0, 0, 1] == distance(
        1.5, np.array([2.0])
    )
    assert sweep.best.settings == {"momentum": 0.5} and sweep.verdict.predicted_limit == 2
    assert table.ranks == {"sgd": 1, "adam": 2} and len(table.sweeps["adam"]) == 16


def test_like_must_have_the_saved_shapes(tmp_path):
    start, options = {"w": np.ones(2)}, {"steps": 1, "record_params": True}
    for result in (
        jd.minimize(lambda p: q(p["w"]).sum(), start, **options),
        jd.sweep(lambda p: q(p["w"]).sum(), start, learning_rates=[0.1], **options),
    ):
        result.save(tmp_path / "file")
        assert str(jd.load(tmp_path / "file", like=start)) == str(result)
        with pytest.raises(ValueError, match=r"'w' has shape \(3,\), but the file's has \(2,\)"):
            jd.load(tmp_path / "file", like={"w": np.ones(3)})


@pytest.mark.parametrize("rows", [10, 100_000])
def test_a_result_owns_its_values(rows):
    X, frozen, scale = np.full((rows, 1), 2, "f"), np.ones(1, "f"), np.ones(1, "f")

    def loss(p, X):
        return q(X * p["w"] * p["frozen"] * scale).mean()

    options = {"trainable": {"w": True, "frozen": False}, "steps": 1, "record_params": True}
    result = jd.sweep(loss, {"w": 1.0, "frozen": frozen}, X, learning_rates=[0.1], **options)
    X[:] = frozen[:] = scale[:] = 9
    assert result.best.params["frozen"] == 1
    assert result.verdict.predicted_limit == pytest.approx(0.5, rel=1e-4)
    assert result.best.surface(np.ones((1, 1))) == pytest.approx(2, rel=1e-4)


def test_a_confirmed_search_comes_back_whole(tmp_path):
    tuned = jd.tune(distance, 9.0, np.arange(9.0), batch_size=2, epochs=2, max_rates=8)
    tuned.save(tmp_path / "file")
    assert "more seeds" in str(tuned) == str(jd.load(tmp_path / "file"))
