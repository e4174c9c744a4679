"""`fit` and `minimize`: one run."""

from __future__ import annotations  # so that help() shows the aliases by name

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Literal

import chex

from jaxdescent.api.arguments import checked, with_hints
from jaxdescent.results.interrupted import keeping_its_work
from jaxdescent.results.run import Run
from jaxdescent.search.single import run_once
from jaxdescent.search.trials import read_settings
from jaxdescent.trace.config import (
    Assumed,
    Average,
    EngineName,
    Figure,
    Optimizer,
    Projection,
    Schedule,
    Tree,
)
from jaxdescent.trace.optimizers import read_single


def _run(given: dict[str, Any]) -> Run:
    factory, rate = read_single(given["optimizer"], given["learning_rate"])
    trials = read_settings(rate, given["settings"])
    return run_once(checked(given, trials.values), factory, trials, given["resume"])


@with_hints
@keeping_its_work
def fit(
    loss: Figure,
    params: Tree,
    data: Tree | None,
    *,
    learning_rate: chex.Numeric | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: Run | str | PathLike[str] | None = None,
    optimizer: Optimizer | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    seed: int | None = None,
    schedule: Schedule | None = None,
    has_aux: bool = False,
    projection: Projection | None = None,
    average: Average | None = None,
    tol: float | None = None,
    validation: Tree | None = None,
    test: Tree | None = None,
    metrics: Mapping[str, Figure] | None = None,
    eval_every: int | None = None,
    eval_batch_size: int | None = None,
    patience: int | None = None,
    restore_best: bool = False,
    select: str | None = None,
    mode: Literal["min", "max"] | None = None,
    state: Tree | None = None,
    trainable: Tree | None = None,
    record_params: bool = False,
    history_length: int | None = None,
    engine: EngineName = "auto",
    memory: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Run], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    assume_same: Assumed = (),
) -> Run:
    """Train `params` on `data`. It works under `jax.jit`, `jax.vmap` and `jax.grad` too.

    Args:
        loss: `(params, batch) -> mean loss`. It may also name `key` (fresh each step),
            `training`, `step`, and `state` (it then returns `(value, new_state)`).
        params: Any pytree, a Flax or Equinox model, or a function `key -> params`.
        data: A pytree of arrays that share their first axis. Or batches of that kind, from an
            iterator, from a loader, or from a function that returns an iterator for each epoch.
        learning_rate: Needed unless the optimizer is built or has its own; 1e-3 for our Adam.
        settings: Further values, each for whichever names it of the loss, a metric, the optimizer's
            factory, the `params` function, the schedule and the projection. A new number compiles
            nothing, wherever it can be traced.
        resume: An earlier run of this call, the file it was saved to, or its checkpoint folder.
            Only the missing steps are done.
        optimizer: A factory such as `jd.sgd` or `optax.lion`, the name of one of ours, or a built
            optax transformation. The default is `jd.adam`, with a `shared_scale` for any params
            that the projection ties together.
        epochs, steps: The budget; exactly one.
        batch_size: None for batch descent. `drop_last=True` skips a short last batch.
        shuffle, seed: A new order each epoch, unless `shuffle=False`; the seed is 0 by default.
        schedule: A factor on the rate: "cosine", "linear", "inverse_time", "warmup_cosine", or a
            function of the step.
        has_aux: The loss returns `(value, aux)` or `(value, new_state, aux)`. Each scalar of the
            dict `aux` is a metric, and its means in training are in `history.aux`.
        projection: `params -> params`, applied after each update, as in `optax.projections`.
        average: Evaluate and return an average of the weights: a decay such as 0.99 for
            `optax.ema`, or "polyak" for the mean over all the steps.
        tol: Stop once the norm of the (projected) gradient over all the data is below it.
        validation, metrics: Held-out data, and a dict of functions like the loss. They are
            evaluated each epoch, or each `eval_every` steps.
        test: Rows that choose nothing. They give `test_loss` and `test_metrics` at the end.
        eval_batch_size: Report each figure as a mean over batches of this size, for a loss that
            couples its rows and cannot take them all at once.
        patience: Stop after this many evaluations with no gain, and return the best params seen.
        restore_best: Return the best params seen, without stopping early. See `Run.best_step`.
        select, mode: The score to follow, such as `select="accuracy", mode="max"`.
        state: What the loss carries from step to step, without training it.
        trainable: A prefix of `params` with booleans; False freezes.
        record_params, history_length: Keep the params' path; bound the history (1,000 entries).
        engine: "auto", "xla" or "fused".
        memory: The budget in bytes; half of the device's memory by default.
        progress: True or False; by default, a bar shows if someone is watching a long run.
        callback: Called with the `Run` so far after each evaluation, or each epoch. If it returns
            True, the call ends there.
        checkpoint: A folder. The same call again resumes from it.
        assume_same: What is unchanged since the work that is resumed, where that cannot be checked
            or takes too long: a loader's "data", or the "code" under another JAX or in a callback.

    Returns:
        A `Run`, with the trained `params`, their `loss` on all the data, `status` and `history`.

    >>> x = np.linspace(-1, 1, 50)
    >>> def loss(line, batch):
    ...     x, y = batch
    ...     return jd.losses.half_mean_squared_error(line["slope"] * x + line["offset"], y)
    >>> run = jd.fit(loss, {"slope": 0, "offset": 0}, (x, 2 * x + 1), optimizer=jd.sgd,
    ...              learning_rate=0.5, batch_size=10, epochs=30)
    >>> print(f"{run.params['slope']:.3f} {run.params['offset']:.3f}")
    2.000 1.000
    """
    return _run(locals())


@with_hints
@keeping_its_work
def minimize(
    f: Figure,
    x0: Tree,
    *,
    learning_rate: chex.Numeric | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: Run | str | PathLike[str] | None = None,
    optimizer: Optimizer | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    shuffle: bool = True,
    seed: int | None = None,
    schedule: Schedule | None = None,
    has_aux: bool = False,
    projection: Projection | None = None,
    average: Average | None = None,
    tol: float | None = None,
    validation: Tree | None = None,
    test: Tree | None = None,
    metrics: Mapping[str, Figure] | None = None,
    eval_every: int | None = None,
    eval_batch_size: int | None = None,
    patience: int | None = None,
    restore_best: bool = False,
    select: str | None = None,
    mode: Literal["min", "max"] | None = None,
    state: Tree | None = None,
    trainable: Tree | None = None,
    record_params: bool = False,
    history_length: int | None = None,
    engine: EngineName = "auto",
    memory: int | None = None,
    progress: bool | None = None,
    callback: Callable[[Run], object] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    assume_same: Assumed = (),
) -> Run:
    """Descend a function, for `steps` steps. It is `fit` with no data.

    Args:
        f: `params -> one number`. It may also name `key`, `training`, `step`, `state` and any
            setting.
        x0: The start: any pytree or model, or a function `key -> params`.
        learning_rate, optimizer, steps, tol: As for `fit`, and so are all the others.

    Returns:
        A `Run`, with the `params` reached, their `loss`, a `status` and a `history`.

    >>> run = jd.minimize(lambda t: t[0]**2 + t[1]**2, [1, 3], optimizer="sgd",
    ...                   learning_rate=0.1, steps=1000, tol=1e-4)
    >>> run.status, run.steps
    ('converged', 50)
    """
    return _run(locals() | {"loss": f, "params": x0})
