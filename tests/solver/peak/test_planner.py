"""The peak planner on random steps, against the plain simulation of every plan."""

import random

import numpy as np
import pytest

from benchmarks.planner import awkward
from haversack_solver.errors import BadPlan, Cancelled, OutOfWorkspace
from haversack_solver.peak import solver
from haversack_solver.peak.plan import checked_timeline
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.search import ledger, state
from haversack_solver.peak.search.annealer import Annealer
from haversack_solver.peak.timeline import simulate
from haversack_solver.workspace import Workspace
from tests.solver.peak.graphs import every_plan, planned, priced_graph, random_graph


@pytest.mark.slow
@pytest.mark.parametrize("make", [random_graph, priced_graph])
@pytest.mark.parametrize("seed", range(40))
def test_small_graphs_are_within_2_percent_of_the_optimum(make, seed):
    graph = make(9, seed)
    plans = every_plan(graph)
    peaks = sorted({peak for peak, _ in plans})
    assert planned(graph, 0).peak_bytes == peaks[0]
    for limit in (peaks[0], *(peaks[len(peaks) * eighths // 8] for eighths in (1, 2, 4))):
        timeline = planned(graph, limit)
        assert timeline.peak_bytes <= limit
        assert timeline.cost <= 1.02 * min(cost for peak, cost in plans if peak <= limit)


@pytest.mark.parametrize("make", [random_graph, priced_graph])
@pytest.mark.parametrize("seed", range(30))
def test_the_ledger_follows_the_simulation_through_any_changes(make, seed):
    rng = random.Random(seed)
    graph = make(rng.choice([3, 20, 150]), seed)
    books = state.build(graph, Workspace())
    ledger.open_books(books)
    marks = np.ones(graph.forward_tensors, bool)
    for _ in range(15):
        chance = rng.choice([0.02, 0.2, 0.5])
        marks ^= [rng.random() < chance for _ in marks]
        ledger.adopt(books, marks)
        timeline = simulate(graph, marks.nonzero()[0].tolist())
        totals = books.totals[0]
        assert (totals["peak"], totals["cost"]) == (timeline.peak_bytes, timeline.cost)
        assert books.tensors["saved"].nonzero()[0].tolist() == timeline.saved


@pytest.mark.parametrize("seed", range(10))
def test_nothing_is_recomputed_without_need_when_memory_is_plentiful(seed):
    graph = random_graph(60, seed, never_save=[], fused=[])
    assert planned(graph, 2**60).rerun == []


@pytest.mark.parametrize("seed", range(10))
def test_the_graphs_rules_hold_at_the_lowest_peak(seed):
    graph = random_graph(60, seed)
    timeline = planned(graph, 0, effort=1_000_000)
    assert timeline.rerun
    assert not set(timeline.saved) & set(graph.never_save)
    kept = {*timeline.saved, *graph.must_save}
    for operation in timeline.rerun:
        assert not kept.issuperset(np.flatnonzero(graph.producers == operation))


@pytest.mark.parametrize("seed", range(5))
def test_every_peak_from_the_lowest_up_is_reached_and_one_below_gets_the_lowest(seed):
    graph = random_graph(80, seed)
    lowest = planned(graph, 0, effort=2_000_000)
    for limit in (lowest.peak_bytes, lowest.peak_bytes + 1, lowest.peak_bytes * 5 // 4):
        assert planned(graph, limit, effort=2_000_000).peak_bytes <= limit
    problem = GraphProblem.of(graph, 1, effort=2_000_000)
    missed = solver.solve(problem, Workspace())
    assert not missed.fits
    assert checked_timeline(problem, missed) == lowest


@pytest.mark.parametrize("unit", [1, 2**44])
def test_tiny_and_enormous_sizes_are_planned_as_well_as_any(unit):
    graph = random_graph(9, 3, unit)
    plans = every_plan(graph)
    limit = sorted({peak for peak, _ in plans})[2]
    assert planned(graph, limit).cost <= 1.02 * min(cost for peak, cost in plans if peak <= limit)


@pytest.mark.parametrize("seed", range(5))
def test_a_warm_start_that_fits_is_never_made_worse(seed):
    graph = priced_graph(80, seed)
    good = planned(graph, planned(graph, 0).peak_bytes * 11 // 10)
    problem = GraphProblem.of(graph, good.peak_bytes, effort=1000, start=good.saved)
    assert solver.solve(problem, Workspace()).cost <= good.cost


@pytest.mark.parametrize("length", [30_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_a_long_chain_is_as_low_as_spaced_checkpoints(length):
    graph, simple = awkward.chain(length)
    assert planned(graph, 0, effort=0).peak_bytes <= 1.02 * simulate(graph, simple).peak_bytes


def test_a_wide_fan_is_as_low_as_saving_its_source():
    graph, simple = awkward.fan(10_000)
    assert planned(graph, 0, effort=0).peak_bytes <= simulate(graph, simple).peak_bytes


def test_a_plan_whose_books_are_wrong_does_not_leave_the_solver(monkeypatch):
    monkeypatch.setattr(Annealer, "saved", lambda _: ())
    with pytest.raises(BadPlan):
        solver.solve(GraphProblem.of(random_graph(20, 0), 2**40), Workspace())


def test_no_effort_still_gives_a_true_plan():
    assert planned(random_graph(60, 0), 0, effort=0).peak_bytes > 0


def test_memory_is_known_in_advance_and_a_solve_can_be_refused_or_cancelled():
    problem = GraphProblem.of(random_graph(200, 0), 0, effort=10_000)
    needs = solver.footprint(problem)
    assert solver.solve(problem, Workspace()).stats.peak_bytes == needs.least == needs.most
    with pytest.raises(OutOfWorkspace):
        solver.solve(problem, Workspace(needs.least - 1))
    workspace = Workspace()
    workspace.cancel()
    with pytest.raises(Cancelled):
        solver.solve(problem, workspace)
