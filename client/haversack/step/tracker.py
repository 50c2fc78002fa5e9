"""Follows the calls of one microbatch, and finds what is held outside them."""

from __future__ import annotations

from dataclasses import dataclass, field

from haversack.step import first_step
from haversack.step.interfaces import Meter, Reading, Saved
from haversack.step.params import Params
from haversack.step.profile import Call, CallMemory, Microbatch, PlanOption, Profile, Size


@dataclass(eq=False)
class RunningCall:
    graph: str
    size: Size
    option: PlanOption
    held: CallMemory
    forward: int
    backward: int | None = None
    """Its two moments."""
    saved: Saved | None = None
    retained: list[int] = field(default_factory=list)
    """The moments in which a backward pass ran through it, and kept the graph."""
    allows_retaining: bool = False
    """Whether `held` is that of such a pass, and so too high for one that frees what was saved."""
    dropped: int | None = None
    spilled: int | None = None
    """The last moment in which the device held what it saved, if that came early."""

    @property
    def is_waiting(self) -> bool:
        return self.backward is None and self.saved is not None and self.saved.is_held()


@dataclass(frozen=True)
class Observation:
    seen: Microbatch
    options: list[PlanOption]
    peak_bytes: int
    peak_moment: int
    has_backward: bool
    has_retained: bool


class Tracker:
    def __init__(self, meter: Meter | None) -> None:
        """With a meter, which has been started, the microbatch is measured."""
        self._meter = meter
        self.calls: list[RunningCall] = []
        self._moment = 0
        self._in_backward: RunningCall | None = None

    @property
    def is_measuring(self) -> bool:
        return self._meter is not None

    def holding(self) -> dict[RunningCall, int]:
        """The calls that run or wait, each with the most that it is planned to hold meanwhile."""
        held = {call: call.held.saved for call in self.calls if call.is_waiting}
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
        self, graph: str, size: Size, option: PlanOption, held: CallMemory
    ) -> RunningCall:
        self.calls.append(RunningCall(graph, size, option, held, self._moment))
        return self.calls[-1]

    def forward_ends(self, call: RunningCall, saved: Saved | None) -> None:
        self._mark()
        call.saved = saved

    def backward_begins(self, call: RunningCall, keeps_graph: bool) -> None:
        self.backward_ends(self._in_backward)
        if keeps_graph:
            call.retained.append(self._moment)
        elif call.backward is None:
            self._mark()
            call.backward, self._in_backward = self._moment, call

    def backward_ends(self, call: RunningCall | None) -> None:
        if call is not None and call is self._in_backward:
            self._in_backward = None
            self._mark()

    def call_dropped(self, call: RunningCall) -> None:
        call.dropped = self._moment if call.backward is None else None

    def spill(self, size: int) -> int:
        """Moves about so much to the host, from the calls that will wait longest. Returns it."""
        moved = 0
        for call in self.calls:
            if moved < size and call.is_waiting and call.spilled is None and call.saved:
                call.spilled = self._moment if call.saved.spill() else None
                moved += call.held.saved * (call.spilled is not None)
        return moved

    def abandon(self) -> None:
        """Stop measuring."""
        meter, self._meter = self._meter, None
        if meter is not None:
            meter.stop()

    def finish(self, profile: Profile, carried_bytes: int, params: Params) -> Observation | None:
        """None unless the microbatch was measured to its end."""
        meter, self._meter = self._meter, None
        readings = [] if meter is None else meter.stop()
        if len(readings) != self._moment + 1 or not self.calls:
            return None
        calls = tuple(
            Call(c.graph, c.size, c.forward, c.backward or len(readings), c.dropped)
            for c in self.calls
        )
        seen = Microbatch(calls, self._outside(readings, profile, params), carried_bytes)
        highest = max(range(len(readings)), key=lambda moment: readings[moment].peak)
        has_retained = any(call.retained for call in self.calls)
        has_backward = has_retained or any(call.backward for call in self.calls)
        options = [call.option for call in self.calls]
        return Observation(
            seen, options, readings[highest].peak, highest, has_backward, has_retained
        )

    def _outside(
        self, readings: list[Reading], profile: Profile, params: Params
    ) -> tuple[int, ...]:
        outside = [reading.peak - readings[0].start for reading in readings]
        changes, retained = [0] * (len(readings) + 1), [0] * len(readings)
        for call in self.calls:
            held, graph = call.held, profile.graphs[call.graph]
            end = len(readings) if call.dropped is None else call.dropped + 1
            changes[call.forward + 1] += held.saved
            changes[call.spilled or call.backward or end] -= held.saved
            is_scaled = abs(call.option.extent / call.size.extent - 1) > params.measurable_extent
            own = [(call.forward, held.forward, 0)]
            if call.backward:
                own.append((call.backward, held.backward, 0 if call.spilled else held.saved))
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
