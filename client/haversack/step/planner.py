"""Keeps the assignment of each range of sizes in line with what the job was measured to do.

Each measured microbatch goes to `Kinds`, which predicts the next. When that prediction, the room or
the compiled options have changed, `SizeRanges` chooses the range's assignment anew.
"""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from haversack.step.assignment import Allocate, Assignment
from haversack.step.capture import Capture, with_pool
from haversack.step.interfaces import Captures
from haversack.step.kinds import Kinds
from haversack.step.notices import Notices
from haversack.step.observation import Observation
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.profile import PlanOption, Profile, Size
from haversack.step.ranges import SizeRange, SizeRanges
from haversack.step.room import is_crowded


class StepPlanner:
    def __init__(
        self,
        profile: Profile,
        allocate: Allocate,
        captures: Captures,
        notices: Notices,
        params: Params,
    ) -> None:
        self._profile = profile
        self._params = params
        self._kinds = Kinds(profile, params)
        self.ranges = SizeRanges(profile, allocate, params)
        self.capture = Capture(captures, notices, params)
        self._start_bytes: deque[int] = deque(maxlen=params.steps_to_forget)
        """What was in use when each of the latest steps began."""
        self._stored_state: object = None
        self._max_planned_bytes = 0
        self._recomputes = False
        self._captured_peak_bytes = 0
        """The planned peak of the latest microbatch that could be captured."""
        self._pool_gap_bytes = 0
        """What the pool of CUDA graphs has taken beyond its plan, if that passed the limit."""

    @property
    def enough_bytes(self) -> int | None:
        """The highest planned peak so far. None if more room would save time."""
        return None if self._recomputes else self._max_planned_bytes

    @property
    def max_carried_bytes(self) -> int:
        return self._kinds.max_carried_bytes

    def step_begins(self, start_bytes: int, number: int, optimizer_state_bytes: int) -> None:
        """`optimizer_state_bytes` is what the optimizers were to allocate in the first step."""
        if number == 2 and self._start_bytes:
            growth_bytes = start_bytes - self._start_bytes.pop()
            self._kinds.note_first_growth(growth_bytes, optimizer_state_bytes)
        self._start_bytes.append(start_bytes)
        # The first step has no optimizer state, but an earlier run's figure does.
        remembered_bytes = self._profile.resident_bytes if number == 1 else 0
        self._profile.resident_bytes = max(*self._start_bytes, remembered_bytes)

    def microbatch_begins(self, carried_bytes: int) -> None:
        self._profile.carried_bytes = max(carried_bytes - self._kinds.max_carried_bytes, 0)

    def assignment_for(self, size_range: SizeRange, may_compile: bool) -> Assignment | None:
        """The range's assignment, up to date. None until such a microbatch has been measured."""
        if not self.ranges.is_stale(size_range, self._revision(may_compile)):
            return size_range.assignment
        expected = self._kinds.expected(size_range.first_graph, size_range.max_size)
        if expected is None:
            return None
        if self.capture.is_planned_for:
            captured = with_pool(expected, self._profile, self._pool_gap_bytes)
            self.ranges.update(size_range, captured, may_compile)
            self._refuse_capture_if_unsafe(size_range, may_compile)
        if not self.capture.is_planned_for:  # They may have been refused just now.
            self.ranges.update(size_range, expected, may_compile)
        size_range.revision = self._revision(may_compile)
        return size_range.assignment

    def assigned_option(
        self, size_range: SizeRange, index: int, graph: str, size: Size, live_bytes: int | None
    ) -> PlanOption | None:
        """The option for call `index`. None if the call or the bytes in use are unexpected."""
        assignment = size_range.assignment
        if assignment is None or index >= len(assignment.options):
            return None
        call = assignment.microbatch.calls[index]
        if call.graph != graph or not size.is_within(call.size, self._params.same_size):
            return None
        if live_bytes is not None and index > 0:
            profile = self._profile
            expected_bytes = profile.base_bytes + assignment.above_base[call.forward - 1]
            spare_bytes = max(profile.target_bytes - assignment.planned_peak_bytes, 0)
            tolerated_bytes = self._params.noticeable_share * profile.limit_bytes
            if live_bytes > expected_bytes + spare_bytes + tolerated_bytes:
                return None
        return assignment.options[index]

    def learn(self, size_range: SizeRange, observed: Observation, phase: Phase) -> bool:
        """Take in a measured microbatch. Returns whether the range's plans stay as they are."""
        if phase.is_first_step or size_range.assignment is None:
            previous_options = list(observed.options)
        else:
            previous_options = list(size_range.assignment.options)

        if self._kinds.learn(observed.microbatch, phase.is_first_step):
            size_range.revision = None
            self._stored_state = None
        self._profile.carried_bytes = 0
        if phase is Phase.UNKNOWN:
            return False
        best = self.assignment_for(size_range, phase.may_compile)
        if best is None:
            return False
        if phase is Phase.REMEMBERED and best.cost:
            return False  # The room for a cheaper plan is not known until the next step.

        size_range.is_verified = best.is_compiled and list(best.options) == previous_options
        self._max_planned_bytes = max(self._max_planned_bytes, best.peak_bytes)
        if size_range.is_verified and best.cost:
            self._recomputes = True
        return size_range.is_verified

    def take_has_changed(self, is_settled: bool) -> bool:
        """Whether the profile has changed since the last call, so that not every step stores it."""
        state = (self._revision(is_settled), self._profile.overhead, self._profile.limit_bytes)
        has_changed = state != self._stored_state
        self._stored_state = state
        return has_changed

    def learned_profile(self) -> Profile:
        """The profile with the measured microbatches, for the next run."""
        return replace(self._profile, microbatches=self._kinds.all())

    def switch_capture(self, size_range: SizeRange | None) -> None:
        """Turn CUDA graphs on or off for a microbatch. None stands for one with no assignment."""
        if size_range and size_range.assignment and self.capture.is_planned_for:
            assignment = size_range.assignment
            options = list(assignment.options) if size_range.is_verified else None
            self._captured_peak_bytes = assignment.planned_peak_bytes
            self.capture.before_microbatch(options, self._is_ample(assignment))
        else:
            self.capture.before_microbatch(None, is_ample=False)

    def note_pool_over_limit(self, reserved_bytes: int) -> None:
        """The pool never frees its gaps. So plans leave room for them, and get one more try."""
        gap_bytes = reserved_bytes - self._captured_peak_bytes
        if self._pool_gap_bytes or gap_bytes <= 0:
            self.capture.refuse("their private pool takes more than the limit leaves")
        else:
            self._pool_gap_bytes = gap_bytes

    def note_unforeseen_call(self, size_range: SizeRange) -> None:
        if not self.capture.is_on:
            return
        if size_range.assignment is None or not self._is_ample(size_range.assignment):
            self.capture.refuse("its steps differ, and their pool would grow")

    def _refuse_capture_if_unsafe(self, size_range: SizeRange, may_compile: bool) -> None:
        assignment = size_range.assignment
        assert assignment is not None
        if assignment.host_bytes:
            self.capture.refuse("it would have to offload, and those copies cannot be captured")
        if not may_compile or self._is_ample(assignment):
            return
        if self.ranges.sizes_vary(size_range.first_graph):
            self.capture.refuse("its sizes vary, and each would add to their private pool")
        elif assignment.is_compiled and assignment.planned_peak_bytes > self._profile.limit_bytes:
            self.capture.refuse("no plan leaves room for their private pool")

    def _is_ample(self, assignment: Assignment) -> bool:
        """Whether PyTorch's own plans fit with much room to spare."""
        if not assignment.is_compiled or assignment.cost:
            return False
        return not is_crowded(assignment.peak_bytes, self._profile, self._params)

    def _revision(self, may_compile: bool) -> object:
        """A stamp of what an assignment is chosen from, besides the room."""
        compilations = self._profile.compilations
        pool = self.capture.is_planned_for, self._pool_gap_bytes
        return self._kinds.revision, compilations, may_compile, pool
