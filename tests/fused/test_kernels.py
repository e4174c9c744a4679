"""The CPU emitter's kernels against XLA."""

import re

import chex
import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdescent.backends.cpu import Processor, optimized_module
from jaxdescent.compiler import teams
from jaxdescent.compiler.pipeline import routine_of
from jaxdescent.core.errors import UnsupportedError
from tests.common import cpu_only
from tests.fused.programs import ODD, PROGRAMS, assert_matches_xla, normal, with_gradient
from tests.fused.running import run_fused

pytestmark = cpu_only


@pytest.mark.parametrize("pack", [1, 8])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, pack):
    program, shape, shared = PROGRAMS[name]
    lanes = np.random.default_rng(1).standard_normal((16, *shape), np.float32)
    if name == "a loop of its own length" and pack > 1:
        with pytest.raises(UnsupportedError, match="differs between runs"):
            run_fused(program, lanes, shared, pack)
    else:
        assert_matches_xla(run_fused(program, lanes, shared, pack), program, lanes, shared)


@pytest.mark.parametrize("pack", [1, 4])
@pytest.mark.parametrize("name", ["losses", "functions", "gamma functions", "other random numbers"])
def test_program_in_float64(name, pack):
    program, shape, shared = PROGRAMS[name]
    lanes = np.random.default_rng(1).standard_normal((4, *shape))
    shared = shared.astype(float) if name == "losses" else shared
    with jax.enable_x64():
        results = run_fused(program, lanes, shared, pack)
        assert_matches_xla(results, program, lanes, shared, 1e-8)


def matrix(shared, rows, columns):
    return jnp.resize(shared, (rows, columns)) / rows**0.5


def with_momentum(x, speed, turn):
    speed = speed / 2 + turn @ jnp.sin(x) / 9
    return x - speed, speed


# Each takes two earlier values, a size and the shared numbers, and gives a new matrix.
OPERATIONS = [
    lambda a, b, n, s: a @ matrix(s, a.shape[1], n),
    lambda a, b, n, s: matrix(s, n, len(a)) @ a,
    lambda a, b, n, s: a @ jnp.resize(b, (a.shape[1], n)) / a.shape[1],
    lambda a, b, n, s: a.T @ a / len(a),
    lambda a, b, n, s: a * jnp.tanh(jnp.resize(b, a.shape)),
    lambda a, b, n, s: a / (1 + b.sum() ** 2),
    lambda a, b, n, s: a - a.mean(n % 2, keepdims=True),
    lambda a, b, n, s: jax.nn.softmax(a, n % 2),
    lambda a, b, n, s: jnp.sin(a.T),
    lambda a, b, n, s: a.reshape(a.shape[::-1]),
    lambda a, b, n, s: a[:: n % 3 + 1, ::-1],
    lambda a, b, n, s: jnp.concatenate([a, jnp.cos(a[:n])]),
    lambda a, b, n, s: jnp.pad(a, ((n % 2, 1), (0, n % 3))),
    lambda a, b, n, s: a.at[n % len(a)].add(b[0, 0]),
    lambda a, b, n, s: a[np.arange(n) * 5 % len(a)],
    lambda a, b, n, s: jax.lax.fori_loop(
        0, n % 4, lambda _, c: (c[1][::-1], c[0] + jnp.sin(c[1])), (a, a)
    )[n % 2],
    lambda a, b, n, s: jax.lax.fori_loop(
        0, 3, lambda i, c: c.at[i % len(c)].set(c.mean(0) + a[0]), a
    ),
    lambda a, b, n, s: jax.lax.fori_loop(
        0, 2, lambda _, c: with_momentum(*c, matrix(s, len(a), len(a))), (a, a)
    )[0],
]
sizes = st.integers(1, 19) | st.integers(30, 50)
steps = st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(0, 3), st.integers(0, 9), sizes)


@settings(max_examples=18)
@given(sizes, sizes, st.lists(steps, min_size=2, max_size=7), st.sampled_from([1, 4, 1, 8, 1, 16]))
def test_random_programs_of_awkward_shapes(rows, columns, recipe, pack):
    def forward(x, shared):
        values = [x]
        for operation, first, second, size in recipe:
            a, b = (values[-1 - back % len(values)] for back in (first, second))
            values.append(OPERATIONS[operation](a, b, size, shared))
        return values[-1] + sum(value.mean() for value in values[1:-1:2])

    rng = np.random.default_rng(rows)
    lanes = rng.standard_normal((16, rows, columns), np.float32)
    shared = rng.standard_normal(41, np.float32)
    program = with_gradient(forward)
    assert_matches_xla(run_fused(program, lanes, shared, pack), program, lanes, shared)


@pytest.mark.parametrize("depth", [205, 256, 257, 700])
def test_deep_matmuls_go_in_panels(depth):
    def program(x, shared):
        return shared @ x / depth**0.5, (x.T[:, None] + x.T[None]).max(-1)

    lanes, shared = normal(8, depth, 7), normal(13, depth)
    assert_matches_xla(run_fused(program, lanes, shared), program, lanes, shared)


@pytest.mark.parametrize("shape", [(37, 20), (29, 70), (70, 3)])
def test_an_update_in_place_is_applied_once_where_blocks_overlap(shape):
    def program(x, turn):
        def body(_, carry):
            x, speed = with_momentum(*carry, turn)
            return x, speed + 0 * (turn @ carry[0]).sum()

        return jax.lax.fori_loop(0, 2, body, (x, x)), with_momentum(x, x, turn)

    lanes, turn = normal(2, *shape), normal(shape[0], shape[0]) / 6
    assert_matches_xla(run_fused(program, lanes, turn, 1), program, lanes, turn)


@pytest.mark.parametrize(
    "name", ["contractions", "recurrence and attention", "scatters", "control flow"]
)
@pytest.mark.parametrize("least", [0, 300])
def test_a_team_of_cores_gives_what_one_does(name, least, monkeypatch):
    monkeypatch.setattr(teams, "LEAST_WORK", least)
    program, shape, shared = PROGRAMS[name]
    lanes = normal(20, *shape)
    alone, together = (run_fused(program, lanes, shared, 1, team) for team in (1, 3))
    chex.assert_trees_all_close(alone, together, rtol=1e-5, atol=1e-6)


def test_dividing_by_a_shared_divisor_keeps_the_whole_range():
    with np.errstate(all="ignore"):
        expected = ODD[:, None] / ODD
    got = run_fused(lambda y, _: y[:, None] / y, np.tile(ODD, (8, 1)))[0]
    np.testing.assert_allclose(got, expected, rtol=3e-7, atol=2e-38)


def test_denormals_are_flushed_inside_and_the_mode_is_put_back():
    tiny = np.full(8, 1e-30, np.float32)
    assert not run_fused(lambda x, _: x * 1e-10, tiny).any()
    assert (tiny * np.float32(1e-10)).all()


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (
            Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
            r"vfmadd\w+ps.*zmm",
        ),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_other_processors_get_their_own_vectors(processor, instruction, inside):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    routine, _ = routine_of(with_gradient(lambda w, x: jnp.tanh(x @ w)), normal(9, 8), normal(7, 9))
    module, machine = optimized_module(routine, 1 if inside else processor.vector_lanes, processor)[
        0
    ]()
    assert re.search(instruction, machine.emit_assembly(module))
