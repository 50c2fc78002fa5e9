"""Numbers a joint graph's operations and tensors.

Views and tuple elements disappear: a tensor is a storage, and is saved through the node that
allocates it. Sizes and other values that are not tensors are always saved, where PyTorch can. An
input is a tensor only if inductor copies it, or if it is an incoming gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from operator import getitem

import torch
from torch import fx

from haversack.pytorch.analysis import passes
from haversack.pytorch.analysis.pins import writes_input
from haversack.pytorch.compat import nodes, runtime
from haversack.pytorch.compat.partition import Joint


class Numbering:
    """A joint graph's operations and storages in numbered order, with what each operation reads."""

    def __init__(
        self, joint: Joint, early: Collection[fx.Node], copied: Collection[fx.Node]
    ) -> None:
        """`early` are backward nodes that the forward pass may save, and `copied` are inputs."""
        self.forward, backward = passes.split(joint, early)
        self.operations: list[fx.Node] = []
        self.tensors: list[fx.Node] = []
        self.producers: list[int] = []
        self.reads: list[list[int]] = []
        self.held: dict[fx.Node, list[int]] = {}
        """The tensors that each node's value lies in: none for an input, several for a tuple."""
        for node in self.forward:
            if node in copied:
                self._add_input(node)
            self._add(node, is_forward=True)
        self.forward_operations, self.forward_tensors = len(self.operations), len(self.tensors)
        # Autograd makes one of zeros even for an output that the loss ignores.
        self.tangents = [node for node in joint.backward if node.op == "placeholder"]
        self.tangents = [node for node in self.tangents if node not in joint.inputs]
        for node in self.tangents:
            self._add_input(node)
        for node in backward:
            self._add(node, is_forward=False)
        # The end of the step reads the gradients, because some may be results of the forward pass.
        end = joint.graph.output_node()
        last = set(end.all_input_nodes).intersection(joint.backward)
        self.operations.append(end)
        self.reads.append(
            self.tensors_of(last.union(() if runtime.FREES_INCOMING_GRADIENTS else self.tangents))
        )
        self.outputs = self.tensors_of(end.all_input_nodes)

    def tensors_of(self, values: Iterable[fx.Node]) -> list[int]:
        return sorted({tensor for node in values for tensor in self.held.get(node, ())})

    def _add_input(self, node: fx.Node) -> None:
        self.operations.append(node)
        self.reads.append([])
        self._add_tensor(node)

    def _add(self, node: fx.Node, is_forward: bool) -> None:
        if node.op != "call_function" or node in self.held:
            return
        source = node.args[0] if node.target is getitem else nodes.aliased_input(node)
        if isinstance(source, fx.Node):
            self.held[node] = self.held.get(source, [])
            if str(node.target) == nodes.WAIT:  # A collective's result is saved once it has come.
                for tensor in self.held[node]:
                    if self.tensors[tensor] is source:
                        self.tensors[tensor] = node
            # In the backward pass even a view makes its base be recomputed, there and then.
            if is_forward and not writes_input(node):
                return
        self.reads.append(self.tensors_of(node.all_input_nodes))
        self.operations.append(node)
        if source is None:
            self._allocate(node)

    def _allocate(self, node: fx.Node) -> list[int]:
        elements = [user for user in node.users if user.target is getitem]
        if elements or isinstance(node.meta.get("val"), tuple | list | dict):
            self.held[node] = [tensor for each in elements for tensor in self._allocate(each)]
        elif is_always_handed(node) or node.meta.get("val") is None:
            self.held[node] = []
        else:
            self._add_tensor(node)
        return self.held[node]

    def _add_tensor(self, node: fx.Node) -> None:
        self.held[node] = [len(self.tensors)]
        self.tensors.append(node)
        self.producers.append(len(self.operations) - 1)


def is_always_handed(node: fx.Node) -> bool:
    """Inputs, sizes, and objects such as a process group."""
    plain = (torch.Tensor, torch.SymFloat, torch.SymBool, tuple, list, dict, int, float, type(None))
    return node.op == "placeholder" or not isinstance(node.meta.get("val"), plain)
