"""The cores, devices and memory that a job may use."""

import os
from typing import Any, NamedTuple

import jax
import psutil


class Machine(NamedTuple):
    devices: tuple[Any, ...]
    cores: int
    memory: int  # bytes for the work, on each device
    host_memory: int  # bytes for the results
    widest: int = 2**30  # lanes in a tile; lowered after running out of memory

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"


def this_machine(memory: int | None) -> Machine:
    """`memory` is the caller's budget in bytes; by default, half of what a device has."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if isinstance(chosen, jax.Device):
        devices: tuple[Any, ...] = (chosen,)
    else:
        devices = tuple(jax.local_devices(backend=chosen))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    host = psutil.virtual_memory().total // 2
    if devices[0].platform == "cpu":
        return Machine(devices, cores or 1, memory or host, memory or host)
    limit = (devices[0].memory_stats() or {}).get("bytes_limit", 2 * host)
    return Machine(devices, cores or 1, memory or limit // 2, host)
