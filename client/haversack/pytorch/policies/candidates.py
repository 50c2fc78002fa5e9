"""The plans of one graph that were tried, each with the peak that it will really hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import fx

from haversack.pytorch.analysis import tiny_tensors
from haversack.pytorch.analysis.at_risk import AtRisk
from haversack.pytorch.analysis.corrections import CheckedMemory
from haversack.pytorch.analysis.description import Backend, Description, describe
from haversack.pytorch.check.halves import check
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.compilation import Compilation, Trial
from haversack.pytorch.compat.partition import Choose, Joint, Partition
from haversack.pytorch.offload import halves
from haversack.pytorch.offload.host import Host
from haversack.pytorch.offload.stages import Transfer, transfers_of, with_stages
from haversack.pytorch.policies.forms import Forms
from haversack.pytorch.rewrites import edits
from haversack.pytorch.rewrites.interface import Edit
from haversack_solver.columns import Column
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate

# A rewritten graph is taken to cost at least this fraction more, whatever its estimate.
_LEAST_EXTRA = 1000


@dataclass(frozen=True)
class Candidate:
    """One plan of one form of a graph, with its memory by the model and by the check."""

    of: RewrittenGraph
    names: list[str]
    """The names of all the nodes that the backward pass is handed."""
    timeline: Timeline
    trial: Trial
    checked: CheckedMemory | None
    """What the plan held on fake tensors. None if it could not be checked."""
    problem: GraphProblem | None = None
    """The problem that the plan answers. None for PyTorch's own plan."""
    lower_bound: int = 0
    room: Column | None = None
    """What `problem` adds to its description's corrections."""

    @property
    def peak_bytes(self) -> int:
        if self.checked is None:
            return self.timeline.peak_bytes
        return max(self.checked.peak_bytes, self.timeline.peak_bytes * self.checked.is_partial)

    @property
    def need(self) -> int:
        """The lowest limit that this plan keeps to."""
        return self.of.need(self)

    @property
    def transfers(self) -> list[Transfer]:
        return transfers_of(self.of.description, self.timeline)

    @property
    def cost(self) -> int:
        return self.timeline.cost + self.of.form.extra_cost


class RewrittenGraph:
    """One form of the graph, which makes and checks candidates. It edits only a copy."""

    def __init__(
        self,
        partition: Partition,
        compilation: Compilation,
        also: Iterable[str] = (),
        choices: edits.Form | None = None,
        whole: RewrittenGraph | None = None,
    ) -> None:
        """`also` are nodes that a plan must be able to save. With `choices`, give the `whole`."""
        self._partition, self._compilation, self._whole = partition, compilation, whole or self
        self.choices = choices or {}
        edit = _edited(partition, compilation, partition.joint.copy(), self.choices)
        self.joint = joint = edit.joint
        self._renamed, self.notes = edit.renamed, edit.notes
        present = {node.name for node in joint.graph.nodes}
        default = self.renamed(node.name for node in partition.default_cut)
        self.default_names = [name for name in default if name in present]
        early = [*edit.early, *joint.named([*self.default_names, *self.renamed(also)])]
        description = describe(joint, early, backend_of(joint, compilation))
        self.description = tiny_tensors.settled(description, self.default_names)
        self.form = replace(edit.summary, extra_cost=_extra_cost(description, whole))
        self._lowered_by = 0, 0
        self._host: tuple[Host, int] | None = None
        if self._whole._host:
            self.description = with_stages(self.description, *self._whole._host)
        self.prolonged_bytes = 0
        """The bytes of results that the job frees, but this form holds for its backward pass."""
        self.check_failure: Exception | None = None
        # Without the data, the generated code cannot run.
        self._checks = not any(map(nodes.has_unknown_size, joint.graph.nodes))

    @cached_property
    def forms(self) -> Forms[RewrittenGraph]:
        """This form and those that the rewrites offer. Ask only the whole, uncut form."""
        partition, compilation = self._partition, self._compilation

        def build(choices: edits.Form) -> RewrittenGraph:
            return RewrittenGraph(partition, compilation, (), choices, self)

        return Forms(partition.joint, compilation.for_inductor, self, build)

    def lower_limits(self, forward: int, saved: int) -> None:
        """In every form, the forward pass and what it saves are to stay this far below a limit."""
        self._lowered_by = forward, saved

    def allow_offloading(self, host: Host, host_bytes: int) -> None:
        """Let the plans of every form offload up to `host_bytes`."""
        self._host = host, host_bytes
        for form in self.forms.built:
            form.description = with_stages(form.description, host, host_bytes)

    def room(self, margin: int) -> Column:
        """Per operation: the bytes by which a plan must stay below the limit.

        `margin` is for the model's error. What is saved is known exactly, and needs none.
        """
        graph, (forward, saved) = self.description.graph, self._offsets
        room, turn = np.full(graph.operations, margin, np.int64), graph.forward_operations
        room[:turn] += forward
        # The first incoming gradient arrives when only results and saved tensors are held.
        if tangents := self.description.tangents[:1]:
            edge = [*graph.outputs[graph.outputs < graph.forward_tensors], *tangents]
            room[turn] = max(saved - int(graph.sizes[edge].sum()), margin)
        room[turn:] += self.prolonged_bytes
        return room

    def kept_bytes(self, plan: Timeline) -> int:
        """The bytes that the plan saves, besides its results and what it offloads."""
        graph = self.description.graph
        kept = np.setdiff1d(plan.saved, [*graph.outputs, *plan.offloaded]).astype(np.int64)
        return int(graph.sizes[kept].sum())

    def need(self, candidate: Candidate) -> int:
        """The lowest limit that the candidate keeps to, given `lower_limits`."""
        (forward, saved), checked = self._offsets, candidate.checked
        if not (forward or saved or self.prolonged_bytes):
            return candidate.peak_bytes
        if checked is None or checked.is_partial:
            return self.modelled_need(candidate)
        kept = self.kept_bytes(candidate.timeline) + self.prolonged_bytes + saved
        backward = checked.backward.peak_bytes + self.prolonged_bytes
        return max(checked.forward.peak_bytes + forward, kept, backward)

    def modelled_need(self, candidate: Candidate) -> int:
        """`need` by the model alone, with no margin and no corrections."""
        graph = self.description.graph.with_room(self.room(0))
        return simulate(graph, candidate.timeline.saved, candidate.timeline.offloaded).peak_bytes

    @cached_property
    def default_timeline(self) -> Timeline:
        return simulate(self.description.graph, self.description.tensors_of(self.default_names))

    @cached_property
    def default(self) -> Candidate:
        timeline = self.default_timeline
        names = [node.name for node in self._partition.default_cut]
        trial = self._compilation.trial(is_planned=False)
        return Candidate(self, names, timeline, trial, self._check(trial, lambda j: j.named(names)))

    def default_may_fit(self, limit: int) -> bool:
        """False if PyTorch's own plan holds too much between the passes, which spares a check."""
        description, graph = self.description, self.description.graph
        results = graph.outputs[graph.outputs < graph.forward_tensors].tolist()
        held = {*description.tensors_of(self.default_names), *results, *description.tangents}
        kept = self.kept_bytes(self.default_timeline) + self._offsets[1]
        return max(int(graph.sizes[list(held)].sum()), kept) <= limit

    def planned(
        self, problem: GraphProblem, saved: Iterable[int], offloaded: Iterable[int] = ()
    ) -> Candidate:
        timeline = simulate(problem.graph, saved, offloaded)
        names = self.description.handed(timeline.saved)
        trial = planned_trial(self._compilation, transfers_of(self.description, timeline))
        given = self._partition, self._compilation
        checked = self._check(trial, lambda joint: applied(*given, joint, names, self.choices))
        return Candidate(self, names, timeline, trial, checked, problem)

    def renamed(self, names: Iterable[str]) -> list[str]:
        """The nodes of the job's graph, as they are called in the prepared copy."""
        return [self._renamed.get(name, name) for name in names]

    @property
    def _offsets(self) -> tuple[int, int]:
        return self._whole._lowered_by

    def _check(self, trial: Trial, choose: Choose) -> CheckedMemory | None:
        if not self._checks:
            return None
        try:
            return check(self._partition, self._compilation, trial, choose, self.description.device)
        except Exception as error:  # The model still gives a plan.
            self._checks, self.check_failure = False, error
            return None


def planned_trial(compilation: Compilation, transfers: Sequence[Transfer]) -> Trial:
    return compilation.trial(is_planned=True, edit_halves=partial(halves.insert, transfers))


def applied(
    partition: Partition,
    compilation: Compilation,
    joint: Joint,
    names: list[str],
    choices: edits.Form | None,
) -> list[fx.Node]:
    """The nodes to save, in the partition's graph or a copy.

    `choices` is None for PyTorch's own plan, which needs no edit.
    """
    if choices is None:
        return joint.named(names)
    return edits.finished(_edited(partition, compilation, joint, choices), names)


def _edited(
    partition: Partition, compilation: Compilation, joint: Joint, choices: edits.Form
) -> Edit:
    risky = AtRisk.of(partition.joint, partition.default_cut)
    return edits.edited(joint, choices, compilation.for_inductor, risky)


def _extra_cost(description: Description, whole: RewrittenGraph | None) -> int:
    """A rewrite is never free, so that nothing is rewritten that need not be."""
    if whole is None:
        return 0
    return max(description.work - whole.description.work, description.work // _LEAST_EXTRA, 1)


def described(joint: Joint, saved: list[str], compilation: Compilation) -> Description:
    """The graph as it is, for a look at one choice."""
    return describe(joint, joint.named(saved), backend_of(joint, compilation))


def backend_of(joint: Joint, compilation: Compilation) -> Backend:
    if not compilation.for_inductor:
        return Backend()
    from haversack.pytorch.compat import inductor  # It takes a second to import.

    return Backend(fuses=True, channels_last=inductor.prefers_channels_last(joint.module))
