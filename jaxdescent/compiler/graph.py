"""A tensor program as plain Python objects, with StableHLO's names and meanings."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Node:
    op: str
    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it
    operands: tuple["Node", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Region:
    """Its nodes may also read those of the regions around it."""

    arguments: list[Node]
    nodes: list[Node]
    results: list[Node]
