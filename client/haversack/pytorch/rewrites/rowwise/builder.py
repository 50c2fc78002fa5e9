"""Adds nodes to a joint graph, and tidies it afterwards."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.interface import UnsupportedError

aten, prims = torch.ops.aten, torch.ops.prims

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_ORIGIN = ("stack_trace", "nn_module_stack")
_PREFIX = "chunked_"


def value_of(node: fx.Node) -> Tensor:
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        raise UnsupportedError(node.name)
    return value


def elements(node: fx.Node) -> int:
    return sum(nodes.hint(each.numel()) for each in nodes.tensors_in(node.meta.get("val")))


def bytes_of(node: fx.Node) -> int:
    """As if it were no view."""
    values = nodes.tensors_in(node.meta.get("val"))
    return sum(nodes.hint(each.numel()) * each.element_size() for each in values)


def is_pure(node: fx.Node) -> bool:
    """Whether it may be moved, repeated or dropped."""
    if node.op != "call_function" or pins.writes_input(node) or nodes.is_higher_order(node.target):
        return False
    return Call.at(node).is_torchs_own and not pins.is_random(node)


def descendants(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """With the sources. A size is no descendant of the tensor that it was read from."""
    found = set(sources)
    for node in graph.nodes:
        if node in found:
            found.update(u for u in node.users if u.op != "output" and "sym_" not in str(u.target))
    return found


def stride_order(value: Tensor) -> list[int]:
    """A tensor's axes, from the outermost in memory to the innermost."""
    shape, strides = nodes.hints(value.shape), nodes.hints(value.stride())
    return sorted(range(value.dim()), key=lambda axis: (shape[axis] > 1, -strides[axis]))


def computed(size: Any, symbol: Callable[[Any], Any], call: Callable[..., Any]) -> Any:
    """A number, or the node that `call` makes to compute an expression from each `symbol`."""
    if isinstance(size, torch.SymInt):
        size = size.node.expr
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return symbol(size)
    name, terms = type(size).__name__, size.args
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        name, terms = "Mul", [size.base] * int(size.exp)
    if name not in _ARITHMETIC:
        raise UnsupportedError(str(size))
    parts = (computed(term, symbol, call) for term in terms)
    return functools.reduce(functools.partial(call, _ARITHMETIC[name]), parts)


class Builder:
    """Adds nodes to a joint graph, and keeps it in topological order.

    The same edits give the same names in every copy of a graph.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint, self.graph = joint, joint.graph
        self.anchor: fx.Node = self.graph.output_node()
        """New nodes come before this one."""
        self.origin: fx.Node | None = None
        """New nodes take their place in the user's code from this one."""
        self.forward = set(joint.forward)
        self._inputs: list[fx.Node] = self.graph.find_nodes(op="placeholder")
        self._like = nodes.tensors_in([node.meta.get("val") for node in self._inputs])[0]
        self._count, self._erased = 0, set[fx.Node]()
        self._maybe_unused: list[fx.Node] = []

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.anchor):
            name, self._count = f"{_PREFIX}{self._count}", self._count + 1
            node = self.graph.create_node("call_function", target, args, kwargs, name)
        self._bring_before(node)
        self._maybe_unused.append(node)
        node.meta["val"] = nodes.evaluate(target, args, kwargs, self._like)
        if self.origin is not None:
            node.meta |= {key: self.origin.meta[key] for key in _ORIGIN if key in self.origin.meta}
        if not self.joint.gradient_nodes.isdisjoint(node.all_input_nodes):
            self.joint.gradient_nodes.add(node)
        return node

    def write(self, target: Any, written: Mapping[str, fx.Node], **others: Any) -> list[fx.Node]:
        """Call an operator that works in place, and return the tensors as it leaves them."""
        wrapper, args, kwargs = nodes.functional(target, written, others)
        results = self.call(wrapper, *args, **kwargs)
        return [self.call(operator.getitem, results, 1 + index) for index in range(len(written))]

    def size(self, size: Any) -> Any:
        """A number, or a node that computes it from the graph's inputs."""
        return computed(size, self._symbol, self.call)

    def reshape(self, node: fx.Node, shape: Iterable[Any]) -> fx.Node:
        """Any copy is a node of its own, so that a plan counts it."""
        sizes = [*map(self.size, shape)]
        view = self.call(aten.reshape.default, node, sizes)
        if nodes.storage_of(view) == nodes.storage_of(node):
            return view
        return self.call(aten.reshape.default, self.contiguous(node), sizes)

    def permute(self, node: fx.Node, order: list[int]) -> fx.Node:
        return node if order == sorted(order) else self.call(aten.permute.default, node, order)

    def contiguous(self, node: fx.Node) -> fx.Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def full(self, shape: Iterable[Any], fill: Any, dtype: torch.dtype, like: fx.Node) -> fx.Node:
        sizes, device = [*map(self.size, shape)], nodes.tensors_in(like.meta["val"])[0].device
        return self.call(aten.full.default, sizes, fill, dtype=dtype, device=device)

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_same = value_of(node).dtype is dtype
        return node if is_same else self.call(prims.convert_element_type.default, node, dtype)

    def replace(self, old: fx.Node, new: Any, but: Collection[fx.Node] = ()) -> None:
        for user in [user for user in old.users if user not in but]:
            given = user.args, user.kwargs
            user.args, user.kwargs = fx.map_arg(given, lambda each: new if each is old else each)
        self._maybe_unused.append(old)
        if old in self.forward and isinstance(new, fx.Node):
            self.run_in_forward([new])

    def run_in_forward(self, results: Iterable[fx.Node]) -> None:
        pending = list(results)
        while pending:
            if (node := pending.pop()) not in self.forward:
                self.forward.add(node)
                pending += node.all_input_nodes

    def erase(self, node: fx.Node) -> None:
        self._maybe_unused += node.all_input_nodes
        self._erased.add(node)
        self.graph.erase_node(node)

    def sweep(self) -> None:
        """Drop what is no longer used."""
        while self._maybe_unused:
            node = self._maybe_unused.pop()
            if node not in self._erased and not node.users and is_pure(node):
                self.erase(node)
        self.anchor = self.graph.output_node()

    def finish(self) -> None:
        """Note in the joint graph which part each node now plays."""
        self.sweep()
        joint, order = self.joint, [node for node in self.graph.nodes if node.op != "output"]
        gradients = joint.gradient_nodes.intersection(order)
        for node in order:
            if node in gradients:
                gradients.update(node.users)
        results = self.graph.output_node().all_input_nodes
        backward = {*joint.backward, *results} - self.forward | gradients
        joint.forward = [node for node in order if node in self.forward]
        joint.backward = [node for node in order if node in backward]
        joint.gradient_nodes = gradients

    def _bring_before(self, node: fx.Node) -> None:
        """Moves up those of its ancestors that come after it."""
        late, pending = set(), [node]
        while pending:
            found = [s for s in pending.pop().all_input_nodes if node < s and s not in late]
            late.update(found)
            pending += found
        for source in sorted(late):
            if source is self.anchor or not (source.op == "get_attr" or is_pure(source)):
                raise UnsupportedError(source.name)
            node.prepend(source)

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
