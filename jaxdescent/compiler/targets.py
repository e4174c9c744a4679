"""Gives every nest of a routine its schedule, for each kind of target."""

from jaxdescent.compiler.barriers import with_barriers, with_fetches_first
from jaxdescent.compiler.blocking import with_vectors_across
from jaxdescent.compiler.fusion import with_epilogues
from jaxdescent.compiler.loops import Nest, Routine, map_blocks
from jaxdescent.compiler.schedule import LANE, Schedule, tagged
from jaxdescent.compiler.teams import in_a_team
from jaxdescent.compiler.threads import WARP
from jaxdescent.compiler.vector_math import EXPANSIONS
from jaxdescent.compiler.vectors import with_vectors_inside


def across_lanes(routine: Routine, pack: int, registers: int) -> Routine:
    return routine._replace(body=with_vectors_across(routine.body, pack, registers))


def inside_a_lane(routine: Routine, width: int, registers: int, cores: int) -> Routine:
    body = with_vectors_inside(with_epilogues(routine.body, EXPANSIONS), width, registers)
    return routine._replace(body=in_a_team(body) if cores > 1 else body)


def for_a_gpu(routine: Routine, threads: int) -> Routine:
    """With one thread for each lane, a warp is a vector across lanes."""
    body, alone = with_fetches_first(routine.body), Schedule(vector=LANE, width=WARP)
    if threads > 1:
        return routine._replace(body=with_barriers(with_epilogues(body), threads))
    body = map_blocks(
        lambda block: [tagged(s, alone) if isinstance(s, Nest) else s for s in block], body
    )
    return routine._replace(body=body)
