"""The plans of one graph that were tried, each with the peak that it will really hold."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import fx

from haversack.pytorch.apply import buffers, edits
from haversack.pytorch.apply.check import check
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.compilation import Compilation, Trial
from haversack.pytorch.compat.partition import Choose, Joint, Partition
from haversack.pytorch.model import trifles
from haversack.pytorch.model.corrections import Schedule
from haversack.pytorch.model.description import Backend, Description, describe
from haversack_solver.columns import Column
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
    lower_bound: int = 0
    room: Column | None = None
    """What `problem` adds to its description's corrections."""

    @property
    def peak_bytes(self) -> int:
        if self.schedule is None:
            return self.timeline.peak_bytes
        return max(self.schedule.peak_bytes, self.timeline.peak_bytes * self.schedule.is_partial)


class Candidates:
    """Nothing here changes the job's graph."""

    def __init__(
        self, partition: Partition, compilation: Compilation, also: Iterable[str] = ()
    ) -> None:
        """`also` are nodes that a plan must be able to save."""
        self._partition, self._compilation = partition, compilation
        self.joint, masks, self._renamed = edits.prepared(partition.joint)
        self.default_names = self.renamed(node.name for node in partition.default_cut)
        joint = self.joint
        early = [*masks, *joint.named([*self.default_names, *self.renamed(also)])]
        description = describe(joint, early, _backend(joint, compilation))
        self.description = trifles.settled(description, self.default_names)
        self._offsets = 0, 0
        self.check_failure: Exception | None = None
        # Without the data, the generated code cannot run.
        self._checks = not any(map(nodes.has_unknown_size, joint.graph.nodes))

    def lower_limits(self, forward: int, saved: int) -> None:
        """The forward pass, and what it saves, are to stay this far below any limit."""
        self._offsets = forward, saved

    def room(self, margin: int) -> Column:
        """Per operation: the bytes by which a plan must stay below the limit."""
        graph, (forward, saved) = self.description.graph, self._offsets
        room, turn = np.zeros(graph.operations, np.int64), graph.forward_operations
        room[:turn] = forward
        # The first incoming gradient arrives when only results and saved tensors are held.
        if tangents := self.description.tangents[:1]:
            edge = [*graph.outputs[graph.outputs < graph.forward_tensors], *tangents]
            room[turn] = max(saved - int(graph.sizes[edge].sum()), 0)
        return room + margin

    def kept_bytes(self, plan: Timeline) -> int:
        """What it saves, besides its results."""
        graph = self.description.graph
        return int(graph.sizes[np.setdiff1d(plan.saved, graph.outputs).astype(np.int64)].sum())

    def need(self, candidate: Candidate) -> int:
        """The lowest limit that it keeps to."""
        (forward, saved), schedule = self._offsets, candidate.schedule
        if not (forward or saved):
            return candidate.peak_bytes
        if schedule is None or schedule.is_partial:
            graph = self.description.graph.with_room(self.room(0))
            return simulate(graph, candidate.timeline.saved).peak_bytes
        kept = self.kept_bytes(candidate.timeline) + saved
        return max(schedule.forward.peak_bytes + forward, kept, schedule.backward.peak_bytes)

    @cached_property
    def default_timeline(self) -> Timeline:
        return simulate(self.description.graph, self.description.tensors_of(self.default_names))

    @cached_property
    def default(self) -> Candidate:
        timeline = self.default_timeline
        names = [node.name for node in self._partition.default_cut]
        trial = self._compilation.trial(is_planned=False)
        return Candidate(names, timeline, trial, self._check(trial, lambda j: j.named(names)))

    def default_may_fit(self, limit: int) -> bool:
        """False only if what it holds between the passes is too much, which spares its check."""
        description, graph = self.description, self.description.graph
        results = graph.outputs[graph.outputs < graph.forward_tensors].tolist()
        held = {*description.tensors_of(self.default_names), *results, *description.tangents}
        kept = self.kept_bytes(self.default_timeline) + self._offsets[1]
        return max(int(graph.sizes[list(held)].sum()), kept) <= limit

    def planned(self, problem: GraphProblem, saved: Iterable[int]) -> Candidate:
        timeline = simulate(problem.graph, saved)
        names = self.description.handed(timeline.saved)
        trial = self._compilation.trial(is_planned=True)
        schedule = self._check(trial, lambda joint: applied(self._partition, joint, names, True))
        return Candidate(names, timeline, trial, schedule, problem)

    def renamed(self, names: Iterable[str]) -> list[str]:
        """The nodes of the job's graph, as they are called in the prepared copy."""
        return [self._renamed.get(name, name) for name in names]

    def _check(self, trial: Trial, choose: Choose) -> Schedule | None:
        if not self._checks:
            return None
        try:
            return check(self._partition, self._compilation, trial, choose, self.description.device)
        except Exception as error:  # The model still gives a plan.
            self._checks, self.check_failure = False, error
            return None


def applied(partition: Partition, joint: Joint, names: list[str], is_ours: bool) -> list[fx.Node]:
    """The nodes to save, in the partition's graph or a copy. PyTorch's own plan needs no edit."""
    if not is_ours:
        return joint.named(names)
    return edits.apply(joint, names, buffers.at_risk(partition.joint, partition.default_cut))


def described(joint: Joint, saved: list[str], compilation: Compilation) -> Description:
    """The graph as it is, for a look at one choice."""
    return describe(joint, joint.named(saved), _backend(joint, compilation))


def _backend(joint: Joint, compilation: Compilation) -> Backend:
    if not compilation.for_inductor:
        return Backend()
    from haversack.pytorch.compat import inductor  # It takes a second to import.

    return Backend(fuses=True, channels_last=inductor.prefers_channels_last(joint.module))
