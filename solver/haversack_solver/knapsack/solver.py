"""The way into the knapsack solver: scale to integers, choose items, and check the result."""

import math
import time
import traceback
from typing import NamedTuple

import numpy as np

from haversack_solver.errors import Error
from haversack_solver.jit import Array
from haversack_solver.knapsack import auto, hirschberg, shortcut, sieve, sorting
from haversack_solver.knapsack.items import ITEM, Survey, gather, relaxed_value, survey
from haversack_solver.knapsack.plan import BYTES_PER_ITEM, Plan, checked_plan, total
from haversack_solver.knapsack.problem import DEFAULT_EFFORT, DEFAULT_SCALE, TOLERANCE, Problem
from haversack_solver.knapsack.scaling import (
    Values,
    fine_weights,
    grid_weights,
    integer_values,
)
from haversack_solver.stats import Stats
from haversack_solver.workspace import Footprint, Workspace


class _Scaled(NamedTuple):
    weights: Array
    capacity: int
    faithful: bool
    values: Values
    totals: Survey

    @property
    def all_fit(self) -> bool:
        return self.totals.weight <= self.capacity

    def gather(self, chosen: Array, workspace: Workspace) -> Array:
        values, count = self.values.values, self.totals.items
        return gather(self.weights, values, self.capacity, count, chosen, workspace)


def solve(problem: Problem, workspace: Workspace) -> Plan:
    """The plan for `problem`. Raises `Cancelled` or `OutOfWorkspace`, with nothing left held."""
    try:
        return _solve(problem, workspace)
    except (Error, KeyboardInterrupt) as error:
        # Whoever keeps the exception would otherwise keep the small arrays in its frames.
        traceback.clear_frames(error.__traceback__)
        raise


def _solve(problem: Problem, workspace: Workspace) -> Plan:
    started, effort = time.perf_counter(), _effort(problem)
    if shortcut.suits(problem, effort) and (plan := shortcut.solve(problem, effort, workspace)):
        return plan
    with workspace.scope():
        chosen = workspace.empty(len(problem.memory), np.bool_)
        method = _by_hirschberg if problem.method == "hirschberg" else _by_auto
        with workspace.scope():
            bound, proven = method(problem, chosen, workspace)
        workspace.charge(len(chosen) * BYTES_PER_ITEM)
        saved = chosen.nonzero()[0]
        optimal, upper_bound = _verdict(problem, saved, bound, proven, workspace)
        stats = Stats(problem.method, time.perf_counter() - started, workspace.peak_bytes)
        return checked_plan(
            problem,
            saved,
            optimal=optimal,
            upper_bound=upper_bound,
            stats=stats,
            pause=workspace.check,
        )


def footprint(problem: Problem) -> Footprint:
    """What `solve` will ask of its workspace. It takes a few passes over the items."""
    workspace = Workspace()
    with workspace.scope():
        return _footprint(problem, _scale(problem, problem.method, workspace))


def warm_up() -> None:
    """Compile every kernel, or load it from the cache, so that no request has to."""
    sorting.warm_up()
    auto.warm_up()
    hirschberg.warm_up()
    for problem in (
        Problem.of([2, 3, 4], [3, 4, 6], 5),
        Problem.of([2, 3, 4], [3.0, 4.0, 6.0], 5),
        Problem.of([2, 3, 4], [3, 4, 2**40], 5, method="hirschberg"),
        Problem.of([0.2, 0.3, 1 / 3], [0.3, 0.4, 0.6], 0.6, method="hirschberg"),
    ):
        solve(problem, Workspace())


def _scale(problem: Problem, method: str, workspace: Workspace) -> _Scaled:
    if method == "hirschberg":
        scale = DEFAULT_SCALE if problem.scale is None else problem.scale
        sizes = grid_weights(problem.memory, problem.budget, scale, workspace)
    else:
        sizes = fine_weights(problem.memory, problem.budget, workspace)
    values = integer_values(problem.runtime, sizes, workspace)
    workspace.check()
    return _Scaled(*sizes, values, survey(sizes.weights, values.values, sizes.capacity))


def _effort(problem: Problem) -> int:
    return DEFAULT_EFFORT if problem.effort is None else problem.effort


def _footprint(problem: Problem, scaled: _Scaled) -> Footprint:
    n, totals = len(problem.memory), scaled.totals
    columns = sum(c.nbytes for c in (problem.memory, problem.runtime) if c.dtype.kind == "f")
    gathered = n + columns + totals.items * ITEM.itemsize
    least = max(gathered, n + n * BYTES_PER_ITEM)
    if shortcut.suits(problem, _effort(problem)):
        least = max(least, shortcut.layout(n, _effort(problem)).held_bytes)
    if not scaled.faithful:
        least = max(least, n + columns + _relaxation_bytes(problem))
    if scaled.all_fit:
        return Footprint(least, least)
    if problem.method == "auto":
        most = gathered + auto.most_bytes(totals, scaled.capacity, _effort(problem))
        return Footprint(least, max(least, most))
    table = hirschberg.Table.of(totals, scaled.capacity)
    need = max(least, gathered + table.nbytes)
    return Footprint(need, need, table.threads)


def _by_auto(problem: Problem, chosen: Array, workspace: Workspace) -> tuple[int | float, bool]:
    """Fill in `chosen`. Returns a bound on the runtime saved, and whether the search finished."""
    scaled = _scale(problem, "auto", workspace)
    if scaled.all_fit:
        chosen[scaled.gather(chosen, workspace)["index"]] = True
        best = bound = scaled.totals.free_value + scaled.totals.value
    else:
        columns, effort = (scaled.weights, scaled.values.values, scaled.capacity), _effort(problem)
        rest = sieve.sift(columns, scaled.totals.items, effort, chosen, workspace)
        best, bound = auto.choose(rest.items, rest.capacity, effort, chosen, workspace)
        best, bound = rest.fixed_value + best, rest.fixed_value + bound
    return scaled.values.runtime_bound(bound), best == bound


def _by_hirschberg(
    problem: Problem, chosen: Array, workspace: Workspace
) -> tuple[int | float, bool]:
    """Fill in `chosen`. Returns a bound on the runtime saved, and whether the grid was faithful."""
    with workspace.scope():
        scaled = _scale(problem, "hirschberg", workspace)
        workspace.require(_footprint(problem, scaled).least - workspace.held_bytes)
        items = scaled.gather(chosen, workspace)
        if scaled.all_fit:
            chosen[items["index"]] = True
        else:
            table = hirschberg.Table.of(scaled.totals, scaled.capacity)
            hirschberg.choose(items, table, chosen, workspace)
        if scaled.faithful:
            value = int(scaled.values.values.sum(where=chosen))
            return scaled.values.runtime_bound(value), True
    return _relaxation(problem, workspace), False


def _relaxation(problem: Problem, workspace: Workspace) -> int | float:
    """A bound on the problem as given, for when the grid has rounded its sizes up."""
    scaled = _scale(problem, "auto", workspace)
    # Room for every item is taken, so that the footprint needs no second scaling to be exact.
    n = len(problem.memory)
    workspace.charge(_sorted_bytes(n) - _sorted_bytes(scaled.totals.items))
    items = scaled.gather(workspace.empty(n, np.bool_), workspace)
    sorting.sort(items, workspace, by_ratio=True)
    value = scaled.totals.free_value + int(relaxed_value(items, scaled.capacity))
    return scaled.values.runtime_bound(value)


def _relaxation_bytes(problem: Problem) -> int:
    n = len(problem.memory)
    return n + _sorted_bytes(n)


def _sorted_bytes(items: int) -> int:
    """What it takes to hold and sort this many items."""
    return items * ITEM.itemsize + sorting.sort_bytes(items)


def _verdict(
    problem: Problem, saved: Array, bound: int | float, proven: bool, workspace: Workspace
) -> tuple[bool, int | float]:
    """`optimal` and `upper_bound`. Over rounded runtimes, a proof counts within the tolerance."""
    exact = problem.runtime.dtype.kind == "i"
    if exact and proven:
        return True, bound
    runtime_saved = total(problem.runtime[saved], workspace.check)
    if proven and bound - runtime_saved <= runtime_saved * TOLERANCE:
        return True, runtime_saved
    # A plan that uses the tolerance on memory can pass a bound on those that do not.
    return False, max(bound if exact else math.nextafter(bound, math.inf), runtime_saved)
