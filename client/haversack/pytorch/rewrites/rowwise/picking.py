"""Other spellings for operators that pick elements by index, or put them back."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.rewrites.rowwise.axes import (
    Kind,
    dims_of,
    first_operand,
    is_zero,
    kind_of,
    name_of,
    shape_of,
    tensor_operands,
)
from haversack.pytorch.rewrites.rowwise.builder import Builder, value_of

aten, prims = torch.ops.aten, torch.ops.prims


def respelled(builder: Builder, node: fx.Node) -> fx.Node | None:
    name = name_of(node)
    if name in ("index", "index_put"):
        return _by_gather(builder, node)
    if name in ("diagonal", "diagonal_scatter"):
        return _diagonal(builder, node)
    if name in ("gather", "scatter", "scatter_add"):
        return _by_mask(builder, node)
    if name == "slice_scatter" and shape_of(node) == shape_of(part := tensor_operands(node)[-1]):
        return builder.contiguous(part)  # The gradient of `x[:]`, if its size is symbolic.
    return _among_zeros(builder, node) if name == "select_scatter" else None


def _by_gather(builder: Builder, node: fx.Node) -> fx.Node | None:
    """`logp[arange, y]` and its gradient."""
    source, given = first_operand(node), Call.at(node).arguments
    indices: Any = node.args[1]
    *rows, columns = shape_of(source)
    if len(indices) != len(rows) + 1 or None in indices or not rows:
        return None
    *counters, labels = indices
    if value_of(labels).dtype is not torch.int64 or [*shape_of(labels)] != rows:
        return None
    if not all(_counts_along(each, axis, rows) for axis, each in enumerate(counters)):
        return None
    is_negative = builder.call(aten.lt.Scalar, labels, 0)
    from_the_end = builder.call(aten.add.Tensor, labels, builder.size(columns))
    index = builder.call(aten.where.self, is_negative, from_the_end, labels)
    index = builder.reshape(index, [*rows, 1])
    if name_of(node) == "index":
        return builder.reshape(builder.call(aten.gather.default, source, len(rows), index), rows)
    if value_of(values := node.all_input_nodes[-1]).dtype is not value_of(source).dtype:
        return None
    values = builder.call(aten.expand.default, values, [*map(builder.size, rows)])
    target = aten.scatter_add.default if given["accumulate"] else aten.scatter.src
    return builder.call(target, source, len(rows), index, builder.reshape(values, [*rows, 1]))


def _counts_along(index: fx.Node, axis: int, rows: list[Any]) -> bool:
    """Whether it is 0, 1, 2 and so on for all of this axis."""
    shape = [1] * (len(rows) - len(shape_of(index))) + [*shape_of(index)]
    if shape != [size if place == axis else 1 for place, size in enumerate(rows)]:
        return False
    while kind_of(index) is Kind.RESHAPE:
        index = first_operand(index)
    if index.op != "call_function" or name_of(index) not in ("iota", "arange"):
        return False
    given = Call.at(index).arguments
    steps = given.get("start", 0), given.get("step", 1)
    return all(isinstance(each, int) for each in steps) and steps == (0, 1)


def _diagonal(builder: Builder, node: fx.Node) -> fx.Node | None:
    source = first_operand(node)
    shape = shape_of(source)
    if len(shape) != 2 or shape[0] != shape[1] or Call.at(node).arguments["offset"] != 0:
        return None
    index = _counter(builder, source, 0)
    if name_of(node) == "diagonal":
        return builder.reshape(builder.call(aten.gather.default, source, 1, index), shape[:1])
    values = builder.reshape(node.all_input_nodes[1], [shape[0], 1])
    return builder.call(aten.scatter.src, source, 1, index, values)


def _by_mask(builder: Builder, node: fx.Node) -> fx.Node | None:
    """One element along the rows' own axis, as the second half of a symmetric loss picks."""
    given: Any = node.args
    source, _, index, *values = given
    [dim] = dims_of(node)
    if shape_of(index) != tuple(1 if d == dim else n for d, n in enumerate(shape_of(source))):
        return None
    if node.kwargs or any(shape_of(v) != shape_of(index) for v in values if isinstance(v, fx.Node)):
        return None
    mask = builder.call(aten.eq.Tensor, _counter(builder, source, dim), index)
    dtype = value_of(node).dtype
    zero = builder.full([], 0, dtype, node)
    if name_of(node) == "gather":
        picked = builder.call(aten.where.self, mask, source, zero)
        return builder.cast(builder.call(aten.sum.dim_IntList, picked, [dim], True), dtype)
    [value] = values
    if not (isinstance(value, fx.Node) and isinstance(value.meta["val"], torch.Tensor)):
        value = builder.full([], value, dtype, node)
    if name_of(node) == "scatter":
        return builder.call(aten.where.self, mask, value, source)
    return builder.call(aten.add.Tensor, source, builder.call(aten.where.self, mask, value, zero))


def _among_zeros(builder: Builder, node: fx.Node) -> fx.Node | None:
    """The gradient of `x[..., n]`."""
    if not is_zero(zeros := first_operand(node)):
        return None
    [dim], shape = dims_of(node), shape_of(node)
    if not isinstance(place := node.args[3], int) or not isinstance(shape[dim], int):
        return None
    part = builder.call(aten.unsqueeze.default, node.all_input_nodes[1], dim)
    start = place % shape[dim]
    return builder.call(aten.slice_scatter.default, zeros, part, dim, start, start + 1)


def _counter(builder: Builder, like: fx.Node, dim: int) -> fx.Node:
    """0, 1, 2 and so on along one of its axes."""
    shape = shape_of(like)
    options = {"dtype": torch.int64, "device": value_of(like).device, "requires_grad": False}
    count = builder.call(prims.iota.default, builder.size(shape[dim]), start=0, step=1, **options)
    return builder.reshape(count, [size if axis == dim else 1 for axis, size in enumerate(shape)])
