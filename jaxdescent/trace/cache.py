"""Compiled programs, kept by what they compute."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, cast

import jax

from jaxdescent.core.errors import UnsupportedError
from jaxdescent.core.rewriting import Rules, applies, rewritten
from jaxdescent.core.traced import shape_of

MOST_PROGRAMS = 128
PROGRAMS: dict[Hashable, Any] = {}  # in the order of their last use
_pending: set[Future[Any]] = set()
_compilers = ThreadPoolExecutor(4, "jaxdescent-compile")
_lock = threading.Lock()


def key_of(what: Hashable, args: Any) -> Hashable:
    leaves, tree = jax.tree.flatten(args)
    # The structure's text holds the digest of each traced function, without keeping it alive.
    shapes, config = tuple((leaf.shape, leaf.dtype) for leaf in leaves), cast(Any, jax.config)
    return what, str(tree), shapes, config.jax_enable_x64, config.jax_threefry_partitionable


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many small objects, and looking through them for cycles costs a tenth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cached[T](what: Hashable, args: Any, build: Callable[[], T]) -> T:
    """`build()`, unless `what` was built before for arguments of this structure and shape."""
    key = key_of(what, args)
    found = PROGRAMS.get(key)
    if found is None:
        try:
            with _without_collections():
                found = build()
        except UnsupportedError as error:  # finding that out again would cost as much
            found = type(error)(*error.args)
    with _lock:
        PROGRAMS.pop(key, None)
        PROGRAMS[key] = found
        if len(PROGRAMS) > MOST_PROGRAMS:
            del PROGRAMS[next(iter(PROGRAMS))]
    if isinstance(found, UnsupportedError):
        raise type(found)(*found.args)
    return found


def in_background[T](compiler: Callable[..., T], *args: Any) -> Future[T]:
    future = _compilers.submit(compiler, *args)
    _pending.add(future)
    future.add_done_callback(_pending.discard)
    return future


def wait_for_compilers() -> None:
    """Ctrl-C can end this wait. It could not end a worker's."""
    wait(_pending.copy())


def lower_flat(
    function: Callable[..., Any], args: Any, rules: Rules, **jit_options: Any
) -> tuple[Any, Any]:
    """Lower `function(*args)` over one flat list for each argument; also its result's structure."""
    trees = [jax.tree.structure(arg) for arg in args]
    result_tree = []

    def flat(*lists: list[Any]) -> list[Any]:
        result = function(*(tree.unflatten(part) for tree, part in zip(trees, lists, strict=True)))
        result_tree.append(jax.tree.structure(result))
        return jax.tree.leaves(result)

    lists = [jax.tree.leaves(arg) for arg in shape_of(args)]
    # The caller's code was traced under the caller's rules; ours is written for the usual ones.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        traced = jax.jit(flat, **jit_options).trace(*lists)
        # `lojax` opens the operations, such as searchsorted, that JAX expands only as it lowers.
        if rules and applies(rules, program := traced.lojax.jaxpr):
            again = jax.jit(
                lambda *parts: rewritten(program, jax.tree.leaves(parts), rules), **jit_options
            )
            traced = again.trace(*lists)
        return traced.lower(), result_tree[0]


def compile_in_background(
    function: Callable[..., Any],
    args: Any,
    options: Any = None,
    rules: Rules | None = None,
    **jit_options: Any,
) -> Callable[..., Any]:
    """Start compiling `function` for the shapes of `args`. The first call waits for it."""
    lowered, result_tree = lower_flat(function, args, rules or {}, **jit_options)
    executable = in_background(lowered.compile, options)
    return lambda *args: result_tree.unflatten(executable.result()(*map(jax.tree.leaves, args)))


def compiled(function: Callable[..., Any], *args: Any, **static: Hashable) -> Callable[..., Any]:
    """One of our own functions, compiled for the shapes of `args`."""
    what = function, tuple(static.items()), jax.config.jax_default_device  # type: ignore[attr-defined]
    return cached(
        what, args, lambda: compile_in_background(lambda *a: function(*a, **static), args)
    )
