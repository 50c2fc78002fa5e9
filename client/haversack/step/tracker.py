"""Follows the calls of one microbatch, and finds what is held outside them."""

from __future__ import annotations

from dataclasses import dataclass

from haversack.step import first_step
from haversack.step.interfaces import Meter, Reading, Saved
from haversack.step.offloading import Offloading
from haversack.step.params import Params
from haversack.step.profile import Call, Microbatch, PlanOption, Profile, Size
from haversack.step.running import RunningCall


@dataclass(frozen=True)
class Observation:
    """One measured microbatch: its calls, the option that each ran with, and its peak."""

    seen: Microbatch
    options: list[PlanOption]
    peak_bytes: int
    peak_moment: int
    has_backward: bool
    has_retained: bool


class Tracker:
    """Is told of each pass of a microbatch's calls, and sets the meter's marks around them."""

    def __init__(self, profile: Profile, meter: Meter | None, params: Params) -> None:
        """`meter` must have been started. With None, calls are followed but not measured."""
        self._profile, self._meter, self._params = profile, meter, params
        self._offloading = Offloading()
        self.is_unforeseen = False
        """Whether no plan covers the rest of the microbatch, so calls make room for themselves."""
        self.calls: list[RunningCall] = []
        self._moment = 0
        self._in_backward: RunningCall | None = None

    @property
    def is_measuring(self) -> bool:
        return self._meter is not None

    def holding(self) -> dict[RunningCall, int]:
        """The calls that run or wait, each with the most that it is planned to hold meanwhile."""
        held = {
            call: max(call.held.saved - call.movable_bytes * (call.left is not None), 0)
            for call in self.calls
            if call.is_waiting
        }
        if self._in_backward:
            held[self._in_backward] = self._in_backward.held.backward
        if self.calls and self.calls[-1].forward == self._moment:
            held[self.calls[-1]] = self.calls[-1].held.forward
        return held

    def before_forward(self) -> int | None:
        """Begins the moment of the next call. Returns the bytes in use, if they are known."""
        self.backward_ends(self._in_backward)
        return self._mark()

    def forward_begins(
        self, graph: str, size: Size, option: PlanOption, live: int | None = None
    ) -> RunningCall:
        held = self._profile.graphs[graph].held(option, size)
        call = RunningCall(graph, size, option, held, self._moment, number=len(self.calls))
        self.calls.append(call)
        self._make_room(call, live, max(held.forward, held.backward))
        return call

    def forward_ends(self, call: RunningCall, saved: Saved | None) -> None:
        self._offloading.arrive(self._moment + 1)
        self._mark()
        call.saved = saved
        if self._profile.host.limit_bytes:
            graph = self._profile.graphs[call.graph]
            call.movable_bytes = graph.movable_bytes(call.option, call.size)
            self._offloading.send(call)

    def backward_begins(self, call: RunningCall, keeps_graph: bool) -> None:
        self.backward_ends(self._in_backward)
        spare = 0
        if keeps_graph:
            call.retained.append(self._moment)
        elif call.backward is None:
            live = self._mark()
            call.backward, self._in_backward = self._moment, call
            coming = call.movable_bytes if call.left is not None and not call.returned else 0
            spare = self._make_room(call, live, call.held.backward - call.held.saved + coming)
        fetched = [call]
        # The next call's tensors set out now if the plan has room for them, or the device does.
        if following := self._waiting_before(call):
            is_planned = following.option.offloads_saved and not self.is_unforeseen
            fetched += [following] if is_planned or following.movable_bytes <= spare else []
        for each in fetched:
            self._offloading.fetch(each)
            if each.left is not None and not keeps_graph:
                each.returned = each.returned or self._moment

    def backward_ends(self, call: RunningCall | None) -> None:
        if call is not None and call is self._in_backward:
            self._in_backward = None
            self._mark()

    def call_dropped(self, call: RunningCall) -> None:
        call.dropped = self._moment if call.backward is None else None

    def spill(self, size: int) -> int:
        """Offload about `size` bytes now, to make room in this moment. Returns the bytes moved."""
        moved = self._offloading.spill(self.calls, size, self._moment)
        if moved and self._meter and self._meter.allocator:
            self._meter.allocator.restart_reading()
        return moved

    def abandon(self) -> None:
        """Stop measuring."""
        meter, self._meter = self._meter, None
        if meter is not None:
            meter.stop()

    def finish(self, carried_bytes: int) -> Observation | None:
        """Stop the meter, and return what was seen. None if a part was not measured."""
        meter, self._meter = self._meter, None
        readings = [] if meter is None else meter.stop()
        if len(readings) != self._moment + 1 or not self.calls:
            return None
        calls = tuple(
            Call(c.graph, c.size, c.forward, c.backward or len(readings), c.dropped)
            for c in self.calls
        )
        seen = Microbatch(calls, self._outside(readings), carried_bytes)
        highest = max(range(len(readings)), key=lambda moment: readings[moment].peak)
        has_retained = any(call.retained for call in self.calls)
        has_backward = has_retained or any(call.backward for call in self.calls)
        options = [*map(self._as_it_ran, self.calls)]
        return Observation(
            seen, options, readings[highest].peak, highest, has_backward, has_retained
        )

    def _as_it_ran(self, call: RunningCall) -> PlanOption:
        if call.left is None or call.option.offloads_saved:
            return call.option
        return self._profile.graphs[call.graph].offloading(call.option, self._profile.host)

    def _waiting_before(self, call: RunningCall) -> RunningCall | None:
        """The call whose backward pass should come next. None while no call is on the host."""
        if not self._offloading.has_moved:
            return None
        earlier = (self.calls[number] for number in reversed(range(call.number)))
        return next((each for each in earlier if each.is_waiting), None)

    def _make_room(self, call: RunningCall, live: int | None, need: int) -> int:
        """Offload for a call that no plan covers. Returns the bytes known to be spare beside it."""
        if not (self.is_unforeseen and live is not None and self._profile.host.limit_bytes):
            return 0
        graph, params = self._profile.graphs[call.graph], self._params
        if graph.is_block:
            need += int(params.block_margin * call.held.backward)
            # A checkpoint of the script's own, inside the block, hides what the block saves.
            if call.held.backward <= (given := graph.movable_bytes(call.option, call.size)):
                need += params.inputs_a_hidden_block * given
        spare = self._profile.target_bytes - live - need
        return spare + self.spill(-spare)

    def _outside(self, readings: list[Reading]) -> tuple[int, ...]:
        """Per moment: the peak above the microbatch's start, less what the calls' plans hold."""
        profile, params = self._profile, self._params
        outside = [reading.peak - readings[0].start for reading in readings]
        changes, retained = [0] * (len(readings) + 1), [0] * len(readings)
        for call in self.calls:
            held, graph = call.held, profile.graphs[call.graph]
            end = len(readings) if call.dropped is None else call.dropped + 1
            changes[call.forward + 1] += held.saved
            changes[call.backward or end] -= held.saved
            if call.left is not None:
                changes[call.left] -= call.movable_bytes
                changes[max(call.returned or end, call.left)] += call.movable_bytes
            is_scaled = abs(call.option.extent / call.size.extent - 1) > params.measurable_extent
            own = [(call.forward, held.forward, 0)]
            if call.backward:
                late = call.movable_bytes * (call.returned == call.backward)
                own.append((call.backward, held.backward, held.saved - late))
            may_hold_less = is_scaled or call.allows_retaining
            for moment, expected, there in own:
                rise = readings[moment].peak - readings[moment].start
                outside[moment] -= min(expected, rise + there) if may_hold_less else expected
            if call.retained:
                # Such a pass frees nothing that was saved, and a leaner plan makes more besides.
                lean = graph.held(first_step.leanest(graph, call.size), call.size)
                more = max((lean.backward - lean.saved) - (held.backward - held.saved), 0)
                for moment in set(call.retained):
                    retained[moment] = max(retained[moment], more)
        saved = 0
        for moment, change in enumerate(changes[:-1]):
            saved += change
            outside[moment] += retained[moment] - saved
        return tuple(outside)

    def _mark(self) -> int | None:
        self._moment += 1
        return None if self._meter is None else self._meter.mark()
