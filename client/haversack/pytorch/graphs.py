"""Takes each of a registration's graphs through its policy, and says what happened to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from haversack.errors import warn
from haversack.pytorch import recorder
from haversack.pytorch.apply.surroundings import watched
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.compilation import Compilation, Notes, next_name, takes_activations
from haversack.pytorch.compat.partition import Joint, Partition, is_nested
from haversack.pytorch.policies.budget import BudgetPolicy
from haversack.pytorch.policies.peak import PeakPolicy
from haversack.pytorch.report import GraphReport, from_cache, log, to_plain
from haversack.settings import Settings
from haversack_solver.peak.plan import GraphPlan


class Graphs:
    def __init__(
        self, settings: Settings, observers: Sequence[Callable[[GraphReport], None]]
    ) -> None:
        self._settings, self._observers = settings, observers
        self._planner = settings.planner()
        self._warned_of_parts = False
        self.reports: list[GraphReport] = []

    def choose(self, partition: Partition, compilation: Compilation) -> list[fx.Node]:
        settings = self._settings
        if settings.peak is not None and is_nested():
            return partition.default_cut  # The graph around it decides.
        name, is_further_part = next_name()
        kind = BudgetPolicy if settings.peak is None else PeakPolicy
        policy = kind(partition, compilation, self._planner, settings)
        choice = policy.choose(name)
        report = choice.report
        if settings.record is not None:
            file = recorder.record(settings.record, policy, report, settings.effort)
            report = replace(report, recording=file)
        note = {
            "report": to_plain(report),
            "warnings": choice.warnings,
            "returns_loss": _returns_loss(partition.joint),
        }
        compilation.notes.append(note)
        self._add(report, note, is_further_part)
        return policy.apply()

    def recall(self, notes: Notes) -> None:
        for note in notes:
            name, is_further_part = next_name()
            self._add(from_cache(name, note["report"]), note, is_further_part)

    def watch(self, compiled: Callable[..., Any], notes: Notes) -> Callable[..., Any]:
        report = self.reports[-1] if notes else None
        if report is None or not isinstance(plan := report.plan, GraphPlan):
            return compiled
        # At worst, the surroundings hold all that is saved once more.
        has_room = plan.peak_bytes + plan.saved_bytes <= (report.budget_bytes or plan.peak_bytes)
        return compiled if has_room else watched(compiled, report.name, plan.saved_bytes)

    def close(self) -> None:
        self._planner.close()

    def _add(self, report: GraphReport, note: dict[str, Any], is_further_part: bool) -> None:
        for warning in note["warnings"]:
            warn(f"graph {report.name}{warning}")
        log(report)
        if report.recording is not None:
            log(f"graph {report.name}: recorded in {report.recording}")
        if self._settings.peak is not None and not self._warned_of_parts:
            self._warn_if_part_of_a_step(report.name, is_further_part, note["returns_loss"])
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


def _returns_loss(joint: Joint) -> bool:
    """Whether one of the results that take a gradient is a single number."""
    tangents = (node.meta["val"] for node in joint.backward if node.name.startswith("tangents"))
    return any(isinstance(each, Tensor) and nodes.hint(each.numel()) == 1 for each in tangents)
