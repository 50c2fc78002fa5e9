"""Answers the questions that `eager` has for its job: about limits, memory and compiled graphs.

The methods of `PassOwner` are documented where `eager` declares them, in its `Owner` protocol.
"""

from __future__ import annotations

import gc
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch

from haversack.planning import Planner
from haversack.pytorch.eager.boundaries import PassBoundaries
from haversack.pytorch.eager.chunking import Chunking
from haversack.pytorch.eager.deferred.seeds import Seeds
from haversack.pytorch.eager.review import PassReview
from haversack.pytorch.runtime import failures
from haversack.pytorch.runtime.compaction import compact_gradients
from haversack.pytorch.runtime.device_meter import DeviceMeter
from haversack.pytorch.runtime.devices import is_accelerator
from haversack.pytorch.runtime.explanations import ExplainedJob, Explanations
from haversack.settings import Settings
from haversack.step.controller import Controller
from haversack.step.interfaces import Reading
from haversack.step.params import Params
from haversack.step.room import limit_on
from haversack.step.uncompiled import PassSummary


class OwningJob(ExplainedJob, Protocol):
    """What a `PassOwner` needs from the `JobState`."""

    @property
    def idle_controller(self) -> Controller[Any] | None: ...

    @property
    def params(self) -> Params: ...

    def pass_begins(self, device: torch.device) -> int | None: ...

    def may_give_back(self) -> bool: ...

    def forgiving(self) -> AbstractContextManager[None]: ...


class _OtherDevice:
    """A further GPU of the process, as under `device_map="auto"`. It has the same limit."""

    def __init__(self, device: torch.device, params: Params, undo: ExitStack) -> None:
        self.meter = DeviceMeter(device, undo)
        self.meter.read()
        self._params = params
        self.limit_bytes = 0
        self._peak_bytes = 0

    def find_target(self) -> int:
        """Update the limit. Returns it less the allocator's overhead."""
        self.limit_bytes = limit_on(self.meter.capacity(), self._params, is_capped=True)
        return self.limit_bytes * (1000 - self.meter.overhead) // 1000

    def read(self) -> Reading:
        reading = self.meter.read()
        self._peak_bytes = max(self._peak_bytes, reading.peak)
        return reading

    def take_peak(self) -> int:
        """The peak since the last call."""
        self.read()
        peak_bytes = self._peak_bytes
        self._peak_bytes = 0
        return peak_bytes


class PassOwner:
    """Holds a job's uncompiled passes, and connects them to its controller and its meters."""

    def __init__(
        self, job: OwningJob, settings: Settings, planner: Planner, undo: ExitStack
    ) -> None:
        self._job = job
        self._settings = settings
        self._planner = planner
        self._undo = undo
        self._other_devices: dict[torch.device, _OtherDevice] = {}
        self.forgiving = job.forgiving
        self.may_give_back = job.may_give_back
        self.has_new_gradients = False
        """Whether a backward pass has run since the latest optimizer's step."""
        self.has_undone_checkpoints = False
        """Whether a compiled graph keeps what the script's checkpoints would have recomputed."""
        self._chunking_since_pass = Chunking()
        self._has_chunked_earlier = False

        review = PassReview(planner, job.params, settings.effort, settings.record is not None)
        seeds = Seeds(True, settings.chunk_loss) if settings.chunk else None
        self.outlook = review.outlook
        self.passes = PassBoundaries(self, review, settings.keep_checkpoints, seeds)
        self.explanations = Explanations(job, settings, self.passes)

    @property
    def controller(self) -> Controller[Any]:
        controller = self._job.controller or self._job.idle_controller
        assert controller is not None
        return controller

    @property
    def has_chunked_between_passes(self) -> bool:
        """Whether code outside any pass, such as an evaluation, was computed in chunks."""
        return self._has_chunked_earlier or self._chunking_since_pass.has_deferred

    def count_chunks_between_passes(self) -> None:
        """The latest pass has ended. It serves the code that follows, whose chunks count apart."""
        ended = self.passes.interceptor.running
        if ended is not None:
            self._has_chunked_earlier = self.has_chunked_between_passes
            self._chunking_since_pass = Chunking()
            ended.chunking = self._chunking_since_pass

    # The beginning and the end of a pass.

    def pass_begins(self, device: torch.device) -> tuple[torch.device, int] | None:
        live_bytes = self._job.pass_begins(device)
        return None if live_bytes is None else (self._job.device, live_bytes)

    def skip_profiling_if_ample(self, peak_bytes: int) -> None:
        self.controller.skip_profiling_if_ample(peak_bytes)

    def pass_ends(self, summary: PassSummary) -> None:
        self.count_chunks_between_passes()
        self.controller.pass_ends(summary)
        for device, other in self._other_devices.items():
            self.controller.check_other_device(str(device), other.take_peak(), other.limit_bytes)

    def update_summary(self, summary: PassSummary) -> None:
        self.controller.update_summary(summary)

    def planning(self) -> AbstractContextManager[None]:
        return self._job.meter.planning()

    def expect_plans(self) -> None:
        with self.forgiving():
            self._planner.expect_graphs()

    # Limits and readings.

    def target_bytes(self, device: torch.device) -> int:
        if device == self._job.device:
            return self.controller.target_bytes
        return self._other_device(device).find_target()

    def read_memory(self, device: torch.device) -> Reading | None:
        if device == self._job.device:
            return self._job.meter.read()
        return self._other_device(device).read()

    def max_bytes_without_offload(self, device: torch.device) -> int:
        if device == self._job.device:
            return self.controller.max_bytes_without_offload
        return self._other_device(device).limit_bytes

    def _other_device(self, device: torch.device) -> _OtherDevice:
        if device not in self._other_devices:
            self._other_devices[device] = _OtherDevice(device, self._job.params, self._undo)
        return self._other_devices[device]

    # When memory is short.

    def note_offload_needed(self) -> None:
        self.controller.shortage.note_offload_needed()

    def holds_memory(self) -> bool:
        controller = self._job.controller
        if controller is None:
            return False
        may_compact = self.has_new_gradients and self._job.meter.has_fixed_segments
        if may_compact or self.passes.interceptor.stale:
            return True
        return controller.has_waiting_calls or (self.has_undone_checkpoints and controller.has_pool)

    def make_room_in_graphs(self, device: torch.device, needed_bytes: int) -> int:
        if device != self._job.device:
            return 0
        return self.controller.shortage.make_room(needed_bytes)

    def give_back_graphs(self, device: torch.device, nbytes: int) -> bool:
        return device == self._job.device and self.controller.shortage.give_back(nbytes)

    def last_resort(self, device: torch.device) -> bool:
        if _collect_garbage(device) or self.passes.interceptor.stale.free(device):
            return True
        may_be_fragmented = device == self._job.device and self._job.meter.has_fixed_segments
        return may_be_fragmented and compact_gradients(device)

    def cannot_make_room(self, device: torch.device, live_bytes: int, needed_bytes: int) -> None:
        if device == self._job.device and not self._settings.compile:
            self.controller.check_result(live_bytes, needed_bytes)

    def operator_failed(self, error: BaseException) -> None:
        if failures.is_out_of_memory(error):
            self.passes.interceptor.recovery.after_failure()
        self.explanations.add_note(error)


def _collect_garbage(device: torch.device) -> bool:
    """Returns whether that has freed any of the device's memory.

    Recording changes when Python collects, so cycles may be left that would otherwise be gone.
    """
    if not is_accelerator(device):
        return False
    module: Any = torch.get_device_module(device)
    before = module.memory_allocated(device)
    gc.collect()
    return bool(module.memory_allocated(device) < before)
