"""The operator that computes a few terms, one chunk of rows at a time.

For `log_softmax(hidden @ weight).gather(1, labels)`, it does this:

    picked = torch.empty(rows, 1)
    for start, end in chunks:
        logits = hidden[start:end] @ weight
        picked[start:end] = log_softmax(logits).gather(1, labels[start:end])

`LoopBuilder` makes the body. It translates the terms between two moves into one `_Block`, and links
the blocks by the classes of `feeds.py`.

The recorder sees a whole loop as one operator. So its results can be dropped and replayed like any
others, and it is tried again if memory runs out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.compat import nodes
from haversack.pytorch.eager.deferred import feeds
from haversack.pytorch.eager.deferred.feeds import Rows
from haversack.pytorch.eager.deferred.layouts import Layouts, moved_axis, row_elements
from haversack.pytorch.eager.deferred.terms import Expression
from haversack.pytorch.eager.footprints import Footprint, OwnOperator
from haversack.pytorch.rewrites.rowwise import axes, loop
from haversack.pytorch.rewrites.rowwise.axes import OperandRows, OpKind, shape_of
from haversack.pytorch.rewrites.rowwise.builder import bytes_of, stride_order, value_of
from haversack.pytorch.rewrites.rowwise.layout import RowLayout
from haversack.pytorch.rewrites.rowwise.translation import Translation

aten = torch.ops.aten

_TILE_ROWS = 16

Laid = tuple[fx.Node, RowLayout]
"""A node, and where the rows lie in its result."""


class RowCost(NamedTuple):
    """What one row takes."""

    peak_bytes: float = 0
    moved_bytes: float = 0
    flops: float = 0
    repeated_flops: float = 0
    """The flops of the deferred matmuls, which each loop computes anew."""


class Output(NamedTuple):
    like: Tensor
    layout: RowLayout
    divisor: int
    """For a mean over the rows, of which the chunks make the sum."""


class InChunks(OwnOperator):
    """Takes the tensors of `LoopBuilder.operands`, and returns one tensor for each result."""

    def __init__(
        self,
        body: feeds.Computed,
        kinds: list[loop.Result],
        outputs: list[Output],
        chunks: list[tuple[int, int]],
        footprint: Footprint,
    ) -> None:
        self._body = body
        self._kinds = kinds
        self._outputs = outputs
        self.chunks = chunks
        self.footprint = footprint

    def __call__(self, tensors: Sequence[Tensor], out: Sequence[Tensor] = ()) -> list[Tensor]:
        results = list(out) or [empty_like(o.like, self.footprint.device) for o in self._outputs]
        targets = list(map(_target, results, self._outputs, self._kinds))
        for start, end in self.chunks:
            parts = self._body.run(np.arange(start, end), tensors)
            loop.store(parts, self._kinds, targets, start, end)
            del parts
        for result, target, output in zip(results, targets, self._outputs, strict=True):
            if output.divisor != 1:
                target /= output.divisor
            if output.layout.is_total:
                result.copy_(target)
            elif feeds.flat_view(result, output.layout) is None:
                arranged = feeds.rows_first(result, output.layout)
                arranged.copy_(target.view(arranged.shape))
        return results


class LoopBuilder:
    """Makes one loop."""

    def __init__(self, layouts: Layouts, device: torch.device) -> None:
        self._layouts = layouts
        self._device = device
        self._places: dict[fx.Node, int] = {}
        """Each operand's position among the loop's arguments."""
        self._feeds: dict[Laid, tuple[Rows, RowCost]] = {}
        self._row_elements = 1
        """The elements in one row of a chunk's widest tensor."""
        self._itemsize = 4
        """The bytes for each element of the matmuls' operands."""
        self.repeated_flops = 0
        self.elements = 0
        """How many elements of its widest tensor the whole loop computes."""

    @property
    def operands(self) -> list[Expression]:
        """The leaves that the loop reads, and the terms that it needs whole."""
        return [self._layouts.expressions[node] for node in self._places]

    def build(self, ends: Sequence[Laid], chunk_elements: int) -> InChunks:
        """All `ends` have equally many rows. A chunk's widest tensor has about so many elements."""
        results = [(each, layout) for node, layout in ends for each in self._elements(node)]
        block = _Block(self._layouts, self._input)
        body, kinds = block.finish(results)
        work = self._work(block, {node for node, _ in ends})
        rows = ends[0][1].rows
        self.elements = rows * self._row_elements
        chunks = loop.chunk_bounds(rows, math.ceil(self.elements / chunk_elements))
        self.repeated_flops = int(work.repeated_flops * rows)
        outputs = [
            Output(value_of(node), layout, _divisor(node, layout)) for node, layout in results
        ]
        footprint = self._footprint(work, chunks, outputs, kinds)
        return InChunks(body, kinds, outputs, chunks, footprint)

    def _elements(self, node: fx.Node) -> list[fx.Node]:
        """The node, or one for each tensor of the tuple that it gives."""
        values = node.meta["val"]
        if isinstance(values, Tensor):
            return [node]
        found = [self._layouts.graph.call_function(getitem, (node, n)) for n in range(len(values))]
        for element, value in zip(found, values, strict=True):
            element.meta["val"] = value
        return found

    def _input(self, node: fx.Node, read: OperandRows | None) -> tuple[Rows, RowCost]:
        """Where a block gets an operand that it does not compute itself."""
        if read is not None and self._layouts.route_for(node, read) is not None:
            return self._feed(node, read.layout)
        place = self._places.setdefault(node, len(self._places))
        feed = feeds.Whole(place) if read is None else feeds.Given(place, read)
        return feed, RowCost()

    def _feed(self, node: fx.Node, layout: RowLayout) -> tuple[Rows, RowCost]:
        if (node, layout) not in self._feeds:
            route = self._layouts.route(node, layout)
            assert route is not None
            if route.is_move:
                self._feeds[node, layout] = self._move(node, layout, route.reads)
            else:
                block = _Block(self._layouts, self._input)
                body, _ = block.finish([(node, layout)])
                self._feeds[node, layout] = body, self._work(block, set())
        return self._feeds[node, layout]

    def _move(
        self, node: fx.Node, layout: RowLayout, reads: dict[fx.Node, OperandRows]
    ) -> tuple[Rows, RowCost]:
        axis = moved_axis(node)
        given = nodes.by_name(node.target, node.args, node.kwargs)
        self._row_elements = max(self._row_elements, row_elements(node, layout))
        size = shape_of(node)[axis]
        if node.target is aten.cat.default:
            pieces = given["tensors"]
            inputs, works = zip(*(self._input(each, reads[each]) for each in pieces), strict=True)
            sizes = [shape_of(each)[axis] for each in pieces]
            joined = feeds.Joined(inputs, feeds.Digit(layout, axis, size), sizes)
            # A row comes from one piece, which may be the costliest.
            return joined, RowCost(
                peak_bytes=max(each.peak_bytes for each in works) + _row_bytes(node, layout),
                moved_bytes=max(each.moved_bytes for each in works),
                flops=max(each.flops for each in works),
                repeated_flops=max(each.repeated_flops for each in works),
            )
        operand = given["self"]
        feed, work = self._input(operand, reads[operand])
        is_slice = node.target is aten.slice.Tensor
        picked = np.arange(*node.args[2:]) if is_slice else given["index"]  # type: ignore[arg-type]
        digit = feeds.Digit(layout if size > 1 else reads[operand].layout, axis, size)
        return feeds.Picked(feed, digit, picked, shape_of(operand)[axis]), work

    def _work(self, block: _Block, ends: set[fx.Node]) -> RowCost:
        """What one row of a block takes. Each tensor is held from its step to its last use."""
        last_uses = {each: step for step in block.steps for each in block.operands[step]}
        owners: dict[Laid, Laid] = {}  # The step that has allocated each step's memory.
        for step in block.steps:
            node, _ = step
            operands = block.operands[step]
            is_view = operands and nodes.aliased_input(node) is not None
            owners[step] = owners[operands[0]] if is_view else step
        freed_at = {owners[step]: last_uses.get(step) for step in block.steps}

        held: dict[Laid, float] = {}
        peak_bytes = 0.0
        moved_bytes = 0.0
        flops = 0.0
        repeated_flops = 0.0
        for step in block.steps:
            node, layout = step
            inner = block.inputs.get(step, RowCost())
            size = 0.0
            if not layout.is_total and node.op != "placeholder":
                self._row_elements = max(self._row_elements, row_elements(node, layout))
                size = _row_bytes(node, layout)
            if owners[step] is step:
                operand_sizes = [held.get(owners[each], 0) for each in block.operands[step]]
                # Most kernels that are not elementwise take as much again while they run.
                step_bytes = size + max([size, *operand_sizes])
                peak_bytes = max(peak_bytes, sum(held.values()) + max(step_bytes, inner.peak_bytes))
                held[step] = size
                moved_bytes += inner.moved_bytes + step_bytes
            own_flops = 0 if step in block.inputs else OperatorCall.at(node).flops / layout.rows
            if own_flops:
                self._itemsize = value_of(node).itemsize
            flops += inner.flops + own_flops
            repeated_flops += inner.repeated_flops + (0 if node in ends else own_flops)
            held = {each: size for each, size in held.items() if freed_at[each] is not step}
        return RowCost(peak_bytes, moved_bytes, flops, repeated_flops)

    def _footprint(
        self,
        work: RowCost,
        chunks: list[tuple[int, int]],
        outputs: list[Output],
        kinds: list[loop.Result],
    ) -> Footprint:
        _, rows = chunks[-1]
        longest = max(end - start for start, end in chunks)
        scratch_bytes = int(work.peak_bytes * longest)
        for output, kind in zip(outputs, kinds, strict=True):
            is_apart = kind.kind == "rows" and feeds.flat_view(output.like, output.layout) is None
            if is_apart or kind.dtype is not output.like.dtype:
                scratch_bytes += output.like.numel() * kind.dtype.itemsize
        prices = Prices.on(self._device)
        flops = int(work.flops * rows)
        cost = prices.of_bytes(int(work.moved_bytes * rows))
        cost += prices.of_flops(flops, self._itemsize, is_convolution=False)
        result_bytes = sum(output.like.nbytes for output in outputs)
        makes_discrete_choice = not all(output.like.is_floating_point() for output in outputs)
        return Footprint(
            self._device,
            result_bytes,
            scratch_bytes,
            cost,
            flops,
            makes_discrete_choice,
            is_library=True,
        )


class _Block(Translation):
    """The operators between some results and the nearest moves, on one chunk."""

    def __init__(
        self,
        layouts: Layouts,
        feed: Callable[[fx.Node, OperandRows | None], tuple[Rows, RowCost]],
    ) -> None:
        super().__init__()
        self._layouts = layouts
        self._feed = feed
        self._feeds: dict[fx.Node, Rows] = {}
        self.operands: dict[Laid, list[Laid]] = {}
        """For each tensor of a chunk, in the order in which they are made: those that it reads."""
        self.inputs: dict[Laid, RowCost] = {}
        """What one row takes of each tensor that comes from another feed."""

    @property
    def steps(self) -> list[Laid]:
        return list(self.operands)

    def finish(self, results: Sequence[Laid]) -> tuple[feeds.Computed, list[loop.Result]]:
        outputs = []
        kinds = []
        for node, layout in results:
            self._visit(node, OperandRows(layout), is_result=True)
            values, kind, _ = self._result(node, layout)
            outputs += values
            kinds.append(kind)
        self._graph.output(outputs)
        return feeds.Computed(self._graph, self._feeds), kinds

    def _visit(self, node: fx.Node, read: OperandRows, is_result: bool = False) -> None:
        """Translate the operands first, so that the translation itself does not recurse deeply."""
        step = (node, read.layout)
        if step in self.operands:
            return
        route = self._layouts.route(*step) if is_result else self._layouts.route_for(node, read)
        if route is None or route.is_move:
            feed, self.inputs[step] = self._feed(node, read)
            self._values[step] = self._placeholder(feed)
            self.operands[step] = []
            return
        with_rows = {each: own for each, own in route.reads.items() if not own.broadcast}
        for each, own in with_rows.items():
            self._visit(each, own)
        self.operands[step] = [(each, own.layout) for each, own in with_rows.items()]
        if not read.layout.is_total:
            self._inside(*step)

    def _read(self, node: fx.Node, read: OperandRows | None) -> Any:
        if read is not None and not read.broadcast:
            return self._values[node, read.layout]
        if (node, read) not in self._values:
            self._values[node, read] = self._placeholder(self._feed(node, read)[0])
        return self._values[node, read]

    def _placeholder(self, feed: Rows) -> fx.Node:
        placeholder = self._graph.placeholder("input")
        self._feeds[placeholder] = feed
        return placeholder

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if target in (aten.mm.default, aten.addmm.default):
            return super()._call(_in_whole_tiles, target, *args, **kwargs)
        return super()._call(target, *args, **kwargs)

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        return list(shape)


def empty_like(like: Tensor, device: torch.device) -> Tensor:
    """With the order in memory of a tensor on the meta device, and no gaps."""
    return torch.empty_permuted(like.shape, stride_order(like), dtype=like.dtype, device=device)


def _in_whole_tiles(matmul: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run a matmul on rows that are padded to whole tiles.

    A library rounds the rows of a partial tile differently, and a script may compare rows.
    """
    *bias, matrix, weight = args
    padding = -len(matrix) % _TILE_ROWS
    if padding:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, padding))
    product: Tensor = matmul(*bias, matrix, weight, **kwargs)
    return product[: len(matrix) - padding]


def _target(result: Tensor, output: Output, kind: loop.Result) -> Tensor:
    """What the chunks are stored in: the result itself, wherever that can be."""
    if output.layout.is_total:
        return result if kind.dtype is result.dtype else torch.empty_like(result, dtype=kind.dtype)
    flat = feeds.flat_view(result, output.layout)
    one_row = output.layout.one_row(tuple(result.shape))
    return result.new_empty(output.layout.rows, *one_row) if flat is None else flat


def _divisor(node: fx.Node, layout: RowLayout) -> int:
    if not (layout.is_total and axes.name_of(node) == "mean"):
        return 1
    shape = shape_of(axes.first_operand(node))
    return math.prod(shape[dim] for dim in axes.dims_of(node))


def _row_bytes(node: fx.Node, layout: RowLayout) -> float:
    is_constant = axes.kind_of(node) is OpKind.ELEMENTWISE and not node.all_input_nodes
    return 0 if is_constant else bytes_of(node) / layout.rows
