"""The inputs that a graph from Dynamo overwrites. No dispatch mode sees its kernels' writes.

The fake inputs' versions do not tell: operators on lists leave them as they are.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from haversack.pytorch.compat import dispatch, nodes, storages, tensor_info

Compiled = Callable[..., Any]

_ASSIGNING = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = {"setitem", *(f"i{name}" for name in _ASSIGNING.split())}
_TRITON_LAUNCH = "triton_kernel_wrapper_mutation"


class InputWrites:
    """What a graph may write, also through a view or `.data`."""

    def __init__(self, module: fx.GraphModule) -> None:
        graphs = [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]
        written = _storages_in([_written_by(node) for graph in graphs for node in graph.nodes])
        inputs = module.graph.find_nodes(op="placeholder")
        self._positions = [
            position for position, node in enumerate(inputs) if written & _storages_in(node)
        ]
        # A compiled optimizer has its parameters as attributes, and not as arguments.
        self._attributes = [
            operator.attrgetter(str(node.target))(module)
            for node in module.graph.find_nodes(op="get_attr")
            if written & _storages_in(node)
        ]

    def announced(self, compiled: Compiled, before_write: Callable[[Tensor], None]) -> Compiled:
        """Wrap the graph's code, to give `before_write` each tensor that a call may write."""
        if not (self._positions or self._attributes):
            return compiled

        @functools.wraps(compiled, assigned=(), updated=())
        def run(*args: Any) -> Any:
            written = [*self._attributes, *(args[place] for place in self._positions)]
            if not dispatch.is_faked():
                for tensor in written:
                    if isinstance(tensor, Tensor) and tensor_info.is_dense(tensor):
                        before_write(tensor)
            return compiled(*args)

        return run


def _written_by(node: fx.Node) -> Any:
    """The arguments that a call may write."""
    if node.op not in ("call_function", "call_method"):
        return ()
    target: Any = node.target
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    overloads = [getattr(target, name) for name in target.overloads()] if is_packet else []
    schemas = [each for each in (target, *overloads) if nodes.is_operator(each)]
    if schemas:
        arguments = (each for schema in schemas for each in dispatch.arguments_of(schema))
        return [each.of(node.args, node.kwargs) for each in arguments if each.is_written]
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if name == _TRITON_LAUNCH:
        return node.kwargs
    # As in `add_`, but not in `__add__`, nor in Python's own `and_`.
    has_underscore = name.endswith("_") and not (name.endswith("__") or hasattr(operator, name))
    if has_underscore or name.strip("_") in _IN_PLACE or _has_inplace_flag(node):
        return node.args[:1] or node.kwargs
    return node.kwargs.get("out", ())


def _has_inplace_flag(node: fx.Node) -> bool:
    """Modules such as `nn.ELU` pass `inplace` to their function by position."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    by_name = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(by_name.get("inplace"))


def _storages_in(argument: Any) -> set[int]:
    found: list[fx.Node] = []
    fx.node.map_arg(argument, found.append)
    tensors = nodes.tensors_in([each.meta.get("example_value") for each in found])
    return {storages.identity(each.untyped_storage()) for each in filter(_has_storage, tensors)}


def _has_storage(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))
