"""The sieve, made to work on problems that are small enough for the oracle."""

import numpy as np
import pytest

from haversack_solver.knapsack import sieve
from haversack_solver.knapsack.items import gather, survey
from haversack_solver.knapsack.problem import Problem
from haversack_solver.workspace import Workspace
from tests.instances import PISINGER, pisinger_problem
from tests.solver.oracle import FAMILIES, brute_force, by_table, generate, solved


@pytest.fixture(params=[2, 1024], ids=["coarse", "fine"])
def always_sifting(request, monkeypatch):
    monkeypatch.setattr(sieve, "_MIN_ITEMS", 1)
    monkeypatch.setattr(sieve, "_BUCKETS", request.param)
    monkeypatch.setattr(sieve, "_ITEMS_PER_NEAR_ITEM", 1)


@pytest.mark.usefixtures("always_sifting")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_optimum_passes_through(family):
    for seed in range(30):
        small, huge = generate(family, 2 + 2 * seed, 40, seed), generate(family, 7, 2**55, seed)
        for problem, optimum in ((small, by_table(*small)), (huge, brute_force(*huge))):
            plan = solved(*problem)
            assert (plan.optimal, plan.runtime_saved) == (True, optimum)
            plan = solved(*problem, effort=70)
            assert plan.runtime_saved <= optimum <= plan.upper_bound


@pytest.mark.parametrize("family", PISINGER)
def test_large_problems_agree_with_hirschberg(family):
    for seed, share in enumerate((0.001, 0.3, 0.999)):
        case = pisinger_problem(family, 2000, 200, share, seed)
        problem = case.memory, case.runtime, case.budget
        assert solved(*problem).upper_bound == solved(*problem, method="hirschberg").runtime_saved


def test_few_uncorrelated_items_are_left():
    case, workspace = pisinger_problem("uncorrelated", 10_000, 10**6, 0.5), Workspace()
    problem, chosen = Problem.of(case.memory, case.runtime, case.budget), np.zeros(10_000, bool)
    columns = problem.memory, problem.runtime, case.budget
    totals = survey(*columns)
    items = gather(*columns, totals.items, chosen, workspace)
    assert len(sieve.sift(items, totals, case.budget, 10**9, chosen, workspace).items) < 1000
