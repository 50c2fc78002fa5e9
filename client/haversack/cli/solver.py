"""Plans for a file's problems: from the server if there is one. It never falls back."""

from dataclasses import replace

from haversack.planning import IN_PROCESS, Planner
from haversack.recording import RecordedGraph, RecordedKnapsack, Recording
from haversack_solver.knapsack.plan import Plan
from haversack_solver.knapsack.problem import Problem
from haversack_solver.peak.plan import DEFAULT, GraphPlan
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate
from haversack_solver.stats import Stats


class Solver:
    def __init__(self, target: str | None, effort: int | None, recording: Recording) -> None:
        self._planner = Planner(target or "", on_error="raise", for_job=False)
        self._effort = self._graph_effort = effort
        if effort is None:
            # The two solvers count different work, so the job's effort suits only its own solver.
            if recording.graph is not None and recording.graph.peak_bytes is not None:
                self._graph_effort = recording.effort
            else:
                self._effort = recording.effort
        self.where = f"by {target}" if target else IN_PROCESS

    def solve(self, knapsack: RecordedKnapsack, budget: float) -> Plan:
        problem = Problem.of(knapsack.memory, knapsack.runtime, budget, effort=self._effort)
        return self._planner.solve(problem)[0]

    def plan_peak(self, recorded: RecordedGraph, peak_bytes: int) -> tuple[GraphPlan, Timeline]:
        """As in a job, PyTorch's own plan is used if it fits, or if none is lower."""
        graph, unplanned = recorded.graph, recorded.unplanned_peak_bytes
        has_default = recorded.default_saved is not None
        if not (has_default and unplanned <= peak_bytes):
            problem = GraphProblem.of(graph, peak_bytes, effort=self._graph_effort)
            selection, _ = self._planner.plan_peak(problem)
            if not (has_default and unplanned <= selection.peak_bytes):
                plan = GraphPlan.of(problem, selection, recorded.names)
                return plan, simulate(graph, selection.saved)
        timeline = simulate(graph, recorded.default_saved or ())
        fits = unplanned <= peak_bytes or not peak_bytes
        plan = GraphPlan.along(graph, timeline, recorded.names, fits, Stats(DEFAULT, 0.0, 0))
        return replace(plan, peak_bytes=unplanned), timeline
