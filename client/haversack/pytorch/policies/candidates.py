"""The plans of one graph that were tried, each with the peak that it will really hold."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from haversack.pytorch.apply import edits
from haversack.pytorch.apply.check import check
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.compilation import Compilation, Trial
from haversack.pytorch.compat.partition import Choose, Joint, Partition
from haversack.pytorch.model.corrections import Schedule
from haversack.pytorch.model.description import Backend, Description, describe, with_trifles_saved
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate


@dataclass(frozen=True)
class Candidate:
    names: list[str]
    """All that the backward pass is handed."""
    timeline: Timeline
    trial: Trial
    schedule: Schedule | None
    """None if it could not be checked."""
    problem: GraphProblem | None = None
    """None for PyTorch's default."""

    @property
    def peak_bytes(self) -> int:
        return (self.schedule or self.timeline).peak_bytes


class Candidates:
    """Nothing here changes the job's graph."""

    def __init__(
        self, partition: Partition, compilation: Compilation, also: Iterable[str] = ()
    ) -> None:
        """`also` are nodes that a plan must be able to save."""
        self._partition, self._compilation = partition, compilation
        self.default_names = [node.name for node in partition.default_cut]
        joint, masks = edits.prepared(partition.joint)
        early = [*masks, *joint.named([*self.default_names, *also])]
        description = describe(joint, early, _backend(joint, compilation))
        self.description = with_trifles_saved(description, self.default_names)
        self.check_failure: Exception | None = None
        # Without the data, the generated code cannot run.
        self._checks = not any(map(nodes.has_unknown_size, joint.graph.nodes))

    @cached_property
    def default(self) -> Candidate:
        names = self.default_names
        timeline = simulate(self.description.graph, self.description.tensors_of(names))
        trial = self._compilation.trial(is_planned=False)
        return Candidate(names, timeline, trial, self._check(trial, lambda j: j.named(names)))

    def default_may_fit(self, limit: int) -> bool:
        """False only if what it holds between the passes is clearly too much. It is not checked."""
        description, graph = self.description, self.description.graph
        results = graph.outputs[graph.outputs < graph.forward_tensors].tolist()
        held = {*description.tensors_of(self.default_names), *results, *description.tangents}
        # The compiler may find that a few saved tensors are copies of others.
        return int(graph.sizes[list(held)].sum()) * 9 // 10 <= limit

    def planned(self, problem: GraphProblem, saved: Iterable[int]) -> Candidate:
        timeline = simulate(problem.graph, saved)
        names = self.description.handed(timeline.saved)
        trial = self._compilation.trial(is_planned=True)
        schedule = self._check(trial, lambda joint: self.applied(joint, names))
        return Candidate(names, timeline, trial, schedule, problem)

    def applied(self, joint: Joint, names: list[str]) -> list[fx.Node]:
        return edits.apply(joint, names, set(self.default_names))

    def _check(self, trial: Trial, choose: Choose) -> Schedule | None:
        if not self._checks:
            return None
        try:
            return check(self._partition, self._compilation, trial, choose, self.description.device)
        except Exception as error:  # The model still gives a plan.
            self._checks, self.check_failure = False, error
            return None


def described(joint: Joint, saved: list[str], compilation: Compilation) -> Description:
    """The graph as it is, for a look at one choice."""
    return describe(joint, joint.named(saved), _backend(joint, compilation))


def _backend(joint: Joint, compilation: Compilation) -> Backend:
    if not compilation.for_inductor:
        return Backend()
    from haversack.pytorch.compat import inductor  # It takes a second to import.

    return Backend(fuses=True, channels_last=inductor.prefers_channels_last(joint.module))
