"""Saves copies of the inputs and results that a plan reads again, where PyTorch's plan does not.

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
        copies = _offer_copies(edit.joint, edit.at_risk)

        def finish(saved: list[fx.Node]) -> list[fx.Node]:
            _withdraw(copy for copy in copies if copy not in saved)
            return save_copies(saved, read_by_backward(edit.joint, saved, edit.at_risk.small))

        edit.finishers.append(finish)


def _offer_copies(joint: Joint, at_risk: AtRisk) -> list[fx.Node]:
    """Makes the readers of each large input and of each result read a copy, which is pinned."""
    large_storages = {nodes.storage_of(node) for node in joint.inputs if node.name in at_risk.large}
    # A large input counts as a result if the graph returns a view of it.
    result_storages = {
        nodes.storage_of(node)
        for position, node in forward_results(joint).items()
        if position in at_risk.results or nodes.storage_of(node) in large_storages
    }
    copies = []
    for node in list(joint.forward):
        is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
        if is_tensor and nodes.storage_of(node) in result_storages:
            # A view of a result is that result too, and gets its own copy.
            readers = [reader for reader in _readers(node) if not nodes.aliased_input(reader)]
        elif node.name in at_risk.large:
            readers = _readers(node)
        else:
            continue
        if readers:
            copy = _copy(node, readers)
            copy.meta[pins.OFFERED_COPY] = True
            joint.forward.append(copy)
            copies.append(copy)
    return copies


def _withdraw(copies: Iterable[fx.Node]) -> None:
    for copy in copies:
        copy.replace_all_uses_with(copy.all_input_nodes[0])
        copy.graph.erase_node(copy)


def read_by_backward(joint: Joint, saved: list[fx.Node], names: Collection[str]) -> list[fx.Node]:
    """The inputs with these names that the backward pass reads, if `saved` are saved."""
    needed = needed_by_backward(joint, set(saved))
    return [node for node in saved if node.name in names and node in needed]


def save_copies(saved: list[fx.Node], buffers: Iterable[fx.Node]) -> list[fx.Node]:
    """Makes the graph read a copy of each buffer, and returns `saved` with the copies instead."""
    copies = {buffer: _copy(buffer, _readers(buffer)) for buffer in buffers}
    return [copies.get(node, node) for node in saved]


def _readers(node: fx.Node) -> list[fx.Node]:
    """The users that read the node's elements, and not only its shape."""
    users = (user for user in node.users if user.op != "output")
    return [user for user in users if not str(user.target).startswith("aten.sym_")]


def _copy(node: fx.Node, readers: Iterable[fx.Node]) -> fx.Node:
    """Adds a clone of the node as early as possible, and makes `readers` read that."""
    graph = node.graph
    following = node.next
    while following.op == "placeholder":
        following = following.next
    with graph.inserting_before(following):
        clone: Any = torch.ops.aten.clone.default
        copy = graph.create_node("call_function", clone, (node,), name=f"copy_of_{node.name}")
    copy.meta["val"] = node.meta["val"]
    nodes.retrace(copy)
    for reader in readers:
        reader.replace_input_with(node, copy)
    return copy
