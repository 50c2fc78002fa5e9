"""Shares the room that a step is expected to have among the calls of one graph.

Take 32 calls of a block, and then a head and its loss. At the peak, each call holds what it has
saved and its result, and the loss holds its logits. What is left over is for one running call.
With 20 GiB in all and logits that take 4, each call may save 0.5 GiB, less its result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from haversack.pytorch.compat import nodes
from haversack.pytorch.policies import advice
from haversack.pytorch.policies.estimates import Estimate
from haversack.step.requests import CallMemory, ExpectedRoom

# A cross entropy holds a logit in half precision, and three values of it in single precision.
_BYTES_PER_LOGIT = 14
# An uncompiled head that is cut into chunks takes this share of the room.
_CHUNKED_LOSS_SHARE = 1 / 4


@dataclass(frozen=True)
class ExpectedCall:
    """What is expected of a graph's calls, and of the loss that follows them."""

    calls: int
    max_running_bytes: int
    """No plan has a higher peak than PyTorch's own."""
    result_bytes: int
    output_and_tangent_bytes: int
    """As in `CallLimit`."""
    loss_bytes: int
    """What the code after the last call holds. 0 if the graph computes the loss itself."""
    chunking_cost: int
    """What cutting that code into chunks would add: its head's matmul runs again."""

    @classmethod
    def of(
        cls, default: Estimate, output_and_tangent_bytes: int, expected: ExpectedRoom
    ) -> ExpectedCall:
        """`default` is the estimate of PyTorch's own plan."""
        original = default.form
        description = original.description
        graph = description.graph
        values = [description.tensors[each].meta.get("val") for each in original.results]
        results = [] if advice.returns_loss(original.joint) else nodes.tensors_in(values)
        logits = max((_logits(each, expected.head_width) for each in results), default=0)
        elements = max((nodes.hint(each.numel()) for each in results), default=0)
        head_flops = 2 * elements * expected.head_width
        return cls(
            calls=expected.calls,
            max_running_bytes=default.held.peak,
            result_bytes=int(graph.sizes[original.results].sum()),
            output_and_tangent_bytes=output_and_tangent_bytes,
            loss_bytes=_BYTES_PER_LOGIT * logits,
            chunking_cost=description.total_cost * head_flops // max(int(graph.flops.sum()), 1),
        )

    def with_cheaper_loss(self, step_bytes: int, estimates: Sequence[Estimate]) -> ExpectedCall:
        """Expect the loss whole or in chunks, whichever lets the calls have the cheaper step."""
        max_loss_bytes = int(step_bytes * _CHUNKED_LOSS_SHARE)
        chunked = replace(self, loss_bytes=min(self.loss_bytes, max_loss_bytes))
        if self.room(step_bytes) is None:
            return chunked
        chunked_cost = chunked._cost(step_bytes, estimates) + self.chunking_cost
        return chunked if chunked_cost < self._cost(step_bytes, estimates) else self

    def room(self, step_bytes: int) -> CallMemory | None:
        """What each call may hold, if all of them may hold `step_bytes`. None if nothing."""
        if self.calls == 1 and not self.loss_bytes:
            saved_bytes = step_bytes
            peak_bytes = step_bytes
        else:
            # While the loss runs, all the calls wait.
            waiting_bytes = (step_bytes - self.loss_bytes) // self.calls
            # While the last call runs, the others wait.
            other_calls = self.calls - 1
            if other_calls:
                running_bytes = min(self.max_running_bytes, step_bytes // 2)
                waiting_bytes = min(waiting_bytes, (step_bytes - running_bytes) // other_calls)
            saved_bytes = waiting_bytes - self.result_bytes
            peak_bytes = step_bytes - other_calls * waiting_bytes
        backward_bytes = peak_bytes - self.output_and_tangent_bytes
        if saved_bytes <= 0 or backward_bytes <= 0:
            return None
        return CallMemory(forward=peak_bytes, saved=saved_bytes, backward=backward_bytes)

    def _cost(self, step_bytes: int, estimates: Sequence[Estimate]) -> float:
        """Of all the calls, each with the cheapest estimate that fits its room."""
        room = self.room(step_bytes)
        if room is None:
            return math.inf
        costs = (estimate.cost for estimate in estimates if estimate.held.is_within(room))
        return self.calls * min(costs, default=math.inf)


def _logits(result: Tensor, head_width: int) -> int:
    """How many logits follow from a result: itself, or its rows through the model's head."""
    elements = nodes.hint(result.numel())
    if not result.dim() or not elements:
        return elements
    return max(elements, elements // nodes.hint(result.shape[-1]) * head_width)
