"""An axis gives its values as they are, is read by someone, and is ranked only if that is fair."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdescent as jd
from jaxdescent.runtime import wave
from tests.common import compilations, distance, q

TABLE = {f"c{k}": k / 2 for k in (*range(9), 0.5, 1.5)}


@pytest.mark.parametrize(
    ("centre", "values", "jobs"),
    [
        (lambda k: k % 10, range(30_000_001, 30_000_006), 5),
        (lambda k: k * k % 10, range(50_001, 50_006), 5),
        (lambda k: 10**-k, range(5), 5),
        (lambda k: TABLE[f"c{k}"], range(5), 5),
        (lambda k: TABLE.get(f"c{k}", 0), [0.5, 1.5], 2),
        (lambda k: k - 1e9, [1e9 + 0.25, 1e9 + 0.5], 2),
        (lambda k: (2 * k + 1) % 7 / 2, range(40), 1),
        (lambda k: k, [0, 0.5], 1),
    ],
)
def test_a_loss_gets_the_values_that_were_given(centre, values, jobs, monkeypatch):
    begin, begun = wave.Waves.begin, []
    monkeypatch.setattr(wave.Waves, "begin", lambda *args: begun.append(begin(*args)))
    options = {"optimizer": "sgd", "learning_rates": [1], "steps": 1, "engine": "xla"}
    result = jd.sweep(lambda w, k: q(w - centre(k)), 0.0, grid={"k": values}, **options)
    found = [result[0, place].params for place in range(len(values))]
    np.testing.assert_allclose(found, list(map(centre, values)), rtol=1e-6)
    assert len(begun) == jobs


@pytest.mark.parametrize("values", [[0.5, 0.9], [False, True], np.linspace(0, 1, 999)])
def test_an_axis_that_no_program_reads_is_an_error(values):
    def factory(rate, **more):
        return optax.sgd(rate, more.get("momentum"))

    with pytest.raises(ValueError, match="'momentun', but no traced program reads it"):
        jd.sweep(q, 1.0, optimizer=factory, learning_rates=[1], grid={"momentun": values}, steps=1)


def penalized(w, x, l2):
    return jnp.mean((w - x) ** 2) + l2 * w**2


CALL = {"params": 0.0, "data": np.full(4, 3.0), "optimizer": "sgd", "steps": 50}
CALL |= {"learning_rates": [0.1, 0.2], "validation": np.full(4, 2.0)}


@pytest.mark.parametrize("values", [[0, 0.5], [0, 1]])  # traced, and compiled one by one
def test_a_penalty_does_not_choose_itself(values):
    call = CALL | {"grid": {"l2": values}}
    with compilations() as seen, pytest.raises(ValueError, match=r"'l2'.*select='error'"):
        jd.sweep(penalized, **call)
    assert not seen
    chosen = jd.sweep(penalized, **call, metrics={"e": distance}, select="e", mode="min")
    assert chosen.best.settings == {"l2": values[1]}
    assert jd.sweep(penalized, **call, select="validation_loss").best.settings == {"l2": 0}
    verdict = jd.sweep(penalized, **call | {"validation": None}).verdict
    assert "unranked" in verdict.flags and "cannot rank" in str(verdict)
    assert "Best rate" not in str(verdict) and "l2 is at the edge" not in str(verdict)


@pytest.mark.parametrize("values", [[0, 0.5], [0, 1]])
@pytest.mark.parametrize(
    "in_training",
    [
        lambda x, training: x if training else 0,
        lambda x, training: x * training,
        lambda x, training: jnp.where(training, jnp.sin(x), 0),
        lambda x, training: jax.lax.cond(training, lambda: 1.0 * x, lambda: 0.0),
    ],
)
def test_an_axis_that_evaluation_ignores_needs_nothing(in_training, values):
    def loss(w, x, l2, training):
        return penalized(w, x, in_training(l2, training))

    result = jd.sweep(loss, **CALL, grid={"l2": values}, engine="xla")
    assert result.best.settings == {"l2": values[1]} and "unranked" not in result.verdict.flags


def test_code_that_tests_a_settings_type_gets_the_plain_number():
    def f(w, pull):
        return q(w - pull) if isinstance(pull, float) else q(w + pull)

    result = jd.sweep(
        f, 0.0, optimizer="sgd", learning_rates=[1], grid={"pull": [0.0, 2.0]}, steps=1
    )
    assert result[0, 1].params == 2

    def factory(rate):
        return optax.sgd(optax.linear_schedule(rate, 0, 2) if isinstance(rate, float) else rate)

    assert jd.minimize(q, 1.0, optimizer=factory, learning_rate=0.5, steps=9).params == 0.375
    with pytest.warns(UserWarning, match="plain number"):
        assert (
            jd.sweep(q, 1.0, optimizer=factory, learning_rates=[0.5], steps=9).best.params == 0.375
        )


def in_a_scan(target):
    return lambda c: jax.lax.scan(lambda total, x: (total + x * target(c), None), 0.0, jnp.ones(1))[
        0
    ]


def in_a_loop(target):
    return lambda c: jax.lax.while_loop(lambda x: x < 0, lambda x: target(c) + 0.0 * x, -1.0)


def in_a_branch(target):
    return lambda c: jax.lax.cond(jnp.sum(jnp.ones(2)) > 0, lambda: 1.0 * target(c), lambda: 0.0)


@pytest.mark.parametrize("inside", [lambda target: target, in_a_scan, in_a_loop, in_a_branch])
@pytest.mark.parametrize(
    "target",
    [
        lambda c: c if isinstance(c, float) else 2 * c,
        lambda c: c * (1.0 if type(c) is float else 3.0),
        lambda c: 7.0 if isinstance(c, float) and c < 1.5 else c,
        lambda c: jnp.sum(np.array([c, 0]) if isinstance(c, float) else c * np.ones(2)),
    ],
)
def test_a_test_of_type_that_changes_only_a_constant_is_seen(target, inside):
    def f(w, c):
        return q(w - inside(target)(c))

    values, options = [1.0, 2.0], {"optimizer": "sgd", "steps": 1}
    result = jd.sweep(f, 0.0, learning_rates=[1], grid={"c": values}, **options)
    assert [result[0, n].params for n in (0, 1)] == [target(c) for c in values]
    run = jd.minimize(f, 0.0, learning_rate=1, settings={"c": 1.0}, **options)
    assert run.params == target(1.0)


def test_a_factory_whose_test_of_type_changes_only_a_constant():
    def factory(rate):
        return optax.sgd(rate * (1.0 if isinstance(rate, float) else 0.5))

    assert jd.minimize(q, 1.0, optimizer=factory, learning_rate=0.5, steps=1).params == 0.5


def recurrence(w, c):
    return jax.lax.scan(lambda h, x: (jnp.tanh((1 - c) * h + c * w * x), None), 0.1, jnp.ones(3))[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda w, c: q(w - 1) + c * w**2,
        lambda w, c: (1 - c) * q(w) + c**2 * jnp.abs(w) / (1 + c),
        lambda w, c: jnp.sum((np.arange(3) * c - w) ** 2) * jnp.exp(-c),
        lambda w, c: jnp.where(c > 0.2, q(w), w**4) + optax.huber_loss(w, 0.0, delta=c),
        lambda w, c, key: q(w) * jax.random.bernoulli(key, 1 - c, (4,)).mean() / (1 - c),
        lambda w, c: jax.lax.cond(w > 0, lambda: c * w, lambda: q(w)),
        lambda w, c: optax.softmax_cross_entropy(
            w * np.arange(3), optax.smooth_labels(jnp.eye(3)[0], c)
        ),
        recurrence,
    ],
)
@pytest.mark.parametrize("values", [[0, 0.1, 0.5], [0.999, 1e-5]])
def test_ordinary_uses_of_a_setting_share_one_pass(f, values):
    result = jd.sweep(f, 1.0, learning_rates=[0.1], grid={"c": values}, steps=1, engine="xla")
    assert [progress.call["traced"] for progress in result.progress] == [["c"]]


@pytest.mark.parametrize("name", ["adamw", "adafactor", "lamb", "lion", "rmsprop", "lbfgs"])
@pytest.mark.parametrize("schedule", [None, "cosine"])
@pytest.mark.filterwarnings("error")
def test_an_ordinary_factory_of_ones_own_still_runs_in_one_pass(name, schedule):
    def factory(rate):
        return optax.chain(optax.clip(rate * 9), getattr(optax, name)(rate))

    call = {"learning_rates": [0.1, 0.2], "steps": 1, "schedule": schedule, "engine": "xla"}
    assert "plain" not in jd.sweep(q, 1.0, optimizer=factory, **call).engine_reason


def test_a_decay_near_one_is_not_rounded():
    call = {"optimizer": optax.adam, "steps": 20}
    result = jd.sweep(q, 3.0, learning_rates=[0.1], grid={"b2": [0.9, 0.999999]}, **call)
    assert result.loss[0, 1] == pytest.approx(
        jd.minimize(q, 3.0, optimizer=optax.adam(0.1, b2=0.999999), steps=20).loss, rel=1e-4
    )


@pytest.mark.parametrize(
    ("target", "values"),
    [
        (lambda a: a if isinstance(a, int) else a * 100, [0.1, 0.5, 1, 2.5]),
        (lambda p: jnp.log(3.0) if np.isscalar(p) and p == 0 else (3**p - 1) / p, [-1.0, 0.0, 1.0]),
        (lambda a: jnp.sum(jnp.arange(100) < a * 100), [0.1, 0.15, 0.3]),
        (lambda a: jnp.floor(a * 100), [0.1, 0.53, 0.9]),
        (lambda a: a // 0.1, [0.1, 0.3]),
    ],
)
def test_special_cases_and_rounding_are_those_of_python(target, values):
    result = jd.sweep(
        lambda w, a: q(w - target(a)),
        0.0,
        optimizer="sgd",
        learning_rates=[1],
        grid={"a": values},
        steps=1,
    )
    found = [result[0, n].params for n in range(len(values))]
    np.testing.assert_allclose(found, [float(target(a)) for a in values], rtol=1e-6)


def test_a_special_case_is_seen_anywhere_on_a_long_axis():
    def f(w, c):
        return q(w - (9.0 if type(c) is float and c == 0.37 else c))

    grid = {"c": [n / 100 for n in range(21, 39)]}
    assert (
        jd.sweep(f, 0.0, optimizer="sgd", learning_rates=[1], grid=grid, steps=1)[0, 16].params == 9
    )
