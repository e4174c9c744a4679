"""Opens data that comes a batch at a time: an iterator, a loader, or a function that gives one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxdescent.trace.batches import BatchReader, copied, nbytes
from jaxdescent.trace.data import is_typed_out

AFRESH = "pass a loader, or a function that returns a fresh iterator"


def is_loader(data: Any) -> bool:
    is_array = any(hasattr(data, name) for name in ("__array__", "__array_interface__", "shape"))
    if (
        is_array
        or isinstance(data, Sequence | Set | Mapping)
        or not jax.tree_util.all_leaves([data])
    ):
        return False
    return isinstance(data, Iterable) or callable(data)


def one_pass(source: Any, argument: str) -> Iterator[Any]:
    opened = source if isinstance(source, Iterable) else source()
    if (
        not isinstance(opened, Iterable)
        or isinstance(opened, tuple | Mapping)
        or hasattr(opened, "shape")
    ):
        raise TypeError(
            f"{argument} is a function that returned a {type(opened).__name__}; return an iterator "
            "or a list of batches"
        )
    iterator = iter(opened)  # only once, since that rewinds a loader that is its own iterator
    with suppress(StopIteration):
        while True:
            yield next(iterator)


def first_of(batches: Iterator[Any], argument: str) -> Any:
    if (batch := next(batches, None)) is None:
        raise ValueError(f"{argument} gave no batches; if it has been used up, {AFRESH}")
    return batch


def joined(source: Any, argument: str, data: Any, most_bytes: int) -> Any:
    """One pass over held-out batches, as one batch that is laid out as `data` is."""
    batches = one_pass(source, argument)
    read = BatchReader(first_of(batches, argument), argument, jax.tree.leaves(data, is_typed_out))
    parts, total = [read.first.leaves], 0
    for number, batch in enumerate(batches, 2):
        parts.append(copied(read(batch, number)))
        if (total := total + nbytes(parts[-1])) > most_bytes:
            raise MemoryError(
                f"{argument} is a loader with over {most_bytes:,} bytes of batches, which are all "
                "held at once; make it end sooner, or pass memory-mapped arrays"
            )
    return read.first.tree.unflatten(map(np.concatenate, zip(*parts, strict=True)))
