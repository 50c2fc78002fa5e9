"""Splits a joint graph into what may run in the forward pass and what runs in the backward pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from operator import getitem

import torch
from torch import fx

from haversack.pytorch.analysis.fusion import is_elementwise
from haversack.pytorch.analysis.pins import is_random, is_view
from haversack.pytorch.compat.partition import Joint


def split(joint: Joint, early: Collection[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes of the forward pass and of the backward pass, each in the order they will run.

    The forward pass also gets whatever it takes to compute `early`.
    """
    forward = _forward(joint)
    forward |= _with_ancestors(early, forward)
    nodes = [node for node in joint.graph.nodes if node.op != "output"]
    backward = [node for node in nodes if node not in forward]
    return [node for node in nodes if node in forward], _in_running_order(backward)


def masks(joint: Joint) -> tuple[list[fx.Node], set[fx.Node]]:
    """The backward pass's masks and sizes that need no gradient, and the nodes that make them.

    A ReLU's mask is far cheaper to save than its source.
    """
    forward = _forward(joint)
    movable: dict[fx.Node, None] = {}
    for node in joint.graph.nodes:
        if node in forward or node in joint.gradient_nodes or not _is_pure(node):
            continue
        if all(source in forward or source in movable for source in node.all_input_nodes):
            movable[node] = None
    found = [node for node in movable if _is_mask_or_size(node)]
    return found, _with_ancestors(found, forward)


def _forward(joint: Joint) -> set[fx.Node]:
    forward = {*joint.forward, *joint.graph.find_nodes(op="get_attr")}
    for node in joint.graph.nodes:
        if node.target is getitem and node.args[0] in forward:
            forward.add(node)
    return forward


def _is_pure(node: fx.Node) -> bool:
    if isinstance(node.meta.get("val"), torch.SymInt) or node.target is getitem:
        return True
    return (is_view(node) or is_elementwise(node)) and not is_random(node)


def _is_mask_or_size(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return value.dtype is torch.bool and not is_view(node) and bool(node.all_input_nodes)
    return isinstance(value, torch.SymInt)


def _with_ancestors(nodes: Iterable[fx.Node], forward: Collection[fx.Node]) -> set[fx.Node]:
    """`nodes`, their sources and the other results of those, short of `forward`."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in forward and node not in found:
            found.add(node)
            pending += node.all_input_nodes
            pending += (user for user in node.users if user.target is getitem)
    return found


def _in_running_order(backward: list[fx.Node]) -> list[fx.Node]:
    """The backward pass's calls. One that precedes any use of a gradient moves to its reader."""
    calls = [node for node in backward if node.op == "call_function"]
    tangents = {node for node in backward if node.op == "placeholder"}
    start = next((i for i, n in enumerate(calls) if tangents.intersection(n.all_input_nodes)), 0)
    steps = {node: position for position, node in enumerate(calls)}
    for node in reversed(calls[:start]):
        steps[node] = min((steps[u] for u in node.users if u in steps), default=len(calls))
    return sorted(calls, key=steps.__getitem__)
