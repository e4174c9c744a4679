"""Clocks, and the machine's description, for all the benchmarks."""

import os
import platform
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import psutil

from jaxdescent.trace.cache import PROGRAMS

_CACHES = tempfile.TemporaryDirectory()


def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def forget_programs():
    jax.clear_caches()
    PROGRAMS.clear()
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=_CACHES.name)


def alternate(calls, repeats, cold=False):
    """The median time of each call. They take turns, so that noise falls on all alike."""
    times = [[] for _ in calls]
    for _ in range(repeats):
        for call, record in zip(calls, times, strict=True):
            if cold:
                forget_programs()
            record.append(seconds(call))
    return [statistics.median(record) for record in times]


def matmul_peak():
    """Floating-point operations a second, in a large float32 matmul."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, a = jax.jit(lambda a: a @ a), jnp.ones((size, size))
    return 2 * size**3 / min(seconds(lambda: square(a)) for _ in range(6))


def machine():
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = f"{psutil.cpu_count()} {platform.machine()} cores"
    return {"device": name, "jax": jax.__version__, "python": platform.python_version()}


def target(name, value, goal, most=False):
    """Print a figure beside its target, and return both."""
    bound = "most" if most else "least"
    met = bool(value <= goal if most else value >= goal)
    print(f"{name}: {value:.3g} (target: at {bound} {goal:g}; {'met' if met else 'MISSED'})")
    return {"name": name, "value": value, "target": goal, "met": met}
