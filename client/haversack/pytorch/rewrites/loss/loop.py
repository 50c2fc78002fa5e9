"""Writes a region out, chunk by chunk. Within a chunk, every tensor is a matrix or a number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.loss import axes, operators
from haversack.pytorch.rewrites.loss.axes import Kind, first_operand, kind_of, name_of
from haversack.pytorch.rewrites.loss.builder import Builder, UnsupportedError, shape_of, value_of
from haversack.pytorch.rewrites.loss.region import Region
from haversack.pytorch.rewrites.loss.rows import Rows

aten = torch.ops.aten


class Loop:
    def __init__(
        self,
        builder: Builder,
        region: Region,
        outer: Callable[[fx.Node], fx.Node],
        has_logits: bool,
    ) -> None:
        """`outer` gives what to read in place of a node outside the region.

        With `has_logits` the projection's whole result exists anyway, and chunks are cut from it.
        """
        self._builder, self._region, self._has_logits = builder, region, has_logits
        self._outer, self._rows = functools.cache(outer), Rows(builder, region)
        self._whole: dict[object, fx.Node] = {}
        self._values: dict[tuple[fx.Node, int | None], fx.Node] = {}
        self._bounds: tuple[Any, Any] = 0, 0
        self._earlier: list[fx.Node] = []

    def run(
        self, results: Sequence[fx.Node], chunks: int, earlier: Sequence[fx.Node] = ()
    ) -> dict[fx.Node, fx.Node]:
        """What takes the place of each result. Totals are in float32 at least."""
        builder, region = self._builder, self._region
        parts: dict[fx.Node, list[fx.Node]] = {result: [] for result in results}
        self._earlier = list(earlier)
        for bounds in self._rows.bounds(chunks):
            self._bounds, self._values = bounds, {}
            for result, made in parts.items():
                if result in region.totals:
                    made[:] = [self._added(result, made[0] if made else None)]
                else:
                    made.append(self._value(result, region.axes.get(result, 1)))
            self._earlier = [self._corner(made[-1]) for made in parts.values()]

        def joined(result: fx.Node) -> fx.Node:
            if result in region.totals:
                [total] = parts[result]
                is_sum = name_of(result) == "sum"
                return builder.reshape(total, value_of(result).shape) if is_sum else total
            if result in region.row_products:
                return builder.call(aten.cat.default, parts[result])
            # Otherwise the last chunk's logits would be kept for the kernel that sums the loss.
            last = builder.call(operators.AFTER, parts[result][-1], [])
            whole = builder.call(aten.cat.default, [*parts[result][:-1], last])
            return self._rows.shaped_as(whole, result)

        return {result: joined(result) for result in results}

    def _added(self, node: fx.Node, total: fx.Node | None) -> fx.Node:
        builder, region = self._builder, self._region
        dtype = torch.promote_types(value_of(node).dtype, torch.float32)
        operand = next(each for each in node.all_input_nodes if each in region.axes)
        own = self._value(operand, region.axes[operand])
        if name_of(node) == "sum":
            dims = [0, 1] if region.axes[operand] in axes.dims_of(node) else [0]
            part = builder.call(aten.sum.dim_IntList, own, dims, True, dtype=dtype)
            return part if total is None else builder.call(aten.add.Tensor, total, part)
        left, right = node.all_input_nodes
        if operand is left:
            left, right = self._transposed(own), self._chunk(self._outer(right))
        else:
            left, right = self._chunk(self._outer(left), dim=1), own
        given = {"left": left, "right": right, "is_first": total is None}
        if total is None:
            shape, device = [*map(builder.size, value_of(node).shape)], value_of(node).device
            total = builder.call(aten.empty.memory_format, shape, dtype=dtype, device=device)
        return builder.write(operators.ADD_PRODUCT, {"total": total}, **given)[0]

    def _value(self, node: fx.Node, axis: int | None) -> fx.Node:
        # A square tensor from outside may be read along both of its axes.
        if (key := (node, self._region.axes.get(node, axis))) not in self._values:
            self._values[key] = self._translated(*key)
        return self._values[key]

    def _translated(self, node: fx.Node, axis: int | None) -> fx.Node:
        region, kind = self._region, kind_of(node)
        if kind is Kind.PRODUCT:
            return self._product(node)
        if kind in (Kind.RESHAPE, Kind.PERMUTE):
            source = first_operand(node)
            if source in region.axes or axis is None:
                return self._value(source, region.axes[source])
            return self._operand(source, source, axes.before_view(node, axis))
        if kind is Kind.ELEMENTWISE:
            return self._elementwise(node, axis)
        [dim] = axes.dims_of(node)
        if axis in (None, dim):
            return self._along(node, dim)
        # Rows that the loss leaves out are computed too, and get no gradient.
        source = node.all_input_nodes[name_of(node) == "slice_scatter"]
        part = self._operand(source, source, axis)
        if name_of(node) == "slice" or shape_of(node) == shape_of(node.all_input_nodes[1]):
            return part
        mask = self._chunk(self._once("selected", self._rows.selected))
        zero = self._builder.full([], 0, value_of(part).dtype, part)
        return self._builder.call(aten.where.self, mask, part, zero)

    def _product(self, node: fx.Node) -> fx.Node:
        operands: Any = node.args
        *bias, left, right = operands
        if node is self._region.source and self._has_logits:
            return self._after_the_last(self._chunk(node))
        if left in self._region.axes:
            rows = self._value(left, 1)
        else:
            rows = self._after_the_last(self._chunk(self._outer(left)))
        added = [self._operand(each, node, 1) for each in bias]
        return self._builder.call(node.target, *added, rows, self._outer(right), **node.kwargs)

    def _elementwise(self, node: fx.Node, axis: int | None) -> fx.Node:
        builder, name = self._builder, name_of(node)
        if name in ("full", "expand"):
            assert axis is not None
            start, end = (n if isinstance(n, int) else n.meta["val"] for n in self._bounds)
            shape = [end - start, value_of(node).shape[axis]]
            if name == "full":
                return builder.full(shape, node.args[1], value_of(node).dtype, node)
            source = self._operand(first_operand(node), node, axis)
            return builder.call(node.target, source, [*map(builder.size, shape)])
        given = node.args, {k: v for k, v in node.kwargs.items() if k != "memory_format"}
        args, kwargs = fx.map_arg(given, lambda each: self._operand(each, node, axis))
        return builder.call(node.target, *args, **kwargs)

    def _along(self, node: fx.Node, dim: int) -> fx.Node:
        def operand(each: fx.Node) -> fx.Node:
            return self._operand(each, each, dim)

        given = nodes.by_name(node.target, node.args, node.kwargs)
        new = dict(fx.map_arg(given, operand))
        if "pad" in new:
            start = 2 * (len(shape_of(node)) - 1 - dim)
            new["pad"] = list(new["pad"][start : start + 2])
        else:
            new["dim"] = 1 if isinstance(given["dim"], int) else [1]
        if "keepdim" in new:
            new["keepdim"] = True
        args, kwargs = nodes.by_position(node.target, new)
        return self._builder.call(node.target, *args, **kwargs)

    def _operand(self, node: fx.Node, reader: fx.Node, axis: int | None) -> fx.Node:
        """`axis` is that of the reader's columns."""
        if node in self._region.axes:
            return self._value(node, self._region.axes[node])
        if not getattr(node.meta.get("val"), "shape", ()):
            return self._outer(node)
        shape, key = axes.padded(node, reader), (node, axis, *shape_of(reader))
        if all(size == 1 for dim, size in enumerate(shape) if dim != axis):
            return self._once(key, lambda: self._builder.reshape(self._outer(node), [1, -1]))
        if axis is not None and _sums_columns(self._region, node, reader, axis):
            return self._value(node, None)
        if axis is None or shape[axis] == 1:
            return self._copied(
                self._once(key, lambda: self._rows.column(self._outer(node), reader, axis))
            )
        own = axis - len(shape) + len(shape_of(node))
        if shape != shape_of(reader):
            raise UnsupportedError(node.name)
        if _works_by_row(self._region, node, own):
            return self._value(node, own)
        return self._chunk(self._once(key, lambda: self._rows.matrix(self._outer(node), own)))

    def _after_the_last(self, rows: fx.Node) -> fx.Node:
        """Otherwise inductor would compute all the chunks side by side."""
        return self._builder.call(operators.AFTER, rows, self._earlier)

    def _copied(self, column: fx.Node) -> fx.Node:
        """Otherwise inductor would shift labels in its inner loops, in a kernel for each chunk."""
        if (key := (column, None)) not in self._values:
            self._values[key] = self._builder.call(operators.AFTER, self._chunk(column), [])
        return self._values[key]

    def _chunk(self, matrix: fx.Node, dim: int = 0) -> fx.Node:
        if shape_of(matrix)[dim] != self._region.rows:
            raise UnsupportedError(matrix.name)
        return self._builder.call(aten.slice.Tensor, matrix, dim, *self._bounds)

    def _corner(self, matrix: fx.Node) -> fx.Node:
        """To wait for a weight's gradient is not to read it, as tools that count bytes assume."""
        is_total = matrix.target is getitem
        return self._builder.call(aten.slice.Tensor, matrix, 0, 0, 1) if is_total else matrix

    def _transposed(self, matrix: fx.Node) -> fx.Node:
        return self._builder.call(aten.permute.default, matrix, [1, 0])

    def _once(self, key: object, make: Callable[[], fx.Node]) -> fx.Node:
        if key not in self._whole:
            self._whole[key] = make()
        return self._whole[key]


def _sums_columns(region: Region, node: fx.Node, reader: fx.Node, axis: int) -> bool:
    """Whether it reduces a tensor like its reader to one value for each row."""
    if kind_of(node) is not Kind.REDUCTION or axes.dims_of(node) != [axis]:
        return False
    source = first_operand(node)
    keeps_axes = len(shape_of(node)) == len(shape_of(source))
    return (
        keeps_axes and shape_of(source) == shape_of(reader) and _works_by_row(region, source, axis)
    )


def _works_by_row(region: Region, node: fx.Node, axis: int) -> bool:
    """For a tensor as large as the logits that does not come from them, such as one-hot labels."""
    kind = kind_of(node)
    if region.is_selection_undone(node, axis):
        return True
    if kind in (Kind.RESHAPE, Kind.PERMUTE):
        try:
            axes.before_view(node, axis)
        except UnsupportedError:
            return False
        return True
    if kind in (Kind.ALONG, Kind.PAD):
        operands = (each for each in node.all_input_nodes if hasattr(each.meta["val"], "shape"))
        rows = {axes.rows_of(each, axis) for each in (node, *operands)}
        return axes.dims_of(node) == [axis] and len(rows) == 1
    return kind is Kind.ELEMENTWISE or (kind is Kind.PRODUCT and axis == 1)
