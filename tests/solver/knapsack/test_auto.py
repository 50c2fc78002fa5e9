"""`method="auto"` on real problems, and on hard ones that reach each of its stages."""

from unittest import mock

import numpy as np
import pytest

from haversack_solver.knapsack import auto, charged, dense, race, shortcut, sprint
from haversack_solver.knapsack.problem import Problem
from haversack_solver.knapsack.solver import footprint
from tests.instances import PISINGER, cases, jooken_problem, paper_problem, pisinger_problem
from tests.solver.knapsack.oracle import FAMILIES, brute_force, by_table, generate, solved
from tests.solver.knapsack.thresholds import SETTINGS, thresholds


@pytest.mark.parametrize("case", cases("models") + cases("ties"), ids=lambda case: case.name)
def test_known_optima_are_proven_with_little_effort(case):
    plan = solved(case.memory, case.runtime, case.budget, effort=5_000_000)
    assert (plan.optimal, plan.runtime_saved) == (True, case.optimum)


def test_normalised_models_keep_their_ties():
    for case in cases("models"):
        memory, budget = (np.divide(x, case.bytes_per_unit) for x in (case.memory, case.budget))
        plan = solved(memory, np.divide(case.runtime, 7e13), budget, effort=5_000_000)
        assert plan.optimal
        assert plan.runtime_saved * 7e13 == pytest.approx(case.optimum, rel=1e-9)


def test_footprints_are_small_for_tiny_problems_and_bounded_for_others():
    for n, most in ((9, 2**20), (5000, 1.5 * 2**30)):
        assert footprint(Problem.of(*generate("correlated", n, 10**12, 0))).most < most


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_many_sizes_with_one_ratio_need_little_effort(share):
    memory = np.random.default_rng(0).integers(1, 10**6, 20_000)
    assert solved(memory, memory * 7, int(memory.sum() * share), effort=5_000_000).optimal


def test_the_papers_largest_problem_is_small():
    case = paper_problem(2000, 380_000_000)
    plan = solved(case.memory, case.runtime, case.budget)
    assert plan.optimal
    assert plan.stats.peak_bytes < 1_000_000


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sprint_gives_the_plan_of_the_race(family):
    for seed in range(20):
        problem = generate(family, 5 + 4 * seed, 100, seed)
        plan = solved(*problem)
        assert plan.runtime_saved == by_table(*problem)
        with mock.patch.object(sprint, "_MAX_ITEMS", 0):
            assert solved(*problem) == plan


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shortcut_gives_the_plan_of_the_stages(family):
    for n in (*range(1, 12), 63, 64, 65, 256, 257, 511, 512, 513, 3000):
        problem = generate(family, n, 100, n)
        plan = solved(*problem)
        with mock.patch.object(shortcut, "suits", return_value=False):
            assert solved(*problem) == plan
        assert {type(index) for index in plan.saved + plan.recomputed} <= {int}


@pytest.mark.parametrize(("kind", "stage"), [(float, (race.Race, "run")), (int, (auto, "choose"))])
def test_an_easy_problem_skips_the_later_stages(kind, stage):
    case = pisinger_problem("uncorrelated", 1000, 1000, 0.5)
    with mock.patch.object(*stage) as run:
        assert solved(np.array(case.memory, kind), case.runtime, case.budget).optimal
    run.assert_not_called()


@pytest.fixture(params=SETTINGS)
def may_give_up(request):
    with thresholds(request.param):
        yield request.param == "cramped"


@pytest.mark.parametrize("family", FAMILIES)
def test_against_the_table(family, may_give_up):
    for seed in range(6):
        memory, runtime, budget = generate(family, 30 + 20 * seed, 100, seed)
        optimum = by_table(memory, runtime, budget)
        # Scaled up, with a remainder that can hold nothing, the problem is the same.
        large = [size << 40 for size in memory], runtime, (budget << 40) + 2**40 - 1
        for problem in ((memory, runtime, budget), large):
            for effort in (None, 0, 200, 5000):
                plan = solved(*problem, effort=effort)
                assert plan.runtime_saved <= optimum <= plan.upper_bound
                assert plan.optimal or may_give_up or effort is not None


@pytest.mark.parametrize("family", FAMILIES)
def test_against_brute_force_near_the_limit(family, may_give_up):
    for seed in range(4):
        problem = generate(family, 10, 2**54, seed)
        plan = solved(*problem)
        assert plan.runtime_saved <= brute_force(*problem) <= plan.upper_bound
        assert plan.optimal or may_give_up


@pytest.mark.parametrize("family", FAMILIES)
def test_long_searches_agree_with_hirschberg(family, monkeypatch):
    monkeypatch.setattr(dense, "MAX_TABLE_BYTES", 0)
    problem = generate(family, 300, 10_000, 1)
    plan = solved(*problem)
    assert plan.optimal
    assert plan.runtime_saved == solved(*problem, method="hirschberg").runtime_saved


def test_the_table_finishes_what_the_search_has_no_room_for(monkeypatch):
    monkeypatch.setattr(race, "MAX_LIST_BYTES", 0)
    monkeypatch.setattr(dense, "_CELLS_PER_STATE", 10**6)
    case = pisinger_problem("circle", 1000, 1000, 0.5)
    problem = case.memory, case.runtime, case.budget
    assert solved(*problem).optimal
    monkeypatch.setattr(dense, "MAX_TABLE_BYTES", 0)
    assert not solved(*problem).optimal


@pytest.mark.parametrize("family", PISINGER)
def test_pisingers_families_need_little_effort(family):
    for n, largest in ((200, 1000), (2000, 1000)):
        case = pisinger_problem(family, n, largest, 0.4)
        problem = case.memory, case.runtime, case.budget
        plan = solved(*problem, effort=20_000_000)
        assert plan.optimal
        assert plan.runtime_saved == solved(*problem, method="hirschberg").runtime_saved


@pytest.mark.parametrize("family", PISINGER[:6])
def test_the_basic_families_need_little_effort_with_large_sizes(family):
    case = pisinger_problem(family, 500, 10**6, 0.4)
    assert solved(case.memory, case.runtime, case.budget, effort=50_000_000).optimal


@pytest.mark.slow
@pytest.mark.parametrize("constant", [-150, 150])
def test_noisy_correlated_problems_agree_with_the_table(constant):
    with thresholds("no-table"), mock.patch.object(charged, "solve", wraps=charged.solve) as solve:
        for seed in range(25):
            random = np.random.default_rng(seed)
            memory = random.integers(200, 500, 50)
            runtime = memory + constant + random.integers(-9, 10, 50)
            problem = memory.tolist(), runtime.tolist(), int(random.integers(2000, 12_000))
            plan = solved(*problem)
            assert (plan.optimal, plan.runtime_saved) == (True, by_table(*problem))
    assert solve.call_count >= 5


@pytest.mark.parametrize(("n", "effort"), [(1500, 1_000_000), (10_000, 4_000_000)])
def test_almost_strongly_correlated_problems_need_little_effort(n, effort):
    for seed in range(10):
        case = pisinger_problem("almost-strongly-correlated", n, 10**5, (seed + 0.5) / 10, seed)
        assert solved(case.memory, case.runtime, case.budget, effort=effort).optimal


@pytest.mark.parametrize("groups", [2, 6, 10])
def test_jookens_family_needs_little_effort(groups):
    case = jooken_problem(400, 10**10, groups, 0.2, 0.1, 100)
    assert solved(case.memory, case.runtime, case.budget, effort=50_000_000).optimal
    case = jooken_problem(400, 10**6, groups, 0.2, 0.001, 100)
    problem = case.memory, case.runtime, case.budget
    assert solved(*problem).upper_bound == solved(*problem, method="hirschberg").runtime_saved


def test_effort_runs_out_with_a_good_plan_and_always_the_same_one():
    case = jooken_problem(400, 10**10, 14, 0.1, 0.001, 100)
    problem = case.memory, case.runtime, case.budget
    plan = solved(*problem, effort=3_000_000)
    assert not plan.optimal
    assert plan.runtime_saved < plan.upper_bound < plan.runtime_saved * 1.001
    assert plan == solved(*problem, effort=3_000_000, threads=2)


def test_a_search_stops_at_its_ceiling_on_memory(monkeypatch):
    monkeypatch.setattr(race, "MAX_LIST_BYTES", 1 << 20)
    case = jooken_problem(400, 10**10, 14, 0.1, 0.001, 100)
    plan = solved(case.memory, case.runtime, case.budget)
    assert not plan.optimal
    assert plan.stats.peak_bytes < 5 << 20
