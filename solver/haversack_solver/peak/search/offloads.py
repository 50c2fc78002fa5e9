"""Ways to offload what a plan saves, for the search to start from."""

from collections.abc import Iterator

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.stages import Stages


class Offloads:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._stages = graph, Stages(graph)
        self._is_movable = self._stages.transfers[: graph.forward_tensors] > 0
        movable = int(graph.sizes[self._stages.transfers > 0].sum())
        self.most_bytes = min(graph.host_bytes, movable)
        """No plan has more on the host."""
        self.time = int(self._stages.transfers.sum()), max(movable, 1)
        """The link's rate, as a time and the bytes that it moves in that."""

    def ways(self, saved: Array) -> Iterator[Array]:
        """As much as the host takes, and as much of that as computation hides."""
        yield self.earliest(saved)
        yield self.earliest(self._hidden(saved))

    def earliest(self, saved: Array) -> Array:
        """The early tensors are those that are held longest."""
        movable = saved & self._is_movable
        sizes = self._graph.sizes[: len(saved)] * movable
        return movable & (np.cumsum(sizes) <= self._graph.host_bytes)

    def hidden_bytes(self, saved: Array) -> int:
        return int(self._graph.sizes[: len(saved)][self.earliest(self._hidden(saved))].sum())

    def _hidden(self, saved: Array) -> Array:
        stages, spare, hidden = self._stages, self._graph.stage_costs.copy(), saved.copy()
        for tensor in np.flatnonzero(saved & self._is_movable).tolist():
            stage, time = stages.outbound[tensor], stages.transfers[tensor]
            hidden[tensor] = time <= spare[stage]
            spare[stage] -= time * hidden[tensor]
        return hidden
