"""Copies the buffers that a plan makes the backward pass read.

A job may update one between forward and backward, as a router's balancing bias is. That is harmless
until an operation that reads it is recomputed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from torch import fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.cuts import activation_bytes, needed_by_backward
from haversack.pytorch.analysis.scratch import allocated_bytes
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint

# Small is at most 4 MiB, and beyond 4 KiB at most this fraction of what PyTorch saves by default.
_ALWAYS, _NEVER, _FRACTION = 4 << 10, 4 << 20, 64


def at_risk(joint: Joint, default: list[fx.Node]) -> set[str]:
    """The small inputs without a gradient that PyTorch does not save by `default`."""
    saved, trained = set(map(nodes.storage_of, default)), nodes.gradients_of_inputs(joint.graph)
    small = min(max(activation_bytes(joint, default) // _FRACTION, _ALWAYS), _NEVER)
    return {
        node.name
        for node in joint.inputs
        if node not in trained and nodes.storage_of(node) not in saved
        if 0 < allocated_bytes(node.meta.get("val")) <= small
        if not any(pins.writes_input(u) or "as_strided" in str(u.target) for u in node.users)
    }


def exposed(joint: Joint, saved: list[fx.Node], risky: Collection[str]) -> list[fx.Node]:
    """Those of them that the backward pass reads."""
    needed = needed_by_backward(joint, set(saved))
    return [node for node in saved if node.name in risky and node in needed]


def copied(joint: Joint, saved: list[fx.Node], buffers: Iterable[fx.Node]) -> list[fx.Node]:
    """Make the graph read a copy of each buffer, and return what to save then."""
    graph = joint.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    copies = {}
    for buffer in buffers:
        readers = [user for user in buffer.users if user.op != "output"]
        with graph.inserting_before(first):
            copy = copies[buffer] = graph.call_function(torch.ops.aten.clone.default, (buffer,))
        copy.meta["val"] = buffer.meta["val"]
        nodes.retrace(copy)
        for reader in readers:
            reader.replace_input_with(buffer, copy)
    return [copies.get(node, node) for node in saved]
