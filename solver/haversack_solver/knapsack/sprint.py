"""Solves an easy problem in one call of a kernel, since each call costs more than its work.

The kernel groups and reduces the items, and then tries a search with short lists. If that does not
finish, nothing of it is kept, and the race starts from the reduced problem. If it does, it has
taken the same steps as the race's first round would. So a sprint never changes a plan.
"""

import numpy as np

from haversack_solver.jit import Array, kernel
from haversack_solver.knapsack import states
from haversack_solver.knapsack.kinds import group, open_all, take_greedily, tighten, top_up
from haversack_solver.knapsack.moves import MOVE, count_moves, list_moves, order_outwards
from haversack_solver.knapsack.states import FRONT, STATE
from haversack_solver.knapsack.trail import NODE
from haversack_solver.workspace import Workspace

_MAX_ITEMS = 1 << 16
"""With more, the one call would delay cancellation."""
_MAX_WORK = 1 << 12
"""It must not pass that of the race's first round."""
_MAX_MOVES = 1 << 9
"""With more, the search would seldom get through them in that work."""
_MAX_STATES = 1 << 8
"""A hard problem's list doubles at each step, so it passes this before much work is wasted."""


def suits(items: int, effort: int) -> bool:
    return items <= _MAX_ITEMS and effort >= _MAX_WORK


def run(items: Array, kinds: Array, goals: Array, capacity: int, workspace: Workspace) -> bool:
    """Fill in `kinds` and `goals[0]` from sorted items. Returns whether the best plan is proven.

    It holds less memory than a search does.
    """
    most_moves = min(len(items), _MAX_MOVES)
    with workspace.scope():
        moves = workspace.empty(most_moves + 1, MOVE)
        order = workspace.empty(most_moves, np.int32)
        lists = workspace.empty(2 * _MAX_STATES, STATE)
        trail = workspace.empty(_MAX_STATES, NODE)
        fronts = workspace.empty(1, FRONT)
        return _run(items, kinds, goals, capacity, moves, order, lists, trail, fronts, _MAX_WORK)


@kernel
def _run(
    items: Array,
    kinds: Array,
    goals: Array,
    capacity: int,
    moves: Array,
    order: Array,
    lists: Array,
    trail: Array,
    fronts: Array,
    work_limit: int,
) -> bool:
    # Python passes an array several times as fast as a record.
    goal, front = goals[0], fronts[0]
    group(items, kinds)
    open_all(kinds, goal, capacity)
    take_greedily(kinds, goal)
    top_up(kinds, goal)
    while tighten(kinds, goal):
        pass
    if goal.bound < goal.target:
        return True
    drops, adds, _ = count_moves(kinds)
    if drops + adds > len(order):
        return False
    moves, order = moves[: drops + adds + 1], order[: drops + adds]
    list_moves(kinds, goal, moves, drops)
    order_outwards(kinds, goal, moves, drops, order)
    listed, spare = lists[:_MAX_STATES], lists[_MAX_STATES:]
    best, target = goal.best, goal.target
    states.begin(front, goal, moves, order, listed, trail, len(listed))
    status = states.advance(front, goal, kinds, moves, order, listed, spare, trail, work_limit)
    if status != states.FINISHED:
        goal.best, goal.target = best, target
        return False
    states.keep_found(front, kinds, moves, order, trail)
    goal.bound = goal.best
    return True
