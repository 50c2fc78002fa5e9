"""The time and the memory of a loop, which the graph around it cannot see."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from haversack.pytorch.analysis import own_operators
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.description import Backend, describe
from haversack.pytorch.analysis.own_operators import Estimate
from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.analysis.probes import has_wide_matmul
from haversack.pytorch.analysis.scratch import allocated_bytes
from haversack.pytorch.check.meter import Meter
from haversack.pytorch.compat import nodes, runtime
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.compat.programs import Interpreted
from haversack.pytorch.rewrites.rowwise.loop import IN_CHUNKS, WIDENED_BLOCKS, Loop, bounds
from haversack_solver.peak.timeline import simulate

# An estimate: the picoseconds that Python takes to start a body, beyond those of its kernels.
_START = 20_000_000


def register() -> None:
    own_operators.register(IN_CHUNKS, _estimate, _checked_scratch)


def _estimate(call: Call) -> Estimate:
    text, chunks, rows, sizes, _ = call.args
    lengths = [end - start for start, end in bounds(nodes.hint(rows), chunks)]
    each = _one_chunk(text, longest := max(lengths), *nodes.hints(sizes))
    # A short chunk reads the weights all the same, but there is at most one.
    return Estimate(each.cost * sum(lengths) // longest, each.scratch_bytes)


@functools.lru_cache(maxsize=256)
def _one_chunk(text: str, *sizes: int) -> Estimate:
    loop = Loop.read(text)
    with runtime.only(runtime.fake_mode()):
        module = loop.traced(loop.examples(*sizes))
    description = describe(Joint.without_backward(module), [], Backend(loop.compiles))
    graph, prices = description.graph, Prices.on(description.device)
    outputs: Any = module.graph.output_node().args[0]
    made = (node.meta["val"] for node in outputs)
    cost, widened = description.work + _START, 0
    for result in loop.results:
        if result.kind == "product":
            left, right = next(made), next(made)
            cost += _product_cost(prices, left, right, result.dtype.itemsize)
            widened = max(widened, _widened_bytes(left, right))
        else:
            cost += prices.launch + prices.of_bytes(2 * allocated_bytes(next(made)))
    held = int(graph.sizes[graph.outputs].sum()) + widened
    return Estimate(cost, max(simulate(graph, ()).peak_bytes, held))


def _product_cost(prices: Prices, left: Tensor, right: Tensor, total_width: int) -> int:
    count = left.shape[1] * right.shape[1]
    moved = 2 * count * total_width + allocated_bytes(left) + allocated_bytes(right)
    arithmetic = prices.of_wide_sum(2 * count * left.shape[0], left.element_size())
    return prices.launch + max(arithmetic, prices.of_bytes(moved))


def _widened_bytes(left: Tensor, right: Tensor) -> int:
    if left.element_size() > 2 or has_wide_matmul(left.device, left.dtype):
        return 0
    small, large = sorted((left, right), key=Tensor.numel)
    return 4 * (small.numel() + large.numel() // WIDENED_BLOCKS)


def _checked_scratch(call: Call) -> int:
    """Runs its longest chunk on fake tensors, with the code that the job will run."""
    text, chunks, rows, sizes, operands = call.args
    loop, length = Loop.read(text), max(end - start for start, end in bounds(rows, chunks))
    program = loop.compiled([length, *sizes]).program if loop.compiles else Interpreted(loop.module)
    results: Sequence[Tensor] = call.result
    with Meter(results[0].device, [*operands, *results]) as meter:
        loop.run(program, operands, sizes, [(0, length)], results)
    return int(meter.peak_bytes)
