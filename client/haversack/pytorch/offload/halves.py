"""Puts a plan's copies into the two halves of a graph, once PyTorch has split it.

In the joint graph it could not be done: an operation that is run again is one node there, and would
have to read the original in one pass and the reloaded tensor in the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.offload.operators import OFFLOAD, RELOAD, WAIT_OFFLOAD, WAIT_RELOAD
from haversack.pytorch.offload.stages import Transfer


def insert(
    transfers: Sequence[Transfer], forward: fx.GraphModule, backward: fx.GraphModule
) -> None:
    if not transfers:
        return
    first, second = _Half(forward.graph), _Half(backward.graph)
    for transfer in transfers:
        made, saved = first.named.get(transfer.tensor), second.named.get(transfer.tensor)
        if made and saved and saved.op == "placeholder":
            ticket = _send(first, made, transfer.sent_after)
            _fetch(second, saved, ticket, transfer.fetched_after)
    for module in (forward, backward):
        module.meta[nodes.KEEPS_ORDER] = True
        module.graph.lint()
        module.recompile()


class _Half:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.named: dict[str, fx.Node] = {node.name: node for node in graph.nodes}
        self.start = next(node for node in graph.nodes if node.op != "placeholder").prev

    def add(self, after: fx.Node, operator: Any, *args: Any, name: str | None = None) -> fx.Node:
        values = fx.map_arg(args, lambda node: node.meta["val"])
        with self.graph.inserting_after(after):
            node = self.graph.create_node("call_function", operator, args, name=name)
        with values[0].fake_mode:
            node.meta["val"] = operator(*values)
        return node


def _send(half: _Half, made: fx.Node, sent_after: str) -> fx.Node:
    output = half.graph.output_node()
    leaving = half.add(made, OFFLOAD, made)
    place = max(half.named.get(sent_after, output.prev), leaving)
    ticket = half.add(place, WAIT_OFFLOAD, leaving, made, name=f"{made.name}_on_host")
    output.replace_input_with(made, ticket)
    return ticket


def _fetch(half: _Half, saved: fx.Node, ticket: fx.Node, fetched_after: str) -> None:
    value, readers = saved.meta["val"], list(saved.users)
    with half.graph.inserting_after(saved):
        given = half.graph.placeholder(ticket.name)
    given.meta["val"] = ticket.meta["val"]
    half.start = given if half.start is saved else half.start
    first_reader = min(readers)
    wanted = half.named.get(fetched_after, first_reader.prev) if fetched_after else half.start
    coming = half.add(min(wanted, first_reader.prev), RELOAD, given, value.dtype)
    steps = nodes.hints(value.stride())
    order = sorted(range(value.dim()), key=lambda dim: -steps[dim])
    back = half.add(first_reader.prev, WAIT_RELOAD, coming, value.dtype, order, value.device)
    saved.replace_all_uses_with(back)
    half.graph.erase_node(saved)
