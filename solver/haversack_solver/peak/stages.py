"""When the copies of an offloaded tensor run.

The step is cut into stages, each with the time that its operations take. A tensor goes out during
the stage after the one that makes it, and comes back during the stage before the one that first
reads it again. It is on the device until the first of those ends, and from when the second begins.
What a stage's copies take beyond its own time is waited for.
"""

import numpy as np

from haversack_solver.columns import Column
from haversack_solver.peak.problem import Graph

NONE = -1
TRAFFIC = 50
"""A hidden copy still takes this fraction of its time from the kernels, whose memory it shares."""


class Stages:
    def __init__(self, graph: Graph) -> None:
        self.starts = graph.stage_starts if graph.offloads else np.zeros(1, np.int64)
        self.lasts = np.append(self.starts[1:], graph.operations) - 1
        self.of_operation = np.searchsorted(self.starts, np.arange(graph.operations), "right") - 1
        self.first_backward = int(np.searchsorted(self.starts, graph.forward_operations))
        self.transfers = np.zeros(len(graph.sizes), np.int64)
        """Per tensor: the time of one copy, or 0 if it has to stay."""
        self.outbound = self.of_operation[graph.producers] + 1
        if graph.offloads:
            is_movable = (self.outbound < self.first_backward) & (graph.sizes <= graph.host_bytes)
            self.transfers = graph.transfer_costs * is_movable
            self.transfers[graph.outputs] = self.transfers[graph.never_save] = 0

    def inbound(self, reader: int) -> int:
        """For a tensor that this backward operation is the first to need. NONE if it must stay."""
        stage = int(self.of_operation[reader]) - 1
        return stage if stage >= self.first_backward else NONE

    def fixed_costs(self) -> Column:
        """Per tensor. None is 0, so nothing is offloaded for no reason."""
        return self.transfers // TRAFFIC + 1
