"""Very long and very wide steps, each with the tensors that an obvious plan saves."""

import math
from collections.abc import Sequence
from itertools import accumulate

from haversack_solver.peak.problem import Graph

_SIZE = 1 << 20


def chain(operations: int) -> tuple[Graph, Sequence[int]]:
    """Each backward operation reads the gradient so far and one activation."""
    count = operations // 2
    forward = [[], *([index] for index in range(count - 1))]
    backward = [[count - 1 + index, max(count - 2 - index, 0)] for index in range(count)]
    # Each stretch is shorter by one, as one more checkpoint is held meanwhile.
    ends = accumulate(range(math.isqrt(2 * count) + 1, 0, -1))
    return _graph(forward, backward), [end - 1 for end in ends if end < count]


def fan(branches: int) -> tuple[Graph, Sequence[int]]:
    """Branches of one source, summed one by one. Each backward operation reads one branch."""
    forward: list[list[int]] = [[]]
    for number in range(branches):
        forward += [0], [2 * number, 2 * number + 1]
    count = len(forward)
    backward = [[count - 1 + index, count - 2 - 2 * index] for index in range(branches)]
    return _graph(forward, backward), [0]


def _graph(forward: list[list[int]], backward: list[list[int]]) -> Graph:
    """Every operation has one result, of one size and cost."""
    reads = [sorted(set(each)) for each in forward + backward]
    count = len(reads)
    return Graph.of(
        len(forward),
        flops=[100 * _SIZE] * count,
        moved_bytes=[2 * _SIZE] * count,
        scratch_bytes=[0] * count,
        sizes=[_SIZE] * count,
        producers=range(count),
        readers=[reader for reader, tensors in enumerate(reads) for _ in tensors],
        read_tensors=[tensor for tensors in reads for tensor in tensors],
        outputs=[len(forward) - 1, count - 1],
    )
