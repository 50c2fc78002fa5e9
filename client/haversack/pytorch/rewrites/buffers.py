"""Copies the inputs and results that a plan makes the backward pass read, where PyTorch's does not.

A job may change such a tensor between the two passes: a router's bias, a buffer for the next batch,
or `x` in `x += model(x)`. That is harmless until an operation that reads it is recomputed.

A small one is copied whenever a plan reads it. A large one gets its copy before the graph is
planned, so that a plan pays for it, and loses it again if the plan does without.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.at_risk import AtRisk, forward_results
from haversack.pytorch.analysis.cuts import needed_by_backward
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.interface import Edit, Rewrite


class Buffers(Rewrite):
    """Saves copies of the inputs and results that a job may change before they are read again."""

    name = "buffers"

    def apply(self, edit: Edit, choice: None) -> None:
        copies = _offer_copies(edit.joint, edit.risky)

        def finish(saved: list[fx.Node]) -> list[fx.Node]:
            _withdraw(copy for copy in copies if copy not in saved)
            return copied(saved, exposed(edit.joint, saved, edit.risky.small))

        edit.finishers.append(finish)


def _offer_copies(joint: Joint, risky: AtRisk) -> list[fx.Node]:
    """Makes the readers of each large input and of each result read a copy, which is pinned."""
    results = {
        nodes.storage_of(n) for place, n in forward_results(joint).items() if place in risky.results
    }
    copies = []
    for node in list(joint.forward):
        is_result = (
            isinstance(node.meta.get("val"), torch.Tensor) and nodes.storage_of(node) in results
        )
        # A view of a result is that result too, and gets its own copy.
        readers = [u for u in _readers(node) if not (is_result and nodes.aliased_input(u))]
        if readers and (is_result or node.name in risky.large):
            copies.append(copy := _copy(node, readers))
            copy.meta[pins.OFFERED_COPY] = True
            joint.forward.append(copy)
    return copies


def _withdraw(copies: Iterable[fx.Node]) -> None:
    for copy in copies:
        copy.replace_all_uses_with(copy.all_input_nodes[0])
        copy.graph.erase_node(copy)


def exposed(joint: Joint, saved: list[fx.Node], small: Collection[str]) -> list[fx.Node]:
    """The `small` inputs that the backward pass reads."""
    needed = needed_by_backward(joint, set(saved))
    return [node for node in saved if node.name in small and node in needed]


def copied(saved: list[fx.Node], buffers: Iterable[fx.Node]) -> list[fx.Node]:
    """Make the graph read a copy of each buffer, and return what to save then."""
    copies = {buffer: _copy(buffer, _readers(buffer)) for buffer in buffers}
    return [copies.get(node, node) for node in saved]


def _readers(node: fx.Node) -> list[fx.Node]:
    """Of its elements, and not only of its shape."""
    users = (user for user in node.users if user.op != "output")
    return [user for user in users if not str(user.target).startswith("aten.sym_")]


def _copy(node: fx.Node, readers: Iterable[fx.Node]) -> fx.Node:
    graph, after = node.graph, node.next
    while after.op == "placeholder":
        after = after.next
    with graph.inserting_before(after):
        clone: Any = torch.ops.aten.clone.default
        copy = graph.create_node("call_function", clone, (node,), name=f"copy_of_{node.name}")
    copy.meta["val"] = node.meta["val"]
    nodes.retrace(copy)
    for reader in readers:
        reader.replace_input_with(node, copy)
    return copy
