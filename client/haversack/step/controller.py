"""Takes a job's events, and finds where its microbatches and steps begin and end.

A step with one compiled graph sends these events:

    first_request, add_compiled    only when the graph is new
    call_begins                    returns the call's plan, and a tracker for its two passes
    optimizer_stepped              ends the microbatch and the step

Uncompiled code sends `pass_begins` and `pass_ends`. No event announces a microbatch: one begins
with the first call or pass that finds nothing waiting for a backward pass.

The decisions are made elsewhere: `choosing` gives a call its plan, and `learning` takes in what a
microbatch has shown.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from haversack.step import remembered
from haversack.step.assignment import Allocate
from haversack.step.choosing import PlanChooser
from haversack.step.findings import NOTHING, Findings, Look, Parts, StepStage, nothing_found
from haversack.step.forward_only import ForwardRoom
from haversack.step.fragmentation import Fragmentation
from haversack.step.interfaces import (
    Compiler,
    GraphT,
    Inventory,
    Meter,
    OffloadHost,
    Reading,
    Store,
)
from haversack.step.learning import Learner, report_of
from haversack.step.notices import Notices
from haversack.step.options import CompiledOptions
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.planner import StepPlanner
from haversack.step.profile import GraphProfile, HostRoom, PlanOption, Size
from haversack.step.report import StepReport
from haversack.step.requests import CompileRequest
from haversack.step.review import Review
from haversack.step.room import DeviceLimit, HostUse, is_crowded
from haversack.step.running import RunningCall
from haversack.step.sampling import Sampling
from haversack.step.shortage import Shortage
from haversack.step.state import RunningMicrobatch, RunningStep
from haversack.step.tally import Tally
from haversack.step.tracker import Tracker
from haversack.step.uncompiled import PassSummary
from haversack.step.unforeseen import UnforeseenCalls


class Controller(Generic[GraphT]):
    """Holds a job to its memory limit.

    Args:
        meter: Measures the device's memory.
        compiler: Compiles a graph for a request.
        allocate: Solves a `StepProblem`: an option for each call of a microbatch.
        store: Keeps the profile from one run to the next.
        params: The limit and the thresholds.
        host: Where saved tensors may be offloaded, or None if they may not.
        look: Finds the tensors that are alive, for a warning or an error.
    """

    def __init__(
        self,
        meter: Meter,
        compiler: Compiler[GraphT],
        allocate: Allocate,
        store: Store,
        params: Params,
        host: OffloadHost | None = None,
        look: Look = nothing_found,
    ) -> None:
        profile = remembered.first_profile(meter, store, params)
        profile.host = host.room if host else HostRoom()
        self._profile = profile
        self._meter = meter
        self._store = store
        self._params = params

        self._device_limit = DeviceLimit(meter, profile, params)
        self._device_limit.update(is_new_step=False)
        self._host_use = HostUse(host, params)
        self._fragmentation = Fragmentation(meter, profile, params)
        self._sampling = Sampling(meter, profile, params)

        self._notices = Notices(params.raises)
        self._review = Review(profile, meter, self._notices, look)
        self.tally = Tally(profile)

        self._options = CompiledOptions(profile, compiler)
        self._planner = StepPlanner(profile, allocate, compiler.captures, self._notices, params)
        self._unforeseen = UnforeseenCalls(profile, meter, allocate, self._options, params)
        self._chooser = PlanChooser(profile, self._planner, self._options, self._unforeseen, params)
        self._forward_room = ForwardRoom(meter, profile, params)
        self._learner = Learner(
            profile, self._planner, self._review, self._fragmentation, self.tally, store, params
        )
        self.shortage = Shortage(
            profile,
            self._planner.capture,
            self._fragmentation,
            self._options,
            self._note_surprise,
            params,
        )

        self._step = RunningStep()
        self._microbatch: RunningMicrobatch | None = None
        self._optimizer_state_bytes = 0
        self._benchmarked: set[tuple[str, Size]] = set()
        self.phase = Phase.REMEMBERED if profile.microbatches else Phase.UNKNOWN
        self.report: StepReport | None = None
        """Of the latest step that was measured."""

    # What the job may ask.

    @property
    def target_bytes(self) -> int:
        return self._profile.target_bytes

    @property
    def limit_bytes(self) -> int:
        return self._profile.limit_bytes

    @property
    def max_bytes_without_offload(self) -> int:
        return self._profile.max_bytes_without_offload

    @property
    def coming_bytes(self) -> int:
        """The optimizer's state, while it has not been allocated."""
        return self._optimizer_state_bytes if self.phase.is_first_step else 0

    @property
    def has_settled(self) -> bool:
        """Whether the latest step changed no plan, and the next ones are unlikely to."""
        if self.report is None or not self.report.settled:
            return False
        if self._fragmentation.has_emptied_cache and self._profile.graphs:
            return False
        return not self._profile.has_dims or self._options.quiet_steps >= self._params.quiet_steps

    @property
    def has_pool(self) -> bool:
        """Whether CUDA graphs keep memory, even between steps."""
        return self._planner.capture.is_on

    @property
    def has_waiting_calls(self) -> bool:
        return self._microbatch is not None and self._microbatch.tracker.has_waiting_calls

    @property
    def expects_crowding(self) -> bool:
        """Whether the plans of the running microbatch take much of the limit."""
        size_range = self._microbatch.size_range if self._microbatch else None
        if size_range is None or size_range.assignment is None:
            return False
        return is_crowded(size_range.assignment.peak_bytes, self._profile, self._params)

    @property
    def start_bytes(self) -> int:
        """What was in use when the running microbatch began."""
        return self._microbatch.start.start if self._microbatch else self._step.start_bytes

    @property
    def is_idle(self) -> bool:
        """Whether nothing waits for its backward pass."""
        if self._microbatch is not None and self._microbatch.is_in_pass:
            return False
        return not self.has_waiting_calls

    @property
    def latest_failure(self) -> tuple[Parts, Findings] | None:
        """What `memory_ran_out` has found."""
        return self._review.latest_failure

    def room_without_backward(self, live_bytes: Callable[[], int]) -> int:
        """The bytes that a call with no backward pass may take, if `live_bytes()` are in use."""
        return self._forward_room.room(
            live_bytes, self._holding(), len(self._calls), self._step.number
        )

    # A new graph.

    def recall(self) -> None:
        """Before the job's first graph is compiled: take over what an earlier run has learned."""
        if self.phase is not Phase.UNKNOWN or self._profile.graphs:
            return
        if remembered.load_into(self._profile, self._store, self._params):
            self._planner.ranges.recall()
            self.phase = Phase.REMEMBERED

    def first_request(self, graph: GraphT, held: Inventory) -> CompileRequest:
        """What to compile a new graph for, given what the job holds now."""
        if self.phase.is_first_step:
            self._optimizer_state_bytes = held.state_bytes
        else:
            # With gradient accumulation, a later microbatch begins with more than this one.
            start_bytes = self._profile.resident_bytes + self._planner.max_carried_bytes
            held = replace(held, live_bytes=max(held.live_bytes, start_bytes))
        waiting = [call.graph for call in self._calls if call.is_waiting]
        return self._unforeseen.first_request(graph, held, waiting)

    def add_compiled(self, graph: GraphT, compiled: GraphProfile) -> PlanOption:
        """Take in a compilation that the job has made itself. Returns its option."""
        return self._options.add(graph, compiled)

    def add_graph(self, graph: GraphT, request: CompileRequest) -> PlanOption | None:
        """Compile the graph. None if it has no plan, or was compiled for this request before."""
        return self._options.compile(graph, request)

    # Calls of compiled graphs.

    def set_input(self, graph: GraphT, sizes: tuple[int, ...], input_bytes: int) -> None:
        """Note the bytes of the activations that a call of a compiled graph is given."""
        known = self._profile.graphs[graph.key]
        known.input_bytes = input_bytes * known.extent // graph.size(sizes).extent

    def call_begins(
        self, graph: GraphT, sizes: tuple[int, ...], has_stepped: Callable[[], bool] | None
    ) -> tuple[Tracker, RunningCall]:
        """Returns the tracker that is to be told of the call's passes, and the call with its plan.

        Args:
            graph: The graph that is called.
            sizes: The values of its symbolic sizes.
            has_stepped: Tells whether the parameters have changed, which ends a step. None during
                a backward pass, whose microbatch goes on.
        """
        size = graph.size(sizes)
        if has_stepped:
            self._end_microbatch_if_idle(has_stepped)
        microbatch = self._microbatch or self._begin_microbatch()
        if microbatch.size_range is None:
            self._first_call_begins(microbatch, graph, size)

        tracker = microbatch.tracker
        live_bytes = tracker.before_forward()
        option = self._chooser.option_for_call(microbatch, graph, sizes, live_bytes, self.phase)
        if self._meter.tries_algorithms and (graph.key, size) not in self._benchmarked:
            self._benchmarked.add((graph.key, size))
            microbatch.may_have_benchmarked = True
        return tracker, tracker.forward_begins(graph.key, size, option, live_bytes)

    def _first_call_begins(self, microbatch: RunningMicrobatch, graph: GraphT, size: Size) -> None:
        assignment = self._chooser.assign(microbatch, graph, size, self.phase)
        if not self.phase.is_active:
            return
        self._fragmentation.prepare(size, assignment)

        assert microbatch.size_range is not None
        is_verified = self.phase is Phase.SETTLED and microbatch.size_range.is_verified
        stock_peak_bytes = None
        if is_verified and assignment is not None and assignment.cost == 0:
            stock_peak_bytes = assignment.peak_bytes
        if self._sampling.can_skip_profiling(stock_peak_bytes, microbatch.start.peak):
            microbatch.tracker.stop_profiling()

    # Passes of uncompiled code.

    def pass_begins(self, has_stepped: Callable[[], bool]) -> int | None:
        """Returns the bytes in use, or None if the pass joins a microbatch that has begun.

        `has_stepped` is as in `call_begins`.
        """
        self._end_microbatch_if_idle(has_stepped)
        if self._microbatch is not None:
            self._microbatch.is_in_pass = True
            return None
        microbatch = self._begin_microbatch()
        microbatch.is_in_pass = True
        if not self._profile.graphs:
            self._fragmentation.prepare_uncompiled()
        return microbatch.start.start

    def skip_profiling_if_ample(self, peak_bytes: int) -> None:
        """The pass is expected to peak at `peak_bytes`, and to recompute nothing."""
        microbatch = self._microbatch
        if microbatch is None or self._profile.graphs or self.phase is not Phase.SETTLED:
            return
        if self._sampling.can_skip_profiling(peak_bytes, microbatch.start.peak):
            microbatch.tracker.stop_profiling()

    def pass_ends(self, summary: PassSummary) -> None:
        if summary.was_surprised:
            self._note_surprise()
        microbatch = self._microbatch
        if microbatch is None:
            return
        microbatch.is_in_pass = False
        microbatch.uncompiled = summary
        if not self._calls:
            microbatch.tracker.pass_ends()

    def update_summary(self, summary: PassSummary) -> None:
        """A pass that has ended has replayed more, for a further `backward()`."""
        if self._microbatch is not None and self._microbatch.uncompiled is not None:
            self._microbatch.uncompiled = summary

    # Warnings and errors.

    def note_batch(self, shape: tuple[int, ...]) -> None:
        """Note the shape of an input of the model. Messages name the microbatch's first."""
        self._notices.batch = self._notices.batch or shape

    def check_early(self, option: PlanOption | None, held: Inventory) -> None:
        """Before the job's first call or pass: tell the user if the step cannot fit.

        Args:
            option: The call's plan, or None for uncompiled code.
            held: What the job holds now.
        """
        self._review.check_before_first_step(option, held)

    def check_result(self, live_bytes: int, result_bytes: int) -> None:
        """Before an uncompiled operator for which no room could be made: warn if it is a cause."""
        limit = self.limit_bytes
        is_heavy = result_bytes > self._params.heavy_result_share * limit
        crosses_limit = live_bytes <= limit < live_bytes + result_bytes
        if is_heavy and crosses_limit and self.phase.is_first_step:
            self._review.heavy_result(result_bytes, live_bytes, self._step.start_bytes)

    def check_other_device(self, name: str, peak_bytes: int, limit_bytes: int) -> None:
        """Warn if a device other than the job's main one has exceeded its limit."""
        if peak_bytes > limit_bytes:
            self._notices.exceeded_on(name, self._step.number, peak_bytes, limit_bytes)

    def memory_ran_out(self, live_bytes: int, findings: Findings = NOTHING) -> str:
        """The job is about to get PyTorch's out-of-memory error. Returns a note for it."""
        holding = self._holding()
        if holding:
            findings = findings._replace(stage=StepStage.PASS)
        if findings.stage is not StepStage.BETWEEN_STEPS:
            findings = findings._replace(batch=self._notices.batch)
            self.tally.note_peak(live_bytes, findings.batch)
        step = self._step
        return self._review.failure(step.number, live_bytes, step.start_bytes, holding, findings)

    def _note_surprise(self) -> None:
        """Activations had to be given back. In the first step, that is to be expected."""
        if not self.phase.is_first_step:
            self.tally.note_surprise()
            self._notices.surprised(self._step.number)

    # The beginning and the end of a microbatch.

    def _begin_microbatch(self) -> RunningMicrobatch:
        self._notices.batch = ()
        if self.phase.is_active:
            start = self._start_meter()
            carried_bytes = max(start.start - self._step.start_bytes, 0)
            self._planner.microbatch_begins(carried_bytes)
            tracker = Tracker(self._profile, self._meter)
            self._microbatch = RunningMicrobatch(tracker, start, carried_bytes)
        else:
            tracker = Tracker(self._profile, meter=None)
            self._microbatch = RunningMicrobatch(tracker, Reading(0, 0), carried_bytes=0)
        self._step.microbatches_begun += 1
        self.shortage.tracker = tracker
        return self._microbatch

    def _start_meter(self) -> Reading:
        """Also checks the peak of the code that has run since the previous microbatch."""
        step = self._step
        is_new_step = step.microbatches_begun == 0
        self._device_limit.update(is_new_step)
        gap = self._meter.start(self.limit_bytes)
        self.tally.note_gap(gap.peak)
        step_of_gap = step.number - 1 if is_new_step else step.number
        self._review.check_gap(step_of_gap, gap.peak)
        if is_new_step:
            step.start_bytes = gap.start
            self._planner.step_begins(gap.start, step.number, self._optimizer_state_bytes)
        return gap

    def _end_microbatch_if_idle(self, has_stepped: Callable[[], bool]) -> None:
        if self.is_idle or len(self._calls) >= self._params.max_calls:
            self.end_microbatch()
            if (
                has_stepped()
                or self._step.microbatches_begun >= self._params.max_microbatches_per_step
            ):
                self.step_ends()

    def end_microbatch(self) -> None:
        """Stop measuring the running microbatch, if there is one, and learn from it."""
        microbatch = self._microbatch
        if microbatch is None:
            return
        self._microbatch = None
        self.shortage.tracker = None

        tracker = microbatch.tracker
        if tracker.has_given_back and not self._profile.needs_offload:
            self._note_surprise()
        readings = tracker.stop()
        offloaded_bytes = self._host_use.take_peak()
        batch = self._notices.batch
        self.tally.note_microbatch(tracker.calls, microbatch.uncompiled, readings, batch)

        if not readings:
            self._warn_if_never_measured()
        elif microbatch.is_captured:
            self._check_pool()
        elif report := self._learner.learn(microbatch, readings, self._step.number, self.phase):
            self._step.reports.append(replace(report, offloaded_bytes=offloaded_bytes))

    def _warn_if_never_measured(self) -> None:
        """A CPU's meter uses PyTorch's profiler, which the script may have taken for itself."""
        is_overdue = self.report is None and self._step.number > self._params.steps_to_measure
        if is_overdue and self.phase.is_active and self._meter.allocator is None:
            self._notices.unmeasured()

    def _check_pool(self) -> None:
        """Check the reserved memory, since a replay of a CUDA graph moves no other counter."""
        allocator = self._meter.allocator
        if allocator is None or self.report is None:
            return
        reserved_bytes = allocator.usage().reserved_bytes
        self.report = replace(self.report, reserved_bytes=reserved_bytes)
        if reserved_bytes > self.limit_bytes:
            self._planner.note_pool_over_limit(reserved_bytes)

    # The end of a step, and of the job.

    def optimizer_stepped(self) -> None:
        """End the step, unless calls wait and none has run its backward pass.

        The graph of such a batch may live on into the next batch, so both count as one microbatch.
        """
        if self.is_idle or any(call.has_run_backward for call in self._calls):
            self.step_ends()

    def step_ends(self) -> None:
        self.end_microbatch()
        step = self._step
        self.tally.step_ends(has_microbatches=step.microbatches_begun > 0)
        if step.microbatches_begun == 0:
            return
        report = report_of(step)
        self._planner.ranges.finished_steps = step.number
        step.begin_next()
        self._options.step_ends()
        self._host_use.step_ends()

        if report is None:
            if self.phase.is_first_step:
                self.phase = Phase.MEASURING
            return
        if self.phase.is_active:
            self.phase = Phase.SETTLED if report.settled else Phase.MEASURING
        self.report = report
        self._device_limit.claim(self._learner.enough_bytes(report) if report.settled else None)
        self._learner.save(report.settled)

    def stop_measuring(self) -> None:
        """Leave the rest of this microbatch unmeasured."""
        if self._microbatch is None:
            return
        for reading in self._microbatch.tracker.stop():
            self.tally.note_peak(reading.peak, self._notices.batch)

    def stop(self, phase: Phase) -> None:
        """Stop planning for good. `phase` is `CLOSED` or `FAILED`."""
        if self.phase is not Phase.FAILED:
            self.phase = phase
        self._planner.capture.hand_back()

    @property
    def _calls(self) -> list[RunningCall]:
        return self._microbatch.tracker.calls if self._microbatch else []

    def _holding(self) -> dict[RunningCall, int]:
        return self._microbatch.tracker.holding() if self._microbatch else {}
