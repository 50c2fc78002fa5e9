"""Writes operations on whole tensors as operations on one chunk of their rows.

In a chunk, each tensor has the shape [chunk's rows, *one row]. So for logits of [8, 512, 32000]
whose rows are the first two axes, a softmax along axis 2 becomes one along axis 3 of
[rows, 1, 1, 32000].
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise import axes
from haversack.pytorch.rewrites.rowwise.axes import OperandRows, OpKind, kind_of, name_of, shape_of
from haversack.pytorch.rewrites.rowwise.builder import value_of
from haversack.pytorch.rewrites.rowwise.layout import RowLayout, Shape, Window, product
from haversack.pytorch.rewrites.rowwise.loop import Result

aten = torch.ops.aten


class ChunkOutput(NamedTuple):
    """What a chunk contributes to one result of its loop."""

    values: list[fx.Node]
    """One node of the chunk's graph, or the two matrices of a "product"."""
    result: Result
    shape: Shape
    """Of the result, without any rows."""


class Translation(abc.ABC):
    """Builds the graph of one chunk. A subclass says where that graph gets its operands from."""

    def __init__(self) -> None:
        self._graph = fx.Graph()
        self._length = self._graph.placeholder("length")
        self._values: dict[object, fx.Node] = {}
        """The nodes of the chunk's graph, mostly by the original node and its layout."""
        self.matmuls: set[fx.Node] = set()
        """The matmuls that a chunk computes."""

    @abc.abstractmethod
    def _read(self, node: fx.Node, read: OperandRows | None) -> Any:
        """An operand's rows in this chunk, or all of it if `read` is None."""

    @abc.abstractmethod
    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        """Each size as a number, or as a node of the chunk's graph."""

    def _window_mask(self, window: Window, like: fx.Node) -> fx.Node:
        """A vector that is true in those of the chunk's rows that lie in the window."""
        raise UnsupportedError(like.name)

    def _result(self, node: fx.Node, layout: RowLayout) -> ChunkOutput:
        """Translates one result of the loop."""
        if layout.is_total:
            return self._total(node, layout)
        value = value_of(node)
        result = Result("rows", value.dtype, value.device)
        return ChunkOutput([self._inside(node, layout)], result, layout.one_row(shape_of(node)))

    def _total(self, node: fx.Node, layout: RowLayout) -> ChunkOutput:
        """A mean is translated as a sum, which the caller has to divide."""
        value = value_of(node)
        shape = shape_of(node)
        name = "sum" if name_of(node) == "mean" else name_of(node)
        dtype = value.dtype
        if dtype.is_floating_point and name not in ("amax", "amin"):
            dtype = torch.promote_types(dtype, torch.float32)
        reads = axes.operand_rows(node, layout)
        fill = _neutral_element(name, dtype)
        operands = {each: self._read_masked(each, read, fill) for each, read in reads.items()}
        if kind_of(node) is OpKind.MATMUL:
            self.matmuls.add(node)
            matrices = [self._as_matrix(operands[each], each, reads[each].layout) for each in reads]
            return ChunkOutput(matrices, Result("product", dtype, value.device), shape)
        [operand] = operands.values()
        dims = [0, *(dim + 1 for dim in axes.dims_of(node))]
        if name == "sum":
            partial = self._call(aten.sum.dim_IntList, operand, dims, dtype=dtype)
        else:
            partial = self._call(node.target, operand, dims)
        partial = self._call(aten.reshape.default, partial, self._sizes(shape))
        return ChunkOutput([partial], Result(name, dtype, value.device), shape)

    def _inside(self, node: fx.Node, layout: RowLayout) -> fx.Node:
        """The node's rows in this chunk, computed by the chunk itself."""
        if (node, layout) not in self._values:
            self._values[node, layout] = self._translate(node, layout)
        return self._values[node, layout]

    def _translate(self, node: fx.Node, layout: RowLayout) -> Any:
        kind = kind_of(node)
        reads = axes.operand_rows(node, layout)
        if kind is OpKind.MATMUL:
            return self._matmul(node, layout, reads)
        if kind is OpKind.ELEMENTWISE:
            return self._elementwise(node, layout, reads)
        source = next(iter(reads))
        read = reads[source]
        if kind is OpKind.RESHAPE:
            return self._reshape_rows(self._read(source, read), layout.one_row(shape_of(node)))
        if kind is OpKind.PERMUTE:
            permutation = axes.permutation_of(len(shape_of(node)), OperatorCall.at(node).arguments)
            order = [0, *(axis + 1 for axis in permutation)]
            return self._call(aten.permute.default, self._read(source, read), order)
        if axes.selects_rows(node, layout):
            # The rows that are left out are computed too, and are zeros when they are put back.
            return self._read_masked(source, read, fill=0)
        if node.target is getitem:
            return self._call(getitem, self._read(source, read), node.args[1])
        return self._along_shifted_dims(node, reads)

    def _along_shifted_dims(self, node: fx.Node, reads: dict[fx.Node, OperandRows]) -> fx.Node:
        """The same call, with each `dim` one higher, because the rows have become axis 0."""
        original = nodes.by_name(node.target, node.args, node.kwargs)
        arguments = dict(fx.map_arg(original, lambda each: self._read(each, reads.get(each))))
        if "dim" in arguments:
            dims = [dim + 1 for dim in axes.dims_of(node)]
            arguments["dim"] = dims[0] if isinstance(original["dim"], int) else dims
        args, kwargs = nodes.by_position(node.target, arguments)
        return self._call(node.target, *args, **kwargs)

    def _elementwise(
        self, node: fx.Node, layout: RowLayout, reads: dict[fx.Node, OperandRows]
    ) -> fx.Node:
        one_row = layout.one_row(shape_of(node))

        def read_operand(operand: fx.Node) -> Any:
            read = reads.get(operand)
            value = self._read(operand, read)
            if read is None or read.broadcast or len(shape_of(operand)) == len(one_row):
                return value
            # Broadcasting would add the missing axes before the rows, so add them after.
            shape = read.layout.one_row(shape_of(operand))
            return self._reshape_rows(value, (1,) * (len(one_row) - len(shape)) + shape)

        # These two have the whole tensor's shape among their arguments.
        if name_of(node) == "full":
            args, kwargs = fx.map_arg((node.args[1:], node.kwargs), read_operand)
            return self._expand_rows(self._call(node.target, [], *args, **kwargs), one_row)
        if name_of(node) == "expand":
            return self._expand_rows(read_operand(axes.first_operand(node)), one_row)
        options = {key: value for key, value in node.kwargs.items() if key != "memory_format"}
        args, kwargs = fx.map_arg((node.args, options), read_operand)
        return self._call(node.target, *args, **kwargs)

    def _matmul(
        self, node: fx.Node, layout: RowLayout, reads: dict[fx.Node, OperandRows]
    ) -> fx.Node:
        """If the rows are in the right operand, `a @ b` is computed as `(b.T @ a.T).T`."""
        self.matmuls.add(node)
        args: Any = node.args
        *bias, left, right = args
        [row_axis] = layout.axes
        is_transposed = row_axis == 1
        if bias and (is_transposed or bias[0] in reads):
            raise UnsupportedError(node.name)
        source = right if is_transposed else left
        bias_values = [self._read(each, None) for each in bias]
        other = self._read(left if is_transposed else right, None)
        one_row = layout.one_row(shape_of(node))
        if is_transposed:
            other = self._call(aten.permute.default, other, [1, 0])
            one_row = one_row[::-1]
        matrix = self._as_matrix(self._read(source, reads[source]), source, reads[source].layout)
        result = self._call(node.target, *bias_values, matrix, other, **node.kwargs)
        result = self._reshape_rows(result, one_row)
        return self._call(aten.permute.default, result, [0, 2, 1]) if is_transposed else result

    def _as_matrix(self, value: fx.Node, node: fx.Node, layout: RowLayout) -> fx.Node:
        """A chunk's `value` of a matmul's operand, with its rows in the first of two axes."""
        [row_axis] = layout.axes
        one_row = layout.one_row(shape_of(node))
        if row_axis == 1:
            value = self._call(aten.permute.default, value, [0, 2, 1])
            one_row = one_row[::-1]
        return self._call(aten.reshape.default, value, [-1, *self._sizes(one_row[1:])])

    def _read_masked(self, node: fx.Node, read: OperandRows, fill: float) -> Any:
        """Like `_read`, but with `fill` in the rows outside the operand's window."""
        value = self._read(node, read)
        window = read.layout.window
        if window is None:
            return value
        mask = self._reshape_rows(self._window_mask(window, node), (1,) * len(shape_of(node)))
        like = value_of(node)
        other = self._call(aten.full.default, [], fill, dtype=like.dtype, device=like.device)
        return self._call(aten.where.self, mask, value, other)

    def _reshape_rows(self, value: fx.Node, one_row: Shape) -> fx.Node:
        if product(one_row) == 0:
            raise UnsupportedError("a row is empty")
        return self._call(aten.reshape.default, value, [self._length, *self._sizes(one_row)])

    def _expand_rows(self, value: fx.Node, one_row: Shape) -> fx.Node:
        return self._call(aten.expand.default, value, [self._length, *self._sizes(one_row)])

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(target, args, kwargs)


def _neutral_element(total: str, dtype: torch.dtype) -> float:
    """The value that leaves a total of this kind unchanged."""
    if total not in ("amax", "amin"):
        return 0
    if dtype.is_floating_point:
        return -math.inf if total == "amax" else math.inf
    if dtype is torch.bool:
        return total == "amin"
    return torch.iinfo(dtype).min if total == "amax" else torch.iinfo(dtype).max
