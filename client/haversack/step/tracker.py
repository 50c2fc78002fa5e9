"""Follows the calls of one microbatch and, if it is measured, finds what is held outside them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haversack.step.interfaces import Meter
from haversack.step.params import Params
from haversack.step.profile import Call, Microbatch, PlanOption, Profile


@dataclass
class RunningCall:
    graph: str
    extent: int
    option: PlanOption
    forward: int
    backward: int | None = None
    """Its moments, if it is measured."""
    is_waiting: Callable[[], bool] = lambda: False
    """Whether it still holds what it saved for a backward pass."""
    has_run_backward: bool = False


@dataclass(frozen=True)
class Observation:
    seen: Microbatch
    options: list[PlanOption]
    peak_bytes: int


class Tracker:
    def __init__(self, meter: Meter | None, follows_gap: bool) -> None:
        """With a meter, the microbatch is measured if that can be."""
        self.baseline = None if meter is None else meter.start()
        self._meter = None if self.baseline is None else meter
        self._follows_gap = follows_gap
        self.calls: list[RunningCall] = []
        self._marks = 0
        self._in_backward: RunningCall | None = None

    @property
    def is_measuring(self) -> bool:
        return self._meter is not None

    @property
    def is_over(self) -> bool:
        return not any(not c.has_run_backward and c.is_waiting() for c in reversed(self.calls))

    def forward_begins(self, graph: str, extent: int, option: PlanOption) -> RunningCall:
        self.calls.append(RunningCall(graph, extent, option, self._mark()))
        return self.calls[-1]

    def forward_ends(self, call: RunningCall, is_waiting: Callable[[], bool]) -> None:
        self._mark()
        call.is_waiting = is_waiting

    def backward_begins(self, call: RunningCall) -> None:
        if not call.has_run_backward and self.is_measuring:
            self.backward_ends(self._in_backward)
            call.backward, self._in_backward = self._mark(), call
        call.has_run_backward = True

    def backward_ends(self, call: RunningCall | None) -> None:
        if call is not None and call is self._in_backward:
            self._in_backward = None
            self._mark()

    def abandon(self) -> None:
        """Stop measuring."""
        meter, self._meter = self._meter, None
        if meter is not None:
            meter.stop()

    def finish(self, profile: Profile, params: Params) -> Observation | None:
        """None unless the microbatch was measured, and had a backward pass."""
        meter, self._meter = self._meter, None
        readings = [] if meter is None else meter.stop(self._follows_gap)
        if len(readings) != self._marks + 1 or all(c.backward is None for c in self.calls):
            return None
        starts, peaks, exact = (np.array(column) for column in zip(*readings, strict=True))
        outside, calls = peaks - starts[0], []
        for call in self.calls:
            end = len(readings) if call.backward is None else call.backward
            calls.append(Call(call.graph, call.extent, call.forward, end))
            held = profile.graphs[call.graph].held(call.option, call.extent)
            outside[call.forward + 1 : end] -= held.saved
            is_scaled = abs(call.option.extent / call.extent - 1) > params.measurable_extent
            own = [(call.forward, held.forward, 0), (end, held.backward, held.saved)]
            for moment, expected, saved in own[: 1 + (call.backward is not None)]:
                rise = int(peaks[moment] - starts[moment])
                beyond = max(rise - expected, -saved) if is_scaled else rise - expected
                outside[moment] += (beyond if exact[moment] else -saved) - rise
        measured = max(peaks[exact].max(initial=0), starts.max())
        seen = Microbatch(tuple(calls), tuple(outside.tolist()))
        return Observation(seen, [call.option for call in self.calls], int(measured))

    def _mark(self) -> int:
        """Returns the moment that begins."""
        if self._meter is not None:
            self._meter.mark()
            self._marks += 1
        return self._marks
