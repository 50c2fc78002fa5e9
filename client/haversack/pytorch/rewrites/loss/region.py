"""Finds the operations, forward and backward, that work row by row on a projection's result."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.pins import must_recompute
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.loss import axes
from haversack.pytorch.rewrites.loss.axes import Kind, dims_of, first_operand, kind_of, name_of
from haversack.pytorch.rewrites.loss.builder import (
    UnsupportedError,
    descendants,
    shape_of,
    value_of,
)

_NORMALISERS = {"exp", "_log_softmax", "_softmax", "logsumexp"}
_PICKERS = {"gather", "nll_loss_forward", "nll_loss2d_forward"}
_MOST_STEPS = 64


def projections(joint: Joint) -> list[fx.Node]:
    """The matmuls from whose normalised result something is picked or summed."""
    found = (
        _projection_behind(first_operand(node))
        for node in joint.forward
        if node.op == "call_function" and name_of(node) in (*_PICKERS, "sum")
    )
    return [node for node in dict.fromkeys(found) if node and not must_recompute(node)]


def _projection_behind(logits: fx.Node) -> fx.Node | None:
    def count(node: fx.Node) -> int:
        return sum(nodes.hint(each.numel()) for each in nodes.tensors_in(node.meta.get("val")))

    seen = [logits]
    for node in seen:
        if node.op != "call_function" or len(seen) > _MOST_STEPS:
            continue
        if name_of(node) in ("mm", "addmm", "bmm"):
            return node if _is_normalised(seen) else None
        if kind_of(node) is not Kind.OTHER:
            seen += [s for s in node.all_input_nodes if 2 * count(s) >= count(logits) > 0]
    return None


def _is_normalised(path: list[fx.Node]) -> bool:
    readers = [user for node in path for user in node.users]
    readers += [user for node in readers if name_of(node) == "sub" for user in node.users]
    return any(name_of(node) in _NORMALISERS for node in (*path, *readers))


class Region:
    """Raises `UnsupportedError` if anything else needs a tensor as large as the logits."""

    def __init__(self, joint: Joint, source: fx.Node) -> None:
        self.source = source
        self.rows = shape_of(source)[0]
        self.axes: dict[fx.Node, int | None] = {source: 1}
        """Each node's axis of columns, or None if it has one value for each row."""
        self.selection: fx.Node | None = None
        """The slice that leaves out some rows, as for shifted labels."""
        self.row_products: list[fx.Node] = []
        self.totals: list[fx.Node] = []
        """The matmuls and sums over all the rows: the gradients of weights."""
        self.returned: list[fx.Node] = []
        self.descendants = descendants(joint.graph, [source])
        if name_of(source) == "bmm" or any(map(nodes.has_unknown_size, source.all_input_nodes)):
            raise UnsupportedError(source.name)
        for node in joint.graph.nodes:
            if inside := [each for each in node.all_input_nodes if each in self.axes]:
                self._add(node, inside)
        self._drop_what_no_column_needs()
        if not any(name_of(node) in _NORMALISERS for node in self.axes):
            raise UnsupportedError("there is no softmax")

    def results(self) -> list[fx.Node]:
        """All that the rest of the graph takes from it, apart from returned logits."""
        narrow = (node for node, axis in self.axes.items() if axis is None)
        used = [node for node in narrow if any(user not in self.axes for user in node.users)]
        return [*used, *self.row_products, *self.totals]

    def _add(self, node: fx.Node, inside: list[fx.Node]) -> None:
        wide = [each for each in inside if self.axes[each] is not None]
        try:
            self.axes[node] = self._axis(node, inside, wide)
        except UnsupportedError:
            if node.op == "output":
                self.returned = wide
            elif wide and "sym_" not in name_of(node):
                self._add_end(node, inside)

    def _axis(self, node: fx.Node, inside: list[fx.Node], wide: list[fx.Node]) -> int | None:
        kind, axis = kind_of(node), self.axes[(wide or inside)[0]]
        if kind in (Kind.RESHAPE, Kind.PERMUTE):
            return axes.after_view(node, axis)
        if kind is Kind.ELEMENTWISE:
            return self._broadcast_axis(node, inside, wide)
        if kind in (Kind.ALONG, Kind.PAD, Kind.REDUCTION) and len(dims := dims_of(node)) == 1:
            if not wide and name_of(node) in ("scatter", "scatter_add"):
                axis = dims[0] if shape_of(inside[0])[dims[0]] == 1 else None
            if dims == [axis] and all(self.axes[each] == axis for each in wide):
                is_narrow = kind is Kind.REDUCTION or shape_of(node)[dims[0]] == 1
                self._check_same_rows(node, dims[0])
                return None if is_narrow else axis
            if wide and name_of(node) in ("slice", "slice_scatter"):
                self._add_selection(node, axis)
                return axis
        raise UnsupportedError(node.name)

    def _broadcast_axis(
        self, node: fx.Node, inside: list[fx.Node], wide: list[fx.Node]
    ) -> int | None:
        shape, found = shape_of(node), set()
        for operand in inside:
            own = axes.padded(operand, node)
            grown = {dim for dim, size in enumerate(shape) if own[dim] != size}
            if (axis := self.axes[operand]) is not None:
                grown.add(axis + len(shape) - len(shape_of(operand)))
            elif wide and not grown:
                raise UnsupportedError(node.name)
            found |= grown
        if len(found) > 1:
            raise UnsupportedError(node.name)
        return found.pop() if found else None

    def _check_same_rows(self, node: fx.Node, axis: int) -> None:
        """An index may be smaller than the tensor that it picks from."""
        has_index = name_of(node) in ("gather", "scatter", "scatter_add")
        if has_index and len({axes.rows_of(each, axis) for each in node.all_input_nodes}) > 1:
            raise UnsupportedError(node.name)

    def _add_selection(self, node: fx.Node, axis: int | None) -> None:
        whole = first_operand(node)
        if name_of(node) == "slice_scatter":
            if not is_zero(whole):
                raise UnsupportedError(node.name)
            if shape_of(node) == shape_of(node.all_input_nodes[1]):
                return
        first = self.selection = self.selection or node
        is_first_of_all = name_of(first) == "slice" and axes.rows_of(whole, axis) == self.rows
        if not (is_first_of_all and _cut(node) == _cut(first)):
            raise UnsupportedError(node.name)

    def _add_end(self, node: fx.Node, inside: list[fx.Node]) -> None:
        operand, name = inside[0], name_of(node) if kind_of(node) is not Kind.OTHER else ""
        axis = self.axes[operand]
        if len(inside) > 1 or axes.rows_of(operand, axis) != self.rows:
            raise UnsupportedError(node.name)
        if name == "mm" and node.args[0] is not node.args[1]:
            is_left = node.args[0] is operand
            if is_left and axis == 1:
                return self.row_products.append(node)
            if axis == int(not is_left):
                return self.totals.append(node)
        rest = (size for dim, size in enumerate(shape_of(operand)) if dim not in dims_of(node))
        if name == "sum" and math.prod(rest) == (
            1 if axis in dims_of(node) else shape_of(operand)[axis or 0]
        ):
            return self.totals.append(node)
        raise UnsupportedError(node.name)

    def _drop_what_no_column_needs(self) -> None:
        """Those stay as they are, and may then mix the rows."""
        for node in reversed([*self.axes]):
            reads_columns = any(self.axes.get(each) is not None for each in node.all_input_nodes)
            is_needed = reads_columns or any(user in self.axes for user in node.users)
            if self.axes[node] is None and not is_needed:
                del self.axes[node]

    def is_selection_undone(self, node: fx.Node, axis: int) -> bool:
        """Whether a node outside puts the selected rows back among zeros."""
        if self.selection is None or kind_of(node) is not Kind.ALONG:
            return False
        is_scatter = name_of(node) == "slice_scatter" and is_zero(first_operand(node))
        is_alike = axis == self.axes[self.selection]
        return is_scatter and is_alike and _cut(node) == _cut(self.selection)

    def size_readers(self) -> Iterator[fx.Node]:
        return (u for node in self.axes for u in node.users if "sym_" in name_of(u))


def is_zero(value: Any) -> bool:
    """Whether it is a constant of zeros."""
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float) and value == 0
    if value.op != "call_function":
        return False
    if (name := name_of(value)) in ("full", "scalar_tensor"):
        return is_zero(value.args[name == "full"])
    is_copy = name in ("convert_element_type", "_to_copy", "expand")
    return (is_copy or kind_of(value) is Kind.RESHAPE) and is_zero(value.args[0])


def _cut(node: fx.Node) -> tuple[str, ...]:
    """A slice's shapes, start and step. As text, since sizes that are equal now may differ."""
    part = node.all_input_nodes[1] if name_of(node) == "slice_scatter" else node
    given, shapes = (
        Call.at(node).arguments,
        (value_of(n).shape for n in (first_operand(node), part)),
    )
    return (*map(str, shapes), str(given["start"]).replace("None", "0"), str(given["step"]))
