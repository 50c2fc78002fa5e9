"""A form of a training graph, and the plans of it that have been checked.

A form is a copy of the graph after some rewrites, with its description for the cost model. The
original form has no optional rewrite, and leads to the others through `forms`. A candidate is a
plan of one form, with the peak that the backend's code really holds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from torch import fx

from haversack import progress
from haversack.pytorch.analysis import tiny_tensors
from haversack.pytorch.analysis.at_risk import AtRisk
from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.analysis.corrections import CheckedMemory
from haversack.pytorch.analysis.description import Backend, Description, describe
from haversack.pytorch.check.halves import check
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.compilation import Compilation, TrialLowering
from haversack.pytorch.compat.partition import Choose, Joint, Partition
from haversack.pytorch.offload import halves
from haversack.pytorch.offload.host import HostPool
from haversack.pytorch.offload.stages import Transfer, transfers_of, with_stages
from haversack.pytorch.policies.forms import Forms
from haversack.pytorch.rewrites import edits
from haversack.pytorch.rewrites.interface import Edit
from haversack_solver.columns import Column
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate

# A rewritten graph is taken to cost at least 1/1000 more, whatever its estimate.
_MIN_EXTRA_DIVISOR = 1000


@dataclass(frozen=True)
class Candidate:
    """One plan of one form of a graph, with its memory by the cost model and by the check."""

    form: TrainingForm
    names: list[str]
    """The names of all the nodes that the backward pass is handed."""
    timeline: Timeline
    """The plan as the cost model runs it, with the margins and corrections of its problem."""
    trial: TrialLowering
    """The backend's work on the plan, which the compilation takes over if the plan is chosen."""
    checked: CheckedMemory | None
    """What the plan held on fake tensors. None if it could not be checked."""
    problem: GraphProblem | None = None
    """The problem that the plan answers. None for PyTorch's own plan."""
    lower_bound: int = 0
    """No plan that answers the problem costs less."""
    offsets: Column | None = None
    """The `CallLimit.offsets` that `problem` adds to its description's corrections."""

    @property
    def peak_bytes(self) -> int:
        if self.checked is None:
            return self.timeline.peak_bytes
        if self.checked.is_partial:
            return max(self.checked.peak_bytes, self.timeline.peak_bytes)
        return self.checked.peak_bytes

    @property
    def transfers(self) -> list[Transfer]:
        return transfers_of(self.form.description, self.timeline)

    @property
    def cost(self) -> int:
        return self.timeline.cost + self.form.summary.extra_cost


class TrainingForm:
    """One form of the graph, which makes and checks candidates. It edits only a copy.

    Args:
        partition: The job's graph, with PyTorch's own plan.
        compilation: The compilation that it is a part of.
        also: The names of further nodes that a plan must be able to save.
        choices: The rewrites' choices. Without any, this is the original form.
        original: The original form, if this is another.
    """

    def __init__(
        self,
        partition: Partition,
        compilation: Compilation,
        also: Iterable[str] = (),
        choices: edits.Choices | None = None,
        original: TrainingForm | None = None,
    ) -> None:
        self._partition = partition
        self._compilation = compilation
        self._original = original or self
        self.choices = choices or {}
        edit = _edited(partition, compilation, partition.joint.copy(), self.choices)
        joint = edit.joint
        self.joint = joint
        self.notes = edit.notes
        self._renamed = edit.renamed

        present = {node.name for node in joint.graph.nodes}
        default = self.renamed(node.name for node in partition.default_cut)
        self.default_names = [name for name in default if name in present]
        """What PyTorch's own plan saves."""
        early = [*edit.early, *joint.named([*self.default_names, *self.renamed(also)])]
        description = describe(joint, early, backend_of(joint, compilation))
        self.description = tiny_tensors.fix_to_default(description, self.default_names)
        self.summary = replace(edit.summary, extra_cost=_extra_cost(description, original))

        self._host: HostPool | None = None
        self._max_offload_bytes = 0
        if original is not None and original._host is not None:
            host = original._host
            self.description = with_stages(self.description, host, original._max_offload_bytes)

        self.checked_plans = 0
        """The original form counts those of all forms."""
        self.has_broken_rewrite = False
        """Whether the code of a rewritten form could not be generated."""
        self.check_failure: Exception | None = None
        # Without the data, the generated code cannot run.
        self._can_check = not any(map(nodes.has_unknown_size, joint.graph.nodes))

    @cached_property
    def forms(self) -> Forms[TrainingForm]:
        """This form and those that the rewrites offer. Ask only the original form."""
        partition = self._partition
        compilation = self._compilation

        def build(choices: edits.Choices) -> TrainingForm:
            return TrainingForm(partition, compilation, choices=choices, original=self)

        return Forms(partition.joint, compilation.for_inductor, self, build)

    @property
    def for_inductor(self) -> bool:
        return self._compilation.for_inductor

    @cached_property
    def must_agree(self) -> bool:
        """Whether the ranks are to settle on one plan for this graph."""
        joint = self._partition.joint
        return joint.is_shared and any(
            OperatorCall.at(node).is_collective for node in joint.graph.nodes
        )

    @property
    def results(self) -> Column:
        """The tensors that the forward pass returns."""
        graph = self.description.graph
        return graph.outputs[graph.outputs < graph.forward_tensors]

    @property
    def outputs_and_tangents(self) -> Column:
        """The results, and their incoming gradients."""
        return np.union1d(self.results, self.description.tangents).astype(np.int64)

    def refuse_rewrites(self, failure: Exception) -> None:
        self.forms.failure = failure
        self.has_broken_rewrite = True

    def allow_offloading(self, host: HostPool, host_bytes: int) -> None:
        """Let the plans of every form offload up to `host_bytes`."""
        self._host = host
        self._max_offload_bytes = host_bytes
        for form in self.forms.built:
            form.description = with_stages(form.description, host, host_bytes)

    def saved_on_device_bytes(self, plan: Timeline) -> int:
        """The bytes that the plan saves, besides its results and what it offloads."""
        graph = self.description.graph
        kept = np.setdiff1d(plan.saved, [*graph.outputs, *plan.offloaded]).astype(np.int64)
        return int(graph.sizes[kept].sum())

    @cached_property
    def default_timeline(self) -> Timeline:
        """PyTorch's own plan, by the cost model."""
        return simulate(self.description.graph, self.description.tensors_of(self.default_names))

    @cached_property
    def default(self) -> Candidate:
        """PyTorch's own plan, checked. Ask only the original form."""
        timeline = self.default_timeline
        names = [node.name for node in self._partition.default_cut]
        trial = self._compilation.trial(is_planned=False)
        checked = self._check(trial, lambda joint: joint.named(names))
        return Candidate(self, names, timeline, trial, checked)

    def check_plan(
        self, problem: GraphProblem, saved: Iterable[int], offloaded: Iterable[int] = ()
    ) -> Candidate:
        """Check the plan that saves and offloads these tensors, as an answer to `problem`."""
        timeline = simulate(problem.graph, saved, offloaded)
        names = self.description.backward_inputs(timeline.saved)
        trial = planned_trial(self._compilation, transfers_of(self.description, timeline))

        def apply(joint: Joint) -> list[fx.Node]:
            return apply_plan(self._partition, self._compilation, joint, names, self.choices)

        checked = self._check(trial, apply)
        return Candidate(self, names, timeline, trial, checked, problem)

    def renamed(self, names: Iterable[str]) -> list[str]:
        """The nodes of the job's graph, as they are called in this form's copy."""
        return [self._renamed.get(name, name) for name in names]

    def _check(self, trial: TrialLowering, choose: Choose) -> CheckedMemory | None:
        if not self._can_check:
            return None
        self._original.checked_plans += 1
        progress.set_stage(f"checking plan {self._original.checked_plans}")
        try:
            return check(self._partition, self._compilation, trial, choose, self.description.device)
        except Exception as error:  # The cost model still gives a plan.
            self._can_check = False
            self.check_failure = error
            return None


def planned_trial(compilation: Compilation, transfers: Sequence[Transfer]) -> TrialLowering:
    """The backend's work on a plan of Haversack's, with the copies for what it offloads."""
    return compilation.trial(is_planned=True, edit_halves=partial(halves.insert, transfers))


def apply_plan(
    partition: Partition,
    compilation: Compilation,
    joint: Joint,
    names: list[str],
    choices: edits.Choices | None,
) -> list[fx.Node]:
    """Edit a graph for a plan, and return the nodes to save.

    Args:
        partition: The job's graph, with PyTorch's own plan.
        compilation: The compilation that it is a part of.
        joint: The graph to edit: the partition's own, or a copy.
        names: As in `Candidate`.
        choices: The rewrites' choices. None for PyTorch's own plan, which needs no edit.
    """
    if choices is None:
        return joint.named(names)
    return edits.finish_edit(_edited(partition, compilation, joint, choices), names)


def _edited(
    partition: Partition, compilation: Compilation, joint: Joint, choices: edits.Choices
) -> Edit:
    risky = AtRisk.of(partition.joint, partition.default_cut)
    return edits.apply_rewrites(joint, choices, compilation.for_inductor, risky)


def _extra_cost(description: Description, original: TrainingForm | None) -> int:
    """A rewrite is never free, so that nothing is rewritten that need not be."""
    if original is None:
        return 0
    min_cost = max(description.total_cost // _MIN_EXTRA_DIVISOR, 1)
    return max(description.total_cost - original.description.total_cost, min_cost)


def backend_of(joint: Joint, compilation: Compilation) -> Backend:
    if not compilation.for_inductor:
        return Backend()
    from haversack.pytorch.compat import inductor  # It takes a second to import.

    return Backend(fuses=True, channels_last=inductor.prefers_channels_last(joint.module))
