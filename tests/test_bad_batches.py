import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from tests.common import batches_of, regression

PARAMS, (X, Y) = regression()


def errors(params, batch):
    return (batch[0] @ params["w"] - batch[1]) ** 2


def masked(params, batch):
    return jnp.mean(errors(params, batch), where=batch[2] > 0)


def weighted(params, batch):
    return jnp.average(errors(params, batch), weights=batch[2])


def without_batch(number):
    return X, Y, 1.0 * (np.arange(22) // 4 != number - 1)


@pytest.mark.parametrize("from_loader", [False, True])
@pytest.mark.parametrize(("loss", "step"), [(masked, 2), (weighted, 6)])  # the last is short
def test_a_batch_with_no_counted_row_is_named(loss, step, from_loader):
    data = without_batch(step)
    call = {"data": lambda: batches_of(data, 4, 1)} if from_loader else {"data": data}
    call |= {"epochs": 2, "shuffle": False} | ({} if from_loader else {"batch_size": 4})
    for result in jd.fit(loss, PARAMS, **call), jd.tune(loss, PARAMS, **call):
        assert f"On the batch of step {step}, the loss or its gradient is not" in str(result)


def test_so_is_one_that_only_some_seeds_meet_and_the_fix_works():
    def guarded(params, batch):
        return (errors(params, batch) * batch[2]).sum() / jnp.maximum(batch[2].sum(), 1)

    call = {"learning_rates": [0.01, 0.1], "batch_size": 4, "steps": 5, "seeds": 8}
    data = X, Y, 1.0 * (np.arange(22) % 2)
    result = jd.sweep(masked, PARAMS, data, **call)
    assert set(result.status[0]) == {"diverged", "finished"}
    assert re.search(r"On the batch of step \d.*jnp.maximum\(count, 1\)", str(result))
    assert (jd.sweep(guarded, PARAMS, data, **call).status == "finished").all()


def test_a_first_batch_or_one_in_evaluation_shows_at_the_start():
    data = without_batch(1)
    for call in {"data": lambda: batches_of(data, 4, 1)}, {"data": data, "eval_batch_size": 4}:
        assert "no counted row" in str(jd.fit(masked, PARAMS, steps=3, **call))


def test_no_batch_is_blamed_for_a_rate_that_is_too_high():
    call = {"optimizer": "sgd", "learning_rate": 1e9, "batch_size": 4, "epochs": 9}
    assert "Try a smaller learning rate" in str(jd.fit(masked, PARAMS, without_batch(0), **call))
