"""From a JAX function of one lane to an optimized `Routine`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxdescent.compiler import fusion, reuse
from jaxdescent.compiler.decompositions import DECOMPOSITIONS
from jaxdescent.compiler.loops import Routine
from jaxdescent.compiler.lowering import lower
from jaxdescent.compiler.stablehlo import read_module
from jaxdescent.core.errors import UnsupportedError
from jaxdescent.trace.cache import lower_flat

FAULTS_RAISE = False  # the tests set this, so that a fault cannot pass as a lack


@contextmanager
def failures_as_unsupported() -> Iterator[None]:
    """A fault in this compiler must not end a job that XLA can run. The reason reports it."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        if FAULTS_RAISE:
            raise
        raise UnsupportedError(f"this program: compiling it failed with {error!r}") from error


def optimize(routine: Routine) -> Routine:
    body = fusion.drop_dead_stores(routine.body)
    fusion.mark_varying(body)
    body = fusion.drop_dead_stores(fusion.fuse(fusion.inline(body)))
    return routine._replace(body=reuse.update_in_place(body))


def routine_of(function: Callable[[Any, Any], Any], lane: Any, inputs: Any) -> tuple[Routine, Any]:
    """The routine for `function(lane, inputs)`, and the shapes of its results."""
    lowered, result_tree = lower_flat(function, (lane, inputs), DECOMPOSITIONS, keep_unused=True)
    with failures_as_unsupported():
        program = read_module(lowered.compiler_ir("stablehlo"))
        routine = optimize(lower(program, len(jax.tree.leaves(lane))))
    results = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in program.results]
    return routine, result_tree.unflatten(results)
