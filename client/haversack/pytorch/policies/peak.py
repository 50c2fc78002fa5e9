"""Plans one graph for the `peak` that the user has asked for."""

from __future__ import annotations

from dataclasses import replace

from haversack.forms import about_logits
from haversack.peak import certainty
from haversack.pytorch.policies import advice
from haversack.pytorch.policies.base import SearchingPolicy
from haversack.pytorch.policies.goal import Found, Goal
from haversack.pytorch.policies.limit import CallLimit
from haversack.pytorch.policies.training import find_plan
from haversack.sizes import format_size
from haversack_solver.errors import LimitExceeded
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import Graph, GraphProblem


class PeakPolicy(SearchingPolicy):
    def find(self) -> Found:
        original = self.original
        peak = self.settings.peak
        assert peak is not None
        # PyTorch's own plan takes a check, and its peak is needed only for a share.
        limit_bytes = peak.in_bytes(original.default.peak_bytes if peak.share else 0)
        offload = self.offload_rule(limit_bytes) if limit_bytes else None
        found = find_plan(original, Goal(CallLimit(limit_bytes), offload=offload), self.solver)
        return self._agreed(found)

    def warnings(self, name: str, found: Found) -> list[str]:
        chosen = found.candidate
        limit_bytes = found.limit_bytes
        doubts = advice.doubts(self.partition, chosen, limit_bytes)
        if not limit_bytes or chosen.peak_bytes <= limit_bytes:
            return doubts
        miss = (
            f" cannot reach a peak of {format_size(limit_bytes)}: the lowest found is "
            f"{format_size(chosen.peak_bytes)} ({chosen.peak_bytes} bytes)"
        )
        reasons = about_logits(chosen.form.summary.returned_bytes)
        reasons += advice.obstacles(chosen.form.description, self._lowest_peak)
        reasons += f". {certainty(self._is_out_of_reach(limit_bytes))}"
        if self.settings.raises:
            raise LimitExceeded(f"graph {name}{miss}{reasons}")
        return [f"{miss}, and that plan is used{reasons}", *doubts]

    def _is_out_of_reach(self, limit_bytes: int) -> bool:
        """Whether the limit is out of reach in every form, without margins or corrections."""
        if not self.solver.is_out_of_reach:
            return False
        graphs = (form.description.graph for form in self.original.forms.built)
        return all(self._solve(graph, limit_bytes).out_of_reach for graph in graphs)

    def _lowest_peak(self, graph: Graph) -> int:
        return self._solve(graph, limit_bytes=0).peak_bytes

    def _solve(self, graph: Graph, limit_bytes: int) -> Selection:
        """Only for a warning, so the report's figures of the solver stay as they are."""
        problem = GraphProblem.of(graph, limit_bytes, effort=self.settings.effort)
        selection, _ = self.solver.planner.plan_peak(problem)
        return selection

    def _agreed(self, found: Found) -> Found:
        """The plan that the ranks settle on, which may be another rank's."""
        original = self.original
        own = found.candidate
        if own.form is not original:
            return found
        proposed = own.names if own.problem else original.default_names
        names = [node.name for node in original.joint.agreed(original.joint.named(proposed))]
        if set(names) == set(proposed):
            return found
        if set(names) == set(original.default_names):
            return replace(found, candidate=original.default)
        description = original.description
        problem = GraphProblem.of(description.graph, found.limit_bytes, effort=self.settings.effort)
        agreed = original.check_plan(problem, description.tensors_of(names))
        return replace(found, candidate=agreed)
