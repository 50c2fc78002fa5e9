"""Takes tensors into and out of a matrix with one row for each of the projection's."""

from __future__ import annotations

import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from haversack.pytorch.rewrites.loss import axes
from haversack.pytorch.rewrites.loss.builder import Builder, UnsupportedError, shape_of, value_of
from haversack.pytorch.rewrites.loss.region import Region

aten = torch.ops.aten


class Rows:
    """Where the loss uses only some of the rows, the others get zeros."""

    def __init__(self, builder: Builder, region: Region) -> None:
        self._builder, self._region = builder, region
        self._count = value_of(region.source).shape[0]

    def bounds(self, chunks: int) -> list[tuple[Any, Any]]:
        """All chunks but the last are equal, so that they share their kernels."""
        builder, count = self._builder, self._builder.size(self._count)
        if isinstance(count, int):
            return [*pairwise([*(n * (count // chunks) for n in range(chunks)), count])]
        length = builder.call(operator.floordiv, count, chunks)
        starts = (builder.call(operator.mul, length, n) for n in range(1, chunks))
        return [*pairwise([0, *starts, count])]

    def column(self, tensor: fx.Node, reader: fx.Node, axis: int | None) -> fx.Node:
        """For a tensor that has at most one value for each of its reader's rows."""
        builder = self._builder
        shape = [1 if dim == axis else size for dim, size in enumerate(value_of(reader).shape)]
        if axes.padded(tensor, reader) != [
            1 if d == axis else n for d, n in enumerate(shape_of(reader))
        ]:
            tensor = builder.call(aten.expand.default, tensor, [*map(builder.size, shape)])
        return self._spread(tensor, axes.rows_of(reader, axis))

    def matrix(self, tensor: fx.Node, axis: int) -> fx.Node:
        """For a tensor that has rows and columns."""
        if axes.rows_of(tensor, axis) != self._region.rows:
            raise UnsupportedError(tensor.name)
        order = [*(dim for dim in range(len(shape_of(tensor))) if dim != axis), axis]
        moved = self._builder.call(aten.permute.default, tensor, order)
        return self._builder.reshape(moved, [self._count, value_of(tensor).shape[axis]])

    def selected(self) -> fx.Node:
        """A column that is true in the rows which the loss uses."""
        selection = self._region.selection
        assert selection is not None
        shape = self._frame(selection)
        ones = self._builder.full(shape, True, torch.bool, selection)
        return self._spread(ones, axes.rows_of(selection, self._region.axes[selection]))

    def shaped_as(self, column: fx.Node, node: fx.Node) -> fx.Node:
        builder, selection = self._builder, self._region.selection
        if axes.rows_of(node, None) != self._region.rows:
            assert selection is not None
            whole = builder.reshape(column, self._frame(axes.first_operand(selection)))
            part = builder.call(aten.slice.Tensor, whole, *selection.args[1:], **selection.kwargs)
            column = builder.call(aten.clone.default, part, memory_format=torch.contiguous_format)
        return builder.reshape(column, value_of(node).shape)

    def _spread(self, tensor: fx.Node, rows: int) -> fx.Node:
        builder, selection = self._builder, self._region.selection
        if rows != self._region.rows:
            if selection is None or rows != axes.rows_of(selection, self._region.axes[selection]):
                raise UnsupportedError(tensor.name)
            part = builder.reshape(tensor, self._frame(selection))
            shape = self._frame(axes.first_operand(selection))
            zeros = builder.full(shape, 0, value_of(tensor).dtype, tensor)
            cut = selection.args[1:]
            tensor = builder.call(aten.slice_scatter.default, zeros, part, *cut, **selection.kwargs)
        return builder.reshape(tensor, [self._count, 1])

    def _frame(self, node: fx.Node) -> list[Any]:
        axis = self._region.axes[node]
        return [1 if dim == axis else size for dim, size in enumerate(value_of(node).shape)]
