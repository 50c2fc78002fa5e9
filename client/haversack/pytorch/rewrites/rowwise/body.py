"""A region's operations on one chunk. There, each tensor has the shape [chunk's rows, *one row]."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise import axes, programs, rows
from haversack.pytorch.rewrites.rowwise.axes import Kind, Operand, kind_of, name_of, shape_of
from haversack.pytorch.rewrites.rowwise.builder import Builder, computed, stride_order, value_of
from haversack.pytorch.rewrites.rowwise.layout import Layout, Shape, Window, product
from haversack.pytorch.rewrites.rowwise.loop import Input, Loop, Result
from haversack.pytorch.rewrites.rowwise.stages import Stages

aten = torch.ops.aten

_CONSTANTS = ("full", "scalar_tensor", "iota", "arange")


class Body:
    def __init__(
        self,
        builder: Builder,
        stages: Stages,
        outer: Callable[[fx.Node], fx.Node],
        given: Collection[fx.Node],
    ) -> None:
        """`outer` gives what to read in place of a node. Those in `given` exist whole anyway."""
        self._builder, self._stages, self._outer, self._given = builder, stages, outer, given
        self._graph = fx.Graph()
        self._length = self._graph.placeholder("length")
        self._values: dict[object, fx.Node] = {}
        self._inputs: list[Input] = []
        self.symbols: dict[Any, fx.Node] = {}
        self.operands: list[fx.Node] = []
        """The nodes of the joint graph that the loop reads."""
        self.products: set[fx.Node] = set()
        """The joint graph's matmuls that the loop computes."""

    def loop(self, results: Sequence[fx.Node], compiles: bool) -> Loop:
        """A total comes in float32 at least, and any other result as `rows.gathered` gives it."""
        values, entries, shapes = zip(*map(self._result, results), strict=True)
        operands = [shape_of(each) for each in self.operands]
        shapes = (*(s[i.has_rows :] for s, i in zip(operands, self._inputs, strict=True)), *shapes)
        for shape in shapes:
            self._sizes(shape)
        self._graph.output([value for each in values for value in each])
        self._graph.eliminate_dead_code()

        sizes = fx.Graph()
        symbols = {symbol: sizes.placeholder(str(symbol)) for symbol in self.symbols}

        def size(each: Any) -> Any:
            return computed(each, symbols.__getitem__, lambda f, *a: sizes.call_function(f, a))

        sizes.output([[*map(size, shape)] for shape in shapes])
        texts = programs.write(self._graph), programs.write(sizes)
        return Loop(*texts, tuple(self._inputs), entries, compiles)

    def _result(self, node: fx.Node) -> tuple[list[fx.Node], Result, Shape]:
        layout, value, shape = self._stages.members[node], value_of(node), shape_of(node)
        if not layout.is_total:
            own = Result("rows", value.dtype, value.device)
            return [self._inside(node, layout)], own, layout.one_row(shape)
        name = "sum" if name_of(node) == "mean" else name_of(node)
        is_rounded = value.is_floating_point() and name not in ("amax", "amin")
        dtype = torch.promote_types(value.dtype, torch.float32) if is_rounded else value.dtype
        read = axes.before(node, layout)
        parts = [self._masked(each, read[each], _neutral(name, dtype)) for each in read]
        if kind_of(node) is Kind.PRODUCT:
            self.products.add(node)
            pairs = zip(parts, read.items(), strict=True)
            matrices = [self._matrix(part, each, own.layout) for part, (each, own) in pairs]
            return matrices, Result("product", dtype, value.device), shape
        dims = [0, *(dim + 1 for dim in axes.dims_of(node))]
        if name == "sum":
            part = self._call(aten.sum.dim_IntList, parts[0], dims, dtype=dtype)
        else:
            part = self._call(node.target, parts[0], dims)
        part = self._call(aten.reshape.default, part, self._sizes(shape))
        return [part], Result(name, dtype, value.device), shape

    def _read(self, node: fx.Node, read: Operand | None) -> Any:
        if read is None:
            return self._whole(node)
        is_own = read.broadcast is None and node not in self._given
        if is_own and self._stages.is_inside(node, read.layout):
            return self._inside(node, read.layout)
        if (node, read) not in self._values:
            gathered = rows.gathered(self._builder, self._outer(node), read)
            self._values[node, read] = self._input(gathered, has_rows=True)
        return self._values[node, read]

    def _whole(self, node: fx.Node) -> Any:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt | int):
            return self._sizes([value])[0]
        if node not in self._values:
            # The compiler then needs no load for it.
            if _is_constant(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._whole)
                self._values[node] = self._call(node.target, *args, **kwargs)
            else:
                self._values[node] = self._input(self._outer(node), has_rows=False)
        return self._values[node]

    def _inside(self, node: fx.Node, layout: Layout) -> fx.Node:
        if (node, layout) not in self._values:
            self._values[node, layout] = self._translated(node, layout)
        return self._values[node, layout]

    def _translated(self, node: fx.Node, layout: Layout) -> Any:
        kind, read = kind_of(node), axes.before(node, layout)
        if kind is Kind.PRODUCT:
            return self._product(node, layout, read)
        if kind is Kind.ELEMENTWISE:
            return self._elementwise(node, layout, read)
        (source, own), *_ = read.items()
        if kind is Kind.RESHAPE:
            return self._shaped(self._read(source, own), layout.one_row(shape_of(node)))
        if kind is Kind.PERMUTE:
            order = [0, *(axis + 1 for axis in axes.order_of(node))]
            return self._call(aten.permute.default, self._read(source, own), order)
        if axes.selects_rows(node, layout):
            # The rows that are left out are computed too, and are zeros when they are put back.
            return self._masked(source, own, 0)
        if node.target is getitem:
            return self._call(getitem, self._read(source, own), node.args[1])
        given = nodes.by_name(node.target, node.args, node.kwargs)
        new = dict(fx.map_arg(given, lambda each: self._read(each, read.get(each))))
        if "dim" in new:
            dims = [dim + 1 for dim in axes.dims_of(node)]
            new["dim"] = dims[0] if isinstance(given["dim"], int) else dims
        args, kwargs = nodes.by_position(node.target, new)
        return self._call(node.target, *args, **kwargs)

    def _elementwise(self, node: fx.Node, layout: Layout, read: dict[fx.Node, Operand]) -> fx.Node:
        one_row = layout.one_row(shape_of(node))

        def operand(each: fx.Node) -> Any:
            value, own = self._read(each, read.get(each)), read.get(each)
            if own is None or own.broadcast or len(shape_of(each)) == len(one_row):
                return value
            shape = own.layout.one_row(shape_of(each))
            return self._shaped(value, (1,) * (len(one_row) - len(shape)) + shape)

        given = node.args, {k: v for k, v in node.kwargs.items() if k != "memory_format"}
        if name_of(node) == "full":
            args, kwargs = fx.map_arg((node.args[1:], node.kwargs), operand)
            value = self._call(node.target, [], *args, **kwargs)
        elif name_of(node) == "expand":
            value = operand(axes.first_operand(node))
        else:
            args, kwargs = fx.map_arg(given, operand)
            return self._call(node.target, *args, **kwargs)
        return self._call(aten.expand.default, value, [self._length, *self._sizes(one_row)])

    def _product(self, node: fx.Node, layout: Layout, read: dict[fx.Node, Operand]) -> fx.Node:
        self.products.add(node)
        given: Any = node.args
        (*bias, left, right), [axis] = given, layout.axes
        source, weight = (right, left) if axis else (left, right)
        added = [self._read(each, read.get(each)) for each in bias]
        other, (*_, columns) = self._whole(weight), (shape := layout.one_row(shape_of(node)))
        if any(axis or each in read for each in bias):
            raise UnsupportedError(node.name)
        if axis:
            other, shape = self._call(aten.permute.default, other, [1, 0]), (columns, shape[0])
        matrix = self._matrix(self._read(source, read[source]), source, read[source].layout)
        result = self._shaped(self._call(node.target, *added, matrix, other, **node.kwargs), shape)
        return self._call(aten.permute.default, result, [0, 2, 1]) if axis else result

    def _matrix(self, value: fx.Node, node: fx.Node, layout: Layout) -> fx.Node:
        """An operand of a matmul, with its rows in the first of two axes."""
        [axis], shape = layout.axes, layout.one_row(shape_of(node))
        if axis:
            value = self._call(aten.permute.default, value, [0, 2, 1])
        return self._call(aten.reshape.default, value, [-1, *self._sizes([shape[1 - axis]])])

    def _masked(self, node: fx.Node, read: Operand, fill: float) -> Any:
        value, window = self._read(node, read), read.layout.window
        if window is None:
            return value
        mask = self._shaped(self._selected(window, node), (1,) * len(shape_of(node)))
        like = value_of(node)
        other = self._call(aten.full.default, [], fill, dtype=like.dtype, device=like.device)
        return self._call(aten.where.self, mask, value, other)

    def _selected(self, window: Window, like: fx.Node) -> fx.Node:
        if window not in self._values:
            self._values[window] = self._input(rows.selected(self._builder, window, like), True)
        return self._values[window]

    def _input(self, operand: fx.Node, has_rows: bool) -> fx.Node:
        value = value_of(operand)
        order = range(value.dim()) if has_rows else stride_order(value)
        self.operands.append(operand)
        self._inputs.append(Input(has_rows, tuple(order), value.dtype, value.device))
        return self._placeholder(self._graph.find_nodes(op="placeholder")[-1])

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        def symbol(each: Any) -> fx.Node:
            if each not in self.symbols:
                self.symbols[each] = self._placeholder([self._length, *self.symbols.values()][-1])
            return self.symbols[each]

        return [computed(size, symbol, self._call) for size in shape]

    def _placeholder(self, after: fx.Node) -> fx.Node:
        with self._graph.inserting_after(after):
            return self._graph.placeholder("arg")

    def _shaped(self, value: fx.Node, one_row: Shape) -> fx.Node:
        if product(one_row) == 0:
            raise UnsupportedError("a row is empty")
        return self._call(aten.reshape.default, value, [self._length, *self._sizes(one_row)])

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(target, args, kwargs)


def _neutral(total: str, dtype: torch.dtype) -> float:
    """What a row outside a window adds to a total."""
    if total not in ("amax", "amin"):
        return 0
    if dtype.is_floating_point:
        return -math.inf if total == "amax" else math.inf
    if dtype is torch.bool:
        return total == "amin"
    return torch.iinfo(dtype).min if total == "amax" else torch.iinfo(dtype).max


def _is_constant(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if kind_of(node) is Kind.RESHAPE:
        return _is_constant(axes.first_operand(node))
    return Call.at(node).is_builtin and name_of(node) in _CONSTANTS
