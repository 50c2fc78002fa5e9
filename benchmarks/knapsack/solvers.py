"""Every solver behind one interface. Each imports its library only when it is used.

A solver turns a case into its own input, and returns the call to time.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tests.instances import Case


class Answer(NamedTuple):
    saved: Sequence[int]
    bound: int | None = None
    solving_seconds: float = 0.0


Call = Callable[[], Answer]


def _haversack(method: str, case: Case) -> Call:
    import haversack

    def call() -> Answer:
        plan = haversack.solve(case.memory, case.runtime, case.budget, method=method)
        return Answer(plan.saved, int(plan.upper_bound), plan.stats.seconds)

    return call


def _pytorch(name: str, case: Case) -> Call:
    import scipy.optimize  # noqa: F401 (`ilp` would import it in its first call)
    from torch._functorch._activation_checkpointing import knapsack

    # PyTorch passes sizes as shares of a total, which its tables round to 1e-4.
    unit = case.bytes_per_unit or sum(case.memory)
    memory, runtime = [size / unit for size in case.memory], [float(x) for x in case.runtime]
    solve = getattr(knapsack, name)
    return lambda: Answer(solve(memory, runtime, case.budget / unit)[1])


def _branch_and_bound(case: Case) -> Call:
    from ortools.algorithms.python import knapsack_solver

    def call() -> Answer:
        kind = knapsack_solver.SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER
        solver = knapsack_solver.KnapsackSolver(kind, case.name)
        solver.init(case.runtime, [case.memory], [case.budget])
        solver.solve()
        return Answer([i for i in range(len(case.memory)) if solver.best_solution_contains(i)])

    return call


def _cp_sat(case: Case) -> Call:
    from ortools.sat.python import cp_model

    kinds = defaultdict(list)
    for index, kind in enumerate(zip(case.memory, case.runtime, strict=True)):
        kinds[kind].append(index)
    sizes, gains = zip(*kinds, strict=True)

    def call() -> Answer:
        model, solver = cp_model.CpModel(), cp_model.CpSolver()
        counts = [model.new_int_var(0, len(items), "") for items in kinds.values()]
        model.add(cp_model.LinearExpr.weighted_sum(counts, sizes) <= case.budget)
        model.maximize(cp_model.LinearExpr.weighted_sum(counts, gains))
        solver.parameters.num_workers = 1
        if solver.solve(model) != cp_model.OPTIMAL:
            raise RuntimeError(solver.response_stats())
        taken = zip(kinds.values(), map(solver.value, counts), strict=True)
        return Answer([index for items, count in taken for index in items[:count]])

    return call


AUTO, HIRSCHBERG = "haversack", "haversack-hirschberg"
SOLVERS: dict[str, Callable[[Case], Call]] = {
    AUTO: functools.partial(_haversack, "auto"),
    HIRSCHBERG: functools.partial(_haversack, "hirschberg"),
    "torch-dp": functools.partial(_pytorch, "dp_knapsack"),
    "torch-hirschberg": functools.partial(_pytorch, "dp_knapsack_sliding_hirschberg"),
    "torch-ilp": functools.partial(_pytorch, "ilp_knapsack"),
    "torch-greedy": functools.partial(_pytorch, "greedy_knapsack"),
    "ortools-bb": _branch_and_bound,
    "ortools-cpsat": _cp_sat,
}
EXACT_PEERS = ("ortools-bb", "ortools-cpsat")
"""Those that prove their answers."""
PEERS = tuple(name for name in SOLVERS if name not in (AUTO, HIRSCHBERG))
