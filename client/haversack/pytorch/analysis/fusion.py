"""What inductor stores: no result that it computes inside its readers, but some inputs twice."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from haversack.pytorch.compat import nodes

aten, prims = torch.ops.aten, torch.ops.prims

# Inductor lowers these to an expression per element too, though they lack the pointwise tag.
_ELEMENTWISE = {
    aten._to_copy,
    aten._unsafe_index,
    aten.clone,
    aten.constant_pad_nd,
    aten.embedding,
    aten.full,
    aten.gather,
    aten.index,
    aten.scalar_tensor,
    aten.select_scatter,
    aten.slice_scatter,
    prims.convert_element_type,
    prims.iota,
}
_REDUCTIONS = {
    aten.amax,
    aten.amin,
    aten.any,
    aten.argmax,
    aten.cat,
    aten.max,
    aten.mean,
    aten.min,
    aten.sum,
    aten.var,
    aten.var_mean,
}
# Functional in the graph, these write into their first operand again if nothing else needs it.
_MADE_IN_PLACE = ("index_put", "scatter", "all_reduce", "auto_functionalized", "triton_kernel")
# Inductor stores an expression that loads more tensors than this: if it has several readers...
_SHARED_LOADS = 4
# ...or if it has one. On a CPU it also stores a shared expression that holds a costly function.
_SOLE_LOADS = {"cpu": 12}
_SOLE_LOADS_ELSEWHERE = 8
_COSTLY = {aten.exp, aten.log, aten.log10, aten.log1p, aten.log2, aten.sigmoid, aten.tanh}


def is_elementwise(node: fx.Node) -> bool:
    is_builtin = getattr(node.target, "namespace", None) in ("aten", "prims")
    is_pointwise = is_builtin and torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or nodes.operator_of(node) in _ELEMENTWISE


def is_generated(node: fx.Node) -> bool:
    """Whether inductor writes the kernel itself, and so can compute its operands inside it."""
    return is_elementwise(node) or nodes.operator_of(node) in _REDUCTIONS


def may_overwrite(node: fx.Node) -> bool:
    return is_elementwise(node) or any(name in str(node.target) for name in _MADE_IN_PLACE)


def is_converted_input(node: fx.Node) -> bool:
    """Whether it is an image or a filter that channels last makes inductor copy, and then save."""
    if node.op != "placeholder" or aten.convolution not in map(nodes.operator_of, node.users):
        return False
    value = node.meta["val"]
    if value.dim() != 4:
        return False
    _, channels, height, width = nodes.hints(value.shape)
    return channels > 1 and height * width > 1 and nodes.hint(value.stride(1)) != 1


def fused_tensors(
    operations: Sequence[fx.Node], reads: Sequence[Sequence[int]], producers: Sequence[int]
) -> set[int]:
    """The tensors that are elementwise, and read only where that can be inlined.

    Inductor sees one half at a time, so `operations` are those of one half.
    """
    readers: list[list[fx.Node]] = [[] for _ in producers]
    for node, tensors in zip(operations, reads, strict=True):
        if not nodes.aliased_input(node):
            for tensor in tensors:
                readers[tensor].append(node)

    loads: dict[int, set[int]] = {}
    costly: set[int] = set()
    for tensor, producer in enumerate(producers):
        node, value = operations[producer], operations[producer].meta.get("val")
        if not isinstance(value, torch.Tensor):
            continue
        if _is_only_written(node, readers[tensor]):
            loads[tensor] = set()
        if not (is_elementwise(node) and all(map(is_generated, readers[tensor]))):
            continue
        loaded = {load for read in reads[producer] for load in loads.get(read, (read,))}
        is_costly = value.is_cpu and (
            nodes.operator_of(node) in _COSTLY or not costly.isdisjoint(reads[producer])
        )
        if len(readers[tensor]) > 1 or (is_costly and _is_broadcast(value, readers[tensor])):
            most = -1 if is_costly else _SHARED_LOADS
        else:
            most = _SOLE_LOADS.get(value.device.type, _SOLE_LOADS_ELSEWHERE)
        if len(loaded) <= most:
            loads[tensor] = loaded
            if is_costly:
                costly.add(tensor)
    return set(loads)


def _is_only_written(node: fx.Node, readers: Sequence[fx.Node]) -> bool:
    """An empty tensor for a kernel to fill is one buffer with that kernel's result."""
    return "aten.empty" in str(node.target) and all(map(may_overwrite, readers))


def _is_broadcast(value: torch.Tensor, readers: Sequence[fx.Node]) -> bool:
    results = nodes.tensors_in([reader.meta.get("val") for reader in readers])
    return any(nodes.hint(result.numel()) > nodes.hint(value.numel()) for result in results)
