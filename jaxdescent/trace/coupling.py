"""Which params a projection ties to one another, read from its traced program."""

from jaxdescent.core.flat import flatten
from jaxdescent.core.splits import ELEMENTWISE
from jaxdescent.core.traced import Traced

FREE = -1


def tied_groups(project: Traced) -> tuple[int, ...]:
    """For each trained leaf, the number of its group, or FREE if it has only bounds.

    Leaves are in one group if any of them has a hand in how another is projected.
    """
    flat, count = flatten(project.codes[0].jaxpr), len(project.outputs)
    leaves = flat.inputs[len(project.closed_over[0]) :][:count]
    sources = {number: {leaf} for leaf, number in enumerate(leaves)}
    mixed = set[int]()  # values in which an element may depend on another place of a leaf
    for eqn, inputs, outputs in flat.operations:
        if found := set[int]().union(*(sources.get(number, ()) for number in inputs)):
            sources |= dict.fromkeys(outputs, found)
            if eqn.primitive.name not in ELEMENTWISE or not mixed.isdisjoint(inputs):
                mixed.update(outputs)
    groups = [FREE] * count
    for leaf, number in enumerate(flat.outputs):
        members = sources.get(number, set()) | {leaf}
        if len(members) > 1 or (number in mixed and flat.types[number].size > 1):
            met = {groups[member] for member in members} - {FREE}
            groups = [leaf if n in members or old in met else old for n, old in enumerate(groups)]
    return tuple(groups)
