"""The fused engine through the public calls."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.compiler import vector_math
from tests.common import cpu_only, line_loss, regression

pytestmark = cpu_only
RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((53, 5), np.float32), RNG.integers(3, size=53)
PARAMS = [RNG.standard_normal(shape, np.float32) / 2 for shape in ((5, 7), (7,), (7, 3))]
RATES = np.geomspace(1e-3, 0.1, 11)


def logits(params, x):
    return jax.nn.gelu(x @ params[0] + params[1]) @ params[2]


def loss(params, batch):
    return jd.losses.softmax_cross_entropy(logits(params, batch[0]), batch[1])


def accuracy(params, batch):
    return jd.losses.accuracy(logits(params, batch[0]), batch[1])


def clipped(rate):
    return optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(optax.cosine_decay_schedule(1.0, 20)),
        optax.scale(rate),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8, "schedule": "warmup_cosine", "record_params": True},
        {"batch_size": 1, "optimizer": "momentum", "tol": 0.25},
        {"optimizer": clipped, "validation": DATA, "metrics": {"accuracy": accuracy}},
        {"batch_size": 16, "optimizer": optax.lamb, "patience": 1, "eval_every": 3, "seeds": 2},
    ],
)
def test_a_sweep_agrees_with_xla(options):
    rates = RATES / (10 if options.get("batch_size") == 1 else 1)
    fused, xla = (
        jd.sweep(loss, PARAMS, DATA, learning_rates=rates, epochs=4, engine=e, **options)
        for e in ("fused", "xla")
    )
    assert (fused.engine, xla.engine) == ("fused", "xla")
    chex.assert_trees_all_close(fused.parts[0].outcome, xla.parts[0].outcome, rtol=1e-3, atol=1e-5)


def test_auto_says_what_it_chose_and_why():
    small = jd.sweep(loss, PARAMS, DATA, learning_rates=RATES, epochs=1)
    assert small.engine == small.best.engine == "fused" and "small" in small.engine_reason
    large = jd.sweep(
        lambda w: jnp.sum(w**2), np.ones(4 * 10**6, "f"), learning_rates=RATES[:2], steps=1
    )
    assert large.engine == "xla" and "too large" in large.engine_reason


def test_an_unsupported_operation_goes_to_xla_or_is_named():
    call = {
        "loss": lambda w: jnp.sort(w)[0] ** 2,
        "params": np.arange(1.0, 400),
        "learning_rates": RATES,
        "steps": 2,
    }
    result = jd.sweep(**call)
    assert result.engine == "xla" and "sort" in result.engine_reason
    with pytest.raises(ValueError, match=r"engine is 'fused'.*sort"):
        jd.sweep(**call, engine="fused")


def test_a_kernel_that_is_slightly_wrong_is_never_used(monkeypatch):
    right = vector_math.EXPANSIONS["cosine"]
    monkeypatch.setitem(
        vector_math.EXPANSIONS, "cosine", lambda x: right(x) * 1.01
    )  # only in the gradient
    result = jd.sweep(
        lambda w: jnp.sin(w * 1.234).sum(),
        np.zeros(3),
        optimizer="sgd",
        learning_rates=RATES,
        steps=1,
    )
    assert result.engine == "xla" and "disagreed" in result.engine_reason
    np.testing.assert_allclose(result[0, 0].params, -1.234e-3, rtol=1e-5)


def test_a_wild_label_is_reported_and_touches_nothing():
    labels = np.where(np.arange(53) == 20, 2**31 - 1, DATA[1])
    result = jd.sweep(
        loss,
        PARAMS,
        (DATA[0], labels),
        learning_rates=RATES,
        batch_size=8,
        epochs=1,
        engine="fused",
    )
    assert (result.status == "diverged").all() and "labels out of range" in result.verdict.advice


def test_one_long_run_is_fused():
    params, data = regression(rows=1000)
    run = jd.fit(
        line_loss, params, data, optimizer="sgd", learning_rate=1e-3, batch_size=1, epochs=200
    )
    assert run.engine == "fused"
    np.testing.assert_allclose(run.params["w"], [1, 2, 3], atol=0.02)


def test_rounding_in_a_long_validation_does_not_fail_a_sound_kernel():
    (params, data), held_out = regression(rows=64), regression(rows=10_000, seed=1)[1]
    options = {"learning_rates": RATES, "batch_size": 8, "epochs": 2, "patience": 3}
    assert jd.sweep(line_loss, params, data, validation=held_out, **options).engine == "fused"


def test_draws_that_jax_expands_into_loops():
    def noisy(w, key):
        return ((w - jax.random.gamma(key, 2.0, (3,)) - jax.random.poisson(key, 3.0)) ** 2).sum()

    fused, xla = (
        jd.sweep(noisy, np.zeros(3), learning_rates=RATES, steps=5, engine=e)
        for e in ("fused", "xla")
    )
    np.testing.assert_allclose(fused.loss, xla.loss, rtol=1e-4)
