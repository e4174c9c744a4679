"""Projections, averaged weights and the best params seen."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxdescent as jd
from jaxdescent.core.traced import trace
from jaxdescent.trace.coupling import tied_groups
from tests.common import batches_of, descend, line_loss, optax_path, q, regression

RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((30, 6)).astype("f4"), RNG.standard_normal(30).astype("f4")
PARAMS, DATA = regression()


def misfit(w):
    return jnp.mean((A @ w - B) ** 2) / 2


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_bounds_agree_with_scipy(engine):
    result = jd.sweep(
        misfit,
        np.ones(6),  # outside them
        projection=optax.projections.projection_box,
        grid={"lower": [0.0, -0.05], "upper": [0.1]},
        optimizer="sgd",
        learning_rates=[0.3],
        steps=2000,
        tol=1e-6,
        engine=engine,
    )
    assert len(result.parts) == 1
    for lower, run in result.best_by("lower").items():
        expected = optimize.lsq_linear(A.astype(float), B, (lower, 0.1), "bvls")
        assert run.status == "converged" and expected.active_mask.any()
        assert_allclose(run.params, expected.x, atol=1e-5)


def test_the_simplex_agrees_with_scipy_though_the_start_scores_better():
    def risk(w):
        return 1e4 * jnp.mean((A @ w) ** 2)

    total = {"type": "eq", "fun": lambda w: w.sum() - 1}
    expected = optimize.minimize(
        lambda w: np.mean((A @ w) ** 2),
        np.ones(6) / 6,
        bounds=[(0, 1)] * 6,
        constraints=total,
        tol=1e-12,
    )
    result = jd.tune(
        risk,
        np.zeros(6),
        projection=optax.projections.projection_simplex,
        optimizer="sgd",
        steps=200,
        restore_best=True,
    )
    assert "no_progress" not in result.verdict.flags
    assert_allclose(result.best.params, expected.x, atol=1e-3)
    assert_allclose([run.params.sum() for run in (result[0], result[-1])], 1, rtol=1e-5)


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_the_default_optimizer_finds_the_minimum_on_a_coupled_set(engine):
    def loss(p):
        return (
            q(p["mix"] - jnp.array([0.9, 0.5, -1])).sum()
            + q(p["u"] - 3)
            + q(p["v"] - 4)
            + q(p["s"] + 1)
        )

    def project(p):
        u, v = optax.projections.projection_l2_ball((p["u"], p["v"]))
        mix = optax.projections.projection_simplex(p["mix"])
        return {"mix": mix, "u": u, "v": v, "s": jax.nn.relu(p["s"])}

    start = {"mix": np.ones(3) / 3, "u": 0.0, "v": 0.0, "s": 1.0}
    call = {"projection": project, "learning_rate": 0.05, "steps": 3000, "tol": 1e-5}
    run = jd.minimize(loss, start, engine=engine, **call)
    assert run.status == "converged"
    expected = {"mix": [0.7, 0.3, 0], "u": 0.6, "v": 0.8, "s": 0}
    for name, value in expected.items():
        assert_allclose(run.params[name], value, atol=1e-4)


BALL = optax.projections.projection_l2_ball
TIES = {
    "0123": [
        lambda w: w.at[0].max(0),
        lambda w: w.at[::3].set(abs(jnp.diag(w.reshape(2, 2)))),
        lambda w: w.at[np.array([3, 1])].set(jax.nn.relu(w[np.array([3, 1])])),
        lambda w: jnp.array([w[0], jnp.clip(w[1], 0, 1), *w[2:]]),
        lambda w: jnp.concatenate([abs(part) for part in jnp.split(w, 2)]),
    ],
    "0023": [lambda w: w.at[:2].set(BALL(w[:2])), lambda w: w.at[1].max(w[0])],
    "0022": [lambda w: jax.vmap(BALL)(w.reshape(2, 2)).ravel()],
    "0101": [lambda w: jnp.sort(w.reshape(2, 2), axis=0).ravel()],
    "0000": [optax.projections.projection_simplex, lambda w: w - jnp.ones((4, 4)) @ w / 4],
}


@pytest.mark.parametrize(("groups", "project"), [(g, f) for g, fs in TIES.items() for f in fs])
def test_ties_are_read_element_by_element(groups, project):
    (found,) = tied_groups(trace(lambda w: [project(w)], jnp.zeros(4))) or [np.arange(4)]
    assert "".join(str(found.tolist().index(group)) for group in found) == groups


def test_a_steep_tied_pair_does_not_hold_back_the_other_params():
    def loss(w):
        return (jnp.array([1e3, 1e3, 0.01, 0.01]) * (w - jnp.array([3, 4, 2, 3])) ** 2).sum()

    run = jd.minimize(loss, np.zeros(4), projection=TIES["0023"][0], learning_rate=0.02, steps=900)
    assert_allclose(run.params, [0.6, 0.8, 2, 3], atol=1e-3)


def test_bounds_leave_the_default_as_adam_and_a_named_adam_stays_as_it_is():
    def by_hand(project):
        w, optimizer = jnp.ones(6) / 6, optax.adam(0.05)
        state = optimizer.init(w)
        for _ in range(9):
            updates, state = optimizer.update(jax.grad(misfit)(w), state)
            w = project(w + updates)
        return w

    def ours(project, **more):
        call = {"projection": project, "learning_rate": 0.05, "steps": 9}
        return jd.minimize(misfit, np.ones(6) / 6, **call, **more).params

    bounds, simplex = lambda w: jnp.clip(w, 0, np.arange(6)), optax.projections.projection_simplex
    assert_allclose(ours(bounds), by_hand(bounds), atol=1e-5)
    with pytest.warns(UserWarning, match="beside the constrained minimum"):
        assert_allclose(ours(simplex, optimizer="adam"), by_hand(simplex), atol=1e-5)
    for other in (lambda r: optax.chain(optax.clip(1), optax.adamax(r)), optax.lion, optax.lbfgs):
        with pytest.warns(UserWarning, match="beside the constrained minimum"):
            ours(simplex, optimizer=other)
    with warnings.catch_warnings(action="error"):
        ours(simplex, optimizer=lambda r: optax.chain(optax.clip_by_global_norm(1), jd.momentum(r)))
        ours(simplex, optimizer=lambda r: jd.adam(r, shared_scale=True))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_best_params_hide_no_finite_blow_up(wrap):
    def run(late_rate):
        call = {"optimizer": "sgd", "learning_rate": 1.0, "steps": 30, "restore_best": True}
        schedule = lambda s: jnp.where(s < 4, 0.5, late_rate)  # noqa: E731
        return jd.minimize(q, 1.0, schedule=schedule, eval_every=1, **call)

    blown, bouncing = map(wrap(run), (3.0, 2.01))
    assert (blown.status, bouncing.status) == ("diverged", "finished")
    assert blown.params == bouncing.params == 1 / 16


def test_a_recorded_path_begins_as_projected():
    run = jd.minimize(q, -2.0, projection=jax.nn.relu, steps=2, record_params=True)
    assert run.history.params[0] == 0


def test_tol_on_batches_and_on_large_params():
    def nearest(w, rows):
        return jnp.mean(q(w - rows))

    call = {"optimizer": "sgd", "projection": jax.nn.relu, "tol": 1e-6}
    run = jd.fit(
        nearest, 1.0, -np.arange(1.0, 9), learning_rate=0.2, batch_size=4, epochs=9, **call
    )
    assert (run.status, run.params) == ("converged", 0)
    # Its gradient is lost in w - gradient.
    assert (
        jd.minimize(lambda w: 1e-4 * w, 1e5, learning_rate=1, steps=2, **call).status == "finished"
    )


def test_a_projection_sees_all_the_params_and_keeps_the_float32_copy():
    start = {"w": jnp.ones((), jnp.bfloat16), "least": 0.9375}

    def above(p):
        return {"w": jnp.maximum(p["w"], p["least"]), "least": 0.0}

    def fit():
        call = {"projection": above, "trainable": {"w": True, "least": False}}
        return descend(lambda p: p["w"], start, 0.001, steps=100, **call).params

    assert fit() == jax.jit(fit)() == {"w": 0.9375, "least": 0.9375}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projection": lambda w: None}, "projection returned.*same structure"),
        ({"projection": lambda w: w * np.ones(2)}, r"projection returned shape \(2,\)"),
        ({"projection": (0, 1)}, "projection is.*give a function"),
        ({"projection": lambda w, radius: w}, "projection takes 'radius', which is no setting"),
        ({"average": 1}, "average is 1; give a decay"),
        ({"restore_best": "yes"}, "restore_best is 'yes'"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        descend(steps=1, **options)


@pytest.mark.parametrize(
    ("average", "engine"), [(0.8, "fused"), (optax.ema(0.8), "xla"), ("polyak", "fused")]
)
def test_averages_are_evaluated_and_returned(average, engine):
    call = {"learning_rate": 0.1, "batch_size": 8, "shuffle": False, "validation": DATA}
    call |= {"average": average, "engine": engine, "optimizer": optax.adam}
    half = jd.fit(line_loss, PARAMS, DATA, epochs=2, **call)
    run = jd.fit(line_loss, PARAMS, DATA, epochs=4, resume=half, **call)
    path, state = optax_path(line_loss, PARAMS, batches_of(DATA, 8, 4), optax.adam(0.1))
    weights = np.ones(12) if average == "polyak" else 0.8 ** np.arange(12)[::-1]
    mean = jax.tree.map(lambda x: np.average(x[1:], 0, weights), path)
    assert_allclose(run.params["w"], mean["w"], rtol=1e-5)
    assert_allclose([run.loss, run.history.validation_loss[-1]], line_loss(mean, DATA), rtol=1e-5)
    assert_allclose(run.opt_state[0].mu["w"], state[0].mu["w"], rtol=1e-4)


def test_tol_is_met_by_the_average_that_is_returned():
    run = descend(steps=1000, tol=0.01, average="polyak")
    assert run.status == "converged" and 0.009 < run.params < 0.01


def test_a_schedule_free_optimizer_takes_no_projection():
    with pytest.raises(ValueError, match="schedule-free"):
        jd.minimize(q, 1.0, optimizer=optax.contrib.schedule_free_sgd, steps=1, projection=jnp.abs)


@pytest.mark.parametrize(
    "project",
    [
        lambda p: p | {"w": jnp.clip(p["w"], max=p["top"])},
        lambda p: p | {"w": p["w"].at[p["pinned"]].set(1)},
        lambda p: p | {"w": p["w"].at[1].set(1) if p["kind"] == "pinned" else p["w"]},
    ],
)
def test_a_projection_can_read_what_is_not_trained(project):
    start = {"w": np.zeros(2), "top": np.array([9.0, 1]), "pinned": np.array([1]), "kind": "pinned"}
    trainable = dict.fromkeys(start, False) | {"w": True}
    run = descend(
        lambda p: q(p["w"] - 4).sum(), start, 1, steps=1, trainable=trainable, projection=project
    )
    assert run.params["w"].tolist() == [4, 1]


def test_only_what_is_trained_counts_towards_a_norm():
    start = {"w": np.ones(4), "order": np.arange(4), "act": jnp.tanh}
    ball = optax.projections.projection_l2_ball
    run = descend(lambda p: -p["act"](p["w"][p["order"]]).sum(), start, steps=1, projection=ball)
    assert_allclose(run.params["w"], 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("start", "advice"), [(-1.0, "start from inside"), (2.0, "already stationary")]
)
def test_a_start_that_no_rate_can_help(start, advice):
    call = {"projection": lambda w: jnp.maximum(w, 2), "learning_rates": [0.1, 1], "steps": 3}
    assert advice in str(jd.sweep(lambda w: w - jnp.log(w), start, **call))


def test_an_average_stays_on_its_sphere():
    call = {"projection": optax.projections.projection_l2_sphere, "average": "polyak"}
    run = descend(lambda w: w[0], np.array([1.0, 1]), steps=5, **call)
    assert np.linalg.norm(run.params) == pytest.approx(1)


@pytest.mark.parametrize(
    ("goal", "options", "steps", "best_step"),
    [
        (0.25, {"restore_best": True}, 9, 2),
        (0.25, {"patience": float("inf"), "history_length": 2}, 9, 2),
        (0.25, {"patience": 3}, 5, 2),
        (2, {"restore_best": True}, 9, 0),
        (0, {"restore_best": True, "eval_every": 4}, 9, 9),
        (0.5**8, {"restore_best": True, "eval_every": 4}, 9, 8),
        (0.25, {}, 9, 9),
    ],
)
def test_best_step_is_that_of_the_params(goal, options, steps, best_step):
    call = {
        "metrics": {"off": lambda w, step: jnp.abs(w - goal) + 0 * step},
        "select": "off",
        "mode": "min",
    }

    def fit():
        return descend(steps=9, **call | options)

    for run in fit(), *([jax.jit(fit)()] if "eval_every" in options else []):
        assert (run.steps, run.best_step, run.params) == (steps, best_step, 0.5**best_step)
