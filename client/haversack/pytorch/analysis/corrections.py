"""Mends a description by what the compiler made of one plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from haversack.pytorch.analysis import fusion
from haversack.pytorch.analysis.description import Description
from haversack.pytorch.analysis.pins import is_view
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.timeline import Timeline, hosts, simulate


@dataclass(frozen=True)
class Half:
    """What the check measured in the forward or the backward half of a graph."""

    marks: Sequence[tuple[str | None, int]]
    """After each library call, and at the end: its node, and the most held since the last mark."""
    stored: Mapping[str, bool]
    """By node: whether its result has memory of its own."""

    @property
    def peak_bytes(self) -> int:
        return max(held for _, held in self.marks)


@dataclass(frozen=True)
class CheckedMemory:
    """What a step will hold, as its back end will run it."""

    forward: Half
    backward: Half
    saved_bytes: int
    is_partial: bool
    """Whether it has left out a branch, or the body of a loop."""

    @property
    def peak_bytes(self) -> int:
        return max(self.forward.peak_bytes, self.backward.peak_bytes)


def corrected(description: Description, plan: Timeline, checked: CheckedMemory) -> Description:
    """A description in which this plan holds what the check found, all through the step."""
    graph = _with_fusion_seen(description, plan.saved, checked)
    timeline = simulate(graph, plan.saved, plan.offloaded)
    highest = [0] * graph.operations
    for host, live in zip(hosts(graph, timeline.operations), timeline.live_bytes, strict=True):
        highest[host] = max(highest[host], live)

    # Library calls keep their order, so they cut both accounts into the same stretches.
    places = {node.name: index for index, node in enumerate(description.operations)}
    corrections = np.zeros(graph.operations, np.int64)
    turn = graph.forward_operations
    for half, start, end in ((checked.forward, 0, turn), (checked.backward, turn, len(highest))):
        held = 0
        for number, (name, most) in enumerate(half.marks, 1):
            held = max(held, most)
            stop = end if number == len(half.marks) else places.get(name or "", -1) + 1
            if start < stop <= end:
                corrections[start:stop] = held - max(highest[start:stop])
                start, held = stop, 0
    corrections[-1] = max(corrections[-1], 0)
    return replace(description, graph=graph.changed(corrections=corrections))


def _with_fusion_seen(
    description: Description, saved: Sequence[int], checked: CheckedMemory
) -> Graph:
    graph = description.graph
    own, again = set(graph.fused.tolist()), set(graph.fused_when_rerun().tolist())
    unseen = {*saved, *graph.outputs.tolist()}  # These are stored in any case.
    for reader, tensor in zip(graph.readers.tolist(), graph.read_tensors.tolist(), strict=True):
        node = description.operations[reader]
        if not (fusion.is_generated(node) or is_view(node)) and tensor not in own:
            unseen.add(tensor)
    for tensor, node in enumerate(description.tensors):
        if tensor in unseen or not fusion.is_elementwise(node):
            continue
        if tensor < graph.forward_tensors:
            seen = [(own, checked.forward), (again, checked.backward)]
        else:
            seen = [(own, checked.backward), (again, checked.backward)]
        for fused, half in seen:
            if node.name in half.stored:
                (fused.discard if half.stored[node.name] else fused.add)(tensor)
    return graph.changed(fused=sorted(own), fused_differently=sorted(own ^ again), corrections=())
