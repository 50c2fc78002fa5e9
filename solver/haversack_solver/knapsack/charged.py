"""Solves a case of `counting` as a knapsack of its own, with the fee taken from every value.

Where value is weight plus a constant plus noise, ratios mostly tell how light a kind is, so the
search decides the wrong moves first and prunes little. The fee takes the constant away, and what
is left is an easy knapsack. Its optimum, with the fees paid back, bounds the case. Its plans fit
the real problem too, and one that has the case's number of copies is worth just that bound.
"""

from haversack_solver.jit import Array, Record, kernel
from haversack_solver.knapsack.counting import Case
from haversack_solver.knapsack.items import ITEM
from haversack_solver.knapsack.kinds import GOAL, KIND, improve, open_all, take_greedily
from haversack_solver.knapsack.moves import count_moves
from haversack_solver.knapsack.reduction import proven, reduce_cheaply
from haversack_solver.knapsack.search import Order, Search
from haversack_solver.knapsack.sorting import sort
from haversack_solver.workspace import Workspace

_FIRST_ROUND = 1 << 13
_FEW_MOVES = 64
"""With no more than these left, the search and its pairing are close to their end anyway."""


def charged_bytes(kinds: int) -> int:
    """What `solve` holds besides its search."""
    return kinds * (ITEM.itemsize + KIND.itemsize) + GOAL.itemsize


def may_help(kinds: Array, goal: Record, cases: list[Case], first_bound: int) -> bool:
    """Whether the fees matter, and would leave knapsacks that are easier than the problem.

    They matter if they have lowered the bound noticeably. Without noise, kinds near the price
    are nearly equal or all tie, and the charged knapsack is as hard as the real one.
    """
    if proven(goal) or not cases or not all(case.fee for case in cases):
        return False
    bound, best = int(goal["bound"]), int(goal["best"])
    drops, adds, _ = count_moves(kinds)
    matters = first_bound - bound > (bound - best) // 32 and drops + adds > _FEW_MOVES
    return matters and is_noisy(kinds)


def solve(
    kinds: Array,
    goal: Record,
    cases: list[Case],
    allowance: int,
    ceiling: int,
    workspace: Workspace,
) -> int:
    """Improve the best plan and the bound, from the most promising case on. Returns the work."""
    # The footprint allows a search one state for each value that a real plan can have.
    allowance = min(allowance, int(goal["bound"] // goal["stride"]) // 2)
    work, highest = 0, int(goal["best"])
    for case in sorted(cases, reverse=True):
        bound = case.bound
        if bound >= goal["target"] and work < allowance:
            spent, bound = _solve_case(kinds, goal, case, allowance - work, ceiling, workspace)
            work += spent
        highest = max(highest, bound)
    goal["bound"] = min(int(goal["bound"]), highest)
    return work


def _solve_case(
    kinds: Array, goal: Record, case: Case, allowance: int, ceiling: int, workspace: Workspace
) -> tuple[int, int]:
    """Returns the work, and a bound on the case's plans."""
    with workspace.scope():
        items = workspace.empty(len(kinds), ITEM)
        count, room, floor, copies = map(int, _charge(kinds, goal, case.fee, items))
        items, refund = items[:count], floor + case.fee * (case.copies - copies)
        sort(items, workspace, by_ratio=True)
        trial, hope = workspace.empty(count, KIND), workspace.empty(1, GOAL)[0]
        _as_kinds(items, kinds, trial)
        open_all(trial, hope, room)
        take_greedily(trial, hope)
        needed, work = int(goal["target"]) - refund, len(kinds)
        hope["target"] = max(int(hope["target"]), min(needed, int(hope["bound"]) + 1))
        reduce_cheaply(trial, hope, workspace)
        if not proven(hope):
            work += _search(trial, hope, allowance, ceiling, workspace)
        _adopt(kinds, goal, items, trial, floor)
        bound = max(int(hope["best" if proven(hope) else "bound"]), needed - 1)
        return work, min(refund + bound, case.bound)


def _search(kinds: Array, goal: Record, allowance: int, ceiling: int, workspace: Workspace) -> int:
    search = Search(kinds, goal, Order.OUTWARDS, workspace, ceiling)
    while search.work < allowance and not (search.full or proven(goal)):
        search.run(min(2 * search.work + _FIRST_ROUND, allowance))
        if not search.finished:
            search.pair()
        if search.finished:
            goal["bound"] = goal["best"]
    return search.work


@kernel
def is_noisy(kinds: Array) -> bool:
    """Whether the weights zigzag along the order of ratios.

    Random weights turn at two kinds in three, and those that decide their values hardly ever.
    """
    turns = 0
    for k in range(2, len(kinds)):
        before, middle, after = kinds[k - 2].weight, kinds[k - 1].weight, kinds[k].weight
        turns += int((before < middle) != (middle < after))
    return 5 * turns > 2 * len(kinds)


@kernel
def _charge(kinds: Array, goal: Record, fee: int, items: Array) -> tuple[int, int, int, int]:
    """List the open kinds that are worth their fee.

    Returns how many, and the slack, value and copies of the plan that makes all the drops.
    """
    count, room, floor, copies = 0, goal.slack, goal.base_value, 0
    for k in range(len(kinds)):
        kind = kinds[k]
        room += kind.drops * kind.weight
        floor -= kind.drops * kind.value
        copies += kind.greedy - kind.drops
        if kind.adds + kind.drops and kind.value > fee:
            item = items[count]
            item.weight, item.value, item.index = kind.weight, kind.value - fee, k
            count += 1
    return count, room, floor, copies


@kernel
def _as_kinds(items: Array, kinds: Array, trial: Array) -> None:
    for i in range(len(items)):
        trial[i].weight, trial[i].value = items[i].weight, items[i].value
        trial[i].copies = kinds[items[i].index].adds + kinds[items[i].index].drops


@kernel
def _adopt(kinds: Array, goal: Record, items: Array, trial: Array, value: int) -> None:
    """Keep the trial's best plan if it is on target at the real values. `value` is the floor's."""
    for i in range(len(items)):
        value += trial[i].best * kinds[items[i].index].value
    if value >= goal.target:
        for kind in kinds:
            kind.best = kind.greedy - kind.drops
        for i in range(len(items)):
            kinds[items[i].index].best += trial[i].best
        improve(goal, value)
