"""The CPU allocator's events, from the profiler of the calling thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from haversack.pytorch.compat import patches

_MARK = "haversack mark"


def is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def start() -> None:
    """Start recording allocations. Operators are left out, since they would cost more."""
    autograd: Any = torch.autograd
    experimental = torch._C._profiler._ExperimentalConfig()
    # Of the five switches, only memory is on.
    switches = False, True, False, False, False
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *switches, experimental)
    )
    autograd._enable_record_function(False)


def mark() -> None:
    autograd: Any = torch.autograd
    autograd._enable_record_function(True)
    autograd._record_function_with_args_exit(autograd._record_function_with_args_enter(_MARK))
    autograd._enable_record_function(False)


def stop() -> list[int]:
    """In order: the bytes of each allocation and, negative, of each release. A mark is 0."""
    autograd: Any = torch.autograd
    autograd._enable_record_function(True)
    threads = [thread for thread in autograd._disable_profiler_legacy() if thread]
    events = [event for thread in threads for event in thread]
    if len(threads) > 1:
        events.sort(key=events[0].cpu_elapsed_us)
    changes = ((event.cpu_memory_usage(), event) for event in events)
    return [change for change, event in changes if change or event.name() == _MARK]


@contextmanager
def giving_way(stop_ours: Callable[[], None]) -> Iterator[None]:
    """A thread has one profiler, so ours must stop before the job starts its own."""

    def after_ours(stock: Callable[..., Any]) -> Callable[..., Any]:
        def enable(*args: Any) -> Any:
            stop_ours()
            return stock(*args)

        return enable

    current, legacy = patches.START_PROFILER, patches.START_LEGACY_PROFILER
    with current.by(after_ours(current.stock)), legacy.by(after_ours(legacy.stock)):
        yield
