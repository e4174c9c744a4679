"""The cores, devices and memory that a job may use."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import joblib
import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Machine(NamedTuple):
    devices: tuple[Any, ...]
    cores: int
    memory: int  # bytes for the work, on each device
    host_memory: int  # bytes for the results
    widest: int = 2**30  # lanes in a tile; lowered after running out of memory

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"


def _group_values(controller: str, name: str) -> Iterator[list[str]]:
    """The words of a file in each control group that holds this process, if they are a limit."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for file in (GROUPS / controller / folder / name for folder in (own, *own.parents)):
                words = file.read_text().split() if os.access(file, os.R_OK) else []
                if words and words[0].isdigit():
                    yield words


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


def _cores() -> int:
    quotas = [-(-int(quota) // int(period)) for quota, period in _group_values("", "cpu.max")]
    granted = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")
    return min(filter(None, [joblib.cpu_count(), granted, *quotas]))


def _host_memory(cores: int) -> int:
    files = ("", "memory.max"), ("", "memory.high"), ("memory", "memory.limit_in_bytes")
    limits = [int(words[0]) for file in files for words in _group_values(*file)]
    per_task = _slurm("MEM_PER_NODE") // (_slurm("NTASKS_PER_NODE") or 1)
    granted = 2**20 * (per_task or _slurm("MEM_PER_CPU") * (_slurm("CPUS_PER_TASK") or cores))
    return min(filter(None, [psutil.virtual_memory().total, granted, *limits]))


def this_machine(memory: int | None) -> Machine:
    """`memory` is the caller's budget in bytes; by default, half of what a device may have."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if isinstance(chosen, jax.Device):
        devices: tuple[Any, ...] = (chosen,)
    else:
        devices = tuple(jax.local_devices(backend=chosen))
    cores = _cores()
    host = _host_memory(cores) // 2
    if devices[0].platform == "cpu":
        return Machine(devices, cores, memory or host, memory or host)
    limit = (devices[0].memory_stats() or {}).get("bytes_limit", 2 * host)
    return Machine(devices, cores, memory or limit // 2, host)
