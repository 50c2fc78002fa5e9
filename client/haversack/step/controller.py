"""Gives each call of a compiled graph its plan, and learns from the steps that it measures.

Until a microbatch like it has been seen, a call gets the plan with which the step holds least. Once
the first step is over, the room is shared among the calls. A microbatch is measured until its plans
stay.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic

from haversack.step import first_step
from haversack.step.assignment import Allocate, Assignment
from haversack.step.interfaces import Compiler, GraphT, Inventory, Meter, Store
from haversack.step.notices import Notices
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.profile import CallMemory, CompileRequest, PlanOption, Profile
from haversack.step.ranges import SizeRange, SizeRanges
from haversack.step.report import StepReport, shortfall
from haversack.step.tracker import Observation, RunningCall, Tracker


@dataclass
class _Microbatch:
    tracker: Tracker
    sizes: SizeRange
    strays: bool = False
    """Whether it has made a call that its assignment does not have."""


@dataclass
class _Step:
    microbatches: int = 0
    baseline: int = 0
    planned_bytes: int = 0
    observations: list[Observation] = field(default_factory=list)
    plans_stay: bool = True


class Controller(Generic[GraphT]):
    def __init__(
        self,
        meter: Meter,
        compiler: Compiler[GraphT],
        allocate: Allocate,
        store: Store,
        params: Params,
    ) -> None:
        self._meter, self._compiler, self._store, self._params = meter, compiler, store, params
        self._profile = self._first_profile()
        self._ranges = SizeRanges(self._profile, allocate, params)
        self._notices = Notices(params.raises)
        self._step = _Step()
        self._microbatch: _Microbatch | None = None
        self._latest: _Microbatch | None = None
        self._record = (meter.glance() or (0, 0))[1]
        self.phase = Phase.REMEMBERED if self._profile.microbatches else Phase.UNKNOWN
        self.report: StepReport | None = None

    def knows(self, graph: GraphT) -> bool:
        return graph.key in self._profile.graphs

    def first_request(self, graph: GraphT, held: Inventory) -> CompileRequest:
        """What it ended with in an earlier run, or else the request for a step that is unknown."""
        if known := self._profile.graphs.get(graph.key):
            return [option.request for option in known.options if option.request][-1]
        return first_step.first_request(graph, held, self._ranges.target, self._params)

    def add_graph(self, graph: GraphT, request: CompileRequest) -> PlanOption | None:
        """Compiles it for the first time. None for a graph that has no plan."""
        compiled = self._compiler.compile(graph, request)
        return self._profile.add(graph.key, compiled) if compiled else None

    def check_early(self, option: PlanOption, held: Inventory) -> None:
        """Before the job's first graph runs."""
        if self.phase is Phase.UNKNOWN and (
            text := first_step.early_shortfall(self._profile, option, held)
        ):
            self._notices.cannot_fit(text)

    def plan_apart(self, graph: GraphT, sizes: tuple[int, ...]) -> PlanOption:
        """For a call that is not followed. It is always the one for a step that is unknown."""
        requests = (option.request for option in self._profile.graphs[graph.key].options)
        return self._option(graph, max(filter(None, requests), key=lambda r: r.repeats), sizes)

    def call_begins(
        self, graph: GraphT, sizes: tuple[int, ...], has_stepped: Callable[[], bool]
    ) -> tuple[Tracker, RunningCall]:
        """The call's plan, and the tracker that is to be told of its passes."""
        extent = graph.extent(sizes)
        if self._microbatch is None or self._microbatch.tracker.is_over:
            self._end_microbatch()
            if has_stepped() or self._step.microbatches >= self._params.most_microbatches_a_step:
                self.step_ends()
            self._microbatch = self._latest = self._begin_microbatch(graph.key, extent)
        microbatch = self._microbatch
        option = self._option(graph, self._request(microbatch, graph.key, sizes, extent), sizes)
        self._adopt(microbatch, option)
        return microbatch.tracker, microbatch.tracker.forward_begins(graph.key, extent, option)

    def step_ends(self) -> None:
        self._end_microbatch()
        step, self._step = self._step, _Step()
        if step.microbatches and self.phase.is_first_step:
            self.phase = Phase.MEASURING
        if step.observations:
            self._conclude(step)

    def stop_measuring(self) -> None:
        """For the rest of this microbatch."""
        if self._microbatch is not None:
            self._microbatch.tracker.abandon()

    def _first_profile(self) -> Profile:
        memory = self._params.memory
        if not (limit := memory.size):
            total, free = self._meter.capacity()
            limit = max(int(total * memory.share) if memory.share else free, 1)
        stored = self._store.load()
        if stored and abs(stored.limit_bytes - limit) <= self._params.same_limit * limit:
            return replace(stored, limit_bytes=limit)
        return Profile(limit, self._meter.overhead)

    def _option(self, graph: GraphT, request: CompileRequest, sizes: tuple[int, ...]) -> PlanOption:
        """Compiles it if need be."""
        self.add_graph(graph, request)
        usable = self._compiler.usable(graph, request, sizes)
        return next(o for o in self._profile.graphs[graph.key].options if o.request == usable)

    def _request(
        self, microbatch: _Microbatch, graph: str, sizes: tuple[int, ...], extent: int
    ) -> CompileRequest:
        assignment, index = microbatch.sizes.assignment, len(microbatch.tracker.calls)
        expected = assignment.seen.calls[index : index + 1] if assignment else ()
        microbatch.strays |= not any(
            call.graph == graph and extent <= call.extent * (1 + self._params.same_extent)
            for call in expected
        )
        option = None if not assignment or microbatch.strays else assignment.options[index]
        if option is None or (option.request is None and not self.phase.is_active):
            return first_step.leanest(self._profile.graphs[graph], extent, self._params)
        held = option.held
        room = (
            size * extent // option.extent for size in (held.forward, held.saved, held.backward)
        )
        return option.request or CompileRequest(CallMemory(*room), sizes)

    def _adopt(self, microbatch: _Microbatch, option: PlanOption) -> None:
        """What has just been compiled takes the place of the room that was set aside for it."""
        sizes, index = microbatch.sizes, len(microbatch.tracker.calls)
        if microbatch.strays or not (assignment := sizes.assignment):
            return
        if (wanted := assignment.options[index]).request is None:
            options = [option if each is wanted else each for each in assignment.options]
            sizes.compilations[assignment.seen.calls[index].graph] += 1
            sizes.assignment = replace(assignment, options=options)

    def _begin_microbatch(self, graph: str, extent: int) -> _Microbatch:
        step, latest, profile = self._step, self._latest, self._profile
        sizes = self._ranges.find(graph, extent)
        if latest and latest.strays:
            latest.sizes.is_verified = False
        sizes.is_verified = sizes.is_verified and self._is_as_expected(sizes)
        measures = (bool(step.observations) or not sizes.is_verified) and self.phase.is_active
        follows_gap = latest is not None and latest.tracker.baseline is None
        tracker = Tracker(self._meter if measures else None, follows_gap)
        if tracker.baseline is not None:
            self._note_baseline(tracker.baseline)
        elif measures:
            text = "another profiler is running, so the step cannot be measured yet"
            self._notices.once("profiler", text)
        step.microbatches += 1
        growth = profile.base_bytes - sizes.base_bytes
        has_grown = growth > self._params.growth_to_plan * profile.limit_bytes
        if self.phase is not Phase.UNKNOWN and (sizes.assignment is None or has_grown):
            self._ranges.update(sizes, self.phase.may_compile)
        return _Microbatch(tracker, sizes)

    def _note_baseline(self, baseline: int) -> None:
        profile, step = self._profile, self._step
        if step.microbatches:
            profile.carried_bytes = max(profile.carried_bytes, baseline - step.baseline)
        else:
            # The first step has no optimizer state, but an earlier run's figure does.
            profile.resident_bytes = max(
                baseline, profile.resident_bytes * self.phase.is_first_step
            )
            step.baseline = baseline

    def _is_as_expected(self, sizes: SizeRange) -> bool:
        """The watch on a settled job. Only an accelerator has counts that cost nothing to read."""
        if (counts := self._meter.glance()) is None:
            return True
        (live, record), before, limit = counts, self._record, self._profile.limit_bytes
        self._record = record
        if has_exceeded := record > max(before, limit):
            # The next step would only equal this record, and so could not be measured.
            self._notices.exceeded(record, limit)
            self._ranges.tighten(record - self._ranges.target)
        growth = live - sizes.base_bytes
        return not has_exceeded and growth <= self._params.growth_to_measure * limit

    def _end_microbatch(self) -> None:
        microbatch, self._microbatch = self._microbatch, None
        observation = microbatch and microbatch.tracker.finish(self._profile, self._params)
        if not (microbatch and observation):
            return
        step, sizes = self._step, microbatch.sizes
        if sizes.assignment and not microbatch.strays:
            step.planned_bytes = max(step.planned_bytes, sizes.assignment.peak_bytes)
        self._ranges.remember(observation.seen)
        step.observations.append(observation)
        step.plans_stay &= self.phase is not Phase.UNKNOWN and self._plan_again(sizes, observation)

    def _plan_again(self, sizes: SizeRange, observation: Observation) -> bool:
        """Returns whether the plans stay as they were measured."""
        self._ranges.update(sizes, self.phase.may_compile)
        best, limit = sizes.assignment, self._profile.limit_bytes
        if best and best.is_compiled and best.planned_peak_bytes > limit:
            self._notices.cannot_fit(shortfall(best, limit))
        stays = best is not None and [*best.options] == observation.options
        sizes.is_verified = stays and not self.phase.is_first_step
        if self.phase.is_first_step and not stays:
            sizes.assignment = None
        return stays

    def _conclude(self, step: _Step) -> None:
        highest, limit = (
            max(step.observations, key=lambda o: o.peak_bytes),
            self._profile.limit_bytes,
        )
        ran = Assignment(self._profile, highest.seen, highest.options)
        fits = highest.peak_bytes <= limit
        if self.phase.is_active:
            self.phase = Phase.SETTLED if step.plans_stay else Phase.MEASURING
        self.report = StepReport(
            limit,
            step.planned_bytes or ran.peak_bytes,
            highest.peak_bytes,
            self._profile.resident_bytes,
            ran.recomputed_share,
            step.plans_stay,
            fits,
            ran.loss_chunks,
        )
        self._record = (self._meter.glance() or (0, 0))[1]
        if not fits and ran.planned_peak_bytes < ran.peak_bytes:
            self._notices.cannot_fit(shortfall(ran, limit))  # Where no graph runs or waits.
        elif not fits:
            self._notices.exceeded(highest.peak_bytes, limit)
        self._store.save(self._profile, is_final=step.plans_stay)
