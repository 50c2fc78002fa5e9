"""Adds nodes to a joint graph, and tidies it afterwards."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint

aten, prims = torch.ops.aten, torch.ops.prims

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_ORIGIN = ("stack_trace", "nn_module_stack")


class UnsupportedError(Exception):
    """The graph has something that cannot be cut into chunks."""


def value_of(node: fx.Node) -> Tensor:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        raise UnsupportedError(node.name)
    return value


def shape_of(node: fx.Node) -> list[int]:
    return nodes.hints(value_of(node).shape)


def is_pure(node: fx.Node) -> bool:
    """Whether it may be moved, repeated or dropped."""
    if node.op != "call_function" or pins.writes_input(node) or nodes.is_higher_order(node.target):
        return False
    return Call.at(node).is_builtin and not pins.is_random(node)


def descendants(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """With the sources. A size is no descendant of the tensor that it was read from."""
    found = set(sources)
    for node in graph.nodes:
        if node in found:
            found.update(u for u in node.users if u.op != "output" and "sym_" not in str(u.target))
    return found


class Builder:
    """The same edits give the same names in every copy of a graph."""

    def __init__(self, joint: Joint) -> None:
        self.joint, self.graph = joint, joint.graph
        self.anchor: fx.Node = self.graph.output_node()
        """New nodes come before this one."""
        self.made: list[fx.Node] = []
        self.origin: fx.Node | None = None
        """New nodes take their place in the user's code from this one."""
        self._inputs: list[fx.Node] = self.graph.find_nodes(op="placeholder")
        self._like = nodes.tensors_in([node.meta.get("val") for node in self._inputs])[0]
        self._sizes: dict[Any, Any] = {}
        self._stale: list[fx.Node] = []
        self._forward = set(joint.forward)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.anchor):
            name = f"loss_part_{len(self.made)}"
            node = self.graph.create_node("call_function", target, args, kwargs, name)
        self.made.append(node)
        node.meta["val"] = nodes.evaluate(target, args, kwargs, self._like)
        if self.origin is not None:
            node.meta |= {key: self.origin.meta[key] for key in _ORIGIN if key in self.origin.meta}
        return node

    def write(self, target: Any, written: Mapping[str, fx.Node], **others: Any) -> list[fx.Node]:
        """Call an operator that works in place, and return the tensors as it leaves them."""
        wrapper, args, kwargs = nodes.functional(target, written, others)
        results = self.call(wrapper, *args, **kwargs)
        return [self.call(operator.getitem, results, 1 + index) for index in range(len(written))]

    def size(self, size: int | torch.SymInt) -> Any:
        """A number, or a node that computes it from the graph's inputs."""
        return size if isinstance(size, int) else self._expression(size.node.expr)

    def reshape(self, node: fx.Node, shape: Iterable[Any]) -> fx.Node:
        return self.call(aten.reshape.default, node, [*map(self.size, shape)])

    def full(self, shape: Iterable[Any], fill: Any, dtype: torch.dtype, like: fx.Node) -> fx.Node:
        sizes, device = [*map(self.size, shape)], value_of(like).device
        return self.call(aten.full.default, sizes, fill, dtype=dtype, device=device)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_same = value_of(node).dtype is dtype
        return node if is_same else self.call(prims.convert_element_type.default, node, dtype)

    def replace(self, old: fx.Node, new: Any, but: Collection[fx.Node] = ()) -> None:
        for user in [user for user in old.users if user not in but]:
            given = user.args, user.kwargs
            user.args, user.kwargs = fx.map_arg(given, lambda each: new if each is old else each)
        self._stale.append(old)
        if old in self._forward and isinstance(new, fx.Node):
            self._forward.add(new)

    def run_in_forward(self, results: Iterable[fx.Node]) -> None:
        self._forward.update(results)

    def tidy(self) -> None:
        """Drop what is no longer used, put nodes after their inputs, and note their parts."""
        pending, gone = [*self._stale, *self.made], set()
        while pending:
            node = pending.pop()
            is_ours = node.name.startswith("loss_part_")
            if node not in gone and not node.users and (is_ours or is_pure(node)):
                pending += node.all_input_nodes
                gone.add(node)
                self.graph.erase_node(node)
        self._stale, self._sizes = [], {}
        self.made = [self.graph.output_node() if node in gone else node for node in self.made]
        self.anchor = self.graph.output_node()
        self._sort()
        self._classify(gone)

    def _sort(self) -> None:
        placed: set[fx.Node] = set()
        for node in list(self.graph.nodes):
            path = [] if node in placed else [node]
            while path:
                missing = next((s for s in path[-1].all_input_nodes if s not in placed), None)
                if missing is None:
                    placed.add(ready := path.pop())
                    if ready is not node:
                        node.prepend(ready)
                elif missing in path or not (missing.op == "get_attr" or is_pure(missing)):
                    raise UnsupportedError(missing.name)
                else:
                    path.append(missing)

    def _classify(self, gone: set[fx.Node]) -> None:
        joint, order = self.joint, list(self.graph.nodes)
        self._forward = forward = self._forward - gone
        for node in reversed(order):
            if node in forward:
                forward.update(node.all_input_nodes)
        gradients = joint.gradient_nodes - gone
        for node in order:
            if node in gradients:
                gradients.update(node.users)
        results = set(self.graph.output_node().all_input_nodes) - forward
        backward = set(joint.backward) - gone - forward | gradients | results
        joint.forward = [node for node in order if node in forward]
        joint.backward = [node for node in order if node in backward and node.op != "output"]
        joint.gradient_nodes = gradients

    def _expression(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            if expression.is_Symbol:
                self._sizes[expression] = self._symbol(expression)
            elif combine := _ARITHMETIC.get(type(expression).__name__):
                parts = map(self._expression, expression.args)
                self._sizes[expression] = functools.reduce(
                    functools.partial(self.call, combine), parts
                )
            else:
                raise UnsupportedError(str(expression))
        return self._sizes[expression]

    def _symbol(self, symbol: Any) -> fx.Node:
        def is_it(value: object) -> bool:
            return isinstance(value, torch.SymInt) and value.node.expr == symbol

        for node in self._inputs:
            if is_it(node.meta.get("val")):
                return node
        for node in self.joint.inputs:
            for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
                if is_it(size):
                    return self.call(aten.sym_size.int, node, axis)
        raise UnsupportedError(str(symbol))
