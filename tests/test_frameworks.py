"""Flax and Equinox models go in as they are, and come back as the same type."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from tests.common import library, output_of, regression, start_python

_, (X, y) = regression(rows=24)
X = X + 5  # so that statistics which stand still are plainly wrong


def error(outputs, batch):
    return jd.losses.half_mean_squared_error(outputs, batch[1])


def test_importing_needs_no_framework_and_changes_no_setting():
    code = """if True:
        import sys, jax
        before = dict(jax.config.values)
        import jaxdescent as jd
        jd.minimize(lambda w: w**2, 1.0, steps=1)
        assert all(jax.config.values[name] == value for name, value in before.items())
        print({"flax", "equinox", "matplotlib", "pandas", "sklearn"} & set(sys.modules))
    """
    assert output_of(start_python(code)).strip() == "set()"


def nnx_model(nnx):
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(3, 4, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.3, rngs=rngs),
    )
    return nnx.Sequential(*layers, nnx.Linear(4, 1, rngs=rngs))


def nnx_loss(model, batch):
    return error(model(batch[0]), batch)


def nnx_arrays(nnx, model):
    leaves = jax.tree.leaves(nnx.state(model))
    return [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in leaves
    ]


@pytest.mark.parametrize("engine", ["xla", "auto"])
def test_nnx_matches_its_own_training_loop(engine):
    nnx = library("flax.nnx")
    model = nnx_model(nnx)
    options = {
        "optimizer": "sgd",
        "batch_size": 12,
        "epochs": 2,
        "shuffle": False,
        "engine": engine,
    }
    result = jd.sweep(nnx_loss, model, (X, y), learning_rates=np.linspace(0.1, 0.01, 8), **options)
    chex.assert_trees_all_equal(nnx_arrays(nnx, model), nnx_arrays(nnx, nnx_model(nnx)))

    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    step = nnx.jit(
        lambda model, optimizer, batch: optimizer.update(model, nnx.grad(nnx_loss)(model, batch))
    )
    for rows in [slice(12), slice(12, None)] * 2:
        step(model, optimizer, (X[rows], y[rows]))
    run = result[-1, 0]
    assert type(run.params) is nnx.Sequential and not run.params.layers[2].deterministic
    chex.assert_trees_all_close(
        nnx_arrays(nnx, run.params), nnx_arrays(nnx, model), rtol=1e-4, atol=1e-5
    )
    model.eval()
    assert run.loss == pytest.approx(float(nnx_loss(model, (X, y))), rel=1e-4)


def test_nnx_layers_freeze_by_name_and_load_with_like(tmp_path):
    nnx = library("flax.nnx")
    model = nnx_model(nnx)
    trainable = {"layers": {0: False, 1: True, 3: True}}
    run = jd.fit(nnx_loss, model, (X, y), learning_rate=0.1, epochs=2, trainable=trainable)
    moved = [
        (run.params.layers[i].kernel[...] != model.layers[i].kernel[...]).any() for i in (0, 3)
    ]
    assert moved == [False, True]
    run.save(tmp_path / "run")
    loaded = jd.load(tmp_path / "run", like=model).params
    chex.assert_trees_all_equal(nnx_arrays(nnx, loaded), nnx_arrays(nnx, run.params))


def test_linen_variables_carry_their_statistics():
    nn = library("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, training):
            return nn.Dense(1)(nn.BatchNorm(not training, momentum=0.5)(x))

    variables = Net().init(jax.random.key(0), X, False)

    def whole(variables, batch, training):
        outputs, updates = Net().apply(variables, batch[0], training, mutable=["batch_stats"])
        return error(outputs, batch), updates

    def split(params, batch, state, training):
        return whole({"params": params, **state}, batch, training)

    options = {"optimizer": jd.adamw(0.1, weight_decay=0.5), "epochs": 3}
    run = jd.fit(whole, variables, (X, y), **options)
    assert jax.tree.structure(run.params) == jax.tree.structure(variables)
    np.testing.assert_allclose(
        run.params["batch_stats"]["BatchNorm_0"]["mean"], 0.875 * X.mean(0), rtol=1e-5
    )
    other = jd.fit(
        split,
        variables["params"],
        (X, y),
        state={"batch_stats": variables["batch_stats"]},
        **options,
    )
    chex.assert_trees_all_close(run.params, {"params": other.params, **other.state})
    with pytest.raises(TypeError, match="stand still"):
        jd.fit(lambda v, b, training: whole(v, b, training)[0], variables, (X, y), **options)
    frozen = jd.fit(
        lambda v, b, training: (whole(v, b, False)[0], {}), variables, (X, y), **options
    )
    chex.assert_trees_all_equal(frozen.params["batch_stats"], variables["batch_stats"])


def test_equinox_keeps_its_settings_and_evaluates_in_inference_mode(tmp_path):
    eqx = library("equinox")
    linear = eqx.nn.Linear(3, 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Lambda(lambda x: x / 5), linear])

    def loss(model, batch, key):
        keys = jax.random.split(key, len(batch[0]))
        return error(jax.vmap(lambda x, key: model(x, key=key))(batch[0], keys), batch)

    result = jd.sweep(loss, model, (X, y), learning_rates=[0.1], epochs=5)
    trained = result.best.params
    assert type(trained) is type(model) and (trained[0].p, trained[0].inference) == (0.5, False)
    assert result.best.loss == pytest.approx(
        float(error(jax.vmap(trained[2])(X / 5), (X, y))), rel=1e-5
    )
    assert (trained[2].weight != linear.weight).all()

    result.save(tmp_path / "sweep")
    assert eqx.tree_equal(jd.load(tmp_path / "sweep", like=model).best.params, trained)
    with pytest.warns(UserWarning, match="Sequential.*like="):
        plain = jd.load(tmp_path / "sweep").best.params
    np.testing.assert_array_equal(plain["layers"][2]["weight"], trained[2].weight)
    with pytest.raises(ValueError, match="like does not match"):
        jd.load(tmp_path / "sweep", like=linear)


def test_equinox_state():
    eqx = library("equinox")
    layers = [
        eqx.nn.BatchNorm(3, "rows", momentum=0.0, mode="ema"),
        eqx.nn.Linear(3, 1, key=jax.random.key(0)),
    ]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)

    def loss(model, batch, state):
        outputs, state = jax.vmap(model, (0, None), (0, None), "rows")(batch[0], state)
        return error(outputs, batch), state

    run = jd.fit(loss, model, (X, y), state=state, epochs=2)
    assert any(np.allclose(leaf, X.mean(0), rtol=1e-5) for leaf in jax.tree.leaves(run.state))
