"""Adjusts a description to what the check has measured for one plan.

The cost model only predicts what inductor stores and when. Suppose that it gives 900 MB as the most
that is held between two matmuls, and the check measures 960 MB there. Then 60 MB are added to each
operation in that stretch, for every plan, and the planner solves again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from haversack.pytorch.analysis import fusion
from haversack.pytorch.analysis.description import Description
from haversack.pytorch.analysis.pins import is_view
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.timeline import Timeline, hosts, simulate

Mark = tuple[str | None, int]
"""The name of a node, if it is known, and the most bytes held since the previous mark."""


@dataclass(frozen=True)
class CheckedHalf:
    """What the check measured in the forward or the backward half of a graph."""

    marks: Sequence[Mark]
    """One after each call of a library's kernel, and one at the end."""
    stored: Mapping[str, bool]
    """By the name of a node: whether its result has memory of its own."""

    @property
    def peak_bytes(self) -> int:
        return max(held_bytes for _, held_bytes in self.marks)


@dataclass(frozen=True)
class CheckedMemory:
    """What a step will hold, as its backend will run it."""

    forward: CheckedHalf
    backward: CheckedHalf
    saved_bytes: int
    """Only for reports. Limits use the cost model's `TrainingForm.saved_on_device_bytes`."""
    is_partial: bool
    """Whether the check has left out a branch, or the body of a loop."""

    @property
    def peak_bytes(self) -> int:
        return max(self.forward.peak_bytes, self.backward.peak_bytes)


def corrected(description: Description, plan: Timeline, checked: CheckedMemory) -> Description:
    """A description in which `plan` holds what the check has measured, all through the step."""
    graph = _with_observed_fusion(description, plan.saved, checked)

    # For each operation: the most that is held during it, or during the recomputation before it.
    timeline = simulate(graph, plan.saved, plan.offloaded)
    predicted = [0] * graph.operations
    for operation, live in zip(hosts(graph, timeline.operations), timeline.live_bytes, strict=True):
        predicted[operation] = max(predicted[operation], live)

    positions = {node.name: position for position, node in enumerate(description.operations)}
    forward = range(graph.forward_operations)
    backward = range(graph.forward_operations, graph.operations)
    corrections = np.zeros(graph.operations, np.int64)
    for half, operations in ((checked.forward, forward), (checked.backward, backward)):
        for stretch, measured in _stretches(half, operations, positions):
            corrections[stretch] = measured - max(predicted[stretch])
    corrections[-1] = max(corrections[-1], 0)  # The solver requires this.
    return replace(description, graph=graph.changed(corrections=corrections))


def _stretches(
    half: CheckedHalf, operations: range, positions: Mapping[str, int]
) -> list[tuple[slice, int]]:
    """Cuts a half's operations at its marks, and gives each stretch its measured peak.

    Inductor keeps library calls in their order, so they are the same points in the prediction and
    in the measurement. A mark that is out of order, as a recomputed matmul's is, makes no cut.
    """
    stretches = []
    start = operations.start
    peak_bytes = 0
    for number, (name, held_bytes) in enumerate(half.marks, 1):
        peak_bytes = max(peak_bytes, held_bytes)
        if number == len(half.marks):
            stop = operations.stop
        elif name is not None and name in positions:
            stop = positions[name] + 1
        else:
            continue
        if start < stop <= operations.stop:
            stretches.append((slice(start, stop), peak_bytes))
            start = stop
            peak_bytes = 0
    return stretches


def _with_observed_fusion(
    description: Description, saved: Sequence[int], checked: CheckedMemory
) -> Graph:
    """The graph without corrections, and with the tensors fused that the generated code fuses."""
    graph = description.graph
    fused = set(graph.fused.tolist())
    fused_when_recomputed = set(graph.fused_when_rerun().tolist())

    # These are stored in any case, so the check says nothing about their fusion.
    always_stored = {*saved, *graph.outputs.tolist()}
    for reader, tensor in zip(graph.readers.tolist(), graph.read_tensors.tolist(), strict=True):
        node = description.operations[reader]
        if not (fusion.is_generated(node) or is_view(node)) and tensor not in fused:
            always_stored.add(tensor)

    for tensor, node in enumerate(description.tensors):
        if tensor in always_stored or not fusion.is_elementwise(node):
            continue
        own_half = checked.forward if tensor < graph.forward_tensors else checked.backward
        _update_fused(fused, tensor, own_half.stored.get(node.name))
        _update_fused(fused_when_recomputed, tensor, checked.backward.stored.get(node.name))
    return graph.changed(
        fused=sorted(fused),
        fused_differently=sorted(fused ^ fused_when_recomputed),
        corrections=(),
    )


def _update_fused(fused: set[int], tensor: int, is_stored: bool | None) -> None:
    """`is_stored` is None if that half does not compute the tensor. The prediction then stands."""
    if is_stored is None:
        return
    if is_stored:
        fused.discard(tensor)
    else:
        fused.add(tensor)
