"""Follows the calls of one microbatch, and makes room for each of their passes.

The tracker sets a mark of the meter wherever a pass begins or ends. The marks divide the microbatch
into moments, numbered from 0, and the meter gives one reading for each.
"""

from __future__ import annotations

from collections.abc import Callable

from haversack.step import giving_back
from haversack.step.interfaces import Meter, Reading, Saved
from haversack.step.offloading import OffloadCopies
from haversack.step.profile import PlanOption, Profile, Size
from haversack.step.running import RunningCall


class Tracker:
    def __init__(self, profile: Profile, meter: Meter | None) -> None:
        """`meter` must have been started. With None, calls are followed but not measured."""
        self._profile = profile
        self._meter = meter
        self._copies = OffloadCopies()
        self._moment = 0
        self._in_backward: RunningCall | None = None
        self.calls: list[RunningCall] = []
        self.is_unforeseen = False
        """Whether no assignment covers the rest of the microbatch, so calls make their own room."""
        self.planned_peak_bytes = 0
        """That of the assignment that the microbatch began with."""
        self.has_given_back = False

    @property
    def is_measuring(self) -> bool:
        return self._meter is not None

    @property
    def has_waiting_calls(self) -> bool:
        return any(call.is_waiting for call in reversed(self.calls))

    def holding(self) -> dict[RunningCall, int]:
        """The calls that run or wait, each with the most that it is planned to hold meanwhile."""
        held = {call: call.saved_on_device_bytes for call in self.calls if call.is_waiting}
        if self._in_backward:
            held[self._in_backward] = self._in_backward.held.backward
        if self.calls and self.calls[-1].forward == self._moment:
            held[self.calls[-1]] = self.calls[-1].held.forward
        return held

    def before_forward(self) -> int | None:
        """Begin the moment of the next call. Returns the bytes in use, if they are known."""
        self.backward_ends(self._in_backward)
        return self._mark()

    def forward_begins(
        self, graph: str, size: Size, option: PlanOption, live_bytes: int | None = None
    ) -> RunningCall:
        held = self._profile.graphs[graph].held(option, size)
        call = RunningCall(graph, size, option, held, self._moment, number=len(self.calls))
        self.calls.append(call)
        self._make_room(live_bytes, held.peak)
        return call

    def forward_ends(self, call: RunningCall, saved: Saved | None) -> None:
        """`saved` is None if the call has nothing for a backward pass."""
        self._copies.finish_offload(self._moment + 1)
        self._mark()
        call.saved = saved
        if self._profile.host.limit_bytes:
            graph = self._profile.graphs[call.graph]
            call.movable_bytes = graph.movable_bytes(call.option, call.size)
            self._copies.begin_offload(call)

    def backward_begins(
        self,
        call: RunningCall,
        keeps_graph: bool,
        estimate: int | None = None,
        when_short: Callable[[], None] | None = None,
    ) -> None:
        """Make room for the call's backward pass, and fetch what it needs from the host.

        Args:
            call: The call whose pass begins.
            keeps_graph: Whether the pass has `retain_graph=True`. It then has no moment of its own.
            estimate: The bytes in use, in case the meter cannot tell.
            when_short: Is called if the pass would exceed the limit all the same.
        """
        self.backward_ends(self._in_backward)
        spare_bytes = 0
        if keeps_graph:
            call.retained_at.append(self._moment)
        elif call.backward is None:
            live_bytes = self._mark() or estimate
            call.backward = self._moment
            self._in_backward = call
            needed_bytes = call.held.backward - call.held.saved
            if call.released_at is not None and call.fetched_at is None:
                needed_bytes += call.movable_bytes
            spare_bytes = self._make_room(live_bytes, needed_bytes)
            overhead_bytes = self._profile.limit_bytes - self._profile.target_bytes
            if spare_bytes + overhead_bytes < 0 and when_short is not None:
                when_short()

        following = self._call_to_prefetch(call, spare_bytes)
        self._fetch(call, keeps_graph)
        if following is not None:
            self._fetch(following, keeps_graph)

    def backward_ends(self, call: RunningCall | None) -> None:
        if call is not None and call is self._in_backward:
            self._in_backward = None
            self._mark()

    def pass_ends(self) -> None:
        """In a microbatch with no calls: set its uncompiled pass apart from what follows."""
        self._mark()

    def call_dropped(self, call: RunningCall) -> None:
        """The call's backward pass is about to run it again, with a leaner plan."""
        call.is_dropped = True
        self.has_given_back = True

    def call_abandoned(self, call: RunningCall) -> None:
        """The job has let go of the call's saved tensors, perhaps without a backward pass."""
        call.abandoned_at = self._moment if call.backward is None else None

    def optional_saved_bytes(self, call: RunningCall) -> int:
        """What the call saves beyond the least that any known plan of its graph would."""
        return giving_back.optional_saved_bytes(self._profile, call)

    def max_bytes(self) -> int:
        """How much the device may hold before the calls give anything back."""
        planned_bytes = None if self.is_unforeseen else self.planned_peak_bytes
        return giving_back.max_bytes(self._profile, self.calls, planned_bytes)

    def give_back(self, nbytes: int, has_failed: bool = False) -> int:
        """Free about `nbytes` of what waiting calls have saved. Returns the bytes freed.

        `has_failed` says that an allocation has failed, and is not merely expected to.
        """
        profile = self._profile
        could_save_less = giving_back.could_save_less(profile, self.calls)
        freed = giving_back.free(profile, self.calls, self._copies, nbytes, has_failed)
        if not freed:
            return 0
        # Unless the reading can begin anew, this moment's peak still has what was freed.
        is_restarted = self._meter is not None and self._meter.restart_reading()
        for call in freed:
            call.released_at = self._moment if is_restarted else self._moment + 1
        has_offloaded = not all(call.is_dropped for call in freed)
        if has_offloaded and not could_save_less:
            profile.needs_offload = True
        self.has_given_back = True
        return sum(call.movable_bytes for call in freed)

    def stop_profiling(self) -> None:
        """Stop the meter and discard its readings. The calls are still followed."""
        self.stop()

    def stop(self) -> list[Reading]:
        """Stop the meter. Returns a reading for each moment, or none at all if one is missing."""
        meter = self._meter
        if meter is None:
            return []
        self._meter = None
        readings = meter.stop()
        return readings if len(readings) == self._moment + 1 else []

    def _call_to_prefetch(self, call: RunningCall, spare_bytes: int) -> RunningCall | None:
        """The call whose backward pass should come next, if there is room to fetch it now."""
        if not self._copies.has_offloaded:
            return None
        earlier = (self.calls[number] for number in reversed(range(call.number)))
        following = next((each for each in earlier if each.is_waiting), None)
        if following is None or following.is_dropped:
            return None
        is_planned = following.option.offloads_saved and not self.is_unforeseen
        return following if is_planned or following.movable_bytes <= spare_bytes else None

    def _fetch(self, call: RunningCall, keeps_graph: bool) -> None:
        self._copies.fetch(call)
        if call.released_at is not None and call.fetched_at is None and not keeps_graph:
            call.fetched_at = self._moment

    def _make_room(self, live_bytes: int | None, needed_bytes: int) -> int:
        """For a pass of a call. Returns the bytes left under the target, negative if it is short.

        An assignment may count on what is left now, so under one the result is at most 0.
        """
        if live_bytes is None:
            return 0
        peak_bytes = live_bytes + needed_bytes
        spare_bytes = self._profile.target_bytes - peak_bytes
        if spare_bytes < 0 and peak_bytes > self.max_bytes():
            spare_bytes += self.give_back(-spare_bytes)
        return spare_bytes if self.is_unforeseen else min(spare_bytes, 0)

    def _mark(self) -> int | None:
        self._moment += 1
        return None if self._meter is None else self._meter.mark()
