"""Lets inductor write a chunk's gradient over its logits.

It overwrites only what nothing else is still to read, and a loss reads the logits at its labels.
So those are picked first, by a kernel of their own, and what lies between is done on them alone.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from haversack.pytorch.compat import nodes

aten = torch.ops.aten


@torch.library.custom_op("haversack::pick", mutates_args=())
def _pick(matrix: Tensor, column: Tensor) -> Tensor:
    """A gather that no compiler can merge with another kernel."""
    return matrix.gather(1, column).contiguous()


_pick.register_fake(lambda matrix, column: matrix.new_empty(column.shape))


def pick_early(module: fx.GraphModule) -> fx.GraphModule:
    """Of a body whose nodes have their values."""
    graph = module.graph
    inputs = [node.meta["val"] for node in graph.find_nodes(op="placeholder")]
    for gather in graph.find_nodes(op="call_function", target=aten.gather.default):
        source, index = gather.all_input_nodes[:2]
        has_one_axis = _row_size(source) == _row_size(source, gather.args[1])
        if has_one_axis and _row_size(index) == "1" and (path := _path(source)):
            with graph.inserting_before(gather):
                picked = _picked(graph, path, index)[source]
                shape = [-1, *[1] * (gather.meta["val"].dim() - 1)]
                gather.replace_all_uses_with(
                    graph.call_function(aten.reshape.default, (picked, shape))
                )
    graph.eliminate_dead_code()
    module.recompile()
    return nodes.with_values(module, inputs)


def _path(end: fx.Node) -> list[fx.Node]:
    """The wide nodes from matmuls to `end`, in order, or none unless all are elementwise."""
    path = [end]
    for node in path:
        if _is_product(node):
            continue
        is_cast = "convert_element_type" in str(node.target)
        is_pointwise = is_cast or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (is_pointwise or node.target is aten.reshape.default):
            return []
        for source in (each for each in node.all_input_nodes if _is_tensor(each)):
            if _has_rows(source, end) and _row_size(source) == _row_size(end):
                path += [source] * (source not in path)
            elif _row_size(source) != "1" or not (_has_rows(source, end) or _is_number(source)):
                return []
    return sorted(path)


def _picked(graph: fx.Graph, path: list[fx.Node], index: fx.Node) -> dict[fx.Node, fx.Node]:
    """Each node's value at the index, as a column."""
    found: dict[fx.Node, fx.Node] = {}

    def column(node: fx.Node) -> fx.Node:
        if node in found or not _is_tensor(node) or not node.meta["val"].dim():
            return found.get(node, node)
        return graph.call_function(aten.reshape.default, (node, [-1, 1]))

    for node in path:
        if _is_product(node):
            found[node] = graph.call_function(
                torch.ops.haversack.pick.default, (node, column(index))
            )
        elif node.target is aten.reshape.default:
            found[node] = found[node.all_input_nodes[0]]
        else:
            target: Any = node.target
            found[node] = graph.call_function(target, *fx.map_arg((node.args, node.kwargs), column))
    return found


def _is_product(node: fx.Node) -> bool:
    return node.target in (aten.mm.default, aten.addmm.default)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _is_number(node: fx.Node) -> bool:
    return str(node.meta["val"].numel()) == "1"


def _has_rows(node: fx.Node, like: fx.Node) -> bool:
    return str(node.meta["val"].shape[:1]) == str(like.meta["val"].shape[:1])


def _row_size(node: fx.Node, axis: Any = None) -> str:
    """As text, since to compare symbolic sizes would add a guard."""
    shape = node.meta["val"].shape
    return str(math.prod(shape[1:]) if axis is None else shape[axis])
