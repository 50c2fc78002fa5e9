"""The changes to a joint graph that a plan needs. They follow from its saved nodes and chunks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from haversack.pytorch.analysis import passes
from haversack.pytorch.analysis.cuts import needed_by_backward
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites import buffers, dropout, regions
from haversack.pytorch.rewrites.loss.chunking import Chunking, chunk


class Prepared(NamedTuple):
    joint: Joint
    masks: list[fx.Node]
    """Of the backward pass, which a plan may save."""
    renamed: dict[str, str]
    chunking: Chunking


def prepared(joint: Joint, chunks: int, risky: buffers.AtRisk) -> Prepared:
    """A copy with every edit that a plan might want. With no chunks, the loss stays whole."""
    joint = joint.copy()
    renamed = regions.inline(joint)
    chunking = chunk(joint, chunks) if chunks else Chunking()
    dropout.separate(joint.graph)
    masks = _move_up_masks(joint)
    buffers.offer_copies(joint, risky)
    return Prepared(joint, masks, renamed, chunking)


def apply(joint: Joint, saved: Sequence[str], chunks: int, risky: buffers.AtRisk) -> list[fx.Node]:
    """Edit the graph for a plan that was made on its prepared copy, and return what to save."""
    regions.inline(joint)
    if chunks:
        chunk(joint, chunks)
    results = dropout.separate(joint.graph)
    _move_up_masks(joint)
    copies = buffers.offer_copies(joint, risky)
    chosen = joint.named(saved)
    buffers.withdraw(copy for copy in copies if copy not in chosen)
    rerun = needed_by_backward(joint, set(chosen)).difference(chosen)
    dropout.rejoin([result for result in results if result not in rerun])
    return buffers.copied(chosen, buffers.exposed(joint, chosen, risky.small))


def pin(operations: Iterable[fx.Node]) -> None:
    """Tell PyTorch's own min-cut not to rerun these."""
    for node in operations:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _move_up_masks(joint: Joint) -> list[fx.Node]:
    """Left in place, a mask would be computed last in the forward pass, and hold its source."""
    masks, early = passes.masks(joint)
    order = list(joint.graph.nodes)
    places = {node: position for position, node in enumerate(order)}
    last_input = max(places[node] for node in joint.graph.find_nodes(op="placeholder"))
    for node in list(order):
        if node in early:
            # It joins the end of those already moved behind its latest source.
            place = max([last_input, *(places[source] for source in node.all_input_nodes)])
            order[place].append(node)
            order[place], places[node] = node, place
    return masks
