"""Takes an easy problem over integers from its columns to its plan, in one call of a kernel.

The Python between the stages of `auto` costs several times what such a problem does. The kernel
runs the same stages, as far as the sprint. If they prove no plan, nothing is kept. So the
shortcut never changes a plan.
"""

import functools
import math
import time
from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, carve, helper, kernel
from haversack_solver.knapsack import sieve, sprint
from haversack_solver.knapsack.items import ITEM
from haversack_solver.knapsack.kinds import GOAL, KIND, count_kinds, mark_best
from haversack_solver.knapsack.plan import BYTES_PER_ITEM, Plan, proven_plan
from haversack_solver.knapsack.problem import MAX_TOTAL, Problem
from haversack_solver.knapsack.sorting import sort_few
from haversack_solver.stats import Stats
from haversack_solver.workspace import Workspace

_MAX_LEFT = 1 << 9
"""If the sieve leaves more items, NumPy's sort is worth the return to Python."""
_BYTES_PER_LEFT = 2 * ITEM.itemsize + KIND.itemsize
_BYTE, _INDEX = np.dtype(np.uint8), np.dtype(np.int64)


def suits(problem: Problem, effort: int) -> bool:
    is_exact = problem.memory.dtype.kind == problem.runtime.dtype.kind == "i"
    return is_exact and problem.method == "auto" and sprint.suits(len(problem.memory), effort)


class Layout(NamedTuple):
    """The sizes that `solve` works with."""

    buckets: int
    most_near: int
    scratch_bytes: int
    held_bytes: int
    """All that it holds, whether or not it finds a plan."""


@functools.lru_cache
def layout(items: int, effort: int) -> Layout:
    shape, left = sieve.sizes(items, effort), min(items, _MAX_LEFT)
    passing = max(sieve.scratch_bytes(items, *shape), sprint.scratch_bytes(left))
    scratch = items + left * _BYTES_PER_LEFT + GOAL.itemsize + passing
    return Layout(*shape, scratch, scratch + items * (_INDEX.itemsize + BYTES_PER_ITEM))


def solve(problem: Problem, effort: int, workspace: Workspace) -> Plan | None:
    """The optimal plan, or None if the problem is not easy enough."""
    started, n = time.perf_counter(), len(problem.memory)
    buckets, most_near, scratch_bytes, held_bytes = layout(n, effort)
    workspace.charge_briefly(held_bytes)
    scratch, indices = np.empty(scratch_bytes, _BYTE), np.empty(n, _INDEX)
    capacity = min(math.floor(problem.budget), MAX_TOTAL)
    found = _solve(problem.memory, problem.runtime, capacity, buckets, most_near, scratch, indices)
    if found[0] < 0:
        return None
    stats = Stats(problem.method, time.perf_counter() - started, workspace.peak_bytes)
    return proven_plan(problem, indices, found, stats)


@kernel
def _solve(
    weights: Array,
    values: Array,
    capacity: int,
    buckets: int,
    most_near: int,
    scratch: Array,
    indices: Array,
) -> tuple[int, int, int, int]:
    """Returns the optimum or -1, and then what `_list_plan` does."""
    left, split = min(len(weights), _MAX_LEFT), len(scratch) - len(weights)
    scratch, chosen = scratch[:split], scratch[split:].view(np.bool_)
    items, scratch = carve(scratch, left, ITEM)
    spare, scratch = carve(scratch, left, ITEM)
    kinds, scratch = carve(scratch, left, KIND)
    goals, scratch = carve(scratch, 1, GOAL)
    count, room, value = sieve.sift_into(
        weights, values, capacity, buckets, most_near, scratch, items, chosen
    )
    if count < 0:
        return -1, 0, 0, 0
    items = items[:count]
    sort_few(items, spare)
    kinds = kinds[: count_kinds(items)]
    if not sprint.run_in(scratch, items, kinds, goals, room):
        return -1, 0, 0, 0
    mark_best(kinds, items, chosen)
    count, memory_used, runtime_saved = _list_plan(weights, values, chosen, indices)
    return int(value + goals[0].best), count, int(memory_used), int(runtime_saved)


@helper
def _list_plan(weights: Array, values: Array, chosen: Array, out: Array) -> tuple[int, int, int]:
    """List the chosen items and then the others. Returns the plan's count, weight and value."""
    count = weight = value = 0
    for i in range(len(chosen)):
        saved = int(chosen[i])
        count, weight, value = count + saved, weight + saved * weights[i], value + saved * values[i]
    before = 0
    for i in range(len(chosen)):
        out[np.uint64(before if chosen[i] else count + i - before)] = i
        before += int(chosen[i])
    return count, weight, value
