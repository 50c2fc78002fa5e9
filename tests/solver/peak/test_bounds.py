"""The lower bound and its parts, against trying everything."""

import itertools
import random

import numba
import pytest

from benchmarks.planner.graphs import full_size
from haversack_solver.peak.bounds import flow
from haversack_solver.peak.bounds.branching import branched
from haversack_solver.peak.bounds.cuts import Cuts
from haversack_solver.peak.bounds.mixture import Mixture
from haversack_solver.peak.bounds.pricing import blend
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.solver import solve
from haversack_solver.workspace import Workspace
from tests.solver.peak.graphs import every_plan, priced_graph, random_graph


@pytest.mark.parametrize("make", [random_graph, priced_graph])
@pytest.mark.parametrize("seed", range(100, 160))
def test_no_plan_costs_less_than_the_bound(make, seed):
    graph = make(3 + seed % 6, seed, unit=random.Random(seed).choice([1, 1000, 2**42]))
    plans, cuts = every_plan(graph), Cuts(graph, Workspace())
    peaks, unlimited = sorted({peak for peak, _ in plans}), cuts.units.total + 1
    for limit in peaks[:: len(peaks) // 6 + 1]:
        # With no plan to stop at, the bound goes as high as it can.
        room, until = cuts.units.of_bytes(limit), cuts.work + 10**7
        bound = branched(
            cuts, room, blend(cuts, room, unlimited, until), until, lambda _: unlimited
        )
        assert cuts.units.to_cost(bound) <= min(cost for peak, cost in plans if peak <= limit)


@pytest.mark.parametrize("seed", range(20))
def test_a_peak_is_proven_out_of_reach_only_if_it_is(seed):
    graph = priced_graph(7, seed)
    lowest = min(every_plan(graph))[0]
    answers = [solve(GraphProblem.of(graph, peak), Workspace()) for peak in (1, lowest)]
    assert [answer.out_of_reach for answer in answers] == [True, False]


def test_a_transformers_plan_is_proven_within_3_percent():
    answer = solve(GraphProblem.of(full_size("llama-1b"), 9 * 10**9), Workspace())
    assert answer.fits
    assert 0 < answer.lower_bound <= answer.cost <= 1.03 * answer.lower_bound


@numba.njit
def fill(network, count, arcs):
    flow.clear(network)
    for _ in range(count - 2):
        flow.add_node(network)
    for tail, head, room in arcs:
        flow.add_arc(network, tail, head, room)


@pytest.mark.parametrize("seed", range(40))
def test_the_flow_is_that_of_the_smallest_cut(seed):
    rng = random.Random(seed)
    count = rng.randint(3, 10)
    arcs = [(rng.randrange(1, count), rng.randrange(count), rng.randrange(20)) for _ in range(30)]
    network = flow.empty(count, len(arcs))
    fill(network, count, tuple(arcs))
    while not flow.advance(network):
        pass

    def size(sides):
        return sum(room for tail, head, room in arcs if sides[tail] and not sides[head])

    cuts = ((False, True, *sides) for sides in itertools.product([False, True], repeat=count - 2))
    found = network.nodes["distance"][:count] == count
    assert network.nodes[flow.SINK]["excess"] == size(found) == min(map(size, cuts))


def test_a_mixture_blends_plans_that_overrun_at_different_moments():
    mixture = Mixture([0, 60, 90], highest_price=1000)
    mixture.add_moment([2, -2, 0])
    assert (mixture.solve(), mixture.shares(12)) == ((30, [15]), {0: 6, 1: 6})
    mixture.add_moment([1, 1, -1])
    assert (mixture.solve(), mixture.shares(12)) == ((60, [15, 30]), {0: 3, 1: 3, 2: 6})
