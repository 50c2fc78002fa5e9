"""Begins and ends the passes of a job.

A pass begins when a module or a compiled graph is called with gradients, and ends with its backward
pass or with the optimizer's step. If similar passes have had ample room, it is not recorded. Only
the sizes of its modules' inputs are then counted, and recording starts late if those are so large
that the pass may come near its target.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor

from haversack.pytorch.compat import dispatch, modules, nodes
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.checkpoints import Checkpoints
from haversack.pytorch.eager.collector import keeping_objects_young
from haversack.pytorch.eager.deferred.seeds import Seeds
from haversack.pytorch.eager.footprints import FootprintCache
from haversack.pytorch.eager.interception import Interceptor
from haversack.pytorch.eager.ledger import Ledger
from haversack.pytorch.eager.passes import Pass
from haversack.pytorch.eager.plans import PassStart
from haversack.pytorch.eager.review import PassReview, RecordingThreshold
from haversack.pytorch.eager.state import InterceptorOwner, InterceptorState
from haversack.pytorch.naming.labels import SeenPeak
from haversack.step.uncompiled import PassSummary


class Owner(InterceptorOwner, Protocol):
    """What the passes need from the job."""

    def pass_begins(self, device: torch.device) -> tuple[torch.device, int] | None:
        """The job's main device and its bytes in use. None if the pass is not to be followed."""

    def skip_profiling_if_ample(self, peak_bytes: int) -> None:
        """The pass that has just begun is expected to peak this low, and is not recorded."""

    def pass_ends(self, summary: PassSummary) -> None: ...

    def update_summary(self, summary: PassSummary) -> None:
        """The latest pass has replayed more since its end."""

    def holds_memory(self) -> bool:
        """Whether anything besides uncompiled activations could be given back."""

    def planning(self) -> AbstractContextManager[None]:
        """A context whose allocations on the heap are no part of the job's."""


class PassBoundaries:
    """The passes of one job."""

    def __init__(
        self, owner: Owner, review: PassReview, keeps_checkpoints: bool, seeds: Seeds | None
    ) -> None:
        """
        Args:
            owner: The job's side, which knows the limits and reads the meters.
            review: Gives each pass its plan.
            keeps_checkpoints: Whether the script's own checkpoints are never undone.
            seeds: Chooses the results to compute in chunks. With None, there are none.
        """
        self._owner = owner
        self._review = review
        self._activations = Activations(Ledger())
        self._state = InterceptorState(owner, self._activations)
        self.interceptor = Interceptor(self._state, seeds)
        self._footprints = FootprintCache()
        self._checkpoints = Checkpoints(self._activations, keeps_checkpoints)
        self._start: PassStart | None = None
        """Set while a pass is open, whether or not it is recorded."""
        self._threshold: RecordingThreshold | None = None
        """Set while the open pass is not recorded."""
        self._module_input_bytes: int | None = None
        """The bytes of the first arguments of the open pass's modules. None if not counted."""
        self._summary: PassSummary | None = None
        """Set from the end of a recorded pass until the next pass begins."""
        self._undo_at_end = ExitStack()
        self.peak: SeenPeak | None = None
        """The peak of the latest guarded pass that went over its target."""

    @property
    def activations(self) -> Activations:
        return self._activations

    @property
    def is_open(self) -> bool:
        return self._start is not None

    @property
    def is_recorded(self) -> bool:
        return self._start is not None and self._threshold is None

    @property
    def counts_calls(self) -> bool:
        """Whether `module_called` is wanted."""
        return self._module_input_bytes is not None

    def begin(self, name: str, tensors: Sequence[Tensor], device: torch.device) -> None:
        """A module or a checkpoint is called with gradients, while no pass is open.

        Args:
            name: The module's type, or a word for what else is called.
            tensors: Its arguments. Their shapes decide which plan serves the pass.
            device: Where it runs.
        """
        if self._state.has_stopped:
            return
        begun = self._owner.pass_begins(device)
        if begun is None:
            return
        device, live_bytes = begun
        shapes = tuple(tuple(each.shape) for each in tensors if not each.is_nested)
        self.open(PassStart(name, shapes, device, live_bytes, self._owner.target_bytes(device)))

    def open(self, start: PassStart, can_skip_recording: bool = True) -> None:
        """Begin a pass. It is recorded, unless it `can_skip_recording` and will have ample room."""
        if self._state.has_stopped:
            return
        self._start = start
        self._summary = None
        has_older_graphs = self._has_older_graphs(start.target_bytes)
        if has_older_graphs or self._checkpoints.are_undone:
            can_skip_recording = False
        peak_bytes = self._review.ample_peak(start) if can_skip_recording else None
        if peak_bytes is not None:
            self._threshold = self._review.recording_threshold(start, peak_bytes)
            self._module_input_bytes = 0 if self._threshold.rise_per_byte else None
            self.interceptor.turn_off_if_ended()
            self._turn_off_if_unneeded()
            self._owner.skip_profiling_if_ample(peak_bytes)
            return
        with dispatch.WithoutModes(), self._activations:
            running = self._new_pass(start, has_older_graphs)
            self._review.prepare(running, has_older_graphs)
        self._undo_at_end.enter_context(keeping_objects_young())
        self._module_input_bytes = None if running.follower else 0
        self.interceptor.turn_on()

    def _new_pass(self, start: PassStart, has_older_graphs: bool) -> Pass:
        if not has_older_graphs:
            self._activations.forget_unneeded()
        self.interceptor.deferral.pass_begins()
        state = self._state
        first_number = state.running.next_number if state.running else 0
        unpack = self.interceptor.unpack
        state.running = Pass(
            self._activations, self._footprints, self._owner, unpack, start, first_number
        )
        self._threshold = None
        return state.running

    def watch_without_gradients(self, start: PassStart) -> None:
        """Until the next pass, defer what is too wide in code that takes no gradient."""
        if self.is_open or self._state.has_stopped:
            return
        self._summary = None
        with dispatch.WithoutModes(), self._activations:
            self._new_pass(start, self._has_older_graphs(start.target_bytes)).close()
        self.interceptor.turn_on()

    def module_called(self, args: Sequence[Any]) -> None:
        """A module is called with these arguments and gradients, in a pass that `counts_calls`."""
        if self._module_input_bytes is None or not args or type(args[0]) is not Tensor:
            return
        if args[0].layout is torch.strided:
            self._module_input_bytes += args[0].nbytes
        threshold = self._threshold
        if threshold is None:
            return
        if self._module_input_bytes * threshold.rise_per_byte > threshold.max_rise_bytes:
            self.start_recording(args, int(threshold.max_rise_bytes))

    def start_recording(self, args: Sequence[Any], kept_bytes: int = 0) -> None:
        """Record the rest of a pass that began unrecorded.

        Args:
            args: The arguments of the call that is about to run.
            kept_bytes: About how much the pass has saved so far.
        """
        if self._start is None or self._threshold is None:
            return
        if not (modules.is_plain_forward() and self._owner.may_give_back()):
            return
        with self._owner.forgiving(), dispatch.WithoutModes(), self._activations:
            running = self._new_pass(self._start, has_older_graphs=False)
            running.join_late(nodes.tensors_in(args), kept_bytes)
        if not self._state.has_stopped:
            self.interceptor.turn_on()

    def backward_ends(self, keeps_graph: bool) -> None:
        """The first `backward()` that frees its graph ends the pass.

        Another loss of that pass may have its own `backward()` later, whose replays count too.
        """
        ended = self._state.running
        if self._summary is not None and ended is not None:
            self._owner.update_summary(self._review.with_costs(self._summary, ended))
        if not keeps_graph:
            self.end()

    def end(self) -> None:
        """End the open pass, and stop recording if no graph depends on that any more."""
        start = self._start
        was_recorded = self.is_recorded
        module_input_bytes = self._module_input_bytes or 0
        self._forget_open_pass()
        if start is not None and not was_recorded:
            reading = self._owner.read_memory(start.device)
            self._owner.pass_ends(self._review.after_unrecorded(start, reading))
        elif start is not None and self._state.running is not None:
            self._end_recorded(self._state.running, start, module_input_bytes)
        self._turn_off_if_unneeded()
        self._undo_at_end.close()

    def _end_recorded(self, ended: Pass, start: PassStart, module_input_bytes: int) -> None:
        self.interceptor.deferral.writes.pass_ends()
        with dispatch.WithoutModes(), self._activations:
            ended.close()
        self._checkpoints.pass_ends(ended)
        self.peak = ended.labels.peak or self.peak
        has_older_graphs = self._has_older_graphs(start.target_bytes)
        needs_offload = self._owner.max_bytes_without_offload(start.device) <= start.target_bytes
        with dispatch.WithoutModes(), self._owner.planning():
            summary = self._review.after(ended, has_older_graphs, module_input_bytes, needs_offload)
        ended.end_trace()
        self._summary = summary
        self._owner.pass_ends(summary)

    def _forget_open_pass(self) -> None:
        self._start = None
        self._threshold = None
        self._module_input_bytes = None

    def _turn_off_if_unneeded(self) -> None:
        is_needed = self._activations.saved_bytes or self._owner.holds_memory()
        if not (is_needed or self.interceptor.deferral.writes.must_be_noticed):
            self.interceptor.turn_off()

    def stop(self) -> None:
        """Record no more. What has been dropped still comes back when it is asked for."""
        self._forget_open_pass()
        self.interceptor.stop()
        self._undo_at_end.close()

    def call_checkpoint(self, stock: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Stands for `stock(function, *args, **kwargs)`, where `stock` is torch's `checkpoint`."""
        running = self._state.running
        is_recorded = self.is_recorded and self.interceptor.is_on()
        if running is None or not is_recorded or not modules.is_plain_forward():
            return stock(function, *args, **kwargs)
        return self._checkpoints.call(stock, running, function, args, kwargs)

    def _has_older_graphs(self, target_bytes: int) -> bool:
        """Whether the graphs of earlier passes hold enough to matter."""
        return self._review.matters(self._activations.saved_bytes, target_bytes)
