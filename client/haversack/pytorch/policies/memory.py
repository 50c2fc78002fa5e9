"""Plans one graph for a request of the step controller, by turning that into a goal.

request      the plan
StockPlan    PyTorch's own
PlanForRoom  the cheapest within the room that was measured
LowestPlan   the one with which the step holds least
FirstPlan    PyTorch's own if memory is ample. Else the cheapest within the room that is expected,
             if a call that finds less can run again with a leaner plan. Else the lowest
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from haversack.planning import Planner
from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.analysis.pins import has_side_effects, must_recompute
from haversack.pytorch.compat.compilation import Compilation, PendingCompile
from haversack.pytorch.compat.partition import Partition
from haversack.pytorch.policies import advice
from haversack.pytorch.policies.base import SearchingPolicy
from haversack.pytorch.policies.candidates import Candidate, TrainingForm
from haversack.pytorch.policies.estimates import Estimate, Estimates
from haversack.pytorch.policies.expected import ExpectedCall
from haversack.pytorch.policies.figures import GraphFigures, OptionMaker
from haversack.pytorch.policies.forms import NEVER_ENOUGH, Enough
from haversack.pytorch.policies.goal import Found, Goal, NotFound, OffloadRule
from haversack.pytorch.policies.limit import CallLimit
from haversack.pytorch.policies.training import find_plan, trials_for
from haversack.pytorch.rewrites import checkpoints
from haversack.settings import Settings
from haversack.step.params import Params
from haversack.step.requests import (
    CallMemory,
    ExpectedRoom,
    FirstPlan,
    LowestPlan,
    PlanForRoom,
    StockPlan,
)
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import simulate

# Returned logits that take at most 1/64 of a graph's peak are treated as any result.
_MIN_LOGITS_DIVISOR = 64
# The room for a plan that is taken from the frontier is this multiple of its estimate.
_LEEWAY = 1.02
# A lowest plan that takes at most this share of the free memory is not worth another check.
_LOW_ENOUGH = 0.8
# The thousandths by which Inductor's code is expected to exceed the cost model, until a check.
_FIRST_ERROR = 15
# The share of a step's time that a plan may spend on leaving room, which may spare a compilation.
_SPARE_COST = 0.015
_SPARE_COST_IF_DYNAMIC = 0.04
# The share of an offer's peak that is surely left without the margins that it was solved with.
_WITHOUT_MARGINS = 0.9


class MemoryPolicy(SearchingPolicy):
    def __init__(
        self,
        partition: Partition,
        compilation: Compilation,
        planner: Planner,
        settings: Settings,
        pending: PendingCompile,
    ) -> None:
        super().__init__(partition, compilation, planner, settings)
        self._pending = pending
        self._request = pending.request

    def find(self) -> Found:
        request = self._request
        if isinstance(request, StockPlan) or not self._may_change_plan:
            return Found(self.original.default)
        if isinstance(request, PlanForRoom):
            return self._find_for_room(request)

        # A graph that has the step to itself shares its room with none, and needs no estimates.
        if request.calls > 1 or self.settings.record:
            self._estimates.solve_frontier()
        if isinstance(request, LowestPlan):
            return self._find_lowest(request, NEVER_ENOUGH)
        assert isinstance(request, FirstPlan)
        return self._find_first(request)

    def warnings(self, name: str, found: Found) -> list[str]:
        """Only of a failed check. The step is measured, which settles the other doubts."""
        return advice.unchecked(found.candidate.form)

    def figures(self) -> GraphFigures:
        """What the controller is told of the graph, once its plan is chosen."""
        original = self.original
        graph = original.description.graph
        maker = OptionMaker(original, self._pending.dims)
        chosen = self.found.candidate
        timeline = chosen.timeline if chosen.problem else original.default_timeline
        option = maker.option(chosen.form, timeline, self._no_limit.held(chosen))

        estimates: list[Estimate] = []
        if self._may_change_plan and not isinstance(self._request, PlanForRoom):
            estimates = [*self._estimates.frontier, self._estimates.default]
        outlook = self._estimates.outlook() if self._needs_outlook else []
        gradients = graph.outputs[graph.outputs >= graph.forward_tensors]
        return GraphFigures(
            chosen=replace(option, is_forecast=self.found.is_forecast),
            estimates=tuple(maker.option(each.form, each.plan, each.held) for each in estimates),
            outlook=tuple(maker.option(each.form, each.plan, each.held) for each in outlook),
            gradient_bytes=int(graph.sizes[gradients].sum()),
            flops=int(graph.flops[: graph.forward_operations].sum()),
            returned_bytes=self._form_with_chunked_loss.summary.returned_bytes,
            work=self._default_work,
            is_pure=not has_side_effects(self.partition.joint),
            reruns=self.compilation.reruns,
            undoes_checkpoints=self.compilation.undoes_checkpoints,
            for_inductor=self.compilation.for_inductor,
            model_error=self.found.cost_model_error,
        )

    def _find_for_room(self, request: PlanForRoom) -> Found:
        room = request.room
        limit = self._no_limit.for_room(room)
        goal = self._goal(limit, self.offload_rule(limit.peak_bytes))
        leaner_rooms = [
            room.scaled(1 - spare_bytes / max(room.peak, 1))
            for spare_bytes in _spares(request.spare_bytes)
        ]
        return find_plan(self.original, self._with_leaner_rooms(goal, leaner_rooms), self.solver)

    def _find_first(self, request: FirstPlan) -> Found:
        expected = request.expected if self._can_give_back else None
        if self._estimates.default.step_bytes <= request.ample_bytes:
            return Found(self.original.default, is_forecast=expected is not None)
        result = self._find_for_expected(expected) if expected else NotFound()
        if isinstance(result, Found):
            return replace(result, is_forecast=True)
        enough = Enough(for_any=request.ample_bytes, for_costly=request.free_bytes)
        return self._find_lowest(request, enough, result.min_need_bytes)

    def _find_for_expected(self, expected: ExpectedRoom) -> Found | NotFound:
        """The cheapest plan within the room that is expected, if there is one on the device."""
        goal = self._goal_for_expected(expected)
        if goal is None:
            return NotFound()
        limit_bytes = goal.limit.peak_bytes
        trials = trials_for(self.original, goal, self.solver)
        if not trials.may_reach(limit_bytes):
            lowest_bytes = min(offer.peak_bytes for offer in trials.offers())
            return NotFound(min_need_bytes=int(lowest_bytes * _WITHOUT_MARGINS))

        offloads_if_cheaper = self.host is not None and not self.host.room.is_last_resort
        if offloads_if_cheaper and not trials.default_fits():
            goal = replace(goal, offload=self.offload_rule(limit_bytes))
            found = find_plan(self.original, goal, self.solver)
        else:
            found = trials.best()
        return found if goal.limit.need(found.candidate) <= limit_bytes else NotFound()

    def _goal_for_expected(self, expected: ExpectedRoom) -> Goal | None:
        """None if the calls would have no room at all."""
        call = ExpectedCall.of(
            self._estimates.default, self._no_limit.output_and_tangent_bytes, expected
        )
        if expected.head_width and self.settings.chunk and self.settings.chunk_loss:
            call = call.with_cheaper_loss(expected.nbytes, self._estimates.frontier)
        room = call.room(expected.nbytes)
        if room is None:
            return None

        goal = self._goal(self._no_limit.for_room(room), offload=None)
        leaner_rooms = [call.room(expected.nbytes - each) for each in _spares(expected.spare_bytes)]
        goal = self._with_leaner_rooms(goal, [each for each in leaner_rooms if each is not None])
        error = max(goal.cost_model_error, _FIRST_ERROR if self.original.for_inductor else 0)
        return replace(goal, takes_first_fit=True, cost_model_error=error)

    def _find_lowest(
        self, request: FirstPlan | LowestPlan, enough: Enough, min_need_bytes: int = 0
    ) -> Found:
        """The plan with which the step holds least, unless a cheaper one is `enough`."""
        offload = None
        if self.host and request.offload_above_bytes:
            aim_bytes = int(request.offload_above_bytes * Params.offloading_aim)
            offload = OffloadRule(self.host, request.offload_above_bytes, aim_bytes)
        if self._waiting_calls:
            goal = self._goal_for_leanest_estimate(enough.for_costly, offload)
        else:
            goal = replace(
                self._goal(self._no_limit, offload),
                enough=enough,
                low_enough_bytes=int(enough.for_costly * _LOW_ENOUGH),
                min_need_bytes=min_need_bytes,
            )
        found = find_plan(self.original, goal, self.solver)
        if found.candidate.transfers or not self.compilation.undoes_checkpoints:
            return found
        return replace(found, candidate=self._scripts_checkpoints_if_lower(found.candidate))

    def _goal_for_leanest_estimate(self, free_bytes: int, offload: OffloadRule | None) -> Goal:
        """While calls wait, what each saves counts too. So the lowest peak is not the goal."""
        self._estimates.solve_frontier()
        frontier = self._estimates.frontier
        # Chunking anything but the loss is costly, so it is avoided if the step fits without.
        mild = [
            each
            for each in frontier
            if not each.form.summary.rewrites and each.step_bytes <= free_bytes
        ]
        leanest = min(mild or frontier, key=lambda each: each.step_bytes)

        if offload and leanest.held.peak > offload.above_bytes:
            aim_bytes = offload.peak_bytes
            # Save at most half of the aim, and leave the rest for an uncompiled loss.
            room = CallMemory(forward=aim_bytes, saved=aim_bytes // 2, backward=aim_bytes)
            limit = self._no_limit.for_room(room)
            offload = OffloadRule(offload.host, above_bytes=0, peak_bytes=limit.peak_bytes)
        else:
            limit = self._no_limit.for_room(leanest.held.scaled(_LEEWAY))
            offload = None
        return replace(
            self._goal(limit, offload),
            enough=Enough(for_costly=free_bytes) if mild else NEVER_ENOUGH,
            starts={leanest.form: leanest.plan.saved},
        )

    def _scripts_checkpoints_if_lower(self, lowest: Candidate) -> Candidate:
        """The plan of the checkpoints that were undone, if the step holds less with that.

        A job that runs short falls back on its lowest plan, and may fit only as it was written.
        """
        original = self.original
        partition = self.partition
        limit = self._no_limit
        graph = original.description.graph
        names = checkpoints.saved_by_script(partition.joint.forward, partition.default_cut)
        saved = original.description.tensors_of(original.renamed(names))

        def step_bytes(held: CallMemory) -> int:
            return held.with_waiting(self._request.calls - 1)

        bytes_to_beat = step_bytes(limit.held(lowest)) * (1 - Params.noticeable_share)
        plan = simulate(graph, saved)
        is_same = lowest.form is original and plan.saved == lowest.timeline.saved
        if is_same or step_bytes(limit.estimated_held(original, plan)) >= bytes_to_beat:
            return lowest  # This spares a check.
        scripts = original.check_plan(GraphProblem.of(graph, 0, effort=self.settings.effort), saved)
        return scripts if step_bytes(limit.held(scripts)) < bytes_to_beat else lowest

    def _goal(self, limit: CallLimit, offload: OffloadRule | None) -> Goal:
        return Goal(
            limit,
            calls=self._request.calls,
            offload=offload,
            cost_model_error=self._pending.model_error,
            trusts_cost_model=limit.peak_bytes > 0,
        )

    def _with_leaner_rooms(self, goal: Goal, rooms: list[CallMemory]) -> Goal:
        share = _SPARE_COST_IF_DYNAMIC if self._pending.dims else _SPARE_COST
        return replace(
            goal,
            leaner_limits=[self._no_limit.for_room(room) for room in rooms],
            max_extra_cost=int(share * self._default_work),
        )

    @property
    def _default_work(self) -> int:
        """The estimated picoseconds of both passes, with PyTorch's own plan."""
        return self.original.description.total_cost + self.original.default_timeline.cost

    @cached_property
    def _estimates(self) -> Estimates:
        return Estimates(self.original, self.solver, self._no_limit, self._waiting_calls)

    @property
    def _needs_outlook(self) -> bool:
        """Whether a server wants to know what other limits would cost, and no frontier tells."""
        if not isinstance(self._request, FirstPlan) or self.solver.planner.courier is None:
            return False
        return self._may_change_plan and not self._estimates.frontier

    @cached_property
    def _waiting_calls(self) -> int:
        """The calls that wait while one runs. A loss outside the graph counts as one that runs."""
        if advice.returns_loss(self.partition.joint):
            return self._request.calls - 1
        return self._request.calls

    @property
    def _can_give_back(self) -> bool:
        """Whether a call that finds less room than expected can run again with a leaner plan."""
        if self._pending.keeps_checkpoints or has_side_effects(self.partition.joint):
            return False
        return self.compilation.reruns.with_any_plan

    @cached_property
    def _may_change_plan(self) -> bool:
        """Whether the graph may have another plan than PyTorch's own.

        Not if it recomputes a collective: the plan would place that, and ranks must agree on order.
        """
        recomputed = (node for node in self.partition.joint.forward if must_recompute(node))
        return not any(OperatorCall.at(node).is_collective for node in recomputed)

    @cached_property
    def _no_limit(self) -> CallLimit:
        """A limit of 0, which only says how a call's memory is counted."""
        form = self._form_with_chunked_loss
        sizes = form.description.graph.sizes
        # Logits that the job holds anyway cost nothing more when the loss saves them.
        counts_logits = self._may_change_plan and not self._pending.job_holds_logits
        return CallLimit(
            logit_bytes=form.summary.returned_bytes if counts_logits else 0,
            output_and_tangent_bytes=int(sizes[form.outputs_and_tangents].sum()),
        )

    @cached_property
    def _form_with_chunked_loss(self) -> TrainingForm:
        """If the graph may return logits beside its loss: its mildest form, which identifies them.

        For any other graph, the original form.
        """
        original = self.original
        peak_bytes = original.default_timeline.peak_bytes
        largest_result = original.description.graph.sizes[original.results].max(initial=0)
        if largest_result <= peak_bytes // _MIN_LOGITS_DIVISOR or original.must_agree:
            return original
        if not advice.returns_loss(self.partition.joint):
            return original
        return original.forms.first(self.settings, peak_bytes)


def _spares(max_bytes: int) -> list[int]:
    """The amounts of room that a plan tries to leave free, from the largest down."""
    return [max_bytes, max_bytes // 2] if max_bytes else []
