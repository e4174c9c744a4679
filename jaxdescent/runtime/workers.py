"""Runs tiles side by side. Kernels release the GIL, so threads reach all the cores."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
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


class Workers:
    """On leaving the `with` block, tasks not yet begun are dropped."""

    def __init__(self, count: int):
        self._pool = ThreadPoolExecutor(count, "jaxdescent")
        config: Any = jax.config
        self._x64, self._device = config.jax_enable_x64, config.jax_default_device

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: Any) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def submit(self, task: Callable[..., Any], *args: Any) -> Future[Any]:
        def in_callers_context() -> Any:
            # JAX's context managers hold for one thread only.
            with jax.enable_x64(self._x64), jax.default_device(self._device):
                return task(*args)

        return self._pool.submit(in_callers_context)

    @contextmanager
    def together(self) -> Iterator[Callable[..., None]]:
        """For tasks that change shared state: however the block ends, none is left running."""
        tasks: list[Future[Any]] = []
        try:
            yield lambda *call: tasks.append(self.submit(*call))
            for task in tasks:
                task.result()
        finally:
            wait([task for task in tasks if not task.cancel()])

    def map(self, task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        return [future.result() for future in [self.submit(task, item) for item in items]]
