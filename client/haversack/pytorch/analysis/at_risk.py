"""The inputs and results of a graph that a job might change between its two passes."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

from torch import fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.cuts import activation_bytes
from haversack.pytorch.analysis.scratch import allocated_bytes
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint

# Small is at most 4 MiB, and beyond 4 KiB at most this fraction of what PyTorch saves by default.
_ALWAYS, _NEVER, _FRACTION = 4 << 10, 4 << 20, 64


@dataclass(frozen=True)
class AtRisk:
    """What PyTorch does not save by default, and the job can reach."""

    small: set[str]
    large: set[str]
    """Both name inputs."""
    results: set[int]
    """Positions among the forward graph's outputs."""

    @classmethod
    def of(cls, joint: Joint, default: list[fx.Node]) -> AtRisk:
        """Under autocast PyTorch saves a cast of each weight, and a copy would double the model.

        So if it also saves a trained weight as it is, and thus refuses a step between the passes
        already, only the smallest of the trained weights count.
        """
        saved = {None, *map(nodes.storage_of, default)}
        budget = activation_bytes(joint, default) // _FRACTION
        sizes = {
            node: size
            for node in joint.inputs
            if nodes.storage_of(node) not in saved
            and (size := allocated_bytes(node.meta.get("val")))
            if not any(pins.writes_input(u) or "as_strided" in str(u.target) for u in node.users)
        }
        trained = [n for n in nodes.gradients_of_inputs(joint.graph) if n.name in joint.weights]
        if any(nodes.storage_of(weight) in saved for weight in trained):
            weights = sorted((each for each in trained if each in sizes), key=sizes.__getitem__)
            for weight, total in zip(
                weights, list(accumulate(map(sizes.__getitem__, weights))), strict=True
            ):
                if total > budget and sizes[weight] > _ALWAYS:
                    del sizes[weight]
        small = {n.name for n, size in sizes.items() if size <= min(max(budget, _ALWAYS), _NEVER)}
        saved.update(map(nodes.storage_of, joint.inputs))
        results = {
            p for p, node in forward_results(joint).items() if nodes.storage_of(node) not in saved
        }
        return cls(small, {node.name for node in sizes} - small, results)


def forward_results(joint: Joint) -> dict[int, fx.Node]:
    forward, values = set(joint.forward), nodes.tree_leaves(joint.graph.output_node().args)
    return {place: node for place, node in enumerate(values) if node in forward}
