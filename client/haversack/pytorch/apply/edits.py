"""The changes to a joint graph that a plan needs. They follow from the saved nodes alone."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from haversack.pytorch.apply import dropout
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.model import passes, pins
from haversack.pytorch.model.cuts import needed_by_backward
from haversack.pytorch.model.scratch import allocated_bytes

_LARGEST_COPY = 1 << 20


def prepared(joint: Joint) -> tuple[Joint, list[fx.Node]]:
    """A copy with every edit that a plan might want, and the masks that it may save."""
    joint = joint.copy()
    dropout.separate(joint.graph)
    return joint, _move_up_masks(joint)


def apply(joint: Joint, saved: Sequence[str], default: Collection[str]) -> list[fx.Node]:
    """Edit the graph for a plan that was made on its prepared copy, and return what to save."""
    results = dropout.separate(joint.graph)
    _move_up_masks(joint)
    chosen = joint.named(saved)
    rerun = needed_by_backward(joint, set(chosen)).difference(chosen)
    dropout.rejoin([result for result in results if result not in rerun])
    return with_buffers_copied(joint, chosen, default)


def pin(operations: Iterable[fx.Node]) -> None:
    """Tell PyTorch's own min-cut not to rerun these."""
    for node in operations:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def exposed_buffers(joint: Joint, saved: Iterable[fx.Node]) -> list[fx.Node]:
    """The small inputs without a gradient that the backward pass reads."""
    trained = nodes.gradients_of_inputs(joint.graph)
    return [
        node
        for node in saved
        if node.op == "placeholder"
        and node not in trained
        and 0 < allocated_bytes(node.meta.get("val")) <= _LARGEST_COPY
        and not any("as_strided" in str(user.target) for user in node.users)
    ]


def with_buffers_copied(
    joint: Joint, saved: list[fx.Node], default: Collection[str]
) -> list[fx.Node]:
    """A job may update a buffer before `backward()`, if PyTorch by `default` does not save it."""
    graph = joint.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    written = {node.args[0] for node in graph.nodes if pins.writes_input(node)}
    copies = {}
    for buffer in exposed_buffers(joint, saved):
        if buffer.name not in default and buffer not in written:
            with graph.inserting_before(first):
                copy = copies[buffer] = graph.call_function(torch.ops.aten.clone.default, (buffer,))
            with buffer.meta["val"].fake_mode:
                copy.meta["val"] = buffer.meta["val"].clone()
            for user in list(buffer.users):
                if user is not copy and user.op != "output":
                    user.replace_input_with(buffer, copy)
    return [copies.get(node, node) for node in saved]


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
