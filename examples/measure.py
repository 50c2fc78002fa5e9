"""Measures one real training step on the CPU, with PyTorch's profiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function


@dataclass(frozen=True)
class Step:
    saved_bytes: int
    """Allocated by the forward pass, and still held when it ends."""
    peak_bytes: int
    """The most that forward and backward hold at once: gradients included, weights not."""
    forward_flops: int
    backward_flops: int
    """Both count matmuls, and the forward kernels of convolution and attention."""

    def recomputed_share(self, plain: Step) -> float:
        """Of the forward pass's flops, given a step that recomputes none of them."""
        # A loss in chunks moves some of the backward pass's work into the forward pass.
        total, least = (step.forward_flops + step.backward_flops for step in (self, plain))
        return (total - least) / plain.forward_flops


def measure_step(forward: Callable[[], Tensor]) -> Step:
    """Run `forward().backward()`. Compile it first, and set the old gradients to None."""
    activities = [ProfilerActivity.CPU]
    with profile(activities=activities, profile_memory=True, record_shapes=True) as trace:
        loss = forward()
        with record_function("backward pass"):
            loss.backward()
    assert trace.profiler is not None
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    turn = next(i for i, event in enumerate(events) if event.name() == "backward pass")
    changes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
    return Step(
        saved_bytes=sum(changes[:turn]),
        peak_bytes=max(accumulate(changes)),
        forward_flops=_total_flops(events[:turn]),
        backward_flops=_total_flops(events[turn:]),
    )


def _total_flops(events: Iterable[Any]) -> int:
    """A kernel that another one calls is not counted again."""
    total = busy_until = 0
    for event in events:
        if event.start_ns() >= busy_until and (flops := _flops(event)):
            total += flops
            busy_until = event.end_ns()
    return total


def _flops(event: Any) -> int:
    match event.name().removeprefix("aten::"), event.shapes():
        case ("mm" | "bmm", [left, right, *_]) | ("addmm" | "addmm_", [_, left, right, *_]):
            return int(2 * math.prod(left) * right[-1])
        case "_scaled_dot_product_flash_attention_for_cpu", [query, key, *_]:
            return int(4 * math.prod(query) * key[-2])
        case "convolution", [image, weight, *_]:
            axes = zip(image[2:], weight[2:], *event.concrete_inputs()[3:6], strict=True)
            places = (
                (n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes
            )
            return int(2 * image[0] * math.prod(weight) * math.prod(places))
    return 0
