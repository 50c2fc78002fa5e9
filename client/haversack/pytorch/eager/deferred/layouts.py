"""Finds where the rows lie in each noted operator, going back from the one whose result is wanted.

`rewrites.rowwise.axes` follows the rows through most operators. A **move** is one that picks or
joins rows, such as `logits[:, :-1]`, `logits[mask]`, or the `stack` in the gradient of a loop over
a batch. Each row of a move's result is one row of one operand.

An operand that the rows cannot be followed through has to exist whole. Of several ways to lay the
rows, the one with the fewest such bytes is taken.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.eager.deferred.terms import MOVES, Expression, Term, in_order
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise import axes
from haversack.pytorch.rewrites.rowwise.axes import OperandRows, OpKind, shape_of
from haversack.pytorch.rewrites.rowwise.builder import bytes_of
from haversack.pytorch.rewrites.rowwise.layout import Part, RowLayout

aten = torch.ops.aten


class Cost(NamedTuple):
    """What a way of laying out the rows costs. Costs compare by their first field first."""

    whole_bytes: int = 0
    """The size of the terms that have to exist whole."""
    transposed: int = 0
    """The matmuls whose columns are cut, and not their rows."""

    def plus(self, other: Cost) -> Cost:
        return Cost(self.whole_bytes + other.whole_bytes, self.transposed + other.transposed)


class Route(NamedTuple):
    """How a chunk gets the rows of one term."""

    cost: Cost
    reads: dict[fx.Node, OperandRows]
    """The operands that have rows."""
    is_move: bool = False


class Layouts:
    """Terms as a graph, with the routes that were found through it."""

    def __init__(self, ends: Sequence[Term], columns: int, rows: int) -> None:
        """`columns` and `rows` are those of the matmul that the terms began with."""
        self._columns = columns
        self._rows = rows
        self.graph = fx.Graph()
        self.nodes: dict[Expression, fx.Node] = {}
        for expression in in_order(ends):
            if isinstance(expression, Term):
                args, kwargs = expression.call(self.nodes.__getitem__)
                node = self.graph.create_node(
                    "call_function", expression.operator, args, kwargs, "t"
                )
            else:
                node = self.graph.placeholder("leaf")
            node.meta["val"] = expression.value
            node.meta[axes.KNOWN_KIND] = axes.kind_of(node)
            self.nodes[expression] = node
        self.expressions = {node: expression for expression, node in self.nodes.items()}
        self._routes: dict[tuple[fx.Node, RowLayout], Route | None] = {}

    def best(self, node: fx.Node) -> RowLayout | None:
        """The cheapest layout of a result. None if chunks would spare nothing."""
        best = None
        min_cost = None
        for layout in sorted(self._candidates(node), key=lambda each: -each.rows):
            route = self.route(node, layout)
            if route is not None and (min_cost is None or route.cost < min_cost):
                best = layout
                min_cost = route.cost
            if min_cost == Cost():
                break
        terms = [each for each in node.all_input_nodes if each.op != "placeholder"]
        if min_cost is not None and terms and min_cost.whole_bytes >= sum(map(bytes_of, terms)):
            return None
        return best

    def route(self, node: fx.Node, layout: RowLayout) -> Route | None:
        """The cheapest route. None for a leaf, and for a term that has to exist whole."""
        if (node, layout) not in self._routes:
            found = []
            for reads, is_move in self._ways(node, layout):
                cost = Cost(transposed=1) if _is_transposed(node, layout) else Cost()
                for operand in node.all_input_nodes:
                    cost = cost.plus(self._cost(operand, reads.get(operand)))
                found.append(Route(cost, reads, is_move))
            self._routes[node, layout] = min(found, key=lambda each: each.cost, default=None)
        return self._routes[node, layout]

    def route_for(self, node: fx.Node, read: OperandRows | None) -> Route | None:
        """The route for an operand that is read in this way. None if it is needed whole."""
        if read is None or read.broadcast or read.layout.is_total:
            return None
        return self.route(node, read.layout)

    def _cost(self, node: fx.Node, read: OperandRows | None) -> Cost:
        if node.op == "placeholder":
            return Cost()
        route = self.route_for(node, read)
        return Cost(bytes_of(node)) if route is None else route.cost

    def _ways(
        self, node: fx.Node, layout: RowLayout
    ) -> list[tuple[dict[fx.Node, OperandRows], bool]]:
        """Each way to get the node's rows: the operands that it reads, and whether it is a move."""
        if node.op == "placeholder":
            return []
        ways = []
        if node.target in MOVES:
            with suppress(UnsupportedError):
                ways.append((_moved(node, layout), True))
            if moved_axis(node) in layout.axes:
                return ways
        if layout.parts:
            with suppress(UnsupportedError):
                ways.append((_reads(node, layout), False))
        elif axes.kind_of(node) is OpKind.RESHAPE:
            ways.append(({axes.first_operand(node): OperandRows(layout)}, False))
        return ways

    def _candidates(self, node: fx.Node) -> Iterator[RowLayout]:
        kind = axes.kind_of(node)
        terms = [each for each in node.all_input_nodes if each.op != "placeholder"]
        if not terms or kind not in (OpKind.REDUCTION, OpKind.MATMUL):
            yield from self._guesses(shape_of(node))
            return
        for layout in self._guesses(shape_of(terms[0])):
            with suppress(UnsupportedError):
                if layout.parts:
                    yield axes.result_layout(node, terms[0], layout)

    def _guesses(self, shape: Sequence[int]) -> Iterator[RowLayout]:
        """All axes but one, the likeliest first, and then others that the rows may lie in."""
        shape = tuple(shape)
        every = range(len(shape))
        for column in sorted(every, key=lambda axis: (shape[axis] != self._columns, -axis)):
            yield RowLayout.along(shape, [axis for axis in every if axis != column])
        for count in reversed(range(len(shape) + 1)):
            yield RowLayout.along(shape, range(count))
        if shape and shape[0] > self._rows and shape[0] % self._rows == 0:
            yield RowLayout((Part(0, shape[0] // self._rows, self._rows),))


def moved_axis(node: fx.Node) -> int:
    dim = nodes.by_name(node.target, node.args, node.kwargs)["dim"]
    return int(dim % len(shape_of(node)))


def row_elements(node: fx.Node, layout: RowLayout) -> int:
    return math.prod(layout.one_row(shape_of(node)))


def _reads(node: fx.Node, layout: RowLayout) -> dict[fx.Node, OperandRows]:
    reads = axes.operand_rows(node, layout)
    if node.target is aten.addmm.default and (node.args[0] in reads or layout.axes == {1}):
        raise UnsupportedError("a chunk's matmul adds only a bias for its columns")
    return reads


def _moved(node: fx.Node, layout: RowLayout) -> dict[fx.Node, OperandRows]:
    """The layouts of a move's operands. Only the size of the moved axis differs."""
    axis = moved_axis(node)
    size = shape_of(node)[axis]
    own = [part for part in layout.parts if part.axis == axis]
    if own != ([] if size == 1 else [Part(axis, 1, size)]):
        raise UnsupportedError("it does not move whole rows")
    others = [part for part in layout.parts if part.axis != axis]
    if own:
        place = layout.parts.index(own[0])
    else:
        place = len([part for part in others if part.axis < axis])
    reads = {}
    for operand in node.all_input_nodes:
        if len(shape_of(operand)) != len(shape_of(node)):
            raise UnsupportedError("an empty vector is joined")
        length = shape_of(operand)[axis]
        moved = [] if length == 1 else [Part(axis, 1, length)]
        reads[operand] = OperandRows(RowLayout((*others[:place], *moved, *others[place:])))
    return reads


def _is_transposed(node: fx.Node, layout: RowLayout) -> bool:
    return axes.kind_of(node) is OpKind.MATMUL and layout.axes == {1}
