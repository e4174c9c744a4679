"""Users' functions, traced afresh on every call and identified by what they compute.

A `Traced` is a pytree. Its leaves are the arrays that the function closed over, so they reach
compiled code as arguments; its structure carries a digest of the traced program.
"""

import hashlib
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import numpy as np
from jax.extend import core

from jaxdescent.core.keys import from_bits, key_impl, raw_bits

# Derivative rules are opaque closures, fresh on each trace. Gradients are traced, so the digest
# of the gradient's program covers what these rules do.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}
_IDENTITY = re.compile(r"0x[0-9a-f]{8,}")


def shape_of(tree: chex.ArrayTree) -> Any:
    """The tree with each array replaced by its shape and dtype."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def array_digest(array: Any) -> str:
    """A digest of an array's type, shape and values."""
    array = np.asarray(raw_bits(array))
    content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{array.dtype.str}{array.shape}{content.hexdigest()}"


def once_for_each[K, T](function: Callable[[K], T]) -> Callable[[K], T]:
    """Remembers a result for as long as its argument lives, as the jaxprs of JAX's functions do."""
    known: weakref.WeakKeyDictionary[K, T] = weakref.WeakKeyDictionary()

    def remembering(argument: K) -> T:
        if argument not in known:
            known[argument] = function(argument)
        return known[argument]

    return remembering


@once_for_each
def _text(jaxpr: core.Jaxpr) -> str:
    return "".join(_lines(jaxpr))


def _describe(value: Any) -> str:
    if isinstance(value, core.ClosedJaxpr):
        return "".join([_text(value.jaxpr), *map(array_digest, value.consts)])
    if isinstance(value, core.Jaxpr):
        return _text(value)
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe, value))})"
    if isinstance(value, np.ndarray | jax.Array):
        return array_digest(value)
    return repr(value)


def _literal(literal: Any) -> str:
    if literal.aval.shape or not isinstance(literal.aval.dtype, np.dtype):
        return array_digest(literal.val)
    return f"{np.asarray(literal.val).item()!r}{_type_name(literal.aval)}"


def describe_operation(eqn: core.JaxprEqn) -> str:
    params = [
        # A callback cannot be looked into, so only the very same one counts as equal.
        hex(id(value)) if name == "callback" else _describe(value)
        for name, value in sorted(eqn.params.items())
        if name not in _DERIVATIVE_RULES and name != "name"
    ]
    return f"{eqn.primitive.name}{params}"


def _lines(jaxpr: core.Jaxpr) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def define(variables: Sequence[Any]) -> str:
        for variable in variables:
            numbers.setdefault(variable, len(numbers))
        return " ".join(f"{getattr(v.aval, 'shape', '')}{_type_name(v.aval)}" for v in variables)

    def use(atoms: Sequence[Any]) -> str:
        return " ".join(
            _literal(a) if isinstance(a, core.Literal) else str(numbers[a]) for a in atoms
        )

    yield f"{{{define([*jaxpr.constvars, *jaxpr.invars])};"
    for eqn in jaxpr.eqns:
        yield f"{describe_operation(eqn)}{use(eqn.invars)}>{define(eqn.outvars)};"
    yield f"{use(jaxpr.outvars)}}}"


def _type_name(aval: Any) -> str:
    dtype = getattr(aval, "dtype", None)
    return dtype.char if isinstance(dtype, np.dtype) and dtype.kind != "V" else str(dtype)


@dataclass(frozen=True)
class Code:
    """One trace. `digest` holds within a process, `lasting_digest` across processes."""

    digest: str
    lasting_digest: str = field(compare=False, repr=False)
    shapes: tuple[tuple[int, ...], ...] = field(compare=False, repr=False)
    jaxpr: core.Jaxpr = field(compare=False, repr=False)
    outputs: Any = field(compare=False, repr=False)
    key_impls: tuple[str | None, ...] = field(compare=False, repr=False)  # of what it closed over


def _shapes(args: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(np.shape(leaf) for leaf in jax.tree.leaves(args))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function traced at one or more sets of argument shapes."""

    closed_over: tuple[list[Any], ...]
    codes: tuple[Code, ...] = field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        index = [code.shapes for code in self.codes].index(_shapes(args))
        code = self.codes[index]
        closed_over = list(map(from_bits, self.closed_over[index], code.key_impls))
        results = jax.core.eval_jaxpr(code.jaxpr, closed_over, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(code.outputs), results)

    @property
    def outputs(self) -> Any:
        """The shapes and dtypes of what the first trace returns."""
        return self.codes[0].outputs


def lasting_digests(tree: chex.ArrayTree) -> tuple[str, ...]:
    """Of each trace in a pytree."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return tuple(c.lasting_digest for node in nodes if isinstance(node, Traced) for c in node.codes)


def full_precision() -> Any:
    """An accelerator would round float32 matmuls to 10 bits or fewer, unless told not to."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jax.default_matmul_precision(
        chosen or (None if jax.default_backend() == "cpu" else "highest")
    )


def _closed_over(array: Any, variable: core.Var) -> Any:
    """In the type that the program takes it in: a 64-bit array may outlive `jax_enable_x64`."""
    dtype = variable.aval.dtype  # type: ignore[attr-defined]
    if key_impl(array) or array.dtype == jax.dtypes.canonicalize_dtype(dtype):
        return raw_bits(array)
    return np.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace `function` at the shapes of `args`."""
    # The fresh lambda defeats JAX's cache, which would miss a closure whose value has changed.
    with full_precision():
        closed, outputs = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(
            *shape_of(args)
        )
    text = "".join(_lines(closed.jaxpr)) + str(jax.tree.structure(outputs))
    digest, lasting = (
        hashlib.sha256(version.encode()).hexdigest() for version in (text, _IDENTITY.sub("", text))
    )
    code = Code(
        digest, lasting, _shapes(args), closed.jaxpr, outputs, tuple(map(key_impl, closed.consts))
    )
    return Traced((list(map(_closed_over, closed.consts, closed.jaxpr.constvars)),), (code,))


def joined(*traces: Traced) -> Traced:
    """Traces of one function at different shapes, as one."""
    return Traced(tuple(t.closed_over[0] for t in traces), tuple(t.codes[0] for t in traces))


def trace_each(function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]) -> Traced:
    return joined(*(trace(function, *args) for args in argument_lists))


def is_transformed() -> bool:
    """Whether the caller is inside `jax.jit`, `jax.vmap`, `jax.grad` or the like."""
    with jax.core.eval_context():
        plain = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() != plain
