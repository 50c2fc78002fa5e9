"""The state of one forward pass of uncompiled code, and of its backward pass.

A pass either follows a plan or is **guarded**. A guarded pass predicts what each operator will
allocate, and evicts first if that would exceed the target. A planned pass drops what its plan says,
as soon as the script lets go of it. It becomes guarded at the first operator that its plan does not
foresee, or that runs out of memory.

`per_operator.py` has what a pass does for each operator. This module has all its other events.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import autograd_state, storages
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.chunking import Chunking
from haversack.pytorch.eager.entries import OperatorEntry
from haversack.pytorch.eager.follower import PlanFollower
from haversack.pytorch.eager.footprints import FootprintCache
from haversack.pytorch.eager.guard import Guard, Limits
from haversack.pytorch.eager.plans import PassStart, Plan
from haversack.pytorch.eager.recorder import Recorder
from haversack.pytorch.eager.reentrant import ReentrantCalls
from haversack.pytorch.eager.saved import SavedTensorFinder, Unpack
from haversack.pytorch.eager.spares import Spares
from haversack.pytorch.eager.trace import Trace
from haversack.pytorch.eager.unplanned import Unplanned
from haversack.pytorch.eager.values import Operation, Value
from haversack.pytorch.naming.labels import Labels

# The script mostly lets go of one of the latest values, so a quick check looks at only so many.
LATEST_SHARED = 16
# If results of this share of the target outlive the backward pass, another graph may be waiting.
_LEFTOVER_SHARE = 0.02


class Pass:
    """One pass. Its methods are called with `activations` entered. It is a `ReplayListener`."""

    def __init__(
        self,
        activations: Activations,
        footprints: FootprintCache,
        limits: Limits,
        unpack: Unpack,
        start: PassStart,
        first_number: int,
    ) -> None:
        self.start = start
        self.activations = activations
        self.footprints = footprints
        self.recorder = Recorder(activations, start.device)
        self.saved = SavedTensorFinder(activations, unpack, start.device.type)
        self.spares = Spares(activations, start.device)
        # With no cycle, a pass and its recording are freed as soon as the next one begins.
        find_evictable = functools.partial(Pass._find_evictable, weakref.proxy(self))
        self.guard = Guard(activations, limits, start, find_evictable)
        self.labels = Labels(activations.ledger, start.device, start.target_bytes)
        self.chunking = Chunking()
        self.unplanned = Unplanned(activations, start.device, self.chunking)
        self.reentrant = ReentrantCalls()

        # Its plan, or what is needed to make one.
        self.follower: PlanFollower | None = None
        """None while the pass is guarded."""
        self.abandoned_plan: Plan | None = None
        self.trace: Trace | None = None
        self.entries: list[OperatorEntry] | None = []
        """One for each operator of the forward pass. None unless it has been guarded all along."""
        self.can_record_partly = True
        """False if something in it needs every operator to be recorded."""

        # How far it has come.
        self.first_number = first_number
        self.next_number = first_number
        """The next operator's number. The numbers go on rising from pass to pass."""
        self.is_searching = False
        """Whether autograd's nodes are searched after each operator."""
        self.is_recording = True
        """False in a backward pass that makes no graph, and after the pass's end."""
        self.is_in_backward = False
        self.is_guarding_backward = False
        """False while the backward pass only gives memory back if an allocation fails."""
        self.backward_passes = 0
        self.was_unrecorded = False
        """Whether its beginning ran as written, since it was expected to have ample room."""
        self._roots: Sequence[Any] = ()
        """The nodes that the running backward pass began from, until they have been searched."""
        self._is_closed = False

        # Its totals.
        self.allocated_bytes = 0
        """What the recorded operators of the forward pass have allocated in all."""
        self.library_bytes = 0
        """The part of `allocated_bytes` that matmuls and attention have made."""
        self.compiled_bytes = 0
        """About what the compiled graphs that it has called have allocated in all."""
        self.coming_bytes = 0
        """What later steps will hold and this one does not, such as the optimizer's state."""
        self.flops = 0

    def follow(self, plan: Plan, is_partly_recorded: bool) -> None:
        """Follow a plan from the first operator on."""
        self.follower = PlanFollower(
            plan, self.activations, self.saved, self.guard, self.first_number, is_partly_recorded
        )
        self.entries = None
        self.flops = sum(entry.footprint.flops for entry in plan.entries)

    def join_late(self, tensors: Sequence[Tensor], kept_bytes: int) -> None:
        """Begin in the middle of a forward pass that was not recorded so far.

        Args:
            tensors: Results of the pass so far, from which its autograd graph can be searched.
            kept_bytes: About how much that graph has saved.
        """
        self.entries = None
        self.was_unrecorded = True
        self.guard.has_unrecorded = True
        self.allocated_bytes = kept_bytes
        self.saved.note(tensors)
        self.guard.sync(self.start.device)
        self.guard.add_unread(self.start.device, kept_bytes)

    def begin_trace(self) -> None:
        ledger = self.activations.ledger
        trace = Trace(ledger, self.start.device, self.first_number)
        self.trace = trace
        self.activations.write_listener = trace
        ledger.on_free = trace.freed
        self.saved.on_found = trace.found
        self.is_searching = True

    def end_trace(self) -> None:
        self.trace = None
        self.activations.write_listener = None
        self.activations.ledger.on_free = None
        self.saved.on_found = None

    # Making room.

    def give_back(self, device: torch.device, needed_bytes: int, tries: int) -> bool:
        """Free memory after an allocation has failed. Returns whether anything was freed.

        `needed_bytes` is 0 if the allocation's size is not known.
        """
        if device.type != self.start.device.type:
            return False
        self.activations.renew_snapshots()
        self.leave_plan()
        self.is_guarding_backward = True
        return self.guard.give_back(device, needed_bytes, tries)

    def leave_plan(self) -> None:
        """Be guarded from here on."""
        follower = self.follower
        if follower is None:
            return
        self.guard.has_unrecorded = follower.is_partly_recorded
        follower.finish_copies()
        plan = follower.plan
        done = [entry.footprint for entry in plan.entries[: follower.position]]
        self.allocated_bytes = sum(each.result_bytes for each in done)
        self.library_bytes = sum(each.result_bytes for each in done if each.is_library)
        self.abandoned_plan = plan
        self.follower = None
        self.is_searching = not plan.keeps_all
        self.saved.search_again()
        self.is_guarding_backward = True
        self.guard.sync(self.start.device)

    def _find_evictable(self, is_thorough: bool = True) -> None:
        """Take over what autograd has saved, and offer the guard what the script has let go of."""
        roots = self._roots
        self._roots = ()
        self.saved.search(roots)
        checks_all = is_thorough or not self.is_searching
        self.offer_released(None if checks_all else LATEST_SHARED)
        self.is_searching = True

    def offer_released(self, latest: int | None = None) -> None:
        """Offer the guard what the script has let go of, among all or the `latest` values."""
        for value in self.activations.take_released(latest):
            if self.trace is not None:
                self.trace.released(value)
            self.guard.offer(value)

    # What happens between operators.

    def reserve(
        self, device: torch.device, nbytes: int, kept_bytes: int, slack_bytes: int
    ) -> int | None:
        """Make room for code that is not recorded: see `UnrecordedCode.reserve`."""
        if not self.is_in_backward:
            self.compiled_bytes += nbytes
        if self.is_searching:
            self._find_evictable()
        if self.follower is not None:
            if not self.is_in_backward:
                self.follower.before_next()
            if not self.guard.is_within(self.follower.ceiling_bytes + slack_bytes - nbytes):
                self.leave_plan()
        if self.follower is None:
            self.guard.make_room(device, nbytes - slack_bytes)
        if self.trace is not None:
            self.trace.reserve(nbytes)
        is_counted = self.follower is None and self.is_guarding_backward and self.guard.is_measured
        live_bytes = self.guard.live_bytes(device) if is_counted else None
        self.guard.add_unread(device, kept_bytes)
        return live_bytes

    def after_compiled(self, results: Sequence[Tensor]) -> None:
        """A compiled graph has returned these."""
        self.recorder.effects += 1
        self.guard.sync(self.start.device)
        if self.is_recording:
            self.saved.note(results)
            self.saved.unrecorded += map(weakref.ref, results)

    def stop_tracing(self) -> None:
        """Let go of what grows with the number of operators. The pass is still guarded."""
        self.leave_plan()
        self.end_trace()
        self.entries = None

    def close(self) -> None:
        """After this, it only guards the graphs that are left, until the next pass."""
        self.guard.sync(self.start.device)
        self.is_recording = False
        self._is_closed = True
        made_here = self.activations.ledger.bytes_made_since(self.first_number)
        has_many_results = made_here > _LEFTOVER_SHARE * self.start.target_bytes
        if has_many_results or self.saved.has_unrecorded_graph():
            self.saved.search_again()
            self.saved.search()
        self.activations.release_spares()
        self.saved.unrecorded.clear()

    def before_resize(self, storage: UntypedStorage, nbytes: int) -> None:
        """FSDP frees a parameter's storage after its block, and refills it for its backward pass.

        So the values that leave the block lose their recipes, and only the block's own nodes will
        replay from that parameter.
        """
        ledger = self.activations.ledger
        ref = ledger.find(storage) or ledger.add(storage, storage.device, is_new=False)
        if nbytes > ref.nbytes and self.follower is None:
            self.guard.make_room(ref.device, nbytes)
        value = ref.value
        self.can_record_partly = False
        is_freed_in_forward = nbytes == 0 and not self.is_in_backward
        if value is not None and value.is_parameter and is_freed_in_forward:
            value.is_sharded = True
            if self.follower is None:
                self._find_evictable()
            else:
                self.follower.before_next()
            self.spares.cut_recipes(self.next_number)
        elif value is not None and not value.is_sharded:
            self.activations.make_opaque(value, storage)
        ledger.resize(ref, nbytes)

    # The backward pass.

    def backward_begins(self, roots: Sequence[Any], keeps_graph: bool, creates_graph: bool) -> bool:
        """Decide whether to guard the backward pass. Returns whether it needs the dispatch mode."""
        self.backward_passes += 1
        self.is_recording = creates_graph
        if keeps_graph or self.backward_passes > 1:
            self.leave_plan()
            self.end_trace()
        self.guard.backward_begins(is_planned=self.follower is not None)
        is_guarded = self.follower is None and (
            self.is_searching
            or creates_graph
            or not self.guard.has_room_for_backward(self.allocated_bytes + self.compiled_bytes)
        )
        if self.is_searching or is_guarded:
            self.saved.search(roots)
            self.offer_released()
        if self.follower is not None:
            self.follower.backward_begins(list(roots))
        if self.trace is not None:
            self.trace.backward_begins()
        if not (is_guarded or keeps_graph):
            self.activations.release_spares()
        self.is_in_backward = True
        self._roots = roots
        self.is_guarding_backward = is_guarded
        return is_guarded or self.start.device.type != "cpu"  # No allocation fails on a CPU.

    def backward_ends(self) -> None:
        self.is_in_backward = False
        self._roots = ()
        self.is_recording = not self._is_closed
        self.guard.backward_ends()

    def unpacked(self, value: Value) -> None:
        """An autograd node is about to read this value. This comes before any replay."""
        if not self.is_in_backward:
            return
        if self.follower is not None:
            self.follower.before_unpacking()
            return
        node = autograd_state.current_node_number()
        if not autograd_state.keeps_graph():
            self.spares.release_after(node)
        if self.trace is not None:
            self.trace.unpacked(value, node)

    # What a replay reports.

    def before_allocating(self, device: torch.device, nbytes: int) -> None:
        if self.follower is None:
            self.guard.make_room(device, nbytes)

    def came_back(self, value: Value, is_replayed: bool) -> None:
        if self.follower is None or not is_replayed:
            assert value.held is not None
            value.is_sealed = storages.seal(storages.tensor_on(value.held))
        if self.trace is not None:
            self.trace.count(value)

    def replayed(self, operation: Operation) -> None:
        self.unplanned.replayed_flops += operation.footprint.flops
        self.unplanned.replayed_cost += operation.footprint.cost
