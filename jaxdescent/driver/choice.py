"""Which engine runs a job, and why."""

from jaxdescent.driver.machine import Machine
from jaxdescent.driver.plan import xla_engine
from jaxdescent.engines.base import Engine
from jaxdescent.engines.fused.cpu import CpuEngine
from jaxdescent.lane.job import Job


def choose_engine(job: Job, machine: Machine, asked: str) -> tuple[Engine, str]:
    if asked == "fused":
        return CpuEngine(8, 1, 1e-6), "asked for"
    return xla_engine(job, machine), "asked for"
