"""A program taken in blocks gives what plain JAX gives on all the rows, and in little memory."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdescent.core.blocks import Blocks, over_rows
from jaxdescent.core.cost import cost_of
from jaxdescent.core.traced import trace

ROWS = 2003
RNG = np.random.default_rng(0)
DATA = [RNG.standard_normal((ROWS, 12), np.float32), np.sort(RNG.integers(4, size=ROWS, dtype="i"))]
W = RNG.standard_normal((12, 4), np.float32) / 3
WEIGHTS = RNG.uniform(size=ROWS).astype(np.float32)
entropy = optax.losses.softmax_cross_entropy_with_integer_labels


def recurrent(w, x, y):
    def cell(h, step):
        h = jnp.tanh(h @ w[:4] + step @ w[4:7] + w[7])
        return h, h.sum(-1)

    h, sums = jax.lax.scan(cell, jnp.zeros((len(x), 4)), x.reshape(-1, 4, 3).swapaxes(0, 1))
    return entropy(h, y).mean() + jnp.mean(sums**2)


def counting(h, w):
    def cell(carry, _):
        return (jnp.sin(carry[0] + carry[1]), carry[1] + w[0]), carry[1].sum()

    (h, last), sums = jax.lax.scan(cell, (h, w[1]), length=3)
    return h * last + sums.max()


def convolutional(w, x, y):
    h = jax.lax.conv(x.reshape(-1, 1, 3, 4), w[:4].reshape(4, 1, 2, 2), (1, 1), "SAME")
    h = jax.lax.conv_general_dilated(
        h, w[4:8].reshape(4, 1, 2, 2), (1, 1), "SAME", feature_group_count=4
    )
    h = jax.lax.reduce_window(h, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 1, 2), "VALID")
    return entropy(jax.nn.relu(h).mean((2, 3)), y).mean()


def attention(w, x, y):
    tokens = w[(jnp.abs(x[:, :5]) * 3).astype(int) % 12]
    mixed = jax.nn.dot_product_attention(*[tokens[:, :, None]] * 3, is_causal=True)[:, :, 0]
    return entropy(jax.nn.standardize(mixed).reshape(-1, 4), jnp.repeat(y, 5)).mean()


def f1(w, x, y):
    hit, real = jax.nn.sigmoid(x @ w[:, 0]), y == 3
    return 2 * jnp.sum(hit * real) / (hit.sum() + real.sum())


def by_class(w, x, y):
    return jnp.mean(jax.ops.segment_sum(entropy(x @ w, y), y, 4) / jnp.bincount(y, length=4))


@jax.custom_vjp
def unit_gradient(x):
    return x


unit_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))

SPLIT = {
    "mean": lambda w, x, y: entropy(jax.nn.gelu(x @ w), y).mean(),
    "sum and penalty": lambda w, x, y: entropy(x @ w, y).sum() + 50 * jnp.sum(w**2),
    "class weights": lambda w, x, y: jnp.average(
        entropy(x @ w, y), weights=jnp.array([1, 2, 3, 99.0])[y]
    ),
    "closed-over weights": lambda w, x, y: WEIGHTS @ entropy(x @ w, y),
    "weights by place": lambda w, x, y: jnp.mean(entropy(x @ w, y) * jnp.arange(len(y))),
    "masked": lambda w, x, y: jnp.mean((x @ w) ** 2, where=(y == 0)[:, None]),
    "picked by arange": lambda w, x, y: -jax.nn.log_softmax(x @ w)[jnp.arange(len(y)), y].mean(),
    "one hot": lambda w, x, y: -jnp.mean(jax.nn.one_hot(y, 4) * jax.nn.log_softmax(x @ w)),
    "root": lambda w, x, y: jnp.linalg.norm(x @ w),
    "extremes": lambda w, x, y: (x @ w).max() - (x @ w).min(0).sum() + y.max() + (y > 2).any(),
    "product": lambda w, x, y: (
        jnp.prod(jax.lax.stop_gradient(1 + x @ w / 999)) * w.sum() + (y < 9).all()
    ),
    "variance": lambda w, x, y: jnp.var(x @ w + 5, axis=0).sum(),
    "batch norm": lambda w, x, y: entropy(jax.nn.standardize(x @ w, axis=0), y).mean(),
    "log-sum-exp": lambda w, x, y: jax.nn.logsumexp(x @ w),
    "covariance": lambda w, x, y: jnp.linalg.slogdet(jnp.cov(x @ w, rowvar=False))[1],
    "f1": f1,
    "by class": by_class,
    "recurrent": recurrent,
    "convolutional": convolutional,
    "attention": attention,
    "rematerialized": lambda w, x, y: jax.checkpoint(lambda w: jnp.tanh(x @ w).mean())(w),
    "coupled gradient": lambda w, x, y: jnp.mean(unit_gradient(x @ w) ** 2),
    "columns": lambda w, x, y: jnp.mean(
        jnp.stack([*jnp.split(x[:, ::-1], 3, 1), x[:, np.array([3, 1, 1, 0])]], 1)
        .at[:, 0]
        .set(w[0])
        * jnp.pad(jnp.sort(jnp.cumsum(x @ w, 1))[:, 1:], ((0, 0), (1, 0)))[:, None]
    ),
}
COUPLED = {
    "counting scan": lambda w, x, y: counting(x @ w, w).mean(),
    "mapped": lambda w, x, y: jax.lax.map(lambda row: jnp.sin(row @ w).sum(), x).mean(),
    "median": lambda w, x, y: jnp.median(x @ w),
    "differences": lambda w, x, y: jnp.mean(jnp.diff(x @ w, axis=0) ** 2),
    "running sum": lambda w, x, y: jnp.cumsum(x @ w, 0).std(),
    "contrastive": lambda w, x, y: entropy((x @ w) @ (x @ w).T, jnp.arange(len(x))).mean(),
    "shuffled": lambda w, x, y: jnp.mean((x @ w)[jnp.argsort(x[:, 0])] * y[:, None]),
    "another row's": lambda w, x, y: (
        (x @ w)[jnp.arange(len(y))[::-1], y].std() + (x @ w)[y, y].sum()
    ),
    "rows last": lambda w, x, y: jnp.mean((x @ w).T.reshape(-1) * jnp.arange(4 * len(y))),
    "worst row": lambda w, x, y: (x @ w)[jnp.argmax(x @ w[:, 0])].sum(),
    "filter": lambda w, x, y: jax.lax.scan(lambda h, r: (h / 2 + r @ w,) * 2, w[0], x)[1].std(),
    "norm in a loop": lambda w, x, y: jax.lax.fori_loop(
        0, 3, lambda _, h: jnp.sin(h - h.mean(0)), x @ w
    ).std(),
    "nested scans": lambda w, x, y: jax.lax.scan(
        lambda h, _: (h + counting(h, w), None), x @ w, length=2
    )[0].std(),
    "noise": lambda w, x, y: jnp.mean((x * jax.random.normal(jax.random.key(0), x.shape) @ w) ** 2),
}


def in_blocks(function, size):
    def program(w, data):
        return over_rows(
            lambda rows: jax.value_and_grad(function)(w, *rows), data, size and Blocks(size)
        )

    return program


@pytest.mark.parametrize("name", SPLIT | COUPLED)
def test_values_and_gradients_are_those_of_all_the_rows(name):
    function = (SPLIT | COUPLED)[name]
    ours, plain = (jax.jit(in_blocks(function, size))(W, DATA) for size in (8, None))
    chex.assert_trees_all_close(ours, plain, rtol=2e-4, atol=2e-5 * np.abs(plain[1]).max())
    if name in SPLIT:  # it never holds as much as one number for each row
        assert cost_of(trace(in_blocks(function, 1), W, DATA)).peak_bytes < 4 * ROWS


def test_many_blocks_lose_nothing_to_rounding_and_keep_infinity():
    total = jax.jit(lambda x: over_rows(lambda rows: rows[0].sum(), [x], Blocks(2)))
    x = np.full(10**6, 0.1, np.float32)
    assert total(x) == pytest.approx(1e5, rel=1e-6)
    x[5] = np.inf
    assert total(x) == np.inf


def test_a_map_over_the_rows_is_evaluated_in_blocks():
    def value(data):
        return over_rows(lambda rows: COUPLED["mapped"](W, *rows), data, Blocks(1))

    assert cost_of(trace(value, DATA)).peak_bytes < 4 * ROWS
