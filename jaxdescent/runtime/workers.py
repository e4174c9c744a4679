"""Runs tiles side by side. Kernels release the GIL, so threads reach all the cores."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import jax


@contextmanager
def ctrl_c_deferred() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, and takes effect when the block ends. A second one does at once."""
    pressed, usual = threading.Event(), signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield pressed
        return

    def note(*_: Any) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed.is_set():
        usual(signal.SIGINT, None)


@contextmanager
def workers(count: int) -> Iterator[Executor]:
    """On leaving the block, tasks not yet begun are dropped."""
    config: Any = jax.config
    x64, device, own = config.jax_enable_x64, config.jax_default_device, threading.local()

    def enter_callers_context() -> None:  # JAX's context managers hold for one thread only
        own.context = ExitStack()
        own.context.enter_context(jax.enable_x64(x64))
        own.context.enter_context(jax.default_device(device))

    pool = ThreadPoolExecutor(count, "jaxdescent", enter_callers_context)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def together(pool: Executor) -> Iterator[Callable[..., None]]:
    """For tasks that change shared state: however the block ends, none is left running."""
    tasks: list[Future[Any]] = []
    try:
        yield lambda *call: tasks.append(pool.submit(*call))
        for task in tasks:
            task.result()
    finally:
        wait([task for task in tasks if not task.cancel()])
