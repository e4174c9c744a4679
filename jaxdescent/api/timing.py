"""Turns the budget, the schedule and the reporting arguments into a clock and a timeline."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.api.arguments import MOST_STEPS
from jaxdescent.lane.timeline import Batching, Timeline, ceil_div, history_stride
from jaxdescent.lane.traced import Traced, trace
from jaxdescent.methods.schedules import SCHEDULES

HISTORY_LENGTH = 1000
HISTORY_ENTRIES = 2**22  # by default, over all the lanes of a sweep
GUARD_STEPS = 16  # guarding the params costs about as much as a step's update


def read_batching(rows: int, args: dict[str, Any]) -> Batching:
    size = args["batch_size"]
    if size is not None and size > rows and args["drop_last"]:
        raise ValueError(
            f"batch_size is {size} but data has {rows} rows, so drop_last=True leaves nothing to "
            "train on; lower batch_size"
        )
    whole = size is None or size >= rows
    return Batching(rows, None if whole else size, args["drop_last"], args["shuffle"])


def read_timeline(batching: Batching, args: dict[str, Any], lanes: int, halvings: int) -> Timeline:
    epoch = batching.steps_per_epoch
    steps = args["steps"] or args["epochs"] * epoch
    if steps > MOST_STEPS:
        name = "steps" if args["steps"] else "epochs"
        raise ValueError(f"{name} gives {steps:,} steps; a run takes at most {MOST_STEPS:,}")
    length = args["history_length"] or max(1, min(HISTORY_LENGTH, HISTORY_ENTRIES // lanes))
    stride = history_stride(steps, epoch, length)
    # Where a lane is guarded must not depend on the other lanes, or it would not match its fit.
    guard = min(history_stride(steps, epoch, HISTORY_LENGTH), 4096)
    if steps > 2 * GUARD_STEPS and not args["record_params"]:
        guard *= ceil_div(GUARD_STEPS, guard)
    reviews = args["validation"] is not None or any(
        args[n] for n in ("metrics", "patience", "eval_every")
    )
    review_every = min(args["eval_every"] or epoch, steps) if reviews else 0
    review_stride = review_every and review_every * ceil_div(ceil_div(steps, review_every), length)
    if not args["patience"]:
        review_every = review_stride  # an evaluation that the history drops would serve nothing
    # In batch descent each step tests its own gradient, which leaves only the last params.
    check_every = 0 if args["tol"] is None else epoch if batching.size else steps
    rungs = tuple(sorted({steps >> n for n in range(1, halvings + 1)} - {0}))
    return Timeline(steps, batching, stride, guard, check_every, review_every, review_stride, rungs)


def trace_schedule(schedule: Any, steps: int, dtype: Any) -> Traced | None:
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
