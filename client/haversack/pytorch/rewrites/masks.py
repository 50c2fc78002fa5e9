"""Moves the masks of the backward pass up behind their sources, so that a plan may save them.

Left in place, a mask would be computed last in the forward pass, and hold its source until then.
"""

from __future__ import annotations

from haversack.pytorch.analysis import passes
from haversack.pytorch.rewrites.interface import Edit, Rewrite


class Masks(Rewrite):
    """Computes each mask of the backward pass right after its source, so that it can be saved."""

    name = "masks"

    def apply(self, edit: Edit, choice: None) -> None:
        masks, early = passes.masks(edit.joint)
        graph = edit.joint.graph
        order = list(graph.nodes)
        places = {node: position for position, node in enumerate(order)}
        last_input = max((places[node] for node in graph.find_nodes(op="placeholder")), default=0)
        for node in list(order):
            if node in early:
                # It joins the end of those already moved behind its latest source.
                place = max([last_input, *(places[source] for source in node.all_input_nodes)])
                order[place].append(node)
                order[place], places[node] = node, place
        edit.early += masks
