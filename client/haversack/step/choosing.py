"""Gives each call of a compiled graph its plan.

A microbatch's first call selects an assignment, which has an option for every call that is
expected. Each call that comes as expected runs its option. From the first one that does not, and
throughout the first step, the calls are unforeseen and `UnforeseenCalls` plans them one by one.
"""

from __future__ import annotations

from dataclasses import astuple
from typing import Generic

from haversack.step.assignment import Assignment
from haversack.step.interfaces import GraphT
from haversack.step.options import CompiledOptions
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.planner import StepPlanner
from haversack.step.profile import PlanOption, Profile, Size
from haversack.step.ranges import SizeRange
from haversack.step.requests import CallMemory, PlanForRoom
from haversack.step.state import RunningMicrobatch
from haversack.step.unforeseen import UnforeseenCalls


class PlanChooser(Generic[GraphT]):
    def __init__(
        self,
        profile: Profile,
        planner: StepPlanner,
        options: CompiledOptions[GraphT],
        unforeseen: UnforeseenCalls[GraphT],
        params: Params,
    ) -> None:
        self._profile = profile
        self._planner = planner
        self._options = options
        self._unforeseen = unforeseen
        self._params = params
        self._previous_setup: object = None
        """The size, the options and the use of CUDA graphs in the previous microbatch."""

    def assign(
        self, microbatch: RunningMicrobatch, graph: GraphT, size: Size, phase: Phase
    ) -> Assignment | None:
        """At the microbatch's first call: select the options of all its calls, if any are known."""
        planner = self._planner
        size_range = planner.ranges.find(graph, size)
        assignment = None
        if not phase.is_first_step:
            assignment = planner.assignment_for(size_range, phase.may_compile)
        planner.switch_capture(size_range if assignment else None)

        setup = (size, assignment.options if assignment else None, planner.capture.is_on)
        microbatch.size_range = size_range
        microbatch.is_steady = assignment is not None and setup == self._previous_setup
        microbatch.is_captured = planner.capture.is_on
        microbatch.tracker.is_unforeseen = assignment is None
        if assignment is not None:
            microbatch.tracker.planned_peak_bytes = assignment.planned_peak_bytes
        self._previous_setup = setup
        return assignment

    def option_for_call(
        self,
        microbatch: RunningMicrobatch,
        graph: GraphT,
        sizes: tuple[int, ...],
        live_bytes: int | None,
        phase: Phase,
    ) -> PlanOption:
        """The compiled option that the microbatch's next call is to run."""
        tracker = microbatch.tracker
        size_range = microbatch.size_range
        assert size_range is not None
        index = len(tracker.calls)

        if not tracker.is_unforeseen:
            size = graph.size(sizes)
            assigned = self._planner.assigned_option(size_range, index, graph.key, size, live_bytes)
            if assigned and (assigned.is_compiled or phase.is_active):
                return self._compiled(assigned, size_range, index, graph, sizes)

        tracker.is_unforeseen = True
        self._planner.note_unforeseen_call(size_range)
        return self._unforeseen.option(graph, sizes, live_bytes, phase, is_first_call=index == 0)

    def _compiled(
        self,
        assigned: PlanOption,
        size_range: SizeRange,
        index: int,
        graph: GraphT,
        sizes: tuple[int, ...],
    ) -> PlanOption:
        """The assigned option. If that is only an estimate, the graph is compiled for it now."""
        request = assigned.request or self._request_for(assigned, size_range, graph, sizes)
        option = self._options.get(graph, request, sizes)
        self._planner.ranges.replace_estimate(size_range, index, option)
        if assigned.offloads_saved:
            return self._profile.graphs[graph.key].with_offload(option, self._profile.host)
        return option

    def _request_for(
        self, estimate: PlanOption, size_range: SizeRange, graph: GraphT, sizes: tuple[int, ...]
    ) -> PlanForRoom:
        """Asks for the room that was set aside for the estimate, scaled to this call's size."""
        extent = graph.size(sizes).extent
        room = CallMemory(*(each * extent // estimate.extent for each in astuple(estimate.held)))
        spare_bytes = int(self._params.spare_share * room.peak) if size_range.is_outgrown else 0
        return PlanForRoom(room, spare_bytes, sizes=sizes, calls=size_range.calls_of(graph.key))
