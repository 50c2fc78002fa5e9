"""The choice among keeping, recomputing and offloading, against trying everything."""

import random
import statistics
from dataclasses import replace

import numpy as np
import pytest

from haversack_solver.errors import BadPlan, InvalidProblem
from haversack_solver.peak import frontier
from haversack_solver.peak.plan import checked_timeline
from haversack_solver.peak.problem import FrontierProblem, Graph, GraphProblem
from haversack_solver.peak.search import ledger, state
from haversack_solver.peak.solver import solve
from haversack_solver.peak.timeline import simulate
from haversack_solver.workspace import Workspace
from tests.solver.peak.graphs import every_plan, offloading_graph

# Four operations in a row, and four that read their results in reverse. Each is a stage.
CHAIN = {
    "forward_operations": 4,
    **dict.fromkeys(["flops", "moved_bytes", "scratch_bytes"], (0,) * 8),
    "sizes": [1000, 100, 10, 1],
    "producers": [0, 1, 2, 3],
    "readers": [1, 2, 3, 4, 5, 6, 7],
    "read_tensors": [0, 1, 2, 3, 2, 1, 0],
    "must_save": [0, 1, 2, 3],
    "host_bytes": 1100,
    "transfer_costs": [500, 50, 5, 1],
    "stage_starts": range(8),
    "stage_costs": [0, 450, 50, 0, 0, 20, 500, 0],
}


def test_a_tensor_in_flight_is_on_the_device_and_a_copy_costs_what_is_not_hidden():
    timeline = simulate(Graph.of(**CHAIN), range(4), [0, 1, 3])
    assert timeline.offloaded == [0, 1]  # No stage of the forward pass follows the last one's.
    assert timeline.live_bytes == [1000, 1100, 110, 11, 11, 110, 1100, 1000]
    assert timeline.waiting == (500 - 450) + (50 - 20)
    assert timeline.cost == timeline.waiting + (10 + 1) + (1 + 1)


@pytest.mark.parametrize("seed", range(30))
def test_the_ledger_follows_the_simulation_through_any_changes(seed):
    rng = random.Random(seed)
    graph = offloading_graph(rng.choice([5, 20, 150]), seed)
    books = state.build(graph, Workspace())
    ledger.open_books(books)
    marks = np.ones((2, graph.forward_tensors), bool)
    for _ in range(15):
        chance = rng.choice([0.02, 0.2, 0.5])
        marks ^= [[rng.random() < chance for _ in row] for row in marks]
        ledger.adopt(books, marks.ravel())
        timeline = simulate(graph, *(row.nonzero()[0].tolist() for row in marks))
        totals, on_host = books.totals[0], graph.sizes[timeline.offloaded].sum()
        assert (totals["peak"], totals["cost"]) == (timeline.peak_bytes, timeline.cost)
        assert totals["host_room"] == graph.host_bytes - on_host


@pytest.mark.slow
def test_plans_are_nearly_the_best_and_no_plan_costs_less_than_their_bound():
    ratios, offloading = [], 0
    for seed in range(40):
        graph = offloading_graph(8, seed)
        plans = every_plan(graph)
        peaks = sorted({peak for peak, _ in plans})
        assert solve(GraphProblem.of(graph, 0), Workspace()).peak_bytes == peaks[0]
        for limit in (peaks[len(peaks) * eighths // 8] for eighths in (0, 1, 2, 4)):
            answer = solve(GraphProblem.of(graph, limit), Workspace())
            least = min(cost for peak, cost in plans if peak <= limit)
            assert answer.fits
            assert answer.lower_bound <= least <= answer.cost
            ratios.append((answer.cost + 1) / (least + 1))
            offloading += bool(answer.offloaded)
    assert offloading > 25
    assert max(ratios) < 1.1
    assert statistics.mean(ratios) < 1.005


def test_a_frontier_reaches_below_that_of_the_device_alone():
    graph = offloading_graph(40, 1).changed(host_bytes=10**9)
    alone, both = (
        frontier.solve(FrontierProblem.of(each, effort=300_000), Workspace()).points[0]
        for each in (graph.changed(host_bytes=0), graph)
    )
    assert not alone.offloaded
    assert both.offloaded
    assert both.peak_bytes < alone.peak_bytes


def test_a_plan_that_fits_is_a_start_that_the_answer_is_no_worse_than():
    graph = offloading_graph(40, 1).changed(host_bytes=10**9)
    first = solve(GraphProblem.of(graph, 0), Workspace())
    start = {"start": first.saved, "start_offloaded": first.offloaded}
    second = solve(GraphProblem.of(graph, first.peak_bytes, effort=0, **start), Workspace())
    assert second.fits
    assert second.cost <= first.cost


def test_a_plan_that_overfills_the_host_is_refused():
    problem = GraphProblem.of(Graph.of(**CHAIN), 1100)
    answer = solve(problem, Workspace())
    assert answer.offloaded == (0,)
    both = replace(answer, offloaded=(0, 1))
    with pytest.raises(BadPlan, match="more than host_bytes"):
        checked_timeline(replace(problem, graph=problem.graph.changed(host_bytes=1000)), both)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stage_starts": [0, 1, 2, 3, 5, 6, 7, 8]}, r"stage_starts\[7\] is not an operation"),
        ({"stage_starts": [0, 3], "stage_costs": [0, 0]}, "first operation of each pass"),
        ({"stage_costs": [1]}, "stage_costs has 1"),
        ({"transfer_costs": [1]}, "transfer_costs has 1"),
        ({"transfer_costs": [2**58, 1, 0, 0]}, r"past 2\*\*58"),
        ({"host_bytes": -1}, "host_bytes must be"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InvalidProblem, match=message):
        Graph.of(**CHAIN | change)
