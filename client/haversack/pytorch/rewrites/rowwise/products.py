"""Makes plain matmuls of those that are batched only in name, or padded."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.rowwise.axes import (
    Kind,
    dims_of,
    first_operand,
    is_zero,
    kind_of,
    name_of,
    shape_of,
)
from haversack.pytorch.rewrites.rowwise.builder import Builder, value_of

aten = torch.ops.aten


def make_plain(builder: Builder, node: fx.Node) -> fx.Node | None:
    """The matmul that has taken its place, if any has."""
    builder.anchor, new = node, None
    if node.target is aten.bmm.default:
        new = _unbatched(builder, node)
    elif kind_of(node) is Kind.PRODUCT:
        new = _without_padded_rows(builder, node)
    builder.sweep()
    return new


def make_plain_around(builder: Builder, node: fx.Node) -> bool:
    """For a batched matmul, or what pads one or undoes that. Returns whether anything changed."""
    if name_of(node) in ("bmm", "slice"):
        return bool(make_plain(builder, node if name_of(node) == "bmm" else first_operand(node)))
    users = [user for user in node.users if kind_of(user) is Kind.PRODUCT]
    return any(_without_padded_depth(builder, user) or make_plain(builder, user) for user in users)


def _unbatched(builder: Builder, node: fx.Node) -> fx.Node | None:
    """`einsum` has a batch of one. A frozen weight is broadcast, if the rows are not contiguous."""
    left, right = node.all_input_nodes[0], node.all_input_nodes[-1]
    batch, length, depth = shape_of(left)
    if batch == 1:
        weight = builder.call(aten.squeeze.dim, right, 0)
    elif nodes.hint(value_of(right).stride(0)) == 0:
        weight = builder.call(aten.select.int, right, 0, 0)
    else:
        return None
    product = builder.call(aten.mm.default, builder.reshape(left, [batch * length, depth]), weight)
    builder.replace(node, builder.reshape(product, shape_of(node)))
    return product


def _without_padded_depth(builder: Builder, node: fx.Node) -> bool:
    """On a GPU, inductor may have padded the sizes of a matmul to multiples of 8."""
    operands: Any = node.args
    *bias, left, right = operands
    if not ((a := _before_padding(left, 1)) and (b := _before_padding(right, 0))):
        return False
    builder.anchor = node
    builder.replace(node, builder.call(node.target, *bias, a, b, **node.kwargs))
    return True


def _without_padded_rows(builder: Builder, node: fx.Node) -> fx.Node | None:
    operands: Any = node.args
    *bias, left, right = operands
    user = next(iter(node.users), node)
    if len(node.users) != 1 or name_of(user) != "slice" or not (rows := _before_padding(left, 0)):
        return None
    if dims_of(user) != [0] or user.args[2] != 0 or shape_of(user)[0] != shape_of(rows)[0]:
        return None
    if any(len(shape_of(each)) > 1 and shape_of(each)[0] != 1 for each in bias):
        return None
    builder.replace(user, new := builder.call(node.target, *bias, rows, right, **node.kwargs))
    return new


def _before_padding(node: fx.Node, dim: int) -> fx.Node | None:
    given: Any = node.args
    if name_of(node) == "cat" and len(given[0]) == 2 and is_zero(given[0][1]):
        return first_operand(node) if dims_of(node) == [dim] else None
    if name_of(node) == "constant_pad_nd" and dims_of(node) == [dim] and not any(given[1][::2]):
        is_crop = any(isinstance(amount, int) and amount < 0 for amount in given[1])
        return first_operand(node) if all(map(is_zero, given[2:])) and not is_crop else None
    return None
