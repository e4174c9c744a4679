"""What a traced program costs one lane, read from its shapes alone."""

import math
from typing import Any, NamedTuple

from jax.extend import core

from jaxdescent.core.traced import Traced, once_for_each


class Cost(NamedTuple):
    operations: int
    flops: int  # in matmuls and convolutions
    convolution_flops: int
    elements: int  # written by all operations
    code: int  # operations as they are compiled: those of a loop count once
    peak_bytes: int  # of intermediate values alive at once


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _bytes(variable: Any) -> int:
    return _size(variable) * getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)


def _flops(eqn: core.JaxprEqn) -> int:
    if eqn.primitive.name == "dot_general":
        shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        depth = math.prod(shape[axis] for axis in eqn.params["dimension_numbers"][0][0])
    elif eqn.primitive.name == "conv_general_dilated":
        shape = eqn.invars[1].aval.shape  # type: ignore[attr-defined]
        depth = math.prod(shape) // max(1, shape[eqn.params["dimension_numbers"].rhs_spec[0]])
    else:
        return 0
    return 2 * depth * _size(eqn.outvars[0])


@once_for_each
def _cost(jaxpr: core.Jaxpr) -> Cost:
    last_use = {id(v): i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars}
    last_use.update({id(v): len(jaxpr.eqns) for v in jaxpr.outvars})
    freed = [0] * (len(jaxpr.eqns) + 1)
    operations = code = flops = convolutions = elements = alive = peak = 0
    for position, eqn in enumerate(jaxpr.eqns):
        inner = [_cost(sub) for sub in core.jaxprs_in_params(eqn.params)]
        repeats = eqn.params.get("length", 1)
        is_convolution = eqn.primitive.name == "conv_general_dilated"
        own = Cost(1, _flops(eqn), _flops(eqn) * is_convolution, sum(map(_size, eqn.outvars)), 1, 0)
        for part in inner or [own]:
            code += part.code
            operations += repeats * part.operations
            flops += repeats * part.flops
            convolutions += repeats * part.convolution_flops
            elements += repeats * part.elements
        for variable in eqn.outvars:
            alive += _bytes(variable)
            freed[last_use.get(id(variable), position)] += _bytes(variable)
        peak = max(peak, alive + max((part.peak_bytes for part in inner), default=0))
        alive -= freed[position]
    return Cost(operations, flops, convolutions, elements, code, peak)


_FACTORIZATIONS = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve
"""


@once_for_each
def _most_matrices(jaxpr: core.Jaxpr) -> int:
    counts = [_most_matrices(inner) for inner in core.subjaxprs(jaxpr)]
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _FACTORIZATIONS.split():
            counts += [math.prod(v.aval.shape[:-2]) for v in eqn.invars]  # type: ignore[attr-defined]
    return max(counts, default=0)


def most_matrices(*programs: Traced) -> int:
    """The most matrices that one operation factorizes or solves with; 0 if none does."""
    return max(_most_matrices(program.codes[0].jaxpr) for program in programs)


def cost_of(*programs: Traced) -> Cost:
    """The cost of running each program once, at the shapes it was first traced with."""
    costs = [_cost(program.codes[0].jaxpr) for program in programs]
    return Cost(*map(sum, zip(*costs, strict=True)))
