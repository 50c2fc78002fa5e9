"""Follows the rows through an operator, from an operand to its result and back.

`result_layout` goes forwards, and `operand_rows` backwards. Both raise `UnsupportedError` if a row
of the result needs other rows, as it does in a softmax along the rows' own axis.

Most operators are described by a label for each axis of each operand. The label is the axis of the
result that it becomes, a negative number if it is summed over, or None if the operator needs all of
that axis at once:

    mm(a, b)           a: [0, -1]    b: [-1, 1]
    softmax(x, 1)      x: [0, None]
    sum(x, 0)          x: [-1, 0]
    permute(x, [1, 0]) x: [1, 0]

So rows in axis 0 of `a` end up in axis 0 of the product, and rows in its axis 1 make that a total.
To support another operator of a known kind, add its name to `_NAMES`.
"""

from __future__ import annotations

import enum
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise.builder import is_pure
from haversack.pytorch.rewrites.rowwise.layout import AxisSlice, RowLayout, Shape, exact

KNOWN_KIND = "haversack_kind"
"""A key of `node.meta`, under which a graph that never changes may cache each node's kind."""

Labels = list[int | None]


class OpKind(enum.Enum):
    """How an operator treats the axes of its operands."""

    RESHAPE = enum.auto()
    PERMUTE = enum.auto()
    ELEMENTWISE = enum.auto()
    ALONG = enum.auto()
    """It works along some axes and keeps the others, as a softmax does."""
    REDUCTION = enum.auto()
    MATMUL = enum.auto()
    OTHER = enum.auto()
    """The rows cannot be followed through it."""


_NAMES = {
    OpKind.RESHAPE: "view _unsafe_view reshape squeeze unsqueeze alias detach",
    OpKind.PERMUTE: "permute t transpose",
    # Besides those that have the pointwise tag.
    OpKind.ELEMENTWISE: """convert_element_type _to_copy clone masked_fill expand full fma gelu
        gelu_backward silu silu_backward native_dropout_backward leaky_relu leaky_relu_backward
        softplus softplus_backward elu elu_backward mish mish_backward hardtanh hardtanh_backward
        rsub""",
    OpKind.ALONG: """_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data gather
        scatter scatter_add slice slice_scatter cat split split_with_sizes constant_pad_nd
        native_layer_norm topk""",
    OpKind.REDUCTION: """amax amin argmax argmin any logsumexp max min mean sum var var_mean select
        linalg_vector_norm""",
    OpKind.MATMUL: "mm addmm",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# The reductions whose results for two chunks can be combined.
_TOTALS = ("sum", "mean", "amax", "amin")
CASTS = ("convert_element_type", "_to_copy")


class OperandRows(NamedTuple):
    """How an operator reads the rows of one operand."""

    layout: RowLayout
    broadcast: Shape | None = None
    """Set if it is broadcast along some of the rows' axes: the shape that `layout` refers to."""


def name_of(node: fx.Node) -> str:
    """The name of the node's operator, without namespace or overload."""
    return _operator_name(node.target)


def kind_of(node: fx.Node) -> OpKind:
    known = node.meta.get(KNOWN_KIND)
    if isinstance(known, OpKind):
        return known
    if node.op != "call_function" or not nodes.tensors_in(node.meta.get("val")):
        return OpKind.OTHER
    if node.target is getitem:
        return OpKind.OTHER if kind_of(first_operand(node)) is OpKind.OTHER else OpKind.ALONG
    name = name_of(node)
    if not is_pure(node) or (name == "view" and isinstance(node.args[1], torch.dtype)):
        return OpKind.OTHER
    if name in ("slice", "expand") and shape_of(node) == shape_of(first_operand(node)):
        return OpKind.RESHAPE
    return kind_of_operator(node.target)


def kind_of_operator(operator: Any) -> OpKind:
    """Assumes that the call writes nothing, and draws no random numbers."""
    if torch.Tag.pointwise in getattr(operator, "tags", ()):
        return OpKind.ELEMENTWISE
    return _KINDS.get(_operator_name(operator), OpKind.OTHER)


def shape_of(node: fx.Node) -> Shape:
    """The exact shape of the node's value or, for a tuple, of its first tensor."""
    return tuple(map(exact, nodes.tensors_in(node.meta["val"])[0].shape))


def first_operand(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def tensor_operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if nodes.tensors_in(each.meta.get("val"))]


def dims_of(node: fx.Node) -> list[int]:
    """The axes that the node works along, reduces or pads."""
    if node.target is getitem:
        return []
    rank = len(shape_of(first_operand(node)))
    arguments = OperatorCall.at(node).arguments
    if "pad" in arguments:
        # There are two amounts for each axis, beginning with the last axis.
        amounts = enumerate(map(exact, arguments["pad"]))
        return sorted({rank - 1 - position // 2 for position, amount in amounts if amount != 0})
    if "normalized_shape" in arguments:
        return list(range(rank - len(arguments["normalized_shape"]), rank))
    dims = arguments.get("dim")
    if isinstance(dims, int):
        dims = [dims]
    if not dims:
        return list(range(rank))
    return sorted(dim % max(rank, 1) for dim in dims)


def permutation_of(rank: int, arguments: dict[str, Any]) -> list[int]:
    """A `permute`, `transpose` or `t`, as the argument that `permute` would take."""
    if "dims" in arguments:
        return [dim % rank for dim in arguments["dims"]]
    order = list(range(rank))
    if rank:
        first = arguments.get("dim0", 0)
        second = arguments.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def result_layout(node: fx.Node, operand: fx.Node, layout: RowLayout) -> RowLayout:
    """Where the rows lie in the node's result, given the `layout` of one `operand`.

    Raises:
        UnsupportedError: A row of the result needs other rows.
    """
    if kind_of(node) is OpKind.RESHAPE:
        return layout.reshaped(shape_of(operand), shape_of(node))
    if selects_rows(node, layout):
        if name_of(node) == "slice":
            return layout.sliced(_slice_of(node))
        if operand is node.args[1]:
            return layout.unsliced(_slice_of(node))
    labels = _labels(node)[operand]
    row_labels = [labels[axis] for axis in layout.axes]
    are_all_kept = all(label is not None and label >= 0 for label in row_labels)
    are_all_summed = all(label is not None and label < 0 for label in row_labels)
    if not (are_all_kept or are_all_summed):
        raise UnsupportedError(node.name)
    return layout.moved(labels)


def operand_rows(node: fx.Node, layout: RowLayout) -> dict[fx.Node, OperandRows]:
    """Where the rows lie in the node's operands, given the `layout` of its result.

    An operand that is left out, such as a parameter, has no rows. Every chunk reads all of it.

    Raises:
        UnsupportedError: A row of the result needs other rows.
    """
    kind = kind_of(node)
    if kind is OpKind.RESHAPE:
        source = first_operand(node)
        return {source: OperandRows(layout.reshaped(shape_of(node), shape_of(source)))}
    if selects_rows(node, layout):
        if name_of(node) == "slice":
            return {first_operand(node): OperandRows(layout.unsliced(_slice_of(node)))}
        return {tensor_operands(node)[1]: OperandRows(layout.sliced(_slice_of(node)))}
    if kind is OpKind.ELEMENTWISE:
        shape = shape_of(node)
        found = {each: _rows_by_broadcast(each, shape, layout) for each in tensor_operands(node)}
    else:
        found = {
            operand: _rows_by_labels(node, operand, labels, layout)
            for operand, labels in _labels(node).items()
        }
        if not any(found.values()):
            raise UnsupportedError(node.name)
    return {operand: rows for operand, rows in found.items() if rows}


def selects_rows(node: fx.Node, layout: RowLayout) -> bool:
    """Whether it leaves out some rows, as for shifted labels, or puts them back among zeros."""
    name = name_of(node)
    if name not in ("slice", "slice_scatter") or kind_of(node) is not OpKind.ALONG:
        return False
    if name == "slice_scatter" and not is_zero(node.args[0]):
        return False
    return dims_of(node)[0] in layout.axes


def is_zero(value: Any) -> bool:
    """Whether it is the number 0, or a node that is a constant of zeros."""
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float) and value == 0
    if value.op != "call_function":
        return False
    name = name_of(value)
    if name == "full":
        return is_zero(value.args[1])
    if name in ("zeros", "new_zeros", "zeros_like"):
        return True
    keeps_values = name in (*CASTS, "expand", "scalar_tensor") or kind_of(value) is OpKind.RESHAPE
    return keeps_values and is_zero(value.args[0])


def _operator_name(operator: Any) -> str:
    return OperatorCall(operator, args=(), kwargs={}, result=None).name


def _slice_of(node: fx.Node) -> AxisSlice:
    """The part that a `slice` takes, or that a `slice_scatter` puts back."""
    [axis] = dims_of(node)
    arguments = OperatorCall.at(node).arguments
    if exact(arguments["step"]) != 1:
        raise UnsupportedError(node.name)
    whole = shape_of(first_operand(node))
    part = tensor_operands(node)[-1] if name_of(node) == "slice_scatter" else node
    start = 0 if arguments["start"] is None else exact(arguments["start"])
    if nodes.hint_of(start) < 0:
        start = exact(start + whole[axis])
    if nodes.hint_of(start) <= 0:
        start = 0
    return AxisSlice(axis, whole, start, length=shape_of(part)[axis])


def _labels(node: fx.Node) -> dict[fx.Node, Labels]:
    kind = kind_of(node)
    if kind is OpKind.OTHER:
        raise UnsupportedError(node.name)
    operands = tensor_operands(node)
    rank = len(shape_of(node))
    if kind is OpKind.PERMUTE:
        order = permutation_of(rank, OperatorCall.at(node).arguments)
        return {operands[0]: [order.index(axis) for axis in range(rank)]}
    if kind is OpKind.MATMUL:
        return _matmul_labels(node)
    if kind is OpKind.REDUCTION:
        return {operands[0]: _reduction_labels(node)}
    dims = dims_of(node) if kind is OpKind.ALONG else []
    labels = [None if axis in dims else axis for axis in range(rank)]
    # As in broadcasting, an operand with fewer axes has the last ones.
    return {each: labels[rank - len(shape_of(each)) :] for each in operands}


def _matmul_labels(node: fx.Node) -> dict[fx.Node, Labels]:
    args: Any = node.args
    if len(node.all_input_nodes) < len(args):  # One node in two places would need two labels.
        raise UnsupportedError(node.name)
    if len(args) == 2:
        left, right = args
        return {left: [0, -1], right: [-1, 1]}
    # An `addmm` cannot be a total, because each chunk would add the bias again.
    bias, left, right = args
    return {bias: list(range(2 - len(shape_of(bias)), 2)), left: [0, None], right: [None, 1]}


def _reduction_labels(node: fx.Node) -> Labels:
    dims = dims_of(node)
    rank = len(shape_of(first_operand(node)))
    keeps_dims = len(shape_of(node)) == rank
    result_axes = [axis for axis in range(rank) if keeps_dims or axis not in dims]
    labels: Labels = []
    for axis in range(rank):
        if axis not in dims:
            labels.append(result_axes.index(axis))
        elif name_of(node) in _TOTALS:
            labels.append(-1 - axis)
        else:
            labels.append(None)
    return labels


def _rows_by_labels(
    node: fx.Node, operand: fx.Node, labels: Labels, layout: RowLayout
) -> OperandRows | None:
    """None if the operand has no rows."""
    is_bias = kind_of(node) is OpKind.MATMUL and operand not in node.args[-2:]
    if is_bias:
        return _rows_by_broadcast(operand, shape_of(node), layout)
    operand_axes = {axis: labels.index(axis) for axis in layout.axes if axis in labels}
    if not operand_axes:
        return None
    if set(operand_axes) != layout.axes:
        raise UnsupportedError(node.name)
    for axis, operand_axis in operand_axes.items():
        # An index may be smaller than the tensor that it picks from.
        if axis >= 0 and shape_of(operand)[operand_axis] != shape_of(node)[axis]:
            raise UnsupportedError(node.name)
    return OperandRows(layout.moved(operand_axes))


def _rows_by_broadcast(operand: fx.Node, result: Shape, layout: RowLayout) -> OperandRows | None:
    """None if the operand is the same for all rows."""
    shape = shape_of(operand)
    missing_axes = len(result) - len(shape)
    padded = (1,) * missing_axes + shape
    row_axes = {axis for axis in layout.axes if padded[axis] != 1}
    if not row_axes:
        return None
    if row_axes == layout.axes:
        return OperandRows(layout.moved({axis: axis - missing_axes for axis in row_axes}))
    expanded = (result[axis] if axis in layout.axes else size for axis, size in enumerate(padded))
    return OperandRows(layout, broadcast=tuple(expanded))
