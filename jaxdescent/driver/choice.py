"""Which engine runs a job, and why."""

from jaxdescent.driver.machine import Machine
from jaxdescent.driver.plan import xla_engine
from jaxdescent.engines.base import Engine
from jaxdescent.lane.job import Job
from jaxdescent.lane.program import Shared


def choose_engine(job: Job, shared: Shared, machine: Machine, asked: str) -> tuple[Engine, str]:
    return xla_engine(job, machine), "asked for"
