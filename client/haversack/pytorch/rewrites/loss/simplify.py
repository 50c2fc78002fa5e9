"""Spells a few operators in simpler ones, so that a region has fewer kinds to know."""

from __future__ import annotations

from operator import getitem
from typing import Any

import torch
from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.loss.axes import Kind, dims_of, first_operand, kind_of, name_of
from haversack.pytorch.rewrites.loss.builder import Builder, descendants, shape_of, value_of
from haversack.pytorch.rewrites.loss.region import is_zero

aten = torch.ops.aten

# Inductor has taken these apart already. Other back ends have not.
_COMPOUND = {
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("slice_backward", "new_zeros", "new_full", "zeros_like", "full_like", "zeros"),
}


def simplify(builder: Builder) -> None:
    for node in list(builder.graph.nodes):
        builder.anchor = builder.origin = node
        if node.op == "call_function" and name_of(node) in _COMPOUND and node.all_input_nodes:
            _inline(builder, node)
        elif node.target is aten.zeros.default:
            builder.replace(node, builder.call(aten.full.default, node.args[0], 0, **_typed(node)))
    builder.tidy()


def simplify_products(builder: Builder, source: fx.Node) -> fx.Node:
    """Make plain matmuls of a projection and of its gradients. Returns the projection."""
    below, new_source = descendants(builder.graph, [source]), source
    for node in [each for each in builder.graph.nodes if each in below]:
        builder.anchor = builder.origin = node
        new = None
        if node.target is aten.bmm.default:
            new = _unbatched(builder, node)
        elif kind_of(node) is Kind.PRODUCT:
            new = _unpadded(builder, node, node is source)
        if new and node is source:
            new_source = new
    builder.tidy()
    return new_source


def widen_at_once(builder: Builder, total: fx.Node) -> None:
    """Under autocast a weight's gradient is cast to float32: move that cast up to `total`."""
    views = [total]
    while len(users := [*views[-1].users]) == 1 and kind_of(users[0]) in (
        Kind.RESHAPE,
        Kind.PERMUTE,
    ):
        views += users
    if len(views) > 1 and (cast := widened(views[-1])) is not views[-1]:
        builder.anchor = cast
        new = builder.cast(total, torch.float32)
        for view in views[1:]:
            new = builder.call(view.target, new, *view.args[1:], **view.kwargs)
        builder.replace(cast, new)


def widened(node: fx.Node) -> fx.Node:
    """Its only reader, if that casts it to float32, and otherwise itself."""
    user = next(iter(node.users))
    is_cast = len(node.users) == 1 and name_of(user) in ("convert_element_type", "_to_copy")
    is_local = is_cast and value_of(user).device == value_of(node).device
    return user if is_local and value_of(user).dtype is torch.float32 else node


def _typed(node: fx.Node) -> dict[str, Any]:
    return {"dtype": value_of(node).dtype, "device": value_of(node).device}


def _inline(builder: Builder, node: fx.Node) -> None:
    body = nodes.decomposed(node)
    values: dict[fx.Node, Any] = dict(
        zip(body.find_nodes(op="placeholder"), node.all_input_nodes, strict=True)
    )
    for inner in body.nodes:
        if isinstance(size := inner.meta.get("val"), torch.SymInt):
            values[inner] = builder.size(size)
        elif inner.op == "call_function":
            args, kwargs = fx.map_arg((inner.args, inner.kwargs), values.__getitem__)
            if inner.target is aten.sum.default and value_of(inner).element_size() == 2:
                kwargs = {"dtype": torch.float32}  # The operator itself rounds only once.
            values[inner] = builder.call(inner.target, *args, **kwargs)
    results: Any = fx.map_arg(body.output_node().args[0], values.__getitem__)
    elements = {user: results[user.args[1]] for user in node.users if user.target is getitem}
    for old, new in (elements or {node: results}).items():
        builder.replace(old, builder.cast(new, value_of(old).dtype))


def _unbatched(builder: Builder, node: fx.Node) -> fx.Node | None:
    """A frozen weight is broadcast over the batch, if the rows are not contiguous."""
    left, right = node.all_input_nodes[0], node.all_input_nodes[-1]
    if not nodes.is_broadcast(right) or nodes.hint(value_of(right).stride(0)):
        return None
    batch, length, depth = value_of(left).shape
    rows = builder.reshape(left, [batch * length, depth])
    product = builder.call(aten.mm.default, rows, builder.call(aten.select.int, right, 0, 0))
    builder.replace(node, builder.reshape(product, value_of(node).shape))
    return product


def _unpadded(builder: Builder, node: fx.Node, is_source: bool) -> fx.Node | None:
    """On a GPU, inductor may have padded the rows of a matmul to a multiple of 8."""
    operands: Any = node.args
    *bias, left, right = operands
    if not is_source and (a := _before_padding(left, 1)) and (b := _before_padding(right, 0)):
        # Padded columns look the same, and are as well left out.
        builder.replace(node, new := builder.call(node.target, *bias, a, b, **node.kwargs))
        return _unpadded(builder, new, False)
    user = next(iter(node.users), node)
    if len(node.users) != 1 or name_of(user) != "slice" or not (rows := _before_padding(left, 0)):
        return None
    is_undone = (
        dims_of(user) == [0] and user.args[2] == 0 and shape_of(user)[0] == shape_of(rows)[0]
    )
    if not is_undone or any(len(shape_of(each)) > 1 and shape_of(each)[0] > 1 for each in bias):
        return None
    builder.replace(user, new := builder.call(node.target, *bias, rows, right, **node.kwargs))
    return new


def _before_padding(node: fx.Node, dim: int) -> fx.Node | None:
    given: Any = node.args
    if name_of(node) == "cat" and len(given[0]) == 2 and is_zero(given[0][1]):
        return first_operand(node) if dims_of(node) == [dim] else None
    if name_of(node) == "constant_pad_nd" and dims_of(node) == [dim] and not any(given[1][::2]):
        return first_operand(node) if all(map(is_zero, given[2:])) else None
    return None
