import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxdescent as jd
from tests.common import batches_of, optax_path, regression

PARAMS, (X, Y) = regression()
DATA = X, Y, np.arange(22) % 12 < 4  # in batches of 4, most are empty, and so is the short one


def errors(params, batch):
    return (batch[0] @ params["w"] - batch[1]) ** 2


def masked(params, batch):
    return jnp.mean(errors(params, batch), where=batch[2])


@pytest.mark.parametrize("engine", ["xla", "fused"])
@pytest.mark.parametrize("from_loader", [False, True])
def test_a_batch_with_no_counted_row_ends_no_run(engine, from_loader):
    epoch = batches_of(DATA, 4, 1)
    data = {"data": lambda: epoch} if from_loader else {"data": DATA, "batch_size": 4}
    call = {"optimizer": "sgd", "learning_rate": 0.1, "epochs": 3, "shuffle": False}
    run = jd.fit(masked, PARAMS, engine=engine, **data, **call)
    path = optax_path(masked, PARAMS, epoch * 3, optax.sgd(0.1))[0]
    losses = [masked({"w": w}, batch) for w, batch in zip(path["w"], epoch * 3, strict=False)]
    assert run.status == "finished" and np.isnan(losses).sum() == 12
    assert_allclose(run.params["w"], path["w"][-1], rtol=1e-4)
    assert_allclose(run.history.loss[:-1], np.nan_to_num(losses), rtol=1e-4)


def test_any_other_nan_still_ends_it():
    def loss(params, batch):
        return masked(params, batch) + jnp.where(batch[1][0] == Y[12], jnp.nan, 0)

    assert jd.fit(loss, PARAMS, DATA, batch_size=4, shuffle=False, epochs=1).status == "diverged"


def test_a_batch_that_spoils_the_gradient_is_named():
    def loss(params, batch):
        return (errors(params, batch) * batch[2]).sum() / batch[2].sum()

    task, call = (
        (loss, PARAMS, (X, Y, 1.0 * DATA[2])),
        {"batch_size": 4, "shuffle": False, "epochs": 2},
    )
    for result in jd.fit(*task, **call), jd.sweep(*task, learning_rates=[0.01, 0.1], **call):
        assert "The batch of step 2 has a gradient that is not finite" in str(result)
