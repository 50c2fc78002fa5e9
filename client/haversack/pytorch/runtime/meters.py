"""The bytes that tensors take on a device, and their peaks between marks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from haversack import resources
from haversack.pytorch.compat import profiler
from haversack.pytorch.runtime.live_tensors import LiveTensors
from haversack.step.interfaces import Meter, Reading


def meter_for(device: torch.device) -> Meter:
    return CpuMeter() if device.type == "cpu" else AcceleratorMeter(device)


class CpuMeter:
    """PyTorch keeps no count on a CPU. This one is a census, and the profiler's events after it."""

    overhead = 15
    _RESERVE = 0.1

    def __init__(self) -> None:
        self._live = 0

    def capacity(self) -> tuple[int, int]:
        total, used = resources.memory_limit(), resources.memory_in_use()
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return total, int((1 - self._RESERVE) * (total - used)) // ranks + self._census()

    def glance(self) -> None:
        return None

    def start(self) -> int | None:
        if profiler.is_on():
            return None
        self._live = self._census()
        profiler.start()
        return self._live

    def mark(self) -> None:
        profiler.mark()

    def stop(self, is_doubted: bool = False) -> list[Reading]:
        readings, start, live, peak = [], self._live, self._live, self._live
        for change in [*profiler.stop(), None]:
            if change is None:
                readings.append(Reading(start, peak, True))
                start = peak = live
            else:
                live += change
                peak = max(peak, live)
        # The profiler misses the release of what it did not see allocated.
        return [] if is_doubted and 100 * (live - self._census()) > live else readings

    def _census(self) -> int:
        return LiveTensors.take(torch.device("cpu")).inventory.live_bytes


class AcceleratorMeter:
    """From the allocator's statistics. It never resets their peak, which the job may be logging.

    So a peak is exact only where it sets a record. Elsewhere it is at most the record, and at most
    what was in use at the start plus all that was allocated since.
    """

    overhead = 50
    _RESERVE = 1 << 30

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module: Any = torch.get_device_module(device)
        self._marks: list[Mapping[str, int]] = []

    def capacity(self) -> tuple[int, int]:
        free, total = self._module.mem_get_info(self._device)
        return total, free + self._module.memory_reserved(self._device) - self._RESERVE

    def glance(self) -> tuple[int, int]:
        counts = self._counts()
        return counts["current"], counts["peak"]

    def start(self) -> int:
        self._marks = [self._counts()]
        return self._marks[0]["current"]

    def mark(self) -> None:
        self._marks.append(self._counts())

    def stop(self, is_doubted: bool = False) -> list[Reading]:
        readings = []
        for before, after in pairwise([*self._marks, self._counts()]):
            most = before["current"] + after["allocated"] - before["allocated"]
            is_record = after["peak"] > before["peak"]
            # The counter falls if the job has reset it meanwhile.
            bound = min(most, max(before["peak"], after["peak"]))
            readings.append(
                Reading(before["current"], after["peak"] if is_record else bound, is_record)
            )
        return readings

    def _counts(self) -> dict[str, int]:
        stats = self._module.memory_stats(self._device)
        return {
            name: stats[f"allocated_bytes.all.{name}"] for name in ("current", "peak", "allocated")
        }
