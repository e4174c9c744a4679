"""Which params a projection ties to one another, read from its traced program.

Each element of a value gets a label: the number of a param that it depends on, or NONE. Where two
labels meet, their params are tied. An operation that is not known ties all that it reads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxdescent.core.flat import Operation, bind, flatten, opened
from jaxdescent.core.splits import ELEMENTWISE
from jaxdescent.core.traced import Traced

NONE = -1
_MOVING = (
    "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack"
)
# These only move elements, of so many of their inputs. Any others are indices.
_MOVED = dict.fromkeys(_MOVING.split(), 2**30) | {
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "gather": 1,
}


class _Labels:
    def __init__(self, jaxpr: Any, held: Sequence[Any], arguments: Sequence[np.ndarray]):
        self.flat = flat = flatten(jaxpr)
        known = flat.constants | dict(zip(flat.inputs, held, strict=False))
        self._known = {n: x for n, x in known.items() if not isinstance(x, jax.core.Tracer)}
        self._makers = {number: op for op in flat.operations for number in op.outputs}
        self._labels = dict(zip(flat.inputs[len(held) :], arguments, strict=False))
        self.ties = [np.zeros((2, 0), np.int32)]
        for op in flat.operations:
            if not self._labels.keys().isdisjoint(op.inputs):
                for number, label in zip(op.outputs, self._results(op), strict=False):
                    self._labels[number] = np.broadcast_to(label, flat.types[number].shape)

    def of(self, number: int) -> np.ndarray:
        return self._labels.get(
            number, np.broadcast_to(np.int32(NONE), self.flat.types[number].shape)
        )

    def _value(self, number: int) -> Any:
        """Raises KeyError if it depends on an argument."""
        if number not in self._known:
            eqn, inputs, outputs = self._makers[number]
            results = bind(eqn, list(map(self._value, inputs)), eqn.params)
            self._known.update(zip(outputs, results, strict=True))
        return self._known[number]

    def meet(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        pairs = np.stack(np.broadcast_arrays(first, second))
        self.ties.append(pairs[:, (pairs[0] != pairs[1]) & (pairs.min(axis=0) > NONE)])
        return pairs.max(axis=0)

    def _along(self, labels: np.ndarray, axes: Any) -> np.ndarray:
        joint = labels.max(axis=axes, keepdims=True, initial=NONE)
        self.meet(labels, joint)
        return joint

    def _of_branch(self, branch: Any, labels: list[np.ndarray]) -> list[np.ndarray]:
        inner = _Labels(*opened(branch), labels)
        self.ties += inner.ties
        return list(map(inner.of, inner.flat.outputs))

    def _moved(self, op: Operation, labels: list[np.ndarray]) -> Sequence[Any] | None:
        eqn, name, params = op.eqn, op.eqn.primitive.name, op.eqn.params
        if name == "cond":  # as in `jnp.diag`, which has a branch for each platform
            return self._of_branch(params["branches"][int(self._value(op.inputs[0]))], labels[1:])
        if name in _MOVED:
            indices = map(self._value, op.inputs[_MOVED[name] :])
            filled = params | ({"fill_value": NONE} if name == "gather" else {})
            return bind(eqn, [*labels[: _MOVED[name]], *indices], filled)
        if name.startswith("scatter"):
            where = self._value(op.inputs[1]), labels[2], params["dimension_numbers"]
            placed = jax.lax.scatter(np.full_like(labels[0], NONE), *where, mode=params["mode"])
            if (placed > NONE).sum() == (labels[2] > NONE).sum():  # else some share a place
                return [self.meet(labels[0], np.asarray(placed))]
        return None

    def _results(self, op: Operation) -> Sequence[np.ndarray]:
        name, params, labels = op.eqn.primitive.name, op.eqn.params, list(map(self.of, op.inputs))
        if name in ELEMENTWISE:
            return [functools.reduce(self.meet, labels)]
        if "axes" in params and name.startswith(("reduce_", "argm")):
            axes = tuple(params["axes"])
            return [self._along(labels[0], axes).squeeze(axes)]
        if name == "sort" or name.startswith("cum"):
            axis = params["dimension" if name == "sort" else "axis"]
            return [self._along(functools.reduce(self.meet, labels), axis)] * len(op.outputs)
        try:
            if moved := self._moved(op, labels):
                return list(map(np.asarray, moved))
        except KeyError:  # the indices are not constant
            pass
        return [self._along(np.concatenate([x.ravel() for x in labels]), 0)[0]] * len(op.outputs)


def tied_groups(project: Traced) -> list[np.ndarray] | None:
    """For each trained leaf, the numbers of its elements' groups. None if it has only bounds."""
    ends = np.cumsum([0, *(leaf.size for leaf in project.outputs)])
    numbers = [
        np.arange(start, start + leaf.size, dtype=np.int32).reshape(leaf.shape)
        for start, leaf in zip(ends, project.outputs, strict=False)
    ]
    with jax.ensure_compile_time_eval():
        labels = _Labels(project.codes[0].jaxpr, project.closed_over[0], numbers)
    for own, result in zip(numbers, labels.flat.outputs, strict=True):
        labels.meet(own, labels.of(result))
    ties, count = np.concatenate(labels.ties, axis=1), ends[-1]
    if not ties.size:
        return None
    graph = sparse.coo_array((np.ones(ties.shape[1], bool), ties), (count, count))
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    return [groups[own] for own in numbers]


def scales_each_param(update: Traced, params: Sequence[Any]) -> bool:
    """Whether it takes the root or the sign of an array like the params, or divides by one."""
    flat = flatten(update.codes[0].jaxpr)
    sizes = {leaf.size for leaf in params} | {sum(leaf.size for leaf in params)}
    spread = {
        op.outputs[0] for op in flat.operations if op.eqn.primitive.name == "broadcast_in_dim"
    }
    return any(
        flat.types[inputs[-1]].size in sizes - {1} and inputs[-1] not in spread
        for eqn, inputs, _ in flat.operations
        if eqn.primitive.name in ("sqrt", "rsqrt", "sign", "div")
    )
