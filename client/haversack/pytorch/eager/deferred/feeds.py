"""Where a chunk gets its rows: from a plain tensor, from other rows, or by computing them.

Each **feed** gives a tensor of the shape [rows, *one row], for any numbers of rows. It holds no
tensor itself, so a loop can be replayed on others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from haversack.pytorch.rewrites.rowwise import rows
from haversack.pytorch.rewrites.rowwise.axes import OperandRows
from haversack.pytorch.rewrites.rowwise.layout import RowLayout

Numbers = NDArray[np.int64]


class Rows(Protocol):
    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        """`tensors` are the loop's operands."""


class Whole:
    """An operand without rows, such as a weight."""

    def __init__(self, place: int) -> None:
        self._place = place

    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        return tensors[self._place]


class Given:
    """The rows of one of the loop's operands."""

    def __init__(self, place: int, read: OperandRows) -> None:
        self._place = place
        self._read = read

    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        tensor = tensors[self._place]
        layout = self._read.layout
        if self._read.broadcast:
            tensor = tensor.expand(self._read.broadcast)
        one_row = layout.one_row(tuple(tensor.shape))
        flat = flat_view(tensor, layout)
        if flat is not None:
            return flat[_as_index(numbers, tensor.device)]
        digits = np.unravel_index(numbers, [part.size for part in layout.parts])
        index = tuple(_on(each, tensor.device) for each in digits)
        return rows_first(tensor, layout)[index].reshape(len(numbers), *one_row)


class Digit:
    """One axis of a move, as a digit in the numbers of its rows.

    With rows along the axes [4, 10], row 23 is at [2, 3]. Its digit for the second axis is 3.
    """

    def __init__(self, layout: RowLayout, axis: int, size: int) -> None:
        """`layout` is the result's, or an operand's if the result has one row along that axis."""
        places = [place for place, part in enumerate(layout.parts) if part.axis == axis]
        inner = layout.parts[places[0] + 1 :] if places else ()
        self._inner = math.prod(part.size for part in inner)
        self._size = size

    def of(self, numbers: Numbers) -> Numbers:
        return numbers // self._inner % self._size

    def replaced(self, numbers: Numbers, digits: Numbers, size: int) -> Numbers:
        """The numbers in a tensor whose axis has this other size."""
        outer = numbers // (self._inner * self._size)
        replaced: Numbers = (outer * size + digits) * self._inner + numbers % self._inner
        return replaced


class Picked:
    """Some rows of another feed, as by a slice or an index."""

    def __init__(self, feed: Rows, digit: Digit, picked: Numbers, size: int) -> None:
        """Along the axis, `picked` gives the place of each row among the feed's `size`."""
        self._feed = feed
        self._digit = digit
        self._picked = picked
        self._size = size

    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        digits = self._picked[self._digit.of(numbers)]
        return self._feed.take(self._digit.replaced(numbers, digits, self._size), tensors)


class Joined:
    """The rows of several feeds, one after another along an axis."""

    def __init__(self, feeds: Sequence[Rows], digit: Digit, sizes: Sequence[int]) -> None:
        self._feeds = feeds
        self._digit = digit
        self._sizes = sizes
        self._starts = np.cumsum([0, *sizes])

    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        digits = self._digit.of(numbers)
        pieces = np.searchsorted(self._starts, digits, side="right") - 1
        result: Tensor | None = None
        for piece in np.unique(pieces):
            [places] = np.nonzero(pieces == piece)
            own = digits[places] - self._starts[piece]
            own = self._digit.replaced(numbers[places], own, self._sizes[piece])
            part = self._feeds[int(piece)].take(own, tensors)
            if len(places) == len(numbers):
                return part
            if result is None:
                result = part.new_empty(len(numbers), *part.shape[1:])
            result[_as_index(places, part.device)] = part
            del part
        assert result is not None
        return result


class Computed:
    """Runs the graph of a chunk. Each value is freed after its last use."""

    def __init__(self, graph: fx.Graph, inputs: dict[fx.Node, Rows]) -> None:
        """The graph's first placeholder is the number of rows. `inputs` has the others."""
        self._length = next(iter(graph.nodes))
        self._inputs = inputs
        self._outputs: Any = graph.output_node().args[0]
        self._steps = [node for node in graph.nodes if node.op == "call_function"]
        last_users = {each: node for node in graph.nodes for each in node.all_input_nodes}
        self._freed = {
            node: [each for each in node.all_input_nodes if last_users[each] is node]
            for node in self._steps
        }

    def take(self, numbers: Numbers, tensors: Sequence[Tensor]) -> Tensor:
        return self.run(numbers, tensors)[0]

    def run(self, numbers: Numbers, tensors: Sequence[Tensor]) -> list[Tensor]:
        values: dict[fx.Node, Any] = {self._length: len(numbers)}

        def value(node: fx.Node) -> Any:
            if node not in values:  # An input is taken only when it is first read.
                values[node] = self._inputs[node].take(numbers, tensors)
            return values[node]

        for node in self._steps:
            target: Any = node.target
            values[node] = target(*fx.map_arg(node.args, value), **fx.map_arg(node.kwargs, value))
            for each in self._freed[node]:
                del values[each]
        return [value(each) for each in self._outputs]


def rows_first(tensor: Tensor, layout: RowLayout) -> Tensor:
    """A view whose first axes are the parts of the layout."""
    factors, order = rows.factors_of(tuple(tensor.shape), layout)
    return tensor.view(factors).permute(order)


def flat_view(tensor: Tensor, layout: RowLayout) -> Tensor | None:
    """A view of the shape [rows, *one row], if the tensor's strides allow one."""
    try:
        return rows_first(tensor, layout).view(layout.rows, *layout.one_row(tuple(tensor.shape)))
    except RuntimeError:
        return None


def _as_index(numbers: Numbers, device: torch.device) -> slice | Tensor:
    is_range = bool((np.diff(numbers) == 1).all())
    return slice(int(numbers[0]), int(numbers[-1]) + 1) if is_range else _on(numbers, device)


def _on(numbers: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(numbers).to(device, non_blocking=True)
