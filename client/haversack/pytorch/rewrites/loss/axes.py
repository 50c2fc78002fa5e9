"""Follows the axis of the vocabulary, the columns, through an operator.

A tensor's other axes together are its rows. They stay in their order through all that is accepted.
"""

from __future__ import annotations

import enum
import math

import torch
from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.rewrites.loss.builder import UnsupportedError, is_pure, shape_of

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach"}
_PERMUTES = {"permute", "t", "transpose"}
_COPIES = {"convert_element_type", "_to_copy", "clone", "masked_fill", "expand", "full"}
_SOFTMAXES = {"_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data"}
_ALONG = {*_SOFTMAXES, "gather", "scatter", "scatter_add", "slice", "slice_scatter", "cat"}
_REDUCTIONS = {"amax", "amin", "argmax", "argmin", "any", "logsumexp", "mean", "sum"}


class Kind(enum.Enum):
    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    ELEMENTWISE = enum.auto()
    ALONG = enum.auto()
    """It works along one axis, and keeps the others."""
    REDUCTION = enum.auto()
    PAD = enum.auto()
    PRODUCT = enum.auto()
    OTHER = enum.auto()


def kind_of(node: fx.Node) -> Kind:
    if not (is_pure(node) and isinstance(node.meta.get("val"), torch.Tensor)):
        return Kind.OTHER
    name = name_of(node)
    if name == "view" and isinstance(node.args[1], torch.dtype):
        return Kind.OTHER
    if name in ("slice", "expand") and shape_of(node) == shape_of(first_operand(node)):
        return Kind.RESHAPE
    for kind, names in (
        (Kind.RESHAPE, _RESHAPES),
        (Kind.PERMUTE, _PERMUTES),
        (Kind.ELEMENTWISE, _COPIES),
        (Kind.ALONG, _ALONG),
        (Kind.REDUCTION, _REDUCTIONS),
        (Kind.PAD, {"constant_pad_nd"}),
        (Kind.PRODUCT, {"mm", "addmm"}),
    ):
        if name in names:
            return kind
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return Kind.ELEMENTWISE if is_pointwise else Kind.OTHER


def name_of(node: fx.Node) -> str:
    return Call(node.target, (), {}, None).name


def first_operand(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def dims_of(node: fx.Node) -> list[int]:
    """The axes that it works along, reduces or pads."""
    rank, arguments = len(shape_of(first_operand(node))), Call.at(node).arguments
    if "pad" in arguments:
        return sorted({rank - 1 - n // 2 for n, amount in enumerate(arguments["pad"]) if amount})
    dims = arguments.get("dim")
    if isinstance(dims, int):
        return [dims % max(rank, 1)]
    return sorted(dim % max(rank, 1) for dim in dims) if dims else [*range(rank)]


def rows_of(node: fx.Node, axis: int | None) -> int:
    return math.prod(size for dim, size in enumerate(shape_of(node)) if dim != axis)


def padded(operand: fx.Node, reader: fx.Node) -> list[int]:
    """Its shape as broadcasting sees it."""
    shape = shape_of(operand)
    return [1] * (len(shape_of(reader)) - len(shape)) + shape


def after_view(view: fx.Node, axis: int | None) -> int | None:
    """Where a reshape or permutation puts its input's columns."""
    source = first_operand(view)
    if kind_of(view) is Kind.RESHAPE:
        return None if axis is None else _same_axis(shape_of(source), axis, shape_of(view))
    order = _order(view)
    _check_rows_keep_order(order, shape_of(source), axis)
    return None if axis is None else order.index(axis)


def before_view(view: fx.Node, axis: int) -> int:
    source = first_operand(view)
    if kind_of(view) is Kind.RESHAPE:
        return _same_axis(shape_of(view), axis, shape_of(source))
    order = _order(view)
    _check_rows_keep_order(order, shape_of(source), order[axis])
    return order[axis]


def _same_axis(shape: list[int], axis: int, other: list[int]) -> int:
    for dim, size in enumerate(other):
        if size == shape[axis] and math.prod(other[dim:]) == math.prod(shape[axis:]):
            return dim
    raise UnsupportedError("a view mixes rows and columns")


def _order(view: fx.Node) -> list[int]:
    rank, arguments = len(shape_of(view)), Call.at(view).arguments
    if "dims" in arguments:
        return [dim % rank for dim in arguments["dims"]]
    order = [*range(rank)]
    if rank:
        first, second = arguments.get("dim0", 0), arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def _check_rows_keep_order(order: list[int], shape: list[int], axis: int | None) -> None:
    rows = [dim for dim in order if dim != axis and shape[dim] != 1]
    if rows != sorted(rows):
        raise UnsupportedError("a view reorders the rows")
