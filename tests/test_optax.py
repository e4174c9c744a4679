"""Every optax factory that takes a learning rate, against a plain optax loop."""

import inspect
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest

import jaxdescent as jd
from tests.common import batches_of, optax_path, q

FACTORIES = {
    name: factory
    for module in (optax, optax.contrib)
    for name, factory in vars(module).items()
    if (inspect.isfunction(factory) or isinstance(factory, partial))
    and not name.startswith(("_", "scale_by"))
    and {"learning_rate", "max_learning_rate"} & set(inspect.signature(factory).parameters)
}
FACTORIES["noisy_sgd"] = partial(optax.noisy_sgd, key=0)
FACTORIES["schedule_free"] = lambda rate: optax.contrib.schedule_free(optax.rmsprop(rate), rate)
REFUSED = {
    "dpsgd": (partial(optax.contrib.dpsgd, l2_norm_clip=1, noise_multiplier=1, key=0), "each row")
}

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.standard_normal((3, 2), np.float32), "b": np.ones(2, np.float32)}
DATA = RNG.standard_normal((12, 3), np.float32), RNG.standard_normal((12, 2), np.float32)


def loss(params, batch):
    return jd.losses.half_mean_squared_error(batch[0] @ params["w"] + params["b"], batch[1])


def test_the_table_has_found_the_factories():
    assert {"adam", "nadam", "lion", "lbfgs", "polyak_sgd", "muon", "sophia"} <= FACTORIES.keys()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(FACTORIES))
def test_factory(name):
    options = {"learning_rates": [0.01, 0.05], "batch_size": 6, "epochs": 3, "shuffle": False}
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name][1]):
            jd.sweep(loss, PARAMS, DATA, optimizer=REFUSED[name][0], **options)
        return
    result = jd.sweep(loss, PARAMS, DATA, optimizer=FACTORIES[name], **options)
    path, state = optax_path(loss, PARAMS, batches_of(DATA, 6, 3), FACTORIES[name](0.05))
    expected = jax.tree.map(lambda x: x[-1], path)
    if name.startswith("schedule_free"):
        expected = optax.contrib.schedule_free_eval_params(state, expected)
    chex.assert_trees_all_close(result[1, 0].params, expected, rtol=1e-4, atol=1e-5)
    assert result.loss[1, 0] == pytest.approx(float(loss(expected, DATA)), rel=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs,
        optax.lbfgs(),
        optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(10)),
        optax.scale(-0.1),
        optax.MultiSteps(optax.sgd(0.3), 2),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    ],
)
def test_built_optimizers_descend(optimizer):
    assert jd.minimize(q, 1.0, optimizer=optimizer, steps=10).loss < 0.1
