"""Gives a traced pass to the peak planner, and turns its answer into a plan.

The planner selects the tensors to save and to offload. A plan says the same by operator: which ones
will be replayed, and before which ones to search autograd's nodes and to evict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from haversack.pytorch.eager.plans import Plan
from haversack.pytorch.eager.trace import MATMUL_WEIGHT, TracedGraph
from haversack.pytorch.offload.host import HostPool
from haversack.pytorch.offload.stages import COPY_LAUNCH
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.stages import Stages
from haversack_solver.peak.timeline import simulate

Solve = Callable[[Graph, int], Callable[[], Selection | None]]
"""Begins to plan a graph for a peak. The function that it returns gives the answer, or None yet."""


def solve_draft(solve: Solve, draft: Plan, host: HostPool | None) -> Generator[None, None, Plan]:
    """Plan a draft that has its trace. Yields while the planner has not answered.

    Without a `host`, nothing is offloaded.
    """
    assert draft.traced is not None
    traced = draft.traced
    graph = traced.graph
    target_bytes = max(draft.start.target_bytes - draft.margin_bytes, 1)
    selection = None
    in_flight_bytes = 0
    if host is None or host.room.is_last_resort:
        selection = yield from _await_selection(solve, graph, target_bytes)
    if host is not None and (selection is None or (draft.needs_offload and not selection.fits)):
        offloading_graph, typical_bytes = with_offloading(traced, host)
        offloading_selection = yield from _await_selection(solve, offloading_graph, target_bytes)
        if selection is None or offloading_selection.peak_bytes < selection.peak_bytes:
            graph = offloading_graph
            selection = offloading_selection
            in_flight_bytes = typical_bytes
    assert selection is not None

    return replace(
        _schedule(draft, traced, graph, selection),
        rise_bytes=selection.peak_bytes + draft.margin_bytes - draft.start.live_bytes,
        in_flight_bytes=in_flight_bytes,
        fits=selection.fits,
    )


def _await_selection(
    solve: Solve, graph: Graph, target_bytes: int
) -> Generator[None, None, Selection]:
    answer = solve(graph, target_bytes)
    while (selection := answer()) is None:
        yield
    return selection


def _schedule(draft: Plan, traced: TracedGraph, graph: Graph, selection: Selection) -> Plan:
    """The planner's choice of tensors, as what there is to do at each operator."""
    timeline = simulate(graph, selection.saved, selection.offloaded)
    is_replayed = np.isin(graph.producers, timeline.rerun)
    replayed = {traced.keys[tensor] for tensor in np.flatnonzero(is_replayed)}
    dropped = replayed - {traced.keys[tensor] for tensor in selection.saved}
    stage_starts = Stages(graph).starts
    offloaded = {
        traced.keys[tensor]: traced.nodes[int(stage_starts[stage])]
        for tensor, stage in timeline.inbound.items()
    }
    evicted = dropped | offloaded.keys()

    replayed_at = {position for position, _ in replayed}
    offloaded_at = {position for position, _ in offloaded}
    released_at = {traced.releases.get(key) for key in evicted}
    depths: dict[int, int] = defaultdict(int)
    for key, position, depth in traced.searches:
        # Fetches are timed by counting all the nodes that unpack something.
        if key in evicted or offloaded:
            depths[position] = max(depths[position], depth)
    entries = [
        replace(
            entry,
            is_replayed=position in replayed_at,
            is_offloaded=position in offloaded_at,
            starts_search=entry.is_in_custom_function or position + 1 in depths,
            search_depth=depths.get(position, 0),
            evicts=position in released_at,
        )
        for position, entry in enumerate(draft.entries)
    ]
    return replace(
        draft,
        entries=entries,
        keeps_all=False,
        dropped=frozenset(dropped),
        offloaded=offloaded,
        last_search_depth=depths.get(len(entries), 0),
    )


def with_offloading(traced: TracedGraph, host: HostPool) -> tuple[Graph, int]:
    """The graph with the prices of copies, and the bytes of a typical tensor that may be copied.

    A value's copy begins only once the script has let go of it. The planner takes it to begin when
    the value is made, so the forward pass leaves room for one more tensor in flight.
    """
    graph = traced.graph
    is_large = graph.sizes >= host.link.min_bytes
    if not is_large.any():
        return graph, 0
    typical_bytes = int(np.median(graph.sizes[is_large]))

    # A stage is a run of operations that takes as long as one typical copy.
    stage_starts = [0]
    stage_costs = [0]
    for number, cost in enumerate(traced.costs):
        is_full = stage_costs[-1] >= host.room.time_for(typical_bytes)
        if number > 0 and (is_full or number == graph.forward_operations):
            stage_starts.append(number)
            stage_costs.append(0)
        stage_costs[-1] += cost

    in_flight = np.where(np.arange(graph.operations) < graph.forward_operations, typical_bytes, 0)
    graph = graph.with_room(in_flight).changed(
        # Against a wait for a copy, a matmul counts only for the time that it takes.
        costs=np.where(graph.flops > 0, graph.costs // MATMUL_WEIGHT, graph.costs),
        host_bytes=host.room.limit_bytes,
        transfer_costs=np.where(is_large, host.room.time_for(graph.sizes) + COPY_LAUNCH, 0),
        stage_starts=stage_starts,
        stage_costs=stage_costs,
    )
    return graph, typical_bytes
