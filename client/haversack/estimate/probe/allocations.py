"""Finds the peak of a step in the allocator's own trace, and says what takes the memory there.

The trace has each allocation's address and size, and no names. So each launch gets a number, which
the allocator writes into its trace, and leaves a label on the addresses that it writes:

    trace    launch 7: allocate 4 GiB at A      launch 9: free A
    labels   launch 7: A is float32[8192, 128256], made by `mm` in `lm_head`

A block is named by the first label on its address within its life. Nothing here holds a tensor.
"""

from __future__ import annotations

import contextlib
import gc
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from haversack.estimate.measurement import PeakUsage
from haversack.estimate.null.kernels.launches import Launch
from haversack.estimate.probe.steps import parameters_of
from haversack.pytorch.compat import autograd_state, dispatch, modules, nodes, storages, tensor_info
from haversack.pytorch.eager.values import Label
from haversack.pytorch.naming.model import Models
from haversack.tensors import largest

_MIN_LABELLED_BYTES = 1 << 16
# Reading the trace is slow, so a step is looked at only if its peak is higher by this factor.
_MIN_RISE = 1.01
_MAX_TRACE_ENTRIES = 2_000_000
_MAX_TIMELINE_POINTS = 1000


@dataclass
class _Block:
    address: int
    nbytes: int
    allocated_at: float = -1
    """A launch's number. -1 is before this step."""
    freed_at: float = math.inf

    def lives_at(self, launch: int) -> bool:
        return self.allocated_at <= launch <= self.freed_at


class Allocations:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_trace = torch.cuda.get_allocator_backend() == "native"
        """`cudaMallocAsync` keeps none, so nothing is known of its peak but the size."""
        self.usage = PeakUsage()
        self.timeline: tuple[tuple[float, int], ...] = ()
        self.peak_bytes = 0
        self._steps = 0
        self._begin_step()

    def note(self, launch: Launch, seconds: float) -> None:
        """`seconds` is the time at which the launch ends."""
        if not self._has_trace:
            return
        number = self._first_number + len(self._seconds)
        for tensor in launch.written:
            if tensor.is_cuda and not tensor.is_sparse and tensor.nbytes >= _MIN_LABELLED_BYTES:
                # A backward pass runs in no module, and looking for one is slow.
                module = None if autograd_state.is_in_backward() else modules.innermost_running()
                reference = None if module is None else weakref.ref(module)
                label = Label(reference, launch.operator, tensor.shape, tensor.dtype)
                self._labels[tensor_info.address_of(tensor)].append((number, label))
        self._seconds.append(seconds)
        torch.cuda.memory._set_memory_metadata(str(number + 1))

    def note_gradients(self, parameters: list[Tensor]) -> None:
        number = self._first_number + len(self._seconds)
        gradients = [each.grad for each in parameters if each.is_leaf and each.grad is not None]
        self._gradients |= dict.fromkeys(self._addresses(gradients), number)

    def end_step(self, peak_bytes: int) -> None:
        """Look at this step if it has raised the job's peak to `peak_bytes`."""
        self._steps += 1
        # The second step is the first with the optimizer's state, which is small under LoRA.
        min_rise = 1 if self._steps == 2 else _MIN_RISE
        if peak_bytes > min_rise * self.peak_bytes and self._seconds:
            self.peak_bytes = peak_bytes
            with _without_collecting(), dispatch.without_torch_functions():
                self._examine()
        rest = peak_bytes - self.usage.resident_bytes - self.usage.gradient_bytes
        self.usage = replace(self.usage, activation_bytes=max(rest, 0))
        self._begin_step(self._first_number + len(self._seconds))

    def _begin_step(self, first_number: int = 0) -> None:
        self._first_number = first_number
        self._seconds: list[float] = []
        self._labels: dict[int, list[tuple[int, Label]]] = defaultdict(list)
        self._gradients: dict[int, int] = {}
        """By address: a launch at which a gradient lay there."""
        if self._has_trace:
            torch.cuda.memory._record_memory_history(
                "all", context=None, max_entries=_MAX_TRACE_ENTRIES, clear_history=True
            )

    def _examine(self) -> None:
        models = Models(self._device)  # Before the trace, since it goes through all objects.
        snapshot = torch.cuda.memory._snapshot()
        trace = snapshot["device_traces"][self._device.index]
        events = [each for each in trace if each["action"] in ("alloc", "free_requested")]
        segments = [each for each in snapshot["segments"] if each["device"] == self._device.index]
        live = _blocks_before(events, segments)
        total_bytes = sum(block.nbytes for block in live.values())
        totals = [(self._first_number, total_bytes)]
        blocks = [(0, block) for block in live.values()]
        freed_by: dict[int, int] = {}
        for position, event in enumerate(events, 1):
            # Each thread has its own number, which is stale until its next launch.
            text = event.get("user_metadata", "")
            number = max(totals[-1][0], int(text) if text.isdecimal() else 0)
            if event["action"] == "alloc":
                live[event["addr"]] = _Block(event["addr"], event["size"], number)
                blocks.append((position, live[event["addr"]]))
                total_bytes += event["size"]
            elif (freed := live.pop(event["addr"], None)) is not None:
                freed.freed_at = number
                freed_by[id(freed)] = position
                total_bytes -= freed.nbytes
            totals.append((number, total_bytes))
        peak = max(range(len(totals)), key=lambda position: totals[position][1])
        at_peak = [b for start, b in blocks if start <= peak < freed_by.get(id(b), math.inf)]
        self.usage = self._usage_of(at_peak, models)
        self.timeline = self._timeline_of(totals)

    def _usage_of(self, blocks: list[_Block], models: Models) -> PeakUsage:
        parameters = models.parameters
        states = []
        for optimizer in models.optimizers:
            parameters += parameters_of(optimizer)
            states += nodes.tensors_in(list(vars(optimizer).get("state", {}).values()))
        parameter_addresses = self._addresses(parameters)
        state_addresses = self._addresses(states)
        self.note_gradients(parameters)

        sizes: Counter[str] = Counter()
        activations = []
        for block in blocks:
            is_alive = block.freed_at == math.inf
            gradient_at = self._gradients.get(block.address)
            if is_alive and block.address in parameter_addresses:
                sizes["parameters"] += block.nbytes
            elif is_alive and block.address in state_addresses:
                sizes["optimizer"] += block.nbytes
            elif gradient_at is not None and block.lives_at(gradient_at):
                sizes["gradients"] += block.nbytes
            elif (label := self._label_of(block)) is not None:
                activations.append(models.name(label, block.nbytes))
        return PeakUsage(
            parameter_bytes=sizes["parameters"],
            gradient_bytes=sizes["gradients"],
            optimizer_bytes=sizes["optimizer"],
            largest=largest(activations),
        )

    def _label_of(self, block: _Block) -> Label | None:
        labels = self._labels.get(block.address, ())
        return next((label for number, label in labels if block.lives_at(number)), None)

    def _timeline_of(self, totals: list[tuple[int, int]]) -> tuple[tuple[float, int], ...]:
        """The highest total in each of many equal stretches of the step."""
        start = self._seconds[0]
        stretch = (self._seconds[-1] - start) / _MAX_TIMELINE_POINTS or 1.0
        highest: dict[int, int] = {}
        for number, total_bytes in totals:
            launch = min(number - self._first_number, len(self._seconds) - 1)
            index = int((self._seconds[launch] - start) / stretch)
            highest[index] = max(highest.get(index, 0), total_bytes)
        return tuple((index * stretch, total_bytes) for index, total_bytes in highest.items())

    def _addresses(self, tensors: Iterable[Tensor]) -> set[int]:
        found = (
            each for tensor in tensors for each in tensor_info.storages_of(tensor, self._device)
        )
        return {tensor_info.address_of(storages.tensor_on(storage)) for storage in found}


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The trace's many objects would start the garbage collector, which frees tensors early."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _blocks_before(events: list[Any], segments: list[Any]) -> dict[int, _Block]:
    """Undoes the events, starting from the blocks that are allocated now."""
    sizes = {
        block["address"]: block["requested_size"]
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    for event in reversed(events):
        if event["action"] == "alloc":
            sizes.pop(event["addr"], None)
        else:
            sizes[event["addr"]] = event["size"]
    return {address: _Block(address, nbytes) for address, nbytes in sizes.items()}
