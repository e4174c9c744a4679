"""Programs that every emitter must run as XLA does. Each is `f(x, shared)` for one lane."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def with_gradient(f):
    return lambda x, shared: (f(x, shared), jax.grad(lambda x: jnp.sum(jnp.sin(f(x, shared))))(x))


ACTIVATIONS = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "mish",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "sparse_plus",
    "sparse_sigmoid",
    "squareplus",
    "standardize",
    "tanh",
]
FUNCTIONS = [
    "sin",
    "cos",
    "tan",
    "arcsin",
    "arccos",
    "arctan",
    "sinh",
    "cosh",
    "arcsinh",
    "arctanh",
    "exp2",
    "expm1",
    "log1p",
    "cbrt",
    "square",
    "floor",
    "ceil",
    "round",
    "sign",
    "abs",
]
LOSSES = [
    "huber_loss",
    "l2_loss",
    "log_cosh",
    "hinge_loss",
    "sigmoid_binary_cross_entropy",
    "softmax_cross_entropy",
    "cosine_distance",
    "sigmoid_focal_loss",
]
LABELS = np.array([0, 4, 2, -1, 5, 2**31 - 1, -(2**31)], np.int32)  # the last four are out of range
EDGES = np.array([0, 1, -1, 7, 33, -40, 2**31 - 1, -(2**31)], np.int32)
ODD = np.array([np.nan, np.inf, -np.inf, 3e38, -3e9, 2.5, -0.5, 0], np.float32)


def activations(x, _):
    return [
        with_gradient(lambda x, _, n=name: getattr(jax.nn, n)(x))(3 * x, _) for name in ACTIVATIONS
    ]


def functions(x, _):
    small = jnp.tanh(x) * 0.9
    positive = jnp.abs(x) + 0.1
    others = [
        jnp.log(positive),
        jnp.log2(positive),
        lax.rsqrt(positive),
        positive**x,
        x**3,
        x**-2,
        jnp.arctan2(x, small[::-1]),
    ]
    others += [jax.nn.gelu(x, approximate=False), lax.erf(x), x % 0.7]
    return [getattr(jnp, name)(small) for name in FUNCTIONS] + others


def losses(x, targets):
    return [with_gradient(getattr(optax.losses, name))(x, targets) for name in LOSSES]


def labelled(x, labels):
    def picks(x, labels):
        rows = jnp.arange(len(labels))
        entropy = optax.losses.softmax_cross_entropy_with_integer_labels(x, labels)
        return (
            jnp.nan_to_num(entropy)
            + x[rows, labels]
            + x[labels].sum(1)
            + (jax.nn.one_hot(labels, 5) * x).sum(1)
        )

    return with_gradient(picks)(x, labels)


def scatters(x, labels):
    at = x[0].at[labels]
    window = lax.dynamic_update_slice(x, x[:2, :3] * 2, (labels[1], labels[3]))
    return (
        at.add(x[:, 0]),
        at.max(x[:, 1]),
        at.multiply(x[:, 2]),
        x.at[labels[:3]].set(x[4:]),
        window,
    )


def own_indices(x, table):
    best = x.argmax(1)
    moved = lax.dynamic_update_slice(x, table[:2], (best[0], 0))
    return (
        best,
        x.argmin(0),
        table[best],
        x[best],
        x[0].at[best].add(1.0),
        moved,
        lax.dynamic_slice(x, (best[1], 1), (2, 2)),
    )


def rearranged(x, _):
    padded = lax.pad(x, 1.5, [(1, -1, 1), (-2, 3, 0)])
    joined = jnp.concatenate([x[::-1, 1::2], x[:, :0], x.T.reshape(4, 6)], axis=1)
    return jnp.concatenate(
        [padded.ravel(), joined.reshape(4, 3, 3).transpose(2, 0, 1).ravel(), jnp.cumsum(x[0])]
    )


def integers(x, edges):
    a, b = edges[:, None] + (x[0] > 99), edges[None]
    a, b = jnp.broadcast_arrays(a, b)
    shifts = [lax.shift_left(a, b), lax.shift_right_logical(a, b), lax.shift_right_arithmetic(a, b)]
    unsigned = a.astype("uint32") // b.astype("uint32"), a.astype("uint8") < b.astype("uint8")
    return (
        lax.div(a, b),
        lax.rem(a, b),
        *shifts,
        *unsigned,
        a * b,
        abs(a),
        ~a ^ b,
        jnp.maximum(a, b),
        a.astype("float32"),
    )


def non_finite(x, odd):
    y = odd * jnp.where(x[0] > 99, 2, 1)
    pairs = jnp.maximum(y[:, None], y), jnp.minimum(y[:, None], y)
    return (
        *pairs,
        y.astype("int32"),
        y.astype("uint8"),
        jax.nn.relu(y),
        y.max(),
        y.argmax(),
        y[1:].argmin(),
        jnp.isfinite(y),
    )


def control(x, count):
    def swap(_, pair):
        return pair[1].T, pair[0] + pair[1][::-1]

    def history(carry, row):
        return carry * 0.5 + row, carry

    chosen = (
        lax.switch(count, [jnp.sin, jnp.cos, jnp.abs, jnp.exp], x),
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    )
    return lax.fori_loop(0, count, swap, (x, 2 * x)), lax.scan(history, x[0], x), chosen


def noise(x, raw):
    key = jax.random.wrap_key_data(raw)
    return x * jax.random.bernoulli(key, 0.5, x.shape) + jax.random.uniform(
        jax.random.split(key)[1], x.shape
    )


def convolved(kernel, images):
    out = lax.conv_general_dilated(
        images, kernel, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC")
    )
    out = lax.conv_general_dilated(
        out, kernel[:2], (1, 1), "VALID", None, None, ("NHWC", "HWOI", "NHWC")
    )
    return lax.reduce_window(out, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "SAME") / 10


def contractions(x, shared):
    deep, stack = shared
    return jnp.concatenate(
        [
            (deep @ x).ravel() / 9,
            jnp.einsum("bij,bjk->kbi", stack, x[:15].reshape(3, 5, 7)).ravel(),
            x[0] @ x[:7],
        ]
    )


def draws(x, raw):
    key, random = jax.random.wrap_key_data(raw), jax.random
    return (
        x * random.normal(key, x.shape) + random.truncated_normal(key, -2, 2, x.shape),
        random.gumbel(key, x.shape) + random.laplace(key, x.shape),
        random.categorical(key, x),
        random.permutation(key, 9),
        random.choice(key, 5, (3,), p=jax.nn.softmax(x[0])),
    )


def pooled(x, kernel):
    grouped = lax.conv_general_dilated(
        x, kernel * x[0, 0, 0, 0], (1, 1), "SAME", feature_group_count=2
    )
    halved = lax.reduce_window(grouped, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    tied = lax.reduce_window(
        jnp.round(x) + x - lax.stop_gradient(x),
        jnp.inf,
        lax.min,
        (1, 1, 3, 2),
        (1, 1, 2, 1),
        "SAME",
    )
    return jnp.append(halved, tied)


def attended(x, w):
    def cell(h, row):
        h = jnp.tanh(h @ w / 3 + row)
        return h, h

    heads = jax.nn.standardize(lax.scan(cell, x[0], x)[1]).reshape(5, 2, 3)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


def ordered(x, odd):
    def smooth(x, _):
        running = jnp.cumsum(x, 0) + jnp.cumprod(x, 1) + lax.cummax(x, 1) + lax.cumlogsumexp(x, 1)
        between = jnp.interp(x[0], jnp.linspace(-1, 1, 8), x[1])
        return jnp.append(jnp.sort(x, 0) + running + between, lax.top_k(x, 3)[0])

    y = jnp.append(odd, jnp.array([-0.0, 2.5])) * jnp.where(x[0, 0] > 99, 2, 1)
    return (
        with_gradient(smooth)(x, odd),
        jnp.argsort(y),
        lax.top_k(jnp.round(x), 4)[1],
        jnp.lexsort(jnp.round(x)),
    )


def gammas(x, _):
    positive = jnp.exp(2 * x)
    values = [f(y) for f in (lax.lgamma, lax.digamma) for y in (positive, -2.5 + jnp.tanh(x) / 3)]
    return (
        values,
        jax.grad(lambda x: (lax.lgamma(x) + lax.digamma(x)).sum())(jnp.append(positive, -1.3)),
        lax.erf_inv(jnp.tanh(x)),
    )


def factored(x, b):
    def solves(x, b):
        lower = jnp.linalg.cholesky(x @ x.T + 4 * jnp.eye(5))
        right = lax.linalg.triangular_solve(lower, b.T, lower=True, unit_diagonal=True)
        upper = jax.scipy.linalg.solve_triangular(lower.T, b)
        return jax.scipy.linalg.cho_solve((lower, True), b) + upper + right.T / 9

    return with_gradient(solves)(x, b), jnp.linalg.cholesky(x + x.T)


def unbounded(x, _):
    return jax.random.gamma(jax.random.key(0), 1 + x[0] ** 2), lax.while_loop(
        lambda c: (c[0] ** 2).sum() < 99, lambda c: (c[0] * 1.5, c[1] + 1), (x, 0)
    )


# name: (program, shape of a lane's x, what the lanes share)
PROGRAMS = {
    "activations": (activations, (2, 6), ()),
    "functions": (functions, (5,), ()),
    "losses": (losses, (3, 4), np.abs(normal(3, 4)) / 3),
    "labels": (labelled, (7, 5), LABELS),
    "scatters": (scatters, (7, 5), LABELS),
    "indices that differ by lane": (own_indices, (7, 5), normal(5, 5)),
    "rearranging": (with_gradient(rearranged), (4, 6), ()),
    "integers": (integers, (1,), EDGES),
    "not finite": (non_finite, (1,), ODD),
    "control flow": (control, (3, 3), np.int32(3)),
    "random numbers": (noise, (3, 5), np.array([1, 2], np.uint32)),
    "convolution": (with_gradient(convolved), (3, 2, 2, 3), normal(2, 7, 5, 2)),
    "contractions": (with_gradient(contractions), (150, 7), (normal(13, 150), normal(3, 2, 5))),
    "other random numbers": (draws, (3, 5), np.array([1, 2], np.uint32)),
    "groups and pooling": (with_gradient(pooled), (2, 4, 5, 4), normal(6, 2, 2, 3) / 4),
    "recurrence and attention": (with_gradient(attended), (5, 6), normal(6, 6)),
    "order": (ordered, (3, 8), ODD),
    "gamma functions": (gammas, (7,), ()),
    "linear algebra": (factored, (5, 5), normal(5, 3)),
    "a loop of its own length": (unbounded, (3, 5), ()),
}


def assert_matches_xla(results, program, lanes, shared, scale=1):
    expected = jax.jit(jax.vmap(program, (0, None)))(lanes, shared)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True
    ):
        assert ours.dtype == theirs.dtype
        if jnp.issubdtype(ours.dtype, jnp.floating):
            np.testing.assert_allclose(
                ours, theirs, rtol=1e-4 * scale, atol=3e-5 * scale, err_msg=str(path)
            )
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(path))
