"""The vector functions against float64, over all magnitudes and at the special values."""

import jax
import numpy as np
import pytest
from jax import lax
from scipy import special

from jaxdescent.compiler.vector_math import EXPANSIONS, IN_FLOAT64, ULP_BOUNDS
from tests.common import cpu_only
from tests.fused.running import run_fused

pytestmark = cpu_only
FUNCTIONS = {
    "exponential": (lax.exp, np.exp),
    "exponential_minus_one": (lax.expm1, np.expm1),
    "log": (lax.log, np.log),
    "log_plus_one": (lax.log1p, np.log1p),
    "tanh": (lax.tanh, np.tanh),
    "sine": (lax.sin, np.sin),
    "cosine": (lax.cos, np.cos),
    "tan": (lax.tan, np.tan),
    "erf": (lax.erf, special.erf),
    "erfc": (lax.tanh, special.erfc),
    "power": (lax.pow, np.power),
}
SPECIAL = np.array(
    [0.0, -0.0, 1, -1, 2, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 3e38, -3e38, 88.7, 89, -87]
)
TINY = np.finfo(np.float32).tiny


def inputs(name):
    rng, count = np.random.default_rng(0), 2**19
    anything = rng.choice([-1, 1], count) * 10 ** rng.uniform(-37, 38.5, count)
    usual = rng.standard_normal(count) * rng.choice([0.3, 3, 30], count)
    if name != "power":
        return [np.concatenate([SPECIAL, anything, usual, np.arange(1, 2**16 + 1) * np.pi / 2])]
    bases, powers = (axis.ravel() for axis in np.meshgrid(SPECIAL, SPECIAL))
    return [
        np.concatenate([bases, anything, usual, usual]),
        np.concatenate([powers, usual / 20, usual[::-1], usual[::-1].round()]),
    ]


def test_every_function_has_a_bound_and_a_test():
    assert EXPANSIONS.keys() == ULP_BOUNDS.keys() == FUNCTIONS.keys()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_its_bound(name, monkeypatch):
    if name == "erfc":  # from jax 0.12, lax.erfc arrives as JAX's own formula
        monkeypatch.setitem(EXPANSIONS, "tanh", EXPANSIONS["erfc"])
    ours, exact = FUNCTIONS[name]
    args = [x.astype(np.float32) for x in inputs(name)]
    got = run_fused(lambda args, _: ours(*args), args)
    with np.errstate(all="ignore"):
        wanted = exact(*(x.astype(float) for x in args))
        rounded = wanted.astype(np.float32)
    edge = ~np.isfinite(rounded) | (wanted == 0)
    np.testing.assert_array_equal(got[edge], rounded[edge])
    zeros = (wanted == 0) & (name != "erfc")
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(rounded[zeros]))
    normal = ~edge & (np.abs(wanted) > 2 * TINY)
    assert (np.abs(got[~edge & ~normal]) <= 2.1 * TINY).all()
    errors = np.abs(got[normal] - wanted[normal]) / np.spacing(np.abs(rounded[normal])).astype(
        float
    )
    assert errors.max() <= ULP_BOUNDS[name], [x[normal][errors.argmax()] for x in args]


@pytest.mark.parametrize("name", IN_FLOAT64)
def test_float64_is_within_a_few_units_in_the_last_place(name):
    rng, (ours, exact) = np.random.default_rng(0), FUNCTIONS[name]
    anything = rng.choice([-1, 1], 2**14) * 10 ** rng.uniform(-300, 300, 2**14)
    x = np.concatenate([SPECIAL, anything, rng.uniform(-700, 712, 2**14), rng.normal(size=2**14)])
    with jax.enable_x64(), np.errstate(all="ignore"):
        np.testing.assert_allclose(run_fused(lambda x, _: ours(x), x), exact(x), 1e-15, 1e-307)
