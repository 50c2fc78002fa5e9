"""Plans for a recorded graph, as its job would make them. The command and `Client` share this."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from haversack.errors import RevisionMismatch
from haversack.recording import RecordedGraph, Recording
from haversack.wire.peak import PLAN_FRONTIER, PLAN_PEAK
from haversack.wire.rpc import PlanT, ProblemT, Rpc
from haversack_solver.errors import InvalidProblem
from haversack_solver.peak.plan import DEFAULT, GraphPlan, limits_between, undominated
from haversack_solver.peak.problem import FrontierProblem, GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate
from haversack_solver.stats import Stats

_SEPARATE_SOLVES = 20


class Ask(Protocol):
    def __call__(self, rpc: Rpc[ProblemT, PlanT], problem: ProblemT) -> PlanT: ...


class RecordedPlanner:
    def __init__(self, ask: Ask, recording: Recording, effort: int | None) -> None:
        if recording.graph is None:
            raise InvalidProblem("the recording holds only a knapsack, and no graph")
        self._ask = ask
        self.recorded: RecordedGraph = recording.graph
        # The two solvers count different work, so the job's effort suits only its own solver.
        is_jobs = effort is None and self.recorded.peak_bytes is not None
        self._effort = recording.effort if is_jobs else effort
        self.out_of_reach = False
        """Whether it is proven that the latest peak asked for cannot be reached."""

    def plan(self, peak_bytes: int) -> tuple[GraphPlan, Timeline]:
        """As in a job, PyTorch's own plan is used if it fits, or if none is lower."""
        recorded, unplanned = self.recorded, self.recorded.unplanned_peak_bytes
        graph, has_default = recorded.graph, recorded.default_saved is not None
        if not (has_default and unplanned <= peak_bytes):
            problem = GraphProblem.of(graph, peak_bytes, effort=self._effort)
            if peak_bytes == recorded.peak_bytes:  # The job's own question.
                roomy = graph.with_room(np.array(recorded.room or (), np.int64))
                problem = GraphProblem.of(
                    roomy, peak_bytes, effort=self._effort, start=recorded.start or ()
                )
            selection = self._ask(PLAN_PEAK, problem)
            self.out_of_reach = selection.out_of_reach
            if not (has_default and unplanned <= selection.peak_bytes):
                timeline = simulate(graph, selection.saved)
                fits = timeline.peak_bytes <= peak_bytes or not peak_bytes
                self.out_of_reach &= problem.graph is graph
                plan = GraphPlan.along(graph, timeline, recorded.names, fits, selection.stats)
                return replace(plan, lower_bound=selection.lower_bound), timeline
        timeline = simulate(graph, recorded.default_saved or ())
        fits = unplanned <= peak_bytes or not peak_bytes
        plan = GraphPlan.along(graph, timeline, recorded.names, fits, Stats(DEFAULT, 0.0, 0))
        return replace(plan, peak_bytes=unplanned), timeline

    def frontier(self) -> list[GraphPlan]:
        graph = self.recorded.graph
        try:
            points = self._ask(PLAN_FRONTIER, FrontierProblem.of(graph, effort=self._effort)).points
        except RevisionMismatch:  # A server of revision 1 plans one peak at a time.
            lowest, highest = self.plan(0)[0], self.recorded.unplanned_peak_bytes
            limits = limits_between(lowest.peak_bytes, highest, _SEPARATE_SOLVES)
            return undominated([lowest, *(self.plan(limit)[0] for limit in limits)])
        problem = GraphProblem.of(graph, 0)
        return [GraphPlan.of(problem, point, self.recorded.names) for point in points]
