"""Carries out a plan during one pass, and notices when the pass departs from it.

The plan has an entry for each operator, which says what there is to do there. For most that is
nothing, and a **partly recorded** pass does not even record those. If such a pass leaves its plan,
what it has kept so far can be offloaded, but not dropped.
"""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from haversack.pytorch.compat import autograd_state
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.entries import OperatorEntry
from haversack.pytorch.eager.guard import Guard
from haversack.pytorch.eager.plans import Plan
from haversack.pytorch.eager.recorder import CurrentCall, tensors_in
from haversack.pytorch.eager.saved import SavedTensorFinder
from haversack.pytorch.eager.trace import ValueKey
from haversack.pytorch.eager.values import StorageRef, Value

# Results whose sizes depend on data may exceed the plan's by this share of the target, in all.
TOLERATED_SHARE = 0.005
# So often, the meter is asked whether the pass holds too much.
_OPERATORS_PER_CHECK = 64


class _Fetch(NamedTuple):
    """When an offloaded value begins to be copied back."""

    after_nodes: int
    value: Value


class PlanFollower:
    def __init__(
        self,
        plan: Plan,
        activations: Activations,
        saved: SavedTensorFinder,
        guard: Guard,
        first_number: int,
        is_partly_recorded: bool,
    ) -> None:
        self.plan = plan
        self.is_partly_recorded = is_partly_recorded
        self.position = 0
        """The index of the next entry."""
        self._activations = activations
        self._saved = saved
        self._guard = guard
        self._first_number = first_number
        start = plan.start
        self._tolerated_bytes = TOLERATED_SHARE * start.target_bytes
        """How much more the results may still exceed the plan's."""
        highest = max(start.target_bytes, start.live_bytes + plan.rise_bytes)
        self.ceiling_bytes = highest + int(self._tolerated_bytes)
        """A pass that holds more has left the plan."""
        self._leaving: list[StorageRef] = []
        """The storages to drop or offload, once the script lets go of them."""
        self._in_flight: deque[Value] = deque()
        """The values whose copies to the host may not have finished."""
        self._to_fetch: list[_Fetch] = []
        """In the backward pass it is sorted, with the next one last."""
        self._counts_nodes = bool(plan.offloaded)
        """Fetches are timed by counting the nodes that unpack something, so all need handles."""
        self._latest_node: int | None = None
        self._node_count = 0

    def next_entry(self, operator: Any) -> OperatorEntry | None:
        """The plan's entry for the next operator. None if the plan has another operator there."""
        entries = self.plan.entries
        entry = entries[self.position] if self.position < len(entries) else None
        return entry if entry is not None and entry.operator is operator else None

    def skipped_entry(self, operator: Any) -> OperatorEntry | None:
        """The plan's entry, if the operator needs no recording. `after_skipping` must follow it."""
        entry = self.next_entry(operator) if self.is_partly_recorded else None
        if entry is None or entry.is_replayed or entry.must_record or entry.is_offloaded:
            return None
        if entry.search_depth or entry.evicts:
            with self._activations:
                self.before(entry)
        return entry

    def after_skipping(self, entry: OperatorEntry, result: Any) -> bool:
        """After an operator that was not recorded. Returns whether the plan still holds."""
        if entry.starts_search:
            self._saved.note(tensors_in(result))
        if type(result) is Tensor:
            self._saved.unrecorded.append(weakref.ref(result))
        else:
            self._saved.unrecorded += map(weakref.ref, tensors_in(result))
        return self.after(entry, result)

    def before(self, entry: OperatorEntry) -> None:
        """Do what the plan says before this entry's operator."""
        if entry.search_depth:
            self._saved.search(depth=entry.search_depth, takes_all=self._counts_nodes)
        if entry.evicts:
            self.evict_released()

    def before_next(self) -> None:
        """Do now what is due before the next operator."""
        if self.position < len(self.plan.entries):
            self.before(self.plan.entries[self.position])

    def after(self, entry: OperatorEntry, result: Any) -> bool:
        """Returns whether the results so far, and all that is held, are no larger than planned."""
        self.position += 1
        elements = count_elements(result)
        if elements > entry.elements:
            growth = elements / max(entry.elements, 1) - 1
            self._tolerated_bytes -= growth * max(entry.footprint.result_bytes, 1)
        if self._tolerated_bytes < 0:
            return False
        if self.position % _OPERATORS_PER_CHECK == 0:
            return self._guard.is_within(self.ceiling_bytes)
        return True

    def after_recording(self, entry: OperatorEntry, call: CurrentCall) -> None:
        """Hold what the operation will be replayed from, and watch what is to leave the device."""
        plan = self.plan
        for value in (*call.first_seen, *(value for value, _ in call.results)):
            if value.storage_ref is not None and (
                entry.is_offloaded or self._key(value) in plan.dropped
            ):
                self._leaving.append(value.storage_ref)
        if not entry.is_replayed:
            return
        for value in call.inputs:
            if value.is_parameter or value.held is not None or self._key(value) in plan.dropped:
                continue
            storage = None if value.storage_ref is None else value.storage_ref()
            if storage is not None:
                self._activations.hold(value, storage)

    def evict_released(self) -> None:
        """Drop or offload the planned values that the script has let go of, latest first."""
        leaving = self._leaving
        self._leaving = []
        for ref in reversed(leaving):
            value = ref.value
            if value is None:
                continue
            if value.held is not None and self._activations.can_free(value):
                self._evict(self._activations.verify(value))
            elif ref.value is not None:
                self._leaving.append(ref)
        self._leaving.reverse()

    def _evict(self, value: Value) -> None:
        activations = self._activations
        plan = self.plan
        key = self._key(value)
        if key in plan.offloaded and activations.offload(value):
            self._in_flight.append(value)
            self._to_fetch.append(_Fetch(plan.offloaded[key], value))
            self._finish_copies_beyond(max(plan.in_flight_bytes, value.nbytes))
        elif key in plan.dropped and not value.is_needed:
            activations.stop_holding_if_unneeded(value)
        elif key in plan.dropped:
            recipe = activations.recipe_for(value)
            if recipe is not None:
                activations.drop(value, recipe)

    def finish_copies(self) -> None:
        self._finish_copies_beyond(0)

    def backward_begins(self, roots: list[Any]) -> None:
        if self.plan.last_search_depth:
            self._saved.search(roots, self.plan.last_search_depth, self._counts_nodes)
        self.evict_released()
        self.finish_copies()
        self._to_fetch.sort(key=lambda fetch: -fetch.after_nodes)
        for fetch in self._to_fetch:
            self._activations.stop_holding_if_unneeded(fetch.value)
        self._fetch_due()

    def before_unpacking(self) -> None:
        """Count the running autograd node, and begin the fetches that are due."""
        if not self._to_fetch:
            return
        node = autograd_state.current_node_number()
        if node != self._latest_node:
            self._latest_node = node
            self._node_count += 1
            self._fetch_due()

    def _fetch_due(self) -> None:
        while self._to_fetch and self._to_fetch[-1].after_nodes <= self._node_count:
            value = self._to_fetch.pop().value
            if value.host_copy is not None:
                value.host_copy.fetch()

    def _finish_copies_beyond(self, allowed_bytes: int) -> None:
        while sum(value.nbytes for value in self._in_flight) > allowed_bytes:
            host_copy = self._in_flight.popleft().host_copy
            if host_copy is not None:
                host_copy.release()

    def _key(self, value: Value) -> ValueKey:
        return value.number - self._first_number, value.result_index


def count_elements(result: Any) -> int:
    """The elements of all of an operator's results."""
    if type(result) is Tensor:
        return result.numel()
    return sum(each.numel() for each in tensors_in(result))
