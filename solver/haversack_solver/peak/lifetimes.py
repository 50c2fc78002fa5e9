"""What is known of a graph's tensors whatever the plan."""

import numpy as np

from haversack_solver.jit import Array, kernel
from haversack_solver.peak.problem import Graph


def ranges(owners: Array, count: int) -> tuple[Array, Array]:
    """Where each owner's entries start and end, once the entries are sorted by owner."""
    lengths = np.bincount(owners, minlength=count)
    ends = np.cumsum(lengths)
    return ends - lengths, ends


def own_ends(graph: Graph) -> tuple[Array, Array]:
    """Per tensor, the last operation of its own pass that needs it. Per operation, the last that
    needs its inputs, which is a later one if its result is fused.
    """
    ends, untils = graph.producers.copy(), np.arange(graph.operations)
    fused = np.zeros(len(ends), bool)
    fused[graph.fused] = True
    edges = graph.producers, graph.readers, graph.read_tensors
    _walk_back(graph.forward_operations, *edges, fused, ends, untils)
    return ends, untils


@kernel
def _walk_back(
    forward: int,
    producers: Array,
    readers: Array,
    read: Array,
    fused: Array,
    ends: Array,
    untils: Array,
) -> None:
    written, position = len(producers) - 1, len(readers) - 1
    for operation in range(len(untils) - 1, -1, -1):
        while written >= 0 and producers[written] == operation:
            if fused[written]:
                untils[operation] = max(untils[operation], ends[written])
            written -= 1
        while position >= 0 and readers[position] == operation:
            tensor = read[position]
            if operation < forward or producers[tensor] >= forward:
                ends[tensor] = max(ends[tensor], untils[operation])
            position -= 1
