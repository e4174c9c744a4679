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
}


def assert_matches_xla(results, program, lanes, shared):
    expected = jax.jit(jax.vmap(program, (0, None)))(lanes, shared)
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True
    ):
        assert ours.dtype == theirs.dtype
        if jnp.issubdtype(ours.dtype, jnp.floating):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=3e-5, err_msg=str(path))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(path))
