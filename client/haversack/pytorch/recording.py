"""Writes a graph's recording, without changing its plan."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

from haversack._version import __version__
from haversack.errors import warn
from haversack.offers import Offer
from haversack.planning import Planner
from haversack.pytorch.naming.graphs import module_of, names_in, operator_of
from haversack.pytorch.policies.base import SearchingPolicy
from haversack.pytorch.policies.budget import BudgetPolicy
from haversack.pytorch.policies.candidates import TrainingForm
from haversack.pytorch.report import GraphReport
from haversack.recordings import recording
from haversack.recordings.recording import RecordedGraph, RecordedKnapsack, Recording
from haversack.settings import Settings
from haversack_solver import REVISION
from haversack_solver.knapsack.plan import Plan
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import simulate


def record(
    folder: Path,
    policy: BudgetPolicy | SearchingPolicy,
    report: GraphReport,
    settings: Settings,
    planner: Planner,
) -> Path | None:
    """Write one graph's recording. Returns the file, or None after a warning.

    Args:
        folder: Where to write it.
        policy: The policy that has planned the graph.
        report: What came of that.
        settings: The arguments of `register`.
        planner: Finds which further forms of the graph are worth recording.
    """
    about: dict[str, object] = {
        "graph": report.name,
        "outcome": report.outcome.name,
        "budget": report.budget,
        "haversack": __version__,
        "revision": REVISION,
        "torch": torch.__version__,
    }
    try:
        graph: RecordedGraph | None
        knapsack = _knapsack(policy, report) if isinstance(policy, BudgetPolicy) else None
        try:
            forms = _forms(policy.original, settings, planner)
            graph, *chunked = (_graph(policy, form, report) for form in forms)
        except Exception as error:
            if knapsack is None:
                raise
            graph = None
            chunked = []
            warn(f"graph {report.name}: only its knapsack is recorded, because of {error!r}")
        whole = Recording(knapsack, graph, settings.effort, about, chunked)
        return recording.write(whole, folder, report.name)
    except Exception as error:
        warn(f"graph {report.name} could not be recorded in {folder}: {error}")
        return None


def _forms(whole: TrainingForm, settings: Settings, planner: Planner) -> list[TrainingForm]:
    """The graph's forms that the job has planned, and those on the way to the lowest peak."""

    def lowest(form: TrainingForm) -> Offer[TrainingForm]:
        problem = GraphProblem.of(form.description.graph, 0)
        return Offer(form, planner.plan_peak(problem)[0].peak_bytes, 0)

    if whole.forms.first(settings, 0) is not whole:
        whole.forms.offers(settings, lowest, 0)
    return whole.forms.built


def _knapsack(policy: BudgetPolicy, report: GraphReport) -> RecordedKnapsack | None:
    knapsack = policy.knapsack()
    if knapsack is None:
        return None
    plan = report.plan if isinstance(report.plan, Plan) else None
    return RecordedKnapsack(
        knapsack.sizes,
        knapsack.runtimes,
        [item.name for item in knapsack.items],
        *_labels(knapsack.items),
        knapsack.full_bytes,
        report.pinned_bytes or 0,
        policy.room(knapsack),
        None if plan is None else plan.saved,
    )


def _graph(
    policy: BudgetPolicy | SearchingPolicy, form: TrainingForm, report: GraphReport
) -> RecordedGraph:
    """One form of the graph. Unless the job chose this form, it has PyTorch's own plan."""
    whole = policy.original
    description = form.description
    graph = description.graph
    saved = form.default_names
    asked = None
    start = None
    room = None
    offloaded: Sequence[int] = ()
    start_offloaded: Sequence[int] = ()
    if isinstance(policy, BudgetPolicy):
        if form is whole:
            saved = form.renamed(policy.saved)
    else:
        chosen = policy.found.candidate
        if form in (whole, chosen.form):
            asked = report.budget_bytes or 0
        if form is chosen.form and chosen.problem is not None:
            graph = chosen.problem.graph  # The one that gave the plan, as corrected by then.
            saved = chosen.names
            start = chosen.problem.start
            offloaded = chosen.timeline.offloaded
            start_offloaded = chosen.problem.start_offloaded
            if chosen.offsets is not None and chosen.offsets.any():
                graph = graph.with_room(-chosen.offsets)
                room = chosen.offsets.tolist()
    return RecordedGraph(
        graph,
        [node.name for node in description.tensors[: graph.forward_tensors]],
        *_labels(description.operations[: graph.forward_operations]),
        whole.default.peak_bytes,
        asked,
        simulate(graph, description.tensors_of(saved)).saved,
        whole.default.timeline.saved if form is whole else None,
        start,
        room,
        form.summary,
        offloaded,
        start_offloaded,
        names_in(description),
    )


def _labels(operations: Sequence[fx.Node]) -> tuple[list[str], list[str]]:
    """Their operators, and their modules."""
    return [operator_of(node) for node in operations], [module_of(node) for node in operations]
