"""`method="auto"`: sort, group and reduce, and search what is left."""

import numpy as np

from haversack_solver.jit import Array, Record
from haversack_solver.knapsack import charged, dense, hirschberg, sprint, trail
from haversack_solver.knapsack.counting import Case
from haversack_solver.knapsack.items import ITEM, Survey
from haversack_solver.knapsack.kinds import (
    GOAL,
    KIND,
    count_kinds,
    group,
    mark_best,
    open_all,
    take_greedily,
)
from haversack_solver.knapsack.race import Race, race_bytes
from haversack_solver.knapsack.reduction import proven, reduce_cheaply, reduce_deeply
from haversack_solver.knapsack.search import Order, Search
from haversack_solver.knapsack.sorting import sort, sort_bytes
from haversack_solver.knapsack.states import STATE
from haversack_solver.workspace import Workspace


def most_bytes(totals: Survey, capacity: int, effort: int) -> int:
    """The most that `choose` takes from the workspace."""
    n = totals.items
    table = hirschberg.Table.of(totals, capacity)
    # States differ in their moves, in weight and in value, and each one was paid for.
    most_states = min(
        1 << min(n, 62),
        2 * table.capacity + 1,
        totals.value // totals.value_gcd + 1,
        2 * effort + 2,
    )
    solving = max(race_bytes(n, most_states), dense.dense_bytes(table, most_states))
    return max(sort_bytes(n), n * KIND.itemsize + GOAL.itemsize + solving)


def choose(
    items: Array, capacity: int, effort: int, chosen: Array, workspace: Workspace
) -> tuple[int, int]:
    """Set `chosen[item.index]` for the best set found. Returns its value and an upper bound."""
    kinds, goals = _sort_into_kinds(items, workspace)
    goal, settled = goals[0], False
    if sprint.suits(len(items), effort):
        settled = sprint.run(items, kinds, goals, capacity, workspace)
    else:
        _make_base(items, kinds, goal, capacity, workspace)
        reduce_cheaply(kinds, goal, workspace)
    if not settled:
        Race(kinds, goal, effort, workspace).run()
    mark_best(kinds, items, chosen)
    best = int(goal["best"])
    return best, best if settled or proven(goal) else int(goal["bound"])


def start(items: Array, capacity: int, workspace: Workspace) -> tuple[Array, Record]:
    """Sort the items. Returns their kinds and the goal, with the base plan as the best."""
    kinds, goals = _sort_into_kinds(items, workspace)
    _make_base(items, kinds, goals[0], capacity, workspace)
    return kinds, goals[0]


def _sort_into_kinds(items: Array, workspace: Workspace) -> tuple[Array, Array]:
    """Sort the items. Returns room for their kinds, and for one goal."""
    sort(items, workspace, by_ratio=True)
    return workspace.empty(count_kinds(items), KIND), workspace.empty(1, GOAL)


def _make_base(
    items: Array, kinds: Array, goal: Record, capacity: int, workspace: Workspace
) -> None:
    group(items, kinds)
    workspace.check()
    open_all(kinds, goal, capacity)
    take_greedily(kinds, goal)


def warm_up() -> None:
    """Run once each of the stages that only a hard problem would reach."""
    workspace, plenty = Workspace(), 1 << 20
    # One add improves on the base plan here, so pairing has a plan to keep.
    kinds, goal = start(np.array([(2, 4, 0), (5, 9, 1), (3, 5, 2)], ITEM), 6, workspace)
    search = Search(kinds, goal, Order.OUTWARDS, workspace, plenty)
    search.bound()
    search.run(0)
    search.pair_far()
    search.pair()
    trail.collect(np.zeros(1, STATE), np.zeros(2, trail.NODE), 2, workspace)
    # No reduction settles this one.
    items = np.array([(2, 4, 0), (3, 5, 1), (4, 6, 2)], ITEM)
    kinds, goal = start(items.copy(), 6, workspace)
    table = dense.table_for(kinds, goal, 1)
    assert table is not None
    cases = [Case(int(goal["bound"]), fee=1, copies=2)]
    charged.is_noisy(kinds)
    # It proves the problem that it is given, and the other stages would then do nothing.
    charged.solve(*start(items, 6, workspace), cases, plenty, plenty, workspace)
    trial = start(items, 6, workspace)
    reduce_cheaply(*trial, workspace)
    reduce_deeply(*trial, plenty, workspace)
    dense.finish(kinds, goal, table, workspace)
