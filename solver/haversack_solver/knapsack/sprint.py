"""Solves an easy problem in one call of a kernel, since each call costs more than its work.

The kernel groups and reduces the items, and then tries a search with short lists. If that does not
finish, nothing of it is kept, and the race starts from the reduced problem. If it does, it has
taken the same steps as the race's first round would. So a sprint never changes a plan.
"""

from typing import Any

import numpy as np

from haversack_solver.jit import Array, carve, kernel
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
_FIXED_BYTES = _MAX_STATES * (2 * STATE.itemsize + NODE.itemsize) + FRONT.itemsize + MOVE.itemsize
_BYTES_PER_MOVE = MOVE.itemsize + np.dtype(np.int32).itemsize


def suits(items: int, effort: int) -> bool:
    return items <= _MAX_ITEMS and effort >= _MAX_WORK


def scratch_bytes(items: int) -> int:
    """Less than a search holds."""
    return _FIXED_BYTES + min(items, _MAX_MOVES) * _BYTES_PER_MOVE


def run(items: Array, kinds: Array, goals: Array, capacity: int, workspace: Workspace) -> bool:
    """Fill in `kinds` and `goals[0]` from sorted items. Returns whether the best plan is proven."""
    scratch = workspace.empty(scratch_bytes(len(items)), np.uint8)
    is_proven = run_in(scratch, items, kinds, goals, capacity)
    workspace.release(scratch)
    return is_proven


@kernel
def run_in(scratch: Array, items: Array, kinds: Array, goals: Array, capacity: int) -> bool:
    goal = goals[0]  # Python passes an array several times as fast as a record.
    group(items, kinds)
    open_all(kinds, goal, capacity)
    take_greedily(kinds, goal)
    top_up(kinds, goal)
    while tighten(kinds, goal):
        pass
    if goal.bound < goal.target:
        return True
    drops, adds, _ = count_moves(kinds)
    if drops + adds > _MAX_MOVES:
        return False
    fronts, scratch = carve(scratch, 1, FRONT)
    listed, scratch = carve(scratch, _MAX_STATES, STATE)
    spare, scratch = carve(scratch, _MAX_STATES, STATE)
    trail, scratch = carve(scratch, _MAX_STATES, NODE)
    moves, scratch = carve(scratch, drops + adds + 1, MOVE)
    order, scratch = carve(scratch, drops + adds, np.int32)
    list_moves(kinds, goal, moves, drops)
    order_outwards(kinds, goal, moves, drops, order)
    work_limit: Any = np.int64(_MAX_WORK)  # A literal would compile the search once more.
    front, best, target = fronts[0], goal.best, goal.target
    states.begin(front, goal, moves, order, listed, trail, len(listed))
    status = states.advance(front, goal, kinds, moves, order, listed, spare, trail, work_limit)
    if status != states.FINISHED:
        goal.best, goal.target = best, target
        return False
    states.keep_found(front, kinds, moves, order, trail)
    goal.bound = goal.best
    return True
