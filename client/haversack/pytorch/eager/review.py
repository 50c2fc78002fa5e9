"""Gives each pass its plan, and learns from how the pass went.

pass 1   guarded. It has to evict, so later passes are traced
pass 2   guarded and traced. Its size has recurred, so the trace goes to the planner
pass 3   follows the plan. Its peak is compared with the planner's figure
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from haversack.planning import Planner
from haversack.pytorch.eager.outlook import Outlook
from haversack.pytorch.eager.pass_profile import profile_pass
from haversack.pytorch.eager.passes import Pass
from haversack.pytorch.eager.plan_cache import PlanCache
from haversack.pytorch.eager.plans import PassStart, Plan
from haversack.pytorch.eager.unplanned import Comparison
from haversack.pytorch.offload import host
from haversack.step.interfaces import Reading
from haversack.step.params import Params
from haversack.step.profile import GraphProfile
from haversack.step.uncompiled import PassSummary
from haversack.wire.peak import PLAN_PEAK
from haversack_solver.errors import LimitExceeded
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import Graph, GraphProblem

# A pass that is expected to stay below this share of its target is not watched at all.
_UNWATCHED_SHARE = 1 / 16
# The first passes lack the optimizer's state, and run the script's checkpoints as they are written.
_PASSES_TO_KNOW = 3


class RecordingThreshold(NamedTuple):
    """When a pass that began unrecorded has to be recorded after all."""

    rise_per_byte: float
    """How far its peak rises for each byte of its modules' inputs. 0 if those are not counted."""
    max_rise_bytes: float
    """Recording starts once that estimate exceeds this."""


class PassReview:
    def __init__(
        self, planner: Planner, params: Params, effort: int | None, writes_recording: bool
    ) -> None:
        """
        Args:
            planner: Solves the traced passes, here or on a server.
            params: The controller's thresholds.
            effort: The planner's effort, or None for its default.
            writes_recording: Whether the largest pass's profile is wanted, for `record=`.
        """
        self._planner = planner
        self._params = params
        self._effort = effort
        self.outlook = Outlook(planner)
        self._plans = PlanCache(self._solve, params)
        self._comparison = Comparison()
        self._wants_profile = writes_recording
        self._profiled: PassStart | None = None
        """The pass whose profile is in the job's recording file."""
        self._has_evicted = False
        self._passes = 0
        self._unseen_bytes = 0
        """The room that passes leave, for what the ledger misses and for the allocator's gaps."""

    def matters(self, nbytes: int, target_bytes: int) -> bool:
        """Whether so many bytes are a large enough share of the target to change a plan."""
        return nbytes > self._params.regained_share * target_bytes

    def ample_peak(self, start: PassStart) -> int | None:
        """The pass's likely peak, if it needs no recording."""
        return None if self._should_profile(start) else self._plans.ample_peak(start)

    def recording_threshold(self, start: PassStart, peak_bytes: int) -> RecordingThreshold:
        """For a pass that is expected to peak this low."""
        is_watched = peak_bytes > _UNWATCHED_SHARE * start.target_bytes
        rise_per_byte = self._plans.rise_per_byte(start) if is_watched else 0
        crowded_bytes = self._params.crowded_share * start.target_bytes
        return RecordingThreshold(rise_per_byte, crowded_bytes - start.live_bytes)

    def prepare(self, running: Pass, has_older_graphs: bool) -> None:
        """Have the pass follow a plan, or trace it so that it can get one.

        A plan knows nothing of what earlier passes have left, and so cannot evict that.
        """
        running.guard.leave_margin(self._unseen_bytes)
        if has_older_graphs:
            return
        start = running.start
        if self._should_profile(start):
            running.begin_trace()
            return
        plan = self._plans.find(start)
        if plan is not None:
            running.follow(plan, self._can_record_partly(plan))
        elif self._has_evicted or (self.outlook.wants_trace and not self._passes):
            running.begin_trace()

    def _can_record_partly(self, plan: Plan) -> bool:
        """Only if all that it keeps could be offloaded, should it leave its plan."""
        if not plan.can_record_partly or self._plans.has_departed(plan.start):
            return False
        host_memory = host.of(plan.start.device)
        if host_memory is None or host_memory.room.limit_bytes < plan.rise_bytes:
            return False
        sizes = (entry.footprint.result_bytes for entry in plan.entries)
        unmovable_bytes = sum(size for size in sizes if size < host_memory.link.min_bytes)
        return not self.matters(unmovable_bytes, plan.start.target_bytes)

    def after_unrecorded(self, start: PassStart, reading: Reading | None) -> PassSummary:
        planned = self._plans.ample_peak(start) or 0
        self.outlook.after_pass(start, None)
        if reading is not None:
            self._plans.note_rise(start, reading.peak - start.live_bytes, must_record=False)
        return PassSummary(planned, is_settled=True)

    def after(
        self, ended: Pass, has_older_graphs: bool, module_input_bytes: int, needs_offload: bool
    ) -> PassSummary:
        """Learn from a recorded pass, and sum it up for the controller.

        Args:
            ended: The pass.
            has_older_graphs: Whether graphs that hold much memory are still alive.
            module_input_bytes: The size of its modules' inputs, or 0 if those were not counted.
            needs_offload: Whether the job has had to offload.
        """
        start = ended.start
        guard = ended.guard
        plan = None if ended.follower is None else ended.follower.plan
        rise_bytes = guard.peak_bytes - start.live_bytes
        was_surprised = guard.has_evicted and self._was_thought_to_fit(ended)
        self._learn_from(ended, rise_bytes, has_older_graphs, module_input_bytes)

        is_measured = guard.is_measured and len(guard.devices) == 1
        can_be_planned = ended.backward_passes == 1 and is_measured and not has_older_graphs
        self.outlook.after_pass(start, ended.trace if can_be_planned else None)
        has_new_plan = self._plans.collect(start)

        planned_bytes = guard.peak_bytes
        held_bytes = guard.held_when_short
        stays = True
        profile = None
        if plan is not None:
            planned_bytes = start.live_bytes + plan.rise_bytes
            held_bytes = None if plan.fits else (plan.held_when_short or 0)
            if can_be_planned:
                stays = self._plans.check(plan, start, rise_bytes, host.of(start.device))
        elif can_be_planned and ended.entries is not None:
            draft = Plan(
                start,
                ended.entries,
                rise_bytes,
                ended.can_record_partly,
                held_when_short=held_bytes,
                needs_offload=needs_offload,
                margin_bytes=self._unseen_bytes,
            )
            if not guard.has_evicted:
                self._plans.add(draft)
            elif has_new_plan or self._plan(ended, draft):
                stays = False
            profile = self._profile(ended)

        summary = PassSummary(
            planned_bytes,
            stays,
            ended.flops,
            has_backward=ended.backward_passes > 0,
            is_planned=plan is not None,
            was_surprised=was_surprised,
            activation_bytes=held_bytes,
            recorded=profile,
            loss_chunks=ended.chunking.loss_chunks,
            layer_chunks=ended.chunking.layer_chunks,
        )
        return self.with_costs(summary, ended)

    def with_costs(self, summary: PassSummary, ended: Pass) -> PassSummary:
        """The pass's summary, with what it has recomputed and spared up to now."""
        plan = ended.abandoned_plan if ended.follower is None else ended.follower.plan
        return self._comparison.add_to(summary, ended.unplanned, plan)

    def _learn_from(
        self, ended: Pass, rise_bytes: int, has_older_graphs: bool, module_input_bytes: int
    ) -> None:
        start = ended.start
        guard = ended.guard
        self._passes += 1
        if guard.has_evicted:
            self._has_evicted = True
        if ended.compiled_bytes:  # Beside compiled graphs, `record=` describes only those.
            self._wants_profile = False
        if guard.is_measured:
            must_record = (
                has_older_graphs
                or ended.was_unrecorded
                or len(guard.devices) > 1
                or ended.chunking.has_deferred
            )
            self._plans.note_rise(start, rise_bytes, must_record)
            if module_input_bytes and not guard.has_evicted:
                self._plans.note_module_inputs(start, rise_bytes, module_input_bytes)
        self._widen_margin(ended)
        if ended.abandoned_plan is not None:
            self._plans.note_departure(ended.abandoned_plan, guard.has_evicted)

    def _widen_margin(self, ended: Pass) -> None:
        """Leave more room if the pass went over its target unseen, or ran out below it."""
        guard = ended.guard
        target_bytes = ended.start.target_bytes
        max_bytes = int(self._params.max_fragmentation * target_bytes)
        if ended.entries is not None and guard.held_when_short is None and not ended.compiled_bytes:
            excess_bytes = max(guard.peak_bytes - target_bytes, 0)
            self._unseen_bytes = min(self._unseen_bytes + excess_bytes, max_bytes)
        lacking_bytes = min(guard.lacking_bytes, max_bytes)
        if lacking_bytes > self._unseen_bytes:
            self._unseen_bytes = lacking_bytes
            self._plans.forget_all()

    def _was_thought_to_fit(self, ended: Pass) -> bool:
        if ended.compiled_bytes:  # The controller reports what compiled calls give back.
            return False
        has_had_room = self._passes >= _PASSES_TO_KNOW and not self._has_evicted
        left_proven_plan = ended.abandoned_plan is not None and ended.abandoned_plan.was_completed
        return ended.was_unrecorded or has_had_room or left_proven_plan

    def _plan(self, ended: Pass, draft: Plan) -> bool:
        """For a pass that had to evict. Returns whether passes like it will have a new plan."""
        # Where compiled graphs hold most, their plans change the room from step to step.
        is_mostly_compiled = ended.compiled_bytes > ended.allocated_bytes
        if not self._plans.is_worth_solving(draft.start) or is_mostly_compiled or not ended.trace:
            return False
        if self.matters(ended.trace.unused_bytes, draft.start.target_bytes):
            return False
        try:
            draft.traced = ended.trace.to_graph()
        except LimitExceeded:  # It has more operations than the planner takes.
            self._plans.note_useless(draft.start)
            return False
        return self._plans.solve(draft, ended.guard.peak_bytes, host.of(draft.start.device))

    def _solve(self, graph: Graph, target_bytes: int) -> Callable[[], Selection | None]:
        problem = GraphProblem.of(graph, target_bytes, effort=self._effort)
        return self._planner.ask_later(PLAN_PEAK, problem)

    def _should_profile(self, start: PassStart) -> bool:
        """Whether `record=` wants this pass, which may hold more than the one it has."""
        if not self._wants_profile:
            return False
        earlier = self._profiled
        if earlier is None:
            return True
        if start.kind != earlier.kind:
            return False
        growth = start.growth_over(earlier)
        if earlier.growth_over(start) > growth:
            return False
        holds_more = start.live_bytes > (1 + self._params.regained_share) * earlier.live_bytes
        return holds_more or growth > 1

    def _profile(self, ended: Pass) -> GraphProfile | None:
        if ended.trace is None or not self._should_profile(ended.start):
            return None
        traced = ended.trace.to_graph()
        self._profiled = ended.start
        return profile_pass(ended.start, traced, ended.flops, self._planner, self._effort)
