"""Values and pytrees as JSON that refers to arrays by name. Decoding imports and runs nothing."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdescent.core.keys import from_bits, key_impl, raw_bits
from jaxdescent.core.layout import Slot
from jaxdescent.results.record import to_device

_LIBRARIES = {
    "jax.nn": jax.nn,
    "jax.numpy": jnp,
}  # whose functions, as activations, keep their names


class Unsaved(str):
    """Stands for an object that is code rather than data."""


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """The names and children of a pytree node; None for a leaf."""
    met = iter([False])
    found, tree = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(met, True))
    if jax.tree_util.treedef_is_leaf(tree) and tree.num_leaves == 1:
        return None
    if isinstance(node, dict):
        return list(node.items())
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in found]


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Any]] = {}  # with the array, so that its id stays its own

    def _stored(self, array: Any) -> str:
        """Once, however many places hold it."""
        name, _ = self._names.setdefault(id(array), (str(len(self.arrays)), array))
        self.arrays[name] = np.asarray(array)
        return name

    def _leaf(self, value: Any) -> Any:
        if impl := key_impl(value):
            return {"key": self._stored(raw_bits(value)), "impl": impl}
        if isinstance(value, jax.Array):
            return {"jax": self._stored(value)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSMm":
            return {"numpy" if isinstance(value, np.ndarray) else "scalar": self._stored(value)}
        if isinstance(value, Slot):
            dtype = value.dtype and value.dtype.name
            return {"slot": [value.role, value.index, dtype, value.key_impl, *(value.part or ())]}
        if isinstance(value, Unsaved):
            return {"unsaved": value}
        if isinstance(value, bool | int | str):
            return value
        if isinstance(value, float | complex):  # as text, since JSON has no NaN or infinity
            return {type(value).__name__: repr(value)}
        name = getattr(value, "__name__", "")
        for library, module in _LIBRARIES.items():
            if vars(module).get(name) is value:
                return {"function": name, "library": library}
        return {"unsaved": name or repr(value)}

    def __call__(self, value: Any) -> Any:
        if value is None:
            return None
        children = _children(value)
        if children is None:
            return self._leaf(value)
        items = [[self(name), self(child)] for name, child in children]
        if type(value) in (list, tuple):
            return {type(value).__name__: [child for _, child in items]}
        if isinstance(value, dict):
            return {"ordered" if isinstance(value, collections.OrderedDict) else "dict": items}
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
        return {"named_tuple" if is_named_tuple else "object": items, "class": type(value).__name__}


@functools.cache
def _tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> Any:  # no module holds the class, so pickle could not find it
        return _named_tuple, (name, self._asdict())

    return type(name, (collections.namedtuple(name, fields),), {"__reduce__": reduce})


def _named_tuple(name: str, fields: dict[str, Any]) -> Any:
    return _tuple_class(name, tuple(fields))(**fields)


class Decoder:
    def __init__(self, arrays: dict[str, np.ndarray]):
        self.arrays = arrays
        self.stand_ins: set[str] = set()  # the classes and functions that could not be rebuilt

    def _items(self, items: list[Any]) -> Iterator[tuple[Any, Any]]:
        return ((self(name), self(child)) for name, child in items)

    def __call__(self, code: Any) -> Any:
        match code:
            case {"key": name, "impl": impl}:
                return from_bits(self.arrays[name], impl)
            case {"jax": name}:
                return to_device(self.arrays[name])
            case {"numpy": name}:
                return self.arrays[name]
            case {"scalar": name}:
                return self.arrays[name][()]
            case {"slot": [role, index, dtype, impl, *part]}:
                where = (part[0], tuple(part[1])) if part else None
                return Slot(role, index, dtype and jnp.dtype(dtype), impl, part=where)
            case {"float": text}:
                return float(text)
            case {"complex": text}:
                return complex(text)
            case {"function": name, "library": library} if name in vars(_LIBRARIES[library]):
                return vars(_LIBRARIES[library])[name]
            case {"unsaved": name} | {"function": name}:
                self.stand_ins.add(name)
                return Unsaved(name)
            case {"list": children}:
                return list(map(self, children))
            case {"tuple": children}:
                return tuple(map(self, children))
            case {"dict": items}:
                return dict(self._items(items))
            case {"ordered": items}:
                return collections.OrderedDict(self._items(items))
            case {"named_tuple": items, "class": name}:
                fields = dict(self._items(items))
                return _named_tuple(name, fields)
            case {"object": items, "class": name}:
                self.stand_ins.add(name)
                return dict(self._items(items))
        return code
