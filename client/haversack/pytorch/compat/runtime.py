"""Autograd's state while a job runs, fake tensors, and the CPU allocator's events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode

FREES_INCOMING_GRADIENTS = hasattr(torch.autograd.Function, "boxed_grads_call")
"""Older releases hold them until the whole compiled backward pass has run."""


def keeps_graph() -> bool:
    """During a backward pass: whether it was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def uses_cuda_graphs() -> bool:
    return bool(torch._inductor.config.triton.cudagraphs)


def fake_mode() -> FakeTensorMode:
    """One that shares nothing with the compilation's."""
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


@contextmanager
def only(mode: FakeTensorMode) -> Iterator[None]:
    with unset_fake_temporarily(), _disable_current_modes(), mode, torch.no_grad():
        yield


def transient_cpu_bytes(call: Callable[[], object]) -> int:
    """The most that a call holds beyond its result. This profiler is the calling thread's own."""
    autograd: Any = torch.autograd
    experimental = torch._C._profiler._ExperimentalConfig()
    # Of the five switches, only memory is on.
    switches = False, True, False, False, False
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *switches, experimental)
    )
    try:
        result = call()
    finally:
        threads = autograd._disable_profiler_legacy()
    del result
    changes = (event.cpu_memory_usage() for events in threads for event in events)
    live = list(accumulate(changes, initial=0))
    return max(live) - live[-1]
