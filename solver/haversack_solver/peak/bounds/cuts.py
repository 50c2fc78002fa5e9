"""The relaxation of one graph, solved at given prices."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.bounds import flow, relaxation
from haversack_solver.peak.bounds.units import Units
from haversack_solver.peak.params import PARAMS
from haversack_solver.peak.problem import Graph
from haversack_solver.workspace import Workspace

# What the Python around a cut takes.
_OVERHEAD_WORK = 20_000


@dataclass(frozen=True, eq=False)
class Cut:
    """A plan as the relaxation sees it, in its units."""

    marks: Array
    reruns: Array
    cost: int
    held: Array
    """While each operation runs."""


class Cuts:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self._graph, self._workspace = graph, workspace
        self.most_moments, self.most_kept, nodes, arcs = _capacity(graph)
        self.units = Units(graph, self.most_moments)
        self._network = flow.empty(nodes, arcs)
        self._first_reads = self.units.forward.tensors["first_read"].copy()

    @property
    def work(self) -> int:
        return int(self._network.counts[0]["work"])

    def spend(self, work: int) -> None:
        self._network.counts[0]["work"] += work

    def assume(self, reruns: Mapping[int, bool]) -> None:
        """From now on, count only the plans that rerun these operations, or that do not."""
        operations, tensors, reads, _ = self.units.forward
        operations["must"] = operations["may_not"] = False
        tensors["first_read"] = first_reads = self._first_reads.copy()
        for index in sorted(reruns, reverse=True):
            operation = operations[index]
            operation["must" if reruns[index] else "may_not"] = True
            if reruns[index] and operation["writes_to"] == operation["writes_from"] + 1:
                # It has run by the time its result is read, so its inputs have been read too.
                sources = reads[operation["reads_from"] : operation["reads_to"]]
                np.minimum.at(first_reads, sources, first_reads[operation["writes_from"]])
        tensors["first_read"] = first_reads

    def cheapest(self, prices: Mapping[int, int], until: int) -> tuple[Cut, int]:
        """The minimum cut, and a bound on its cost with its bytes at these prices.

        If the work runs out first, the bound is lower, and the cut is only some plan.
        """
        network, forward, fixed = self._network, self.units.forward, self.units.fixed
        moments, amounts = (np.array(list(each), np.int64) for each in (prices, prices.values()))
        charges = relaxation.build(forward, network, moments, amounts)
        while not flow.advance(network) and self.work < until:
            self._workspace.check()
        marks, held = np.empty(len(forward.tensors), bool), fixed.copy()
        relaxation.read_cut(forward, network, marks)
        relaxation.read_charges(forward, network, charges, held)
        cut, backward = self.of(marks), moments[moments >= self._graph.forward_operations]
        cut.held[backward] = held[backward]
        unavoidable = sum(p * int(fixed[m]) for m, p in prices.items() if m != relaxation.SAVED)
        return cut, int(network.nodes[flow.SINK]["excess"]) + unavoidable

    def of(self, marks: Array) -> Cut:
        self._workspace.check()
        changes = np.zeros(self._graph.operations + 1, np.int64)
        reruns = np.empty(self._graph.forward_operations, bool)
        cost = relaxation.profile(self.units.forward, marks, reruns, changes)
        self.spend(_OVERHEAD_WORK + 3 * len(changes))
        return Cut(marks, reruns, int(cost), np.cumsum(changes[:-1]) + self.units.fixed)


def bytes_needed(graph: Graph) -> int:
    moments, cuts, nodes, arcs = _capacity(graph)
    tensors = len(graph.sizes) * (relaxation.TENSOR.itemsize + 64)
    operations = graph.operations * (relaxation.OPERATION.itemsize + 96)
    charges = moments * graph.forward_tensors * relaxation.CHARGE.itemsize
    kept = 3 * cuts * (9 * graph.operations + graph.forward_tensors + 1024)
    return flow.bytes_needed(nodes, arcs) + tensors + operations + charges + kept


def _capacity(graph: Graph) -> tuple[int, int, int, int]:
    """The most moments and cuts to keep, and the nodes and arcs of the largest network."""
    nodes = graph.forward_operations + graph.forward_tensors
    arcs = nodes + int(np.searchsorted(graph.readers, graph.forward_operations))
    moments = min(max(PARAMS.most_arcs // (arcs + 1), 2), PARAMS.most_moments)
    cuts = min(max(PARAMS.most_arcs // (4 * graph.operations + 1), 12), PARAMS.most_cuts)
    return moments, cuts, (moments + 1) * nodes, (moments + 1) * arcs
