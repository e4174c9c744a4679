"""Our update rules against optax, over whole trajectories."""

from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest

import jaxdescent as jd
from tests.common import batches_of, line_loss, optax_path, regression

RULES = {
    "sgd": (jd.sgd, optax.sgd),
    "momentum": (jd.momentum, partial(optax.sgd, momentum=0.9)),
    "nesterov": (
        partial(jd.momentum, nesterov=True),
        partial(optax.sgd, momentum=0.9, nesterov=True),
    ),
    "adagrad": (jd.adagrad, optax.adagrad),
    "rmsprop": (jd.rmsprop, optax.rmsprop),
    "adam": (jd.adam, optax.adam),
    "adamw": (jd.adamw, optax.adamw),
}
OPTIONS = [
    ("sgd", {"momentum": 0.5, "accumulator_dtype": "bfloat16"}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 1e-3}),
    ("rmsprop", {"centered": True, "momentum": 0.5, "nesterov": True, "initial_scale": 0.1}),
    ("rmsprop", {"eps_in_sqrt": False, "bias_correction": True, "decay": 0.8}),
    ("adam", {"nesterov": True, "eps_root": 1e-4, "b1": 0.7}),
    ("adamw", {"weight_decay": 0.3, "mask": {"w": True, "b": False}}),
]


def factor(step):
    return 1 - step / 128  # exact in float32, so that both sides see the same rate


@pytest.mark.parametrize(
    ("batch_size", "dtype"), [(None, np.float32), (1, np.float64), (4, np.float32), (4, np.float64)]
)
@pytest.mark.parametrize("name", RULES)
def test_trajectory_matches_optax(name, batch_size, dtype):
    ours, theirs = RULES[name]
    tolerance, epochs = 1e-5 if dtype == np.float32 else 1e-12, 30 if batch_size is None else 2
    with jax.enable_x64(dtype == np.float64):
        params, data = regression(dtype=dtype)
        options = {
            "batch_size": batch_size,
            "epochs": epochs,
            "shuffle": False,
            "record_params": True,
        }
        for size in (1.0, 1e-5):  # tiny gradients show where eps sits

            def loss(params, batch, size=np.array([size], dtype)):  # noqa: B008
                return size[0] * line_loss(params, batch)

            run = jd.fit(
                loss, params, data, optimizer=ours, learning_rate=2**-5, schedule=factor, **options
            )
            reference = theirs(lambda step: 2**-5 * factor(step))
            path, _ = optax_path(loss, params, batches_of(data, batch_size, epochs), reference)
            chex.assert_trees_all_close(
                run.history.params, path, rtol=tolerance, atol=tolerance / 10
            )
            assert run.params["w"].dtype == dtype


@pytest.mark.parametrize(("name", "options"), OPTIONS)
def test_options_match_optax_inside_a_chain(name, options):
    params, data = regression()
    rate = optax.linear_schedule(0.1, 0.01, 10)
    ours, theirs = (
        optax_path(
            line_loss,
            params,
            batches_of(data, 11, 6),
            optax.chain(optax.clip(2.0), rule(rate, **options)),
        )[0]
        for rule in (getattr(jd, name), getattr(optax, name))
    )
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "gradient", "step"), [("rmsprop", 1e-4, -0.095346), ("adagrad", 0.1, -0.030151)]
)
def test_first_step_by_hand(name, gradient, step):
    run = jd.minimize(lambda w: gradient * w, 0.0, optimizer=name, learning_rate=0.1, steps=1)
    assert run.params == pytest.approx(step, abs=1e-6)


def test_make_step_matches_optax_and_traces_once():
    params, data = regression()
    init, step = jd.make_step(line_loss, jd.adam, learning_rate=0.1)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(step, n=1))
    now, state = params, init(params)
    for batch in batches_of(data, 11, 3):
        before = line_loss(now, batch)
        now, state, value = step(now, state, batch)
        assert value == pytest.approx(float(before), rel=1e-5)
    path, _ = optax_path(line_loss, params, batches_of(data, 11, 3), optax.adam(0.1))
    chex.assert_trees_all_close(now, jax.tree.map(lambda x: x[-1], path), rtol=1e-5)


def test_make_step_keeps_small_updates_of_bfloat16():
    init, step = jd.make_step(lambda w: w.astype("float32"), jd.sgd(0.001))
    w = jax.numpy.ones((), "bfloat16")
    (w, _), _ = jax.lax.scan(lambda carry, _: (step(*carry)[:2], None), (w, init(w)), length=100)
    assert w.dtype == "bfloat16" and float(w) == pytest.approx(0.9, abs=0.005)


def test_make_step_gives_a_loss_the_key_training_and_state_of_fit():
    def loss(w, rows, key, training, state):
        noise = jax.random.normal(key) * training
        return ((w + noise - rows) ** 2).mean() * (1 + state), state + 0.5

    rows = np.arange(4.0)
    options = {"optimizer": jd.adam, "learning_rate": 0.1}
    run = jd.fit(loss, 0.0, rows, state=0.0, seed=3, steps=5, **options)
    init, step = jd.make_step(loss, **options)
    w, carry = 0.0, init(0.0, state=0.0, seed=3)
    for _ in range(5):
        w, carry, _ = jax.jit(step)(w, carry, rows)
    assert w == pytest.approx(float(run.params), rel=1e-5) and carry.state == run.state == 2.5


def test_make_step_leaves_alone_what_the_caller_passes():
    init, step = jd.make_step(lambda w, key, training: w * (key + training), jd.sgd(1.0))
    assert step(0.0, init(0.0), 2.0, training=False)[0] == -2


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_many_leaves_train_as_in_optax_and_keep_its_state(engine, tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(), (3,), (2, 2)] * 33 + [(2**14 + 1,)]
    params = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def loss(params, _=None):
        return sum((n + 1) * (leaf**2).sum() for n, leaf in enumerate(params))

    options = {"optimizer": optax.adamw, "learning_rate": 0.01, "engine": engine}
    jd.minimize(loss, params, steps=2, **options).save(tmp_path / "half")
    run = jd.minimize(loss, params, steps=4, resume=tmp_path / "half", **options)
    path, state = optax_path(loss, params, [None] * 4, optax.adamw(0.01))
    chex.assert_trees_all_close(run.params, [leaf[-1] for leaf in path], rtol=1e-4, atol=1e-6)
    chex.assert_trees_all_close(run.opt_state, state, rtol=1e-3, atol=1e-4)
    assert len(run.progress[0].paused.state) < 2.5 * len(shapes)
