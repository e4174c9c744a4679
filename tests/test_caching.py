"""Programs are known by what they compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdescent as jd
from jaxdescent.core.traced import trace
from jaxdescent.trace import cache
from tests.common import compilations, cpu_only, descend, line_loss, q, regression


@pytest.mark.parametrize("engine", ["xla", "auto"])
def test_new_rates_seeds_data_and_lambdas_never_recompile(engine):
    counts, losses = [], set()
    for call in range(5):
        params, data = regression(rows=23, features=7, seed=call)
        options = {"seeds": [call], "batch_size": 4, "epochs": 2 + call, "engine": engine}
        with compilations() as seen:
            rates = np.geomspace(1e-3, 0.1 + call, 8)
            losses.add(
                jd.sweep(
                    lambda p, b: line_loss(p, b), params, data, learning_rates=rates, **options
                ).best.loss
            )
        counts.append(len(seen))
    assert counts[0] > 0 and counts[1:] == [0] * 4 and len(losses) == 5


def test_a_changed_closure_gives_the_new_answer():
    box = {"number": 1.0, "array": np.zeros(50, np.float32)}

    def f(w):
        return q(w - box["number"] - jnp.max(box["array"]))

    def answer():
        return descend(f, 0.0, 1, steps=1).params

    assert answer() == 1
    box["number"] = 2.0
    assert answer() == 2
    box["array"][7] = 3
    with compilations() as seen:
        assert answer() == 5
    assert not seen


def test_closures_inside_jit_and_custom_derivatives_count_too():
    def shifted(centre):
        table = jnp.full(50, centre)
        return jax.jit(lambda w: q(w - table.mean()))

    def with_slope(slope):
        f = jax.custom_vjp(lambda w: w)
        f.defvjp(lambda w: (w, None), lambda _, g: (slope * g,))
        return f

    assert [descend(shifted(c), 0.0, 1, steps=1).params for c in (1.0, 2.0)] == [1, 2]
    assert [descend(with_slope(s), 0.0, 1, steps=1).params for s in (1.0, 2.0)] == [-1, -2]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "PROGRAMS", {})
    monkeypatch.setattr(cache, "MOST_PROGRAMS", 3)
    for centre in range(4):
        assert descend(lambda w, c=centre: q(w - c), rate=1, steps=1).params == centre
    assert len(cache.PROGRAMS) == 3


@cpu_only
def test_the_same_call_gives_the_same_bits():
    params, data = regression(rows=200)
    rates = np.geomspace(1e-3, 3, 40)
    first, second = (
        jd.sweep(line_loss, params, data, learning_rates=rates, batch_size=7, epochs=5, seeds=2)
        for _ in range(2)
    )
    assert first.loss.tobytes() == second.loss.tobytes()


@pytest.mark.parametrize(("chosen", "expected"), [(None, "HIGHEST"), ("high", "HIGH,")])
def test_on_an_accelerator_matmuls_are_exact_unless_the_caller_chose(chosen, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_matmul_precision(chosen):
        assert expected in str(trace(lambda x: x @ x, np.ones((2, 2), "f")).codes[0].jaxpr)
