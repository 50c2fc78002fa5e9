"""Applies the reductions: the cheap ones always, and the others when the search has earned them."""

from haversack_solver.jit import Array, Record
from haversack_solver.knapsack import counting, dominance
from haversack_solver.knapsack.kinds import (
    SPAN,
    base_is_ruled_out,
    list_open,
    take_greedily,
    tighten,
    top_up,
)
from haversack_solver.knapsack.moves import count_moves
from haversack_solver.workspace import Workspace

MAX_MOVES = 1 << 17
"""With more, one call of a costly reduction's kernel would delay cancellation."""


def proven(goal: Record) -> bool:
    return bool(goal["bound"] < goal["target"])


def reduce_cheaply(kinds: Array, goal: Record, workspace: Workspace) -> bool:
    """Returns whether the slack shrank, which a search in progress cannot take into account."""
    workspace.check()
    top_up(kinds, goal)
    shrank = False
    while tighten(kinds, goal):
        workspace.check()
        shrank = True
    return shrank


def reduce_deeply(
    kinds: Array, goal: Record, allowance: int, workspace: Workspace
) -> tuple[int, bool, list[counting.Case]]:
    """Apply the costly reductions that `allowance` pays for.

    Returns their work, whether a search in progress has to start again, and counting's cases.
    """
    work, restart = 0, False
    cases: list[counting.Case] = []
    for reduction in (counting, dominance):
        drops, adds, droppable = count_moves(kinds)
        cost = reduction.cost(drops + adds)
        if proven(goal) or cost > allowance or drops + adds > MAX_MOVES:
            continue
        spans = workspace.empty(drops + adds, SPAN)
        room = int(goal["slack"]) + droppable
        found = reduction.fix(kinds, goal, spans[: list_open(kinds, spans)], room, workspace)
        cases += found or ()
        workspace.release(spans)
        if base_is_ruled_out(kinds):
            take_greedily(kinds, goal)
            restart = True
        restart |= reduce_cheaply(kinds, goal, workspace)
        work += cost
    return work, restart, cases
