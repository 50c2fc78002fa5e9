"""The bytes that tensors take on a CPU, and their peaks between marks.

PyTorch keeps no count there. So this one starts from the tensors that Python can reach, and follows
the profiler's allocation events through each microbatch. Between microbatches the profiler is off,
since nothing would bound its events, and `cpu_baseline` stands in for it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from haversack import resources
from haversack.pytorch.compat import profiler, runtime
from haversack.pytorch.runtime.cpu_baseline import CpuBaseline
from haversack.pytorch.runtime.live_tensors import LiveTensors
from haversack.step.interfaces import Capacity, Inventory, Reading
from haversack.step.phases import Phase

_RESERVE = 0.1


class CpuMeter:
    """The controller's `Meter` on a CPU, which adds up the profiler's allocation events."""

    overhead = 15
    allocator = None
    tries_algorithms = False

    def __init__(self) -> None:
        self._baseline = CpuBaseline()
        self._readings: list[Reading] = []
        self._start = self._peak = self._live = 0
        self._is_open = self._is_profiling = self._has_gap = False

    def capacity(self) -> Capacity:
        total, used = resources.memory_limit(), resources.memory_in_use()
        free = (total - used) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return Capacity(total, free + self.inventory().live_bytes, int(_RESERVE * free))

    def inventory(self) -> Inventory:
        return self.live_tensors().inventory

    @property
    def live_bytes(self) -> int:
        """The bytes in use, which may miss saved tensors. This is as slow as an inventory."""
        return self.inventory().live_bytes

    def live_tensors(self) -> LiveTensors:
        return LiveTensors.take(torch.device("cpu"))

    def start(self, limit: int) -> Reading:
        if not (self._is_profiling and runtime.is_in_backward()):
            self.pause()
            self._start = self._peak = self._live = self._baseline.estimate(limit)
            self._readings, self._is_open = [], True
            self.resume()
            self._has_gap = not self._is_profiling
        return Reading(self._start, self._start)

    def mark(self) -> int | None:
        if self._is_profiling and runtime.is_in_backward():
            profiler.mark()  # Autograd would undo any change of profiler made here.
            return None
        self._has_gap |= not self._is_profiling
        self.pause()
        self._end_reading()
        self.resume()
        return None if self._has_gap else self._live

    def stop(self) -> list[Reading]:
        self.pause()
        self._end_reading()
        self._is_open = False
        return [] if self._has_gap or self._is_profiling else self._readings

    def after_backward(self, phase: Phase) -> None:
        """Pause once settled, since a job with no optimizer might never stop the profiler."""
        if phase is Phase.SETTLED:
            self.pause()

    def after_optimizer(self) -> None:
        """Nothing to do, since the controller stops the meter at the end of a step."""

    def pause(self) -> None:
        """Stop the profiler. What is allocated until `resume` is taken to be freed by then."""
        if self._is_profiling and not runtime.is_in_backward():
            self._is_profiling = False
            for change in profiler.stop():
                if change:
                    self._live += change
                    self._peak = max(self._peak, self._live)
                else:
                    self._end_reading()

    def resume(self) -> None:
        if self._is_open and not (profiler.is_on() or runtime.is_in_backward()):
            profiler.start()
            self._is_profiling = True

    def planning(self) -> AbstractContextManager[None]:
        return self._baseline.apart()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self._baseline.doubt()
        yield

    def _end_reading(self) -> None:
        self._readings.append(Reading(self._start, self._peak))
        self._start = self._peak = self._live
