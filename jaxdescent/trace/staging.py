"""Traces the caller's loss, metrics and optimizer into a lane's `Program`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxdescent.core.blocks import Blocks, block_sizes
from jaxdescent.core.cost import cost_of
from jaxdescent.core.program import Measure, Program, loss_gradient
from jaxdescent.core.rows import Rows
from jaxdescent.core.state import Point
from jaxdescent.core.timeline import Batching
from jaxdescent.core.traced import Traced, trace, trace_each
from jaxdescent.trace.after_update import extended, projected, warn_if_unsuited
from jaxdescent.trace.checks import one_of
from jaxdescent.trace.config import RECENT_LOSS, Config
from jaxdescent.trace.coupling import tied_groups
from jaxdescent.trace.footprint import EVALUATION_BYTES, GRADIENT_BYTES, choose_blocks, streams
from jaxdescent.trace.objective import Objective
from jaxdescent.trace.optimizers import Factory, trace_optimizer
from jaxdescent.trace.timing import steps_test_tol

_BY_BATCHES = "pass eval_batch_size= for a mean over batches of that size, or raise `memory`"
_BY_STEPS = "give a batch_size (and if need be an eval_batch_size), or raise `memory`"


def _refuse_unless_whole(gradient: Traced, data: Rows, memory: int | None) -> None:
    needed = cost_of(gradient).peak_bytes + data.nbytes
    if memory is not None and data.count and (streams(data, memory) or needed > memory):
        raise MemoryError(
            f"this optimizer calls the loss on all of data at once, which would need {needed:,} "
            f"bytes, too much for the budget of {memory:,}; {_BY_STEPS}"
        )


class Staged(NamedTuple):
    program: Program
    opt_state: Any  # see `Job`
    score_names: tuple[str, ...]  # up to those on the test rows
    aux: dict[str, int]  # for each aux of training, the score that has it on the data, or -1


def _names(config: Config, objective: Objective) -> tuple[tuple[str, ...], dict[str, int]]:
    """The last two fields of `Staged`, once the loss has been traced."""
    evaluated = objective.aux_names.get(False, ())
    if twice := config.metrics.keys() & evaluated:
        raise ValueError(f"both metrics and the loss's aux have {min(twice)!r}; rename one of them")
    own = [f"aux/{n}" if n in ("loss", "validation_loss", RECENT_LOSS) else n for n in evaluated]
    second = ["validation_loss"] * config.holds_out + [RECENT_LOSS] * config.has_recent_loss
    names = ("loss", *second, *config.metrics, *own)
    one_of("select", config.selected, names)
    first = len(names) - len(own)
    if config.holds_out:  # see `Program.in_order`
        first = len(names) + (len(names) - 1) * bool(config.test.count)
    columns = {name: first + place for place, name in enumerate(evaluated)}
    return names, {name: columns.get(name, -1) for name in objective.aux_names.get(True, ())}


def trace_program(
    config: Config,
    objective: Objective,
    factory: Factory,
    start: Point,
    batching: Batching,
    schedule: Traced | None,
    memory: int | None,
) -> Staged:
    """`memory` is the budget in bytes, or None under a JAX transformation."""
    data, validation = config.folds[0] if config.folds else (config.data, config.validation)
    key, point, held_out = objective.key_shape, start, config.holds_out

    def traced(function: Callable[..., object], rows: Rows, sizes: list[int]) -> Traced:
        return trace_each(function, [(point, rows.shapes(size), key) for size in sizes])

    def blocks(
        function: Traced, rows: Rows, limits: tuple[int, int], what: str, fix: str
    ) -> Blocks | None:
        def refusal(need: str) -> str:
            return (
                f"{what} cannot be taken a few rows at a time (it couples its rows, draws noise "
                f"for them all, or is in a cond or while_loop), and all at once {need}; {fix}"
            )

        return choose_blocks(function, point, rows, key, memory, limits, refusal)

    def measure(rows: Rows, name: str, metrics: bool) -> Measure:
        function = functools.partial(objective.measure, metrics=metrics)
        size = config.eval_batch_size
        if size and size < rows.count:
            return Measure(
                traced(function, rows, block_sizes(rows.count, size)), Blocks(size, True)
            )
        whole = traced(function, rows, [rows.count])
        what = f"the loss{' and metrics' * bool(metrics and objective.metrics)} on {name}"
        return Measure(whole, blocks(whole, rows, EVALUATION_BYTES, what, _BY_BATCHES))

    sizes = [batching.size or data.count, *([batching.tail] if batching.tail else [])]
    gradient = traced(objective.gradient, data, sizes)
    # A state typed as 0 that becomes 0.5 must be carried as a float from the start.
    while (dtypes := [x.dtype for x in gradient.outputs[1]]) != [x.dtype for x in point.state]:
        point = start._replace(
            state=[x.astype(t) for x, t in zip(start.state, dtypes, strict=True)]
        )
        gradient = traced(objective.gradient, data, sizes)

    loss_inputs = [(data.shapes(size), key) for size in sizes]
    own_schedule = trace(objective.factor, point, np.int32(0)) if objective.schedule else None
    factor = schedule and (own_schedule or schedule).outputs
    project = (
        trace(functools.partial(projected, objective), point) if objective.projection else None
    )
    shapes, groups = (point, factor, loss_inputs), tied_groups(project) if project else None
    parts = trace_optimizer(factory.under(groups), objective, *shapes)
    if project and not factory.is_default:
        warn_if_unsuited(parts, bool(groups), point)
    init, update, to_evaluate, calls_loss, opt_state = extended(
        parts, project, config.average, *shapes
    )
    gradient_blocks = tol_blocks = None
    if not batching.size and calls_loss:
        _refuse_unless_whole(gradient, data, memory)
    elif not batching.size:
        gradient_blocks = blocks(gradient, data, GRADIENT_BYTES, "the gradient on data", _BY_STEPS)
    on_data = measure(data, "data", metrics=not held_out)
    if on_data.blocks and on_data.blocks.averaged:
        tol_blocks = on_data.blocks
    elif config.tol is not None and memory is not None:
        tested = traced(functools.partial(loss_gradient, on_data.traced), data, [data.count])
        tol_blocks = blocks(tested, data, EVALUATION_BYTES, "the gradient for tol", _BY_BATCHES)
    try:
        on_test = measure(config.test, "test", True) if config.test.count else None
    except (TypeError, ValueError) as error:
        measure(data, "data", True)  # so that a fault of a metric is not laid on the rows
        raise ValueError(f"test cannot be scored ({error}); give it the shapes of data") from error
    patience = config.patience and np.asarray(min(config.patience, 2**31 - 1), np.int32)
    score_names, aux = _names(config, objective)
    program = Program(
        init=init,
        gradient=gradient,
        update=update,
        to_evaluate=to_evaluate,
        project=project,
        on_data=on_data,
        on_validation=measure(validation, "validation", True) if held_out else None,
        on_test=on_test,
        schedule=own_schedule,
        tol=None if config.tol is None else config.tol.astype(objective.dtype),
        patience=patience,
        gradient_blocks=gradient_blocks,
        tol_blocks=tol_blocks,
        update_calls_loss=calls_loss,
        steps_test_tol=steps_test_tol(batching, config),
        counts_steps=objective.counts_steps,
        has_keys=key is not None,
        watched=score_names.index(config.selected) - held_out if patience else 0,
        sign=-1 if patience and config.mode == "max" else 1,
    )
    return Staged(program, opt_state, score_names, aux)
