"""The frontier of random steps, against every plan."""

import itertools

import pytest

from benchmarks.planner.graphs import full_size
from haversack_solver.peak import frontier, solver
from haversack_solver.peak.problem import FrontierProblem, Graph, GraphProblem
from haversack_solver.workspace import Workspace
from tests.solver.peak.graphs import every_timeline, priced_graph, random_graph


def points_of(graph):
    return frontier.solve(FrontierProblem.of(graph), Workspace()).points


def axes(graph, plan):
    return plan.peak_bytes, plan.cost, int(graph.sizes[list(plan.saved)].sum())


@pytest.mark.parametrize("make", [random_graph, priced_graph])
@pytest.mark.parametrize("seed", range(12))
def test_it_reaches_the_best_of_each_axis_and_its_bounds_hold(make, seed):
    graph = make(8, seed)
    plans = {axes(graph, timeline) for timeline in every_timeline(graph)}
    points = points_of(graph)
    found = [axes(graph, point) for point in points]
    assert found == sorted(found)
    for axis in range(3):
        assert min(each[axis] for each in found) <= 1.02 * min(each[axis] for each in plans)
    for one, other in itertools.permutations(found, 2):
        assert not all(a <= b for a, b in zip(one, other, strict=True))
    for point in points:
        assert point.lower_bound <= min(cost for peak, cost, _ in plans if peak <= point.peak_bytes)


@pytest.mark.slow
def test_the_cheapest_point_for_a_peak_is_about_as_good_as_a_solve_of_its_own():
    graph = full_size("unet")
    points = points_of(graph)
    least = itertools.accumulate((point.cost for point in points), min)
    for point, cost in zip(points, least, strict=True):
        own = solver.solve(GraphProblem.of(graph, point.peak_bytes), Workspace())
        assert cost < point.cost or cost <= 1.02 * own.cost


def test_an_empty_graph_has_one_point():
    [point] = points_of(Graph.of(0))
    assert (point.saved, point.peak_bytes, point.cost) == ((), 0, 0)
