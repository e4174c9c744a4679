"""The adapter and each pass, by what they leave behind."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdescent.compiler import targets
from jaxdescent.compiler.blocking import with_vectors_across
from jaxdescent.compiler.llvm_inside import InsideALane
from jaxdescent.compiler.loops import Loop, nests
from jaxdescent.compiler.pipeline import routine_of
from jaxdescent.compiler.reuse import allocate
from jaxdescent.compiler.schedule import LANE
from jaxdescent.compiler.stablehlo import read_module
from jaxdescent.core.errors import UnsupportedError
from tests.fused.running import run_fused

X = np.ones((12, 12), np.float32)


def read(f, *args):
    return read_module(jax.jit(f, keep_unused=True).lower(*args).compiler_ir("stablehlo"))


def body_of(f):
    return routine_of(f, X, X)[0].body


def test_the_adapter_inlines_calls_and_reads_attributes():
    program = read(lambda x: jax.jit(jnp.max, static_argnums=1)(x @ np.eye(12, 3, dtype="f"), 1), X)
    by_op = {node.op: node for node in program.nodes}
    assert by_op.keys() == {"constant", "dot_general", "reduce"} and program.results == [
        by_op["reduce"]
    ]
    assert by_op["reduce"].attributes == {"dimensions": (1,), "combiner": "maximum"}
    assert by_op["dot_general"].shape == (12, 3)
    np.testing.assert_array_equal(
        by_op["dot_general"].operands[1].attributes["value"], np.eye(12, 3)
    )


def test_the_adapter_does_not_carry_what_a_loop_leaves_alone():
    program = read(lambda x, data: jax.lax.fori_loop(0, 9, lambda _, c: c + data.sum(), x), 1.0, X)
    (loop,) = (node for node in program.nodes if node.op == "while")
    assert all(start.shape == () for start in loop.operands)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x, _: jnp.sort(jnp.resize(x, 999)), "sort"),
        (lambda x, _: x.astype("bfloat16") * 2, "bf16"),
        (lambda x, _: jnp.linalg.eigh(x), "custom_call"),
    ],
)
def test_what_is_unsupported_is_named(f, name):
    with pytest.raises(UnsupportedError, match=name):
        body_of(f)


def test_elementwise_work_is_one_nest():
    assert len(body_of(lambda x, y: jnp.tanh(x.T * 2 + y)[::-1] - 1)) == 1


def test_work_on_shared_data_is_done_once():
    body = body_of(lambda x, y: jnp.exp(y @ y) @ x)
    assert [[buffer.varying for buffer in nest.writes] for nest in body][:2] == [[False], [False]]


def test_an_optimizer_update_is_one_pass_in_place():
    def train(x, y):
        def step(_, carry):
            updates, state = optax.adam(0.1).update(y @ carry[0], carry[1])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, 9, step, (x, optax.adam(0.1).init(x)))[0]

    (loop,) = (statement for statement in body_of(train) if isinstance(statement, Loop))
    matmul, update = (nest for nest in nests(loop.body) if nest.axes)
    assert matmul.reductions and len(update.writes) == 3 and update.writes <= update.reads


def test_scratch_space_is_reused():
    def chain(x, y):
        for _ in range(10):
            x = x @ y
        return x

    offsets, total = allocate(body_of(chain), lambda buffer: buffer.size)
    assert len(offsets) == 10 and total == 2 * X.size


@pytest.mark.parametrize(("registers", "sums"), [(16, 12), (32, 24)])
def test_matmuls_are_blocked_to_fit_the_registers(registers, sums):
    assert len(with_vectors_across(body_of(lambda x, y: x @ y), 8, registers)[0].stores) == sums


def test_every_target_tags_the_lane_and_the_axes_of_one_program():
    def tags(scheduler, *target):
        routine = routine_of(lambda x, y: x @ y, *np.ones((2, 48, 48), np.float32))[0]
        (product,) = (nest for nest in routine.body if nest.reductions)
        axes = LANE, *product.axes, *product.reductions[0].attribute[1]
        (nest,) = (nest for nest in scheduler(routine, *target).body if nest.reductions)
        return [nest.schedule.tag_of(axis) for axis in axes], nest.schedule

    assert tags(targets.across_lanes, 16, 32)[0] == ["vector", "unrolled", "unrolled", "serial"]
    assert tags(targets.for_a_gpu, 1)[0] == ["vector", "serial", "serial", "serial"]
    assert tags(targets.for_a_gpu, 128)[0][:3] == ["parallel", "unrolled", "unrolled"]
    inside, schedule = tags(targets.inside_a_lane, 16, 32, 1)
    assert (inside[0], inside[2]) == ("parallel", "vector") and max(schedule.unrolled.values()) > 1


@pytest.mark.parametrize("size", [5, 16, 37])
def test_padding_is_read_without_a_gather(size):
    def shifted(x, _):
        return jnp.pad(x, (3, 2))[:size] * 2 + jnp.pad(x, (0, 20))[20:] + jnp.pad(x, 1)[2:]

    lanes = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    np.testing.assert_allclose(
        run_fused(shifted, lanes, pack=1), jax.vmap(shifted)(lanes, lanes), rtol=1e-6
    )
    routine = targets.inside_a_lane(routine_of(shifted, lanes[0], ())[0], 16, 32, 1)
    assert "gather" not in InsideALane(routine, 16).module("x86_64")


def test_narrow_rows_are_transposed_once_for_all_the_loops():
    def descend(w, rows):
        def block(number, w):
            x = jax.lax.dynamic_slice_in_dim(rows, number * 128, 128)
            return w - 1e-3 * x.T @ jnp.tanh(x @ w)

        return jax.lax.fori_loop(0, 5, lambda _, w: jax.lax.fori_loop(0, 5, block, w), w)

    rng = np.random.default_rng(0)
    lanes, rows = (rng.normal(size=(n, 3)).astype(np.float32) for n in (2, 640))
    expected = jax.vmap(descend, (0, None))(lanes, rows)
    np.testing.assert_allclose(run_fused(descend, lanes, rows, pack=1), expected, rtol=1e-4)
    routine = targets.inside_a_lane(routine_of(descend, lanes[0], rows)[0], 16, 32, 1)
    assert "gather" not in InsideALane(routine, 16).module("x86_64")


def test_a_loop_takes_no_turn_in_a_branch_that_is_not_taken():
    def doublings(v):  # it would never end for a negative one
        return jax.lax.while_loop(lambda c: c[0] < 9, lambda c: (2 * c[0], c[1] + 1), (v, 0))[1]

    def guarded(x, _):
        return jax.lax.map(lambda v: jax.lax.cond(v > 0, doublings, lambda _: -1, v), x)

    lanes = np.array([[1, -1, 5], [0, 9, 2]], np.float32)
    assert run_fused(guarded, lanes, pack=1).tolist() == [[4, -1, 1], [-1, 0, 3]]


def test_a_scan_in_a_branch_still_runs_across_lanes():
    def guarded(x, _):
        cubed = functools.partial(jax.lax.fori_loop, 0, 3, lambda _, v: v * x)
        return jax.lax.cond(x > 0, cubed, lambda v: v, 1.0)

    lanes = np.arange(-4, 4, dtype=np.float32)
    assert run_fused(guarded, lanes).tolist() == [1, 1, 1, 1, 1, 1, 8, 27]
