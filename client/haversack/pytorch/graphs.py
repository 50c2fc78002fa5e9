"""Takes each of a registration's graphs through its policy, and says what happened to it.

`compat.hook` calls `Graphs` at these points of a compilation:

    prepare   AOTAutograd has traced the joint graph
    choose    the partitioner asks which tensors to save: a stored plan, or else a policy, answers
    recall    instead of those two, if PyTorch's compile cache already has the graph
    watch     the graph is compiled, and may be wrapped

All that a later run must know about a graph goes into a **note**, a plain dict that PyTorch's cache
and the plan store keep. A graph without gradients takes the two `without_backward` methods.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from haversack import progress
from haversack.errors import brief, warn
from haversack.forms import in_words
from haversack.log import log
from haversack.pytorch import recording, store
from haversack.pytorch.analysis import reruns
from haversack.pytorch.analysis.description import main_device
from haversack.pytorch.check.surroundings import with_memory_warnings
from haversack.pytorch.compat.compilation import (
    Compilation,
    Notes,
    PendingCompile,
    next_name,
    takes_activations,
)
from haversack.pytorch.compat.partition import Joint, Partition, is_nested
from haversack.pytorch.offload import host
from haversack.pytorch.offload.operators import with_handles_unhooked
from haversack.pytorch.offload.stages import Transfer
from haversack.pytorch.policies import advice
from haversack.pytorch.policies.base import SearchingPolicy
from haversack.pytorch.policies.budget import BudgetPolicy
from haversack.pytorch.policies.candidates import TrainingForm, apply_plan, planned_trial
from haversack.pytorch.policies.forward_only import ForwardPolicy
from haversack.pytorch.policies.memory import MemoryPolicy
from haversack.pytorch.policies.peak import PeakPolicy
from haversack.pytorch.report import GraphReport, Outcome, from_cache, to_plain
from haversack.pytorch.rewrites import checkpoints, edits
from haversack.settings import Settings
from haversack.sizes import format_size
from haversack.step import forward_only
from haversack_solver.peak.plan import GraphPlan
from haversack_solver.peak.timeline import simulate


class Graphs:
    """The hook's `Listener`: plans each graph that PyTorch compiles, and keeps the reports."""

    def __init__(
        self, settings: Settings, observers: Sequence[Callable[[GraphReport], None]]
    ) -> None:
        self._settings = settings
        self._observers = observers
        self.planner = settings.planner()
        self.store = store.for_job(settings, self.planner)
        self._warned_of_parts = False
        self.reports: list[GraphReport] = []

    def prepare(self, joint: fx.Graph, compilation: Compilation) -> None:
        if self._settings.peak is not None:
            self.store.fetch()
            self.planner.expect_graphs()
        if not compilation.pending or compilation.pending.reads_attributes:
            return
        allowed = reruns.analyze(joint, compilation.for_inductor)
        # What is kept in a checkpoint's place must be free to go, whenever memory runs short.
        must_keep = self._settings.keep_checkpoints or compilation.pending.keeps_checkpoints
        if allowed.with_any_plan and not must_keep:
            compilation.undoes_checkpoints = checkpoints.undo(joint)
        if allowed.has_draws_in_kernels and not compilation.undoes_checkpoints:
            allowed = allowed._replace(with_any_plan=False)
        compilation.reruns = allowed

    def choose(self, partition: Partition, compilation: Compilation) -> list[fx.Node]:
        settings = self._settings
        pending = compilation.pending
        limits_peak = bool(settings.peak or settings.memory)
        if limits_peak and is_nested():
            return partition.default_cut  # The graph around it decides.
        if settings.memory and pending is None:
            return partition.default_cut  # Not from Dynamo, so the job never sees its calls.
        may_store = limits_peak and not settings.record
        name, is_further_part = next_name()
        try:
            key = store.graph_key(partition, compilation) if may_store else None
            entry = self.store.read(key, lambda each: _is_sound(each, partition, compilation))
            if entry and _fits_on_host(entry, partition):
                note = entry["note"]
                report = from_cache(name, note["report"])
                saved = _apply_stored(entry, partition, compilation)
            else:
                saved, report, note = self._plan(partition, compilation, name, key)
        except Exception as error:  # No fault of Haversack's may stop a job.
            if settings.raises or not partition.has_default():
                raise
            compilation.give_up()
            saved = partition.default_cut
            report = GraphReport(name, Outcome.NOT_PLANNED)
            warning = f": the limit is not enforced, because of {brief(error)}"
            note = _note(report, [warning], returns_loss=True)
        compilation.notes.append(note)
        self._add(report, note, is_further_part, pending)
        return saved

    def _policy_for(
        self, partition: Partition, compilation: Compilation
    ) -> BudgetPolicy | PeakPolicy | MemoryPolicy:
        settings = self._settings
        if compilation.pending:
            return MemoryPolicy(partition, compilation, self.planner, settings, compilation.pending)
        if settings.peak is not None:
            return PeakPolicy(partition, compilation, self.planner, settings)
        return BudgetPolicy(partition, compilation, self.planner, settings)

    def _plan(
        self, partition: Partition, compilation: Compilation, name: str, key: str | None
    ) -> tuple[list[fx.Node], GraphReport, dict[str, Any]]:
        """Plan the graph, and store that under `key`. Returns the saved nodes, report and note."""
        settings = self._settings
        policy = self._policy_for(partition, compilation)
        with progress.shown(f"planning graph {name}"):
            choice = policy.choose(name)
        progress.set_stage("building the kernels")
        report = choice.report
        if settings.record is not None:
            file = recording.record(settings.record, policy, report, settings, self.planner)
            report = replace(report, recording=file)
        note = _note(report, choice.warnings, advice.returns_loss(partition.joint))
        if isinstance(policy, MemoryPolicy):
            note["figures"] = policy.figures().to_plain()
        if isinstance(policy, SearchingPolicy):
            found = policy.found
            chosen = found.candidate
            note["rewrites"] = chosen.form.notes
            if found.depends_on_host:
                compilation.keep_out_of_cache()
            if chosen.form.check_failure is None and found.is_final:
                entry = {
                    "note": note,
                    "transfers": chosen.transfers,
                    "saved": chosen.names,
                    "form": policy.choices,
                }
                self.store.write(key, entry)
        return policy.apply(), report, note

    def recall(self, notes: Notes, pending: PendingCompile | None) -> None:
        for note in notes:
            name, is_further_part = next_name()
            self._add(from_cache(name, note["report"]), note, is_further_part, pending)

    def watch(self, compiled: Callable[..., Any], notes: Notes) -> Callable[..., Any]:
        if not notes:
            return compiled
        report = self.reports[-1]
        plan = report.plan
        compiled = edits.wrap_compiled(compiled, report.name, notes[-1]["rewrites"])
        if not isinstance(plan, GraphPlan):
            return compiled
        if plan.offloaded_bytes:
            compiled = with_handles_unhooked(compiled)
        if self._settings.memory:
            return compiled
        # Under `peak`, the code around the graph may at worst hold all that is saved once more.
        has_room = plan.peak_bytes + plan.saved_bytes <= (report.budget_bytes or plan.peak_bytes)
        return (
            compiled if has_room else with_memory_warnings(compiled, report.name, plan.saved_bytes)
        )

    def without_backward(self, joint: Joint, compilation: Compilation) -> fx.GraphModule:
        settings = self._settings
        pending = compilation.pending
        # A share of a training graph's peak means nothing here, so only a size counts.
        peak_bytes = settings.peak.in_bytes(0) if settings.peak and not settings.peak.share else 0
        if not settings.chunk or not (pending or peak_bytes):
            return joint.module
        try:
            if not edits.has_forms(joint, compilation.for_inductor):
                return joint.module
            policy = ForwardPolicy(joint, compilation, settings)
            policy.choose(forward_only.room_of(pending.request) if pending else peak_bytes)
            figures = policy.figures(pending.dims).to_plain() if pending else None
        except Exception as error:  # No fault of Haversack's may stop a job.
            if settings.raises:
                raise
            warn(f"a graph without gradients is left as it is, because of {brief(error)}")
            return joint.module
        edit = policy.chosen.edit
        line = ""
        rewrites = {}
        if edit:
            words = in_words(edit.summary.loss_chunks, edit.summary.rewrites)
            line = ", ".join([f"peak {format_size(policy.peak_bytes)} without gradients", *words])
            rewrites = edit.notes
        compilation.notes.append(
            {"figures": figures, "line": line, "warnings": policy.warnings, "rewrites": rewrites}
        )
        return policy.apply()

    def watch_without_backward(
        self, compiled: Callable[..., Any], notes: Notes, pending: PendingCompile | None
    ) -> Callable[..., Any]:
        for note in notes:
            name, _ = next_name()
            for warning in note["warnings"]:
                warn(f"graph {name}{warning}")
            if note["line"]:
                log(f"graph {name}: {note['line']}")
            if pending:
                pending.name = name
                pending.figures = note["figures"]
            compiled = edits.wrap_compiled(compiled, name, note["rewrites"])
        return compiled

    def close(self) -> None:
        self.planner.close()

    def _add(
        self,
        report: GraphReport,
        note: dict[str, Any],
        is_further_part: bool,
        pending: PendingCompile | None,
    ) -> None:
        """Log and list a graph, whether it was planned now or earlier."""
        if pending:
            report = replace(report, sizes=tuple(pending.dims.values()))
        for warning in note["warnings"]:
            warn(f"graph {report.name}{warning}")
        log(report)
        if report.recording is not None:
            log(f"graph {report.name}: recorded in {report.recording}")
        if self._settings.peak is not None and not self._warned_of_parts:
            self._warn_if_part_of_a_step(report.name, is_further_part, note["returns_loss"])
        if pending:
            pending.name = report.name
            pending.figures = note["figures"]
        self.reports.append(report)
        for observer in self._observers:
            observer(report)

    def _warn_if_part_of_a_step(self, name: str, is_further_part: bool, returns_loss: bool) -> None:
        if returns_loss and not (is_further_part or takes_activations()):
            return
        self._warned_of_parts = True
        cause = "" if returns_loss else ": the loss is computed outside it"
        warn(
            f"graph {name} is only a part of its training step{cause}. peak leaves out uncompiled "
            "code, and limits each of several graphs separately, so what they hold adds up. "
            "Compile the model and its loss without graph breaks, or give each graph its share"
        )


def _fits_on_host(entry: dict[str, Any], partition: Partition) -> bool:
    """Whether the host has the room today that a stored plan counts on."""
    if not entry["transfers"]:
        return True
    pool = host.of(main_device(partition.joint.forward))
    needed = entry["note"]["report"]["plan"]["offloaded_bytes"]
    return pool is not None and needed <= pool.room.limit_bytes


def _is_sound(entry: dict[str, Any], partition: Partition, compilation: Compilation) -> bool:
    """Whether a plan from elsewhere saves all that may not be recomputed."""
    try:
        if entry["form"] is None:
            return bool(entry["saved"] == [node.name for node in partition.default_cut])
        form = TrainingForm(partition, compilation, (), entry["form"])
        description = form.description
        plan = simulate(description.graph, description.tensors_of(entry["saved"]))
        return bool(entry["saved"] == description.backward_inputs(plan.saved))
    except Exception:  # Whatever is wrong with it, the graph is planned anew.
        return False


def _apply_stored(
    entry: dict[str, Any], partition: Partition, compilation: Compilation
) -> list[fx.Node]:
    """Apply a plan from the store, and return the nodes to save."""
    transfers = [Transfer(*each) for each in entry["transfers"]]
    if transfers:
        compilation.keep_out_of_cache()
    if entry["form"] is None:  # It is PyTorch's own plan.
        compilation.adopt(compilation.trial(False))
    else:
        compilation.adopt(planned_trial(compilation, transfers))
    return apply_plan(partition, compilation, partition.joint, entry["saved"], entry["form"])


def _note(report: GraphReport, warnings: list[str], returns_loss: bool) -> dict[str, Any]:
    """What stays with a graph in the compile cache."""
    return {
        "report": to_plain(report),
        "warnings": warnings,
        "returns_loss": returns_loss,
        "figures": None,
        "rewrites": {},
    }
