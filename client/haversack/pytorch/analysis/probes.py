"""Measures a CPU kernel's scratch memory by running it once on zeros, and tries a GPU's matmul.

oneDNN chooses by the processor, the threads and the shapes. Without bfloat16 instructions, a matmul
takes twice its result besides.
"""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.compat import nodes, profiler, runtime

MOST_FLOPS = 5 * 10**10
"""About a second. Larger kernels are estimated."""
MOST_BFLOAT16_FLOPS = 4 * MOST_FLOPS
"""The same for a processor that has instructions for that type."""
_SIDE, _SMALL_SIDE = 1024, 64


class _Layout(NamedTuple):
    """A tensor's shape, strides and dtype: a cache key, from which a stand-in can be made."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def zeros(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
        return tensor

    def shrunk(self) -> _Layout:
        """With its order in memory, its broadcasts, and a gap wherever it has one."""
        shape, strides = [min(size, _SMALL_SIDE) for size in self.shape], [0] * len(self.shape)
        dense = step = 1
        for axis in sorted(range(len(shape)), key=lambda n: (self.strides[n], self.shape[n])):
            if self.strides[axis]:
                strides[axis] = step * (1 + (self.strides[axis] > dense))
                dense, step = self.strides[axis] * self.shape[axis], strides[axis] * shape[axis]
        return _Layout(tuple(shape), tuple(strides), self.dtype)


def measured(call: Call) -> int:
    """For an operator that takes no indices."""
    arguments = {name: _frozen(value) for name, value in call.arguments.items()}
    if "dropout_p" in arguments:
        arguments["dropout_p"] = 0.0  # The job's generator must not move.
    threads = torch.get_num_threads()
    # A trial at full size would itself hold all of the logits that the job is to do without.
    if call.is_matmul and call.result.element_size() >= 4:
        small = {n: v.shrunk() if isinstance(v, _Layout) else v for n, v in arguments.items()}
        if not _measure(call.operator, tuple(small.items()), threads):
            return 0
    return _measure(call.operator, tuple(arguments.items()), threads)


def matmul_accumulates_apart(dtype: torch.dtype) -> bool:
    """Whether a matmul of this type first writes its whole result in float32."""
    left, right = _Layout((_SIDE, 64), (64, 1), dtype), _Layout((64, _SIDE), (_SIDE, 1), dtype)
    arguments = ("self", left), ("mat2", right)
    return _measure(torch.ops.aten.mm.default, arguments, torch.get_num_threads()) >= 4 * _SIDE**2


@functools.cache
def has_wide_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether it can add a product of 16-bit matrices to one in float32.

    That depends on the GPU and on the release of torch, so it is tried.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type == "cuda"  # Code that is only generated is for a recent one.
    with runtime.only(nullcontext()), torch.autocast("cuda", enabled=False):
        try:
            total = torch.ones(8, 8, dtype=torch.float32, device=device)
            ones = total.to(dtype)
            torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
            return bool((total == 1 + 8).all())
        except RuntimeError:
            return False


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout(_frozen(value.shape), _frozen(value.stride()), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return nodes.hint(value) if isinstance(value, torch.SymInt) else value


@functools.lru_cache(maxsize=4096)
def _measure(operator: Any, arguments: tuple[tuple[str, Any], ...], threads: int) -> int:
    def run() -> int:
        torch.set_num_threads(threads)
        real = {
            name: each.zeros() if isinstance(each, _Layout) else each for name, each in arguments
        }
        profiler.start()
        try:
            result = operator(**real)
        finally:
            live = list(accumulate(filter(None, profiler.stop()), initial=0))
        del result
        return max(live) - live[-1]

    # A new thread has none of this one's fake tensors, autocast or profiler.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
