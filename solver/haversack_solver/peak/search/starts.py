"""Plans to start from, which small moves would take too long to reach."""

from collections.abc import Callable, Iterator
from operator import itemgetter

import numpy as np

from haversack_solver.jit import Array, kernel
from haversack_solver.peak.problem import Graph

# The room falls to this fraction of the best so far.
_PATIENCE = 10


class Checkpoints:
    """Plans that cut the forward pass into stretches, and save only what crosses between them."""

    def __init__(self, graph: Graph, is_offloaded: bool = False) -> None:
        """What `is_offloaded` takes no room from later stretches."""
        self._kept = int(not is_offloaded)
        count, turn = graph.forward_tensors, graph.forward_operations
        self._producers, sizes = graph.producers[:count], graph.sizes[:count].copy()
        forward = graph.readers < turn
        self._last_reads = self._producers.copy()
        np.maximum.at(self._last_reads, graph.read_tensors[forward], graph.readers[forward])
        changes = np.zeros(turn + 1, np.int64)
        np.add.at(changes, self._producers, sizes)
        np.subtract.at(changes, self._last_reads, sizes)
        self._crossing = np.cumsum(changes[:-1])
        fused = graph.fused_when_rerun()
        sizes[fused[fused < count]] = 0
        made = np.zeros(turn, np.int64)
        np.add.at(made, self._producers, sizes)
        self._made = np.cumsum(made)

    def search(self, peak_of: Callable[[Array], int]) -> None:
        """Try ever less room for a stretch, and then close in on the best."""
        cuts = np.empty(len(self._made), np.int64)

        def tried(room: int) -> tuple[int, int]:
            _place_cuts(self._made, self._crossing, self._kept, room, cuts)
            return peak_of(cuts[self._producers] != cuts[self._last_reads]), room

        best = tried(room := int(self._made[-1]) + 1)
        while (room := room * 3 // 4) > best[1] // _PATIENCE:
            best = min(best, tried(room), key=itemgetter(0))
        for shift in range(3, 9):
            room, step = best[1], best[1] >> shift
            best = min(best, tried(room - step), tried(room + step))


@kernel
def _place_cuts(made: Array, crossing: Array, kept: int, room: int, cuts: Array) -> None:
    """Count the cuts before each operation.

    A stretch has the room that earlier cuts leave. It ends in its second half, where least crosses.
    """
    start = count = before = 0
    least = room // 16
    while start < len(made):
        best = end = start
        while end < len(made) and made[end] - before <= room:
            if 2 * (made[best] - before) < room or crossing[end] <= crossing[best]:
                best = end
            end += 1
        if end == len(made):
            best = end - 1
        for index in range(start, best + 1):
            cuts[index] = count
        start, count, before = best + 1, count + 1, made[best]
        room = max(room - kept * crossing[best], least)


def crossings(cheap: Array, lean: Array, count: int) -> Iterator[Array]:
    """Plans that follow `lean` up to some tensor, and `cheap` from there: early tensors are held
    longest.
    """
    differences = np.flatnonzero(cheap != lean)
    for turn in differences[:: len(differences) // count + 1]:
        yield np.concatenate([lean[:turn], cheap[turn:]])
