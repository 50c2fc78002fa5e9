"""Plans of a graph from lean to cheap, by the cost model alone. None of them is checked.

The controller shares a step's room among its calls by these, and only then compiles what it needs.
"""

from __future__ import annotations

from typing import NamedTuple

from haversack.offers import Offer
from haversack.pytorch.policies.candidates import TrainingForm
from haversack.pytorch.policies.goal import Goal
from haversack.pytorch.policies.limit import CallLimit
from haversack.pytorch.policies.solver import PeakSolver
from haversack.pytorch.policies.training import offers_of
from haversack.step.curve import undominated
from haversack.step.requests import CallMemory
from haversack_solver.peak.problem import FrontierProblem
from haversack_solver.peak.timeline import Timeline, simulate

_OUTLOOK_EFFORT = 5_000_000
_MAX_OUTLOOK_POINTS = 10


class Estimate(NamedTuple):
    form: TrainingForm
    plan: Timeline
    held: CallMemory
    step_bytes: int
    """The peak of one call, with what the calls that wait have saved."""

    @property
    def cost(self) -> int:
        return self.plan.cost + self.form.summary.extra_cost


class Estimates:
    def __init__(
        self, original: TrainingForm, solver: PeakSolver, no_limit: CallLimit, waiting_calls: int
    ) -> None:
        """`no_limit` says how a call's memory is counted."""
        self._original = original
        self._solver = solver
        self._no_limit = no_limit
        self._waiting_calls = waiting_calls
        self.frontier: list[Estimate] = []
        """Empty until `solve_frontier` is called."""

    @property
    def default(self) -> Estimate:
        """Of PyTorch's own plan."""
        return self.of(self._original, self._original.default_timeline)

    def of(self, form: TrainingForm, plan: Timeline) -> Estimate:
        held = self._no_limit.estimated_held(form, plan)
        return Estimate(form, plan, held, held.with_waiting(self._waiting_calls))

    def solve_frontier(self) -> None:
        if not self.frontier:
            self.frontier = self._solve(self._solver.settings.effort)

    def outlook(self) -> list[Estimate]:
        """A few points of a rough frontier, as for `GraphProfile.outlook`."""
        rough = self._solve(_OUTLOOK_EFFORT)
        return undominated(rough, lambda each: (each.step_bytes, each.cost), _MAX_OUTLOOK_POINTS)

    def _solve(self, effort: int | None) -> list[Estimate]:
        """The frontiers of the original form, and of further ones for as long as they go lower."""
        estimates: list[Estimate] = []

        def add_form(form: TrainingForm) -> Offer[TrainingForm]:
            graph = form.description.graph
            points = self._solver.frontier(FrontierProblem.of(graph, effort=effort)).points
            own = [self.of(form, simulate(graph, point.saved)) for point in points]
            estimates.extend(own)
            return Offer(form, peak_bytes=min(each.step_bytes for each in own), cost=0)

        offers_of(self._original, Goal(self._no_limit), self._solver.settings, add_form)
        return estimates
