"""The CPU allocator's events, from the profiler of the calling thread."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from haversack.pytorch.compat import patches

_MARK = "haversack mark"


def is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def start() -> None:
    autograd: Any = torch.autograd
    experimental = torch._C._profiler._ExperimentalConfig()
    # Of the five switches, only memory is on.
    switches = False, True, False, False, False
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *switches, experimental)
    )


def mark() -> None:
    with torch.profiler.record_function(_MARK):
        pass


def stop() -> list[int | None]:
    """In order: the bytes of each allocation and, negative, of each release. A mark is None."""
    autograd: Any = torch.autograd
    events = [
        event
        for thread in autograd._disable_profiler_legacy()
        for event in thread
        if event.cpu_memory_usage() or event.name() == _MARK
    ]
    events.sort(key=events[0].cpu_elapsed_us if events else None)
    return [event.cpu_memory_usage() or None for event in events]


def giving_way(stop_ours: Callable[[], None]) -> AbstractContextManager[None]:
    """A thread has one profiler, so ours must stop before the job starts its own."""
    profile: Any = torch.autograd.profiler.profile
    stock = profile._prepare_trace

    def prepare(profiler: Any) -> Any:
        stop_ours()
        return stock(profiler)

    return patches.PREPARE_PROFILER.by(prepare)
