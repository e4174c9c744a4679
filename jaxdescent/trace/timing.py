"""Turns the budget, the schedule and the reporting arguments into a clock and a timeline."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxdescent.core.timeline import Batching, Timeline, ceil_div, history_stride
from jaxdescent.core.traced import Traced, trace
from jaxdescent.methods.schedules import SCHEDULES
from jaxdescent.trace.config import Config
from jaxdescent.trace.loaders import UNKNOWN_EPOCH

MOST_STEPS = 2**31 - 2**20  # the clock counts in 32 bits, and reads a chunk ahead
HISTORY_LENGTH = 1000
HISTORY_ENTRIES = 2**22  # by default, over all the lanes of a sweep
SNAPSHOT_STEPS = 16  # a snapshot of the params costs about as much as a step's update


def read_batching(rows: int, config: Config) -> Batching:
    if config.loader is not None:
        return Batching(rows * (config.loader.length or UNKNOWN_EPOCH), rows, True, False)
    size = config.batch_size
    if size is not None and size > rows and config.drop_last:
        raise ValueError(
            f"batch_size is {size} but data has {rows} rows, so drop_last=True leaves nothing to "
            "train on; lower batch_size"
        )
    whole = size is None or size >= rows
    return Batching(rows, None if whole else size, config.drop_last, config.shuffle)


def steps_test_tol(batching: Batching, config: Config) -> bool:
    """In batch descent a step has the whole gradient anyway, though not that at an average, nor
    that of an annealed loss in evaluation."""
    is_another = config.average is not None or config.counts_steps
    return config.tol is not None and not batching.size and not is_another


def _multiple(least: int, of: int | None) -> int:
    return ceil_div(least, of) * of if of else least


def read_timeline(
    batching: Batching, config: Config, lanes: int, earlier: Mapping[str, Any]
) -> Timeline:
    """Its history takes over that of the `earlier` call, so its strides are multiples."""
    epoch = batching.steps_per_epoch
    steps = config.steps or (config.epochs or 0) * epoch
    if steps > MOST_STEPS:
        name = "steps" if config.steps else "epochs"
        raise ValueError(f"{name} gives {steps:,} steps; a run takes at most {MOST_STEPS:,}")
    length = config.history_length or max(1, min(HISTORY_LENGTH, HISTORY_ENTRIES // lanes))
    stride = _multiple(history_stride(steps, epoch, length), earlier.get("stride"))
    # A lane's snapshots must not depend on the other lanes, or it would not match its fit.
    snapshot = min(history_stride(steps, epoch, HISTORY_LENGTH), 4096)
    if steps > 2 * SNAPSHOT_STEPS and not config.record_params:
        snapshot *= ceil_div(SNAPSHOT_STEPS, snapshot)
    period = min(config.eval_every or epoch, steps)
    on_data = config.metrics, config.patience, config.eval_every, config.selected != "loss"
    evaluate_every = period if config.holds_out or (any(on_data) and not config.loader) else 0
    evaluation_stride = evaluate_every and evaluate_every * ceil_div(
        ceil_div(steps, evaluate_every), length
    )
    if earlier.get("evaluation_stride", steps) % (config.eval_every or epoch) == 0:
        evaluation_stride = _multiple(evaluation_stride, earlier.get("evaluation_stride"))
    if not config.patience and config.callback is None:
        evaluate_every = evaluation_stride  # one that the history drops would serve nothing
    # Steps that test their own gradient leave only the last params to check.
    check_every = 0 if config.tol is None else steps if steps_test_tol(batching, config) else epoch
    rungs = tuple(sorted({steps >> n for n in range(1, config.halvings + 1)} - {0}))
    periods = stride, snapshot, check_every, evaluate_every, evaluation_stride
    return Timeline(steps, batching, *periods, rungs, period * (config.callback is not None))


def trace_schedule(schedule: Any, steps: int, dtype: DTypeLike) -> Traced | None:
    if schedule is None:
        return None

    def factor(function: Any) -> Traced:
        def at(step: Any) -> Any:
            value = jnp.asarray(function(step))
            if value.shape != ():
                raise ValueError(f"schedule returned shape {value.shape}; return one number")
            return value.astype(dtype)

        return trace(at, np.int32(0))

    if isinstance(schedule, str):
        return factor(lambda step: SCHEDULES[schedule](steps)(step.astype(dtype)))
    try:
        return factor(schedule)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # plain Python: `if`, `math`, lists
        with jax.ensure_compile_time_eval():
            table = np.array([schedule(step) for step in range(steps)], dtype)
        return factor(lambda step: jnp.asarray(table)[step])
