"""Gives each call of a compiled graph its plan, and learns from every microbatch.

Until a microbatch like it has been seen, a call gets the plan with which the step holds least. Once
the first step is over, the room is shared among the calls.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic

from haversack.step import first_step
from haversack.step.assignment import Allocate
from haversack.step.interfaces import Compiler, GraphT, Host, Inventory, Meter, Store
from haversack.step.notices import Notices, about_failure
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.planner import StepPlanner, request_for
from haversack.step.profile import CompileRequest, GraphProfile, HostRoom, PlanOption, Profile, Size
from haversack.step.ranges import SizeRange
from haversack.step.report import Parts, StepReport
from haversack.step.review import Review, cause_of
from haversack.step.room import Room, limit_on
from haversack.step.running import RunningCall
from haversack.step.tracker import Observation, Tracker


@dataclass
class _Microbatch:
    """The state of the microbatch that is running."""

    tracker: Tracker
    sizes: SizeRange
    carried_bytes: int
    is_steady: bool
    """Whether the microbatch has the sizes and plans of the one before."""
    is_captured: bool
    is_typical: bool = True
    """False if cuDNN may have benchmarked or the calls will not recur: then nothing is learned."""
    has_lowered: bool = False

    @property
    def strays(self) -> bool:
        """Whether the microbatch has left its assignment. Further calls get their leanest plans."""
        return self.tracker.is_unforeseen


@dataclass
class _Step:
    """The state of the training step that is running."""

    number: int = 1
    microbatches: int = 0
    baseline: int = 0
    """The bytes in use when the step began."""
    reports: list[StepReport] = field(default_factory=list)


class Controller(Generic[GraphT]):
    """Holds a job to its memory limit: takes the job's events, and gives each call a plan."""

    def __init__(
        self,
        meter: Meter,
        compiler: Compiler[GraphT],
        allocate: Allocate,
        store: Store,
        params: Params,
        host: Host | None = None,
    ) -> None:
        self._meter, self._compiler, self._store, self._params = meter, compiler, store, params
        self._profile = profile = _first_profile(meter, store, params)
        profile.host = host.room if host else HostRoom()
        self._notices = Notices(params.raises)
        self._room = Room(meter, profile, params, host)
        self._planner = StepPlanner(profile, allocate, compiler.captures, self._notices, params)
        self._review = Review(profile, meter, self._notices)
        self._step = _Step()
        self._microbatch: _Microbatch | None = None
        self._latest_plans: object = None
        self._sizes_seen: set[tuple[str, Size]] = set()
        self._live_seen: dict[object, int] = {}
        self.phase = Phase.REMEMBERED if profile.microbatches else Phase.UNKNOWN
        self.report: StepReport | None = None

    @property
    def target_bytes(self) -> int:
        return self._profile.target_bytes

    @property
    def limit_bytes(self) -> int:
        return self._profile.limit_bytes

    @property
    def is_idle(self) -> bool:
        """Whether no call waits for its backward pass."""
        return not any(call.is_waiting for call in reversed(self._calls))

    def first_request(self, graph: GraphT, held: Inventory) -> CompileRequest:
        is_doubted = self._room.is_doubted
        return first_step.first_request(graph, held, self._profile, is_doubted, self._params)

    def room_without_backward(self, live_bytes: Callable[[], int]) -> int:
        """The bytes that a call with no backward pass may take.

        While other calls wait, it gets only a share: their plans would make way for all it takes.
        On a CPU, `live_bytes` is slow and may miss saved tensors, so it is cached and corrected.
        """
        holding = self._microbatch.tracker.holding() if self._microbatch else {}
        if self._meter.allocator is not None:
            live = live_bytes()
        else:
            state = min(self._step.number, self._params.steps_to_measure), self._profile.base_bytes
            if (key := (*state, len(self._calls), bool(holding))) not in self._live_seen:
                self._live_seen[key] = live_bytes()
            live = self._live_seen[key] + sum(holding.values())
        room = self.target_bytes - live
        return max(int(room * self._params.ample_share) if holding else room, 1)

    def add_compiled(self, graph: GraphT, compiled: GraphProfile) -> PlanOption:
        return self._profile.add(graph.key, compiled)

    def add_graph(self, graph: GraphT, request: CompileRequest) -> PlanOption | None:
        """Compile the graph. None if it has no plan, or was compiled for this request before."""
        compiled = self._compiler.compile(graph, request)
        return self.add_compiled(graph, compiled) if compiled else None

    def set_figures(self, graph: GraphT, figures: GraphProfile, call: RunningCall | None) -> None:
        """Set the figures of an uncompiled block, and update the `call` that measured them."""
        self._profile.graphs[graph.key] = figures
        self._profile.compilations += 1
        if call is not None:
            call.option = self._profile.current(graph.key, call.option)
            call.held = figures.held(call.option, call.size)

    def set_input(self, graph: GraphT, sizes: tuple[int, ...], input_bytes: int) -> None:
        """Note the bytes of the activations that a call of a compiled graph is given."""
        known = self._profile.graphs[graph.key]
        known.input_bytes = input_bytes * known.extent // graph.size(sizes).extent

    def disregard_microbatch(self) -> None:
        """Learn nothing from this microbatch, since later ones will make other calls."""
        if self._microbatch is not None:
            self._microbatch.is_typical = False

    def check_early(self, option: PlanOption, held: Inventory) -> None:
        """Tell the user, before the job's first graph runs, if the step cannot fit."""
        if shortfall := first_step.early_shortfall(self._profile, option, held):
            self._notices.will_not_fit(*shortfall)

    def check_loss(self, logits: int) -> None:
        """Before an uncompiled loss over this many logits: make room, or warn if it cannot fit."""
        needed, limit = logits * self._params.bytes_a_logit, self.limit_bytes
        if needed > self._params.heavy_loss_share * limit:
            live = self._meter.inventory().live_bytes
            if self._microbatch and self._microbatch.strays:
                live -= self._microbatch.tracker.spill(live + needed - self.target_bytes)
            if live + needed > limit:
                self._notices.heavy_loss(needed, live, limit)

    def call_begins(
        self, graph: GraphT, sizes: tuple[int, ...], has_stepped: Callable[[], bool] | None
    ) -> tuple[Tracker, RunningCall]:
        """The call's plan, and the tracker that is to be told of its passes.

        `has_stepped` is None during a backward pass, whose microbatch goes on.
        """
        size, params = graph.size(sizes), self._params
        if has_stepped and (self.is_idle or len(self._calls) >= params.most_calls):
            self.end_microbatch()
            if has_stepped() or self._step.microbatches >= params.most_microbatches_a_step:
                self.step_ends()
        microbatch = self._microbatch = self._microbatch or self._begin_microbatch(graph, size)
        tracker, live = microbatch.tracker, microbatch.tracker.before_forward()
        option = self._plan(microbatch, graph, sizes, live)
        if self._meter.tries_algorithms and (graph.key, size) not in self._sizes_seen:
            self._sizes_seen.add((graph.key, size))
            microbatch.is_typical = False
        return tracker, tracker.forward_begins(graph.key, size, option, live)

    def call_failed(self, graph: GraphT, sizes: tuple[int, ...]) -> RunningCall | None:
        """The latest call ran out of memory. Returns its next try, if that would need less."""
        if (microbatch := self._microbatch) is None:
            return None
        tracker, failed = microbatch.tracker, self._calls[-1]
        known = self._profile.graphs[graph.key]
        tracker.abandon()
        tracker.is_unforeseen = True
        self._planner.capture.refuse("memory ran out")
        has_freed = self._planner.capture.release() or tracker.spill(self.limit_bytes) > 0
        request = first_step.cautious_request(known, failed.size, 0, self._params)
        if (option := self._option(graph, request, sizes)) == failed.option and not has_freed:
            return None
        self._lower_after_failure(microbatch)
        self._room.prepare(self.limit_bytes, is_steady=False)
        self._notices.retried(self._step.number)
        tracker.calls.pop()
        return tracker.forward_begins(graph.key, failed.size, option)

    def memory_ran_out(self, live_bytes: int) -> str:
        """The job is about to get PyTorch's error. Returns a note for it."""
        microbatch, profile = self._microbatch, self._profile
        holding = microbatch.tracker.holding() if microbatch else {}
        is_lowest = all(
            first_step.is_lowest(profile.graphs[c.graph], c.option, c.size) for c in holding
        )
        could_help = self._planner.capture.is_on or not is_lowest
        is_lower = bool(microbatch and could_help and self._lower_after_failure(microbatch))
        self.stop_measuring()
        model = min(self._meter.inventory().model_bytes, live_bytes)
        kept = max(min(self._step.baseline, live_bytes) - model, 0)
        graphs = min(sum(holding.values()), live_bytes - model - kept)
        parts = Parts(model, kept, live_bytes - model - kept - graphs, graphs)
        new_target = self.target_bytes if is_lower else None
        return about_failure(self._step.number, profile.limit_bytes, parts, new_target)

    def optimizer_stepped(self) -> None:
        """End the step, unless calls wait and none has run its backward pass.

        The graph of such a batch may live on into the next batch, so both count as one microbatch.
        """
        if self.is_idle or any(call.backward or call.retained for call in self._calls):
            self.step_ends()

    def step_ends(self) -> None:
        self.end_microbatch()
        if not (step := self._step).microbatches:
            return
        self._step = _Step(step.number + 1, baseline=step.baseline)
        self._planner.ranges.step = step.number
        self._room.step_ends()
        is_settled = bool(step.reports) and all(report.settled for report in step.reports)
        if self.phase.is_first_step or (step.reports and self.phase.is_active):
            self.phase = Phase.SETTLED if is_settled else Phase.MEASURING
        if step.reports:
            highest = max(step.reports, key=lambda report: report.measured_bytes)
            offloaded = max(report.offloaded_bytes for report in step.reports)
            self.report = replace(highest, settled=is_settled, offloaded_bytes=offloaded)
            self._room.claim(self._planner.enough_bytes if is_settled else None)
            if self._planner.has_news(is_settled):
                self._store.save(self._planner.learned(), is_final=is_settled)

    def stop_measuring(self) -> None:
        """Leave the rest of this microbatch unmeasured."""
        if self._microbatch is not None:
            self._microbatch.tracker.abandon()

    def stop(self, phase: Phase) -> None:
        if self.phase is not Phase.FAILED:
            self.phase = phase
        self._planner.capture.hand_back()

    @property
    def _calls(self) -> list[RunningCall]:
        return self._microbatch.tracker.calls if self._microbatch else []

    def _option(self, graph: GraphT, request: CompileRequest, sizes: tuple[int, ...]) -> PlanOption:
        """The option to run for this request, for which the graph is compiled if need be."""
        self.add_graph(graph, request)
        usable = self._compiler.usable(graph, request, sizes)
        return self._profile.graphs[graph.key].option_for(usable)

    def _plan(
        self, microbatch: _Microbatch, graph: GraphT, sizes: tuple[int, ...], live: int | None
    ) -> PlanOption:
        """The option that was assigned to the next call, or a cautious one if it is unforeseen."""
        size, index, planner = graph.size(sizes), len(self._calls), self._planner
        known, wanted = self._profile.graphs[graph.key], None
        if not microbatch.strays:
            wanted = planner.option(microbatch.sizes, index, graph.key, size, live)
        if wanted and (wanted.request or self.phase.is_active):
            calls = microbatch.sizes.calls_of(graph.key)
            request = wanted.request or request_for(wanted, size, sizes, calls)
            planner.ranges.adopt(
                microbatch.sizes, index, option := self._option(graph, request, sizes)
            )
            return known.offloading(option, self._profile.host) if wanted.offloads_saved else option
        microbatch.tracker.is_unforeseen = True
        planner.note_stray(microbatch.sizes)
        room = live and self.target_bytes - live
        request = first_step.cautious_request(known, size, room, self._params)
        option = self._option(graph, request, sizes)
        if room and self._profile.host.limit_bytes and self.phase.is_active:
            request = first_step.offloading_request(known, option, size, sizes, room) or request
        return self._option(graph, request, sizes)

    def _begin_microbatch(self, graph: GraphT, size: Size) -> _Microbatch:
        step, planner = self._step, self._planner
        meter = self._meter if self.phase.is_active else None
        carried = latest_peak = 0
        if meter is not None:
            self._room.follow_device(is_new_step=not step.microbatches)
            gap = meter.start(self.limit_bytes)
            self._review.between_microbatches(step.number - (not step.microbatches), gap.peak)
            latest_peak = gap.peak
            if not step.microbatches:
                step.baseline = gap.start
                planner.step_begins(gap.start, step.number)
            planner.microbatch_begins(carried := max(gap.start - step.baseline, 0))
        step.microbatches += 1
        sizes, assignment = planner.ranges.find(graph, size), None
        if not self.phase.is_first_step:
            assignment = planner.plan(sizes, self.phase.may_compile)
        planner.switch_capture(sizes if assignment else None)
        plans = size, assignment and assignment.options, planner.capture.is_on
        is_steady, self._latest_plans = plans == self._latest_plans and bool(assignment), plans
        if meter is not None:
            self._room.prepare(assignment.peak_bytes if assignment else None, is_steady)
            is_known = self.phase is Phase.SETTLED and sizes.is_verified
            ample = assignment if is_known and assignment and not assignment.cost else None
            if self._room.may_rest(ample.peak_bytes if ample else None, latest_peak):
                meter.stop()
                meter = None
        tracker = Tracker(self._profile, meter, self._params)
        tracker.is_unforeseen = not assignment
        return _Microbatch(tracker, sizes, carried, is_steady, planner.capture.is_on)

    def end_microbatch(self) -> None:
        microbatch, self._microbatch = self._microbatch, None
        if microbatch is None:
            return
        observed = microbatch.tracker.finish(microbatch.carried_bytes)
        offloaded = self._room.take_offloaded()
        if observed is None:
            is_overdue = self._step.number > self._params.steps_to_measure and self.report is None
            if is_overdue and self.phase.is_active and self._meter.allocator is None:
                self._notices.unmeasured()
        elif microbatch.is_captured:
            self._check_pool()
        elif microbatch.is_typical:
            self._learn(microbatch, observed, offloaded)

    def _check_pool(self) -> None:
        """Check the reserved memory, since a replay of a CUDA graph moves no other counter."""
        if (allocator := self._meter.allocator) and self.report:
            self.report = replace(self.report, reserved_bytes=allocator.usage().reserved_bytes)
            if allocator.usage().reserved_bytes > self._profile.limit_bytes:
                self._planner.capture.refuse("their private pool takes more than the limit leaves")

    def _learn(self, microbatch: _Microbatch, observed: Observation, offloaded: int) -> None:
        step, sizes, phase = self._step, microbatch.sizes, self.phase
        assignment = None if phase.is_first_step else sizes.assignment
        planned = assignment.peak_bytes if assignment and not microbatch.strays else None
        cause = cause_of(observed, assignment, microbatch.strays)
        reserved = self._room.check_allocator(observed.peak_bytes, microbatch.is_steady)
        stays = observed.has_backward and self._planner.learn(sizes, observed, phase)
        self._review.microbatch(step.number, observed, cause, stays and not phase.is_first_step)
        if observed.has_backward:
            step.reports.append(self._review.report(observed, planned, stays, reserved, offloaded))

    def _lower_after_failure(self, microbatch: _Microbatch) -> bool:
        """Lower the target, once a microbatch and for later runs too. Returns whether it fell."""
        if not microbatch.has_lowered and self._room.lower_after_failure():
            microbatch.has_lowered = True
            self._store.save(Profile(self._profile.limit_bytes, self._profile.overhead), True)
        return microbatch.has_lowered


def _first_profile(meter: Meter, store: Store, params: Params) -> Profile:
    limit, is_capped = params.memory.size, meter.allocator is not None
    if is_capped or not limit:
        limit = limit_on(meter.capacity(), params, is_capped)
    stored = store.load()
    if stored and abs(stored.limit_bytes - limit) <= params.same_limit * limit:
        return replace(stored, limit_bytes=limit)
    return Profile(limit, meter.overhead)
