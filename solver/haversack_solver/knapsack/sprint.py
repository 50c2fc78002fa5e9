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
_MAX_STATES = 1 << 8
"""A hard problem's list doubles at each step, so it passes this before much work is wasted."""

# The search's arrays are parts of one, since each allocation takes as long as a tiny search.
_LISTS_START = FRONT.itemsize
_TRAIL_START = _LISTS_START + 2 * _MAX_STATES * STATE.itemsize
_MOVES_START = _TRAIL_START + _MAX_STATES * NODE.itemsize
_ORDER_START = _MOVES_START + (_MAX_MOVES + 1) * MOVE.itemsize
_SCRATCH_BYTES = _ORDER_START + _MAX_MOVES * np.dtype(np.int32).itemsize


def suits(items: int, effort: int) -> bool:
    return items <= _MAX_ITEMS and effort >= _MAX_WORK


def run(items: Array, kinds: Array, goals: Array, capacity: int, workspace: Workspace) -> bool:
    """Fill in `kinds` and `goals[0]` from sorted items. Returns whether the best plan is proven.

    It holds less memory than a search does.
    """
    scratch = workspace.empty(_SCRATCH_BYTES, np.uint8)
    settled = _run(items, kinds, goals, capacity, scratch, _MAX_WORK)
    workspace.release(scratch)
    return settled


@kernel
def _run(
    items: Array, kinds: Array, goals: Array, capacity: int, scratch: Array, work_limit: int
) -> bool:
    # Python passes an array several times as fast as a record.
    goal = goals[0]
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
    front = scratch[:_LISTS_START].view(FRONT)[0]
    lists = scratch[_LISTS_START:_TRAIL_START].view(STATE)
    trail = scratch[_TRAIL_START:_MOVES_START].view(NODE)
    moves = scratch[_MOVES_START:_ORDER_START].view(MOVE)[: drops + adds + 1]
    order = scratch[_ORDER_START:].view(np.int32)[: drops + adds]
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
