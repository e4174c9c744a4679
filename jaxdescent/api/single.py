"""`minimize` and `fit`: one run."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np

from jaxdescent.api.arguments import Training
from jaxdescent.api.optimizers import NeedsNumberError, read_single
from jaxdescent.api.study import Study
from jaxdescent.driver.diagnosis import diagnose
from jaxdescent.driver.loop import run_job
from jaxdescent.lane.objective import Axes
from jaxdescent.lane.pure import run_pure
from jaxdescent.lane.traced import is_transformed
from jaxdescent.results.interrupted import Interrupted
from jaxdescent.results.run import Run, run_of, traced_run


def fit(
    loss: Callable[..., Any],
    params: Any,
    data: Any,
    *,
    learning_rate: Any = None,
    **training: Unpack[Training],
) -> Run:
    """Train `params` on `data`. It works under `jax.jit`, `jax.vmap` and `jax.grad` too.

    Args:
        loss: `(params, batch) -> mean loss`. It may also name `key` (fresh each step),
            `training`, and `state` (it then returns `(value, new_state)`).
        params: Any pytree, a Flax or Equinox model, or a function `key -> params`.
        data: A pytree of arrays that share their first axis.
        learning_rate: Needed unless the optimizer is built or has its own; 1e-3 for our Adam.
        optimizer: A factory such as `jd.sgd` or `optax.lion`, the name of one of ours, or a built
            optax transformation. The default is `jd.adam`.
        epochs, steps: The budget; exactly one.
        batch_size: None for batch descent. `drop_last=True` skips a short last batch.
        shuffle, seed: A new order each epoch, unless `shuffle=False`; the seed is 0 by default.
        schedule: A factor on the rate: "cosine", "linear", "inverse_time", "warmup_cosine", or a
            function of the step.
        tol: Stop once the norm of the gradient over all the data is below it.
        validation, metrics: Held-out data, and a dict of functions like the loss. They are
            evaluated each epoch, or each `eval_every` steps.
        eval_batch_size: Report each figure as a mean over batches of this size, for a loss that
            couples its rows and cannot take them all at once.
        patience: Stop after this many evaluations with no gain, and return the best params seen.
        select, mode: The score to follow, such as `select="accuracy", mode="max"`.
        state: What the loss carries from step to step, without training it.
        trainable: A prefix of `params` with booleans; False freezes.
        record_params, history_length: Keep the params' path; bound the history (1,000 entries).
        engine: "auto", "xla" or "fused".
        memory: The budget in bytes; half of the device's memory by default.
        progress: True or False; by default, a bar shows if someone is watching a long run.
        checkpoint: A folder. The same call again resumes from it.

    >>> x = np.linspace(-1, 1, 50)
    >>> def loss(line, batch):
    ...     x, y = batch
    ...     return jd.losses.half_mean_squared_error(line["slope"] * x + line["offset"], y)
    >>> run = jd.fit(loss, {"slope": 0, "offset": 0}, (x, 2 * x + 1), optimizer=jd.sgd,
    ...              learning_rate=0.5, batch_size=10, epochs=30)
    >>> print(f"{run.params['slope']:.3f} {run.params['offset']:.3f}")
    2.000 1.000
    """
    study = Study(loss, params, data, training)
    factory, rate = read_single(study.args["optimizer"], learning_rate)
    shown_rate = None if factory.is_built else rate
    try:
        job = study.job(factory, [rate[None]], Axes((), {}), lanes=1)
    except NeedsNumberError as error:
        if isinstance(rate, jax.core.Tracer):
            raise error.__cause__ or error from None
        job = None  # tried again out here, so that an error of its own stands alone
    job = job or study.job(factory.at(float(rate)), [np.ones(1)], Axes((), {}), lanes=1)
    if is_transformed() or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        if study.args["checkpoint"] is not None or study.args["engine"] == "fused":
            raise ValueError(
                "checkpoint and engine='fused' need the host, and this call is inside a JAX "
                "transformation; leave them out, or move the call outside"
            )
        return traced_run(study.legend(job), run_pure(job), shown_rate)
    report = run_job(job, study.options(study.place and dataclasses.replace(study.place, grid="")))
    about = {"seed": int(job.seeds[0]), "engine": report.engine, "engine_reason": report.reason}
    outcome = report.outcome
    got_worse = outcome.scores[0, 0] > outcome.start_scores[0, 0]
    about["fault"] = diagnose(job, outcome, study.machine.memory) if got_worse else ""
    run = run_of(study.legend(job), outcome, 0, shown_rate, {}, **about)
    if report.interrupted:
        raise Interrupted(run)
    return run


def minimize(
    f: Callable[..., Any], x0: Any, *, learning_rate: Any = None, **training: Unpack[Training]
) -> Run:
    """Descend `f(params) -> scalar` from `x0`, for `steps` steps. It is `fit` with no data.

    >>> run = jd.minimize(lambda t: t[0]**2 + t[1]**2, [1, 3], optimizer="sgd",
    ...                   learning_rate=0.1, steps=1000, tol=1e-4)
    >>> run.status, run.steps
    ('converged', 50)
    """
    return fit(f, x0, None, learning_rate=learning_rate, **training)
