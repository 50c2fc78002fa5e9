"""The changes to the base plan that the search decides on, one at a time.

The copies that a kind may add or drop come in batches of 1, 2, 4..., whose subsets give every
count. Moves keep the order of their kinds: drops, then adds, then a worthless one that ends the
list. The undecided moves are linked in that order, whatever the order they are decided in.
"""

import numpy as np

from haversack_solver.jit import Array, Record, helper, kernel, record
from haversack_solver.knapsack.arithmetic import gains, gcd
from haversack_solver.knapsack.items import ITEM
from haversack_solver.knapsack.kinds import tied
from haversack_solver.knapsack.sorting import sort
from haversack_solver.workspace import Workspace

MOVE = record(
    weight=np.int64,  # Of the whole batch, and positive even for a drop.
    value=np.int64,
    kind=np.int32,
    copies=np.int32,  # Negative for a drop.
    turn=np.int32,  # Its place in the order of decisions.
    below=np.int32,  # The undecided move before it in the list, or -1...
    above=np.int32,  # ...and the one after it.
)


@kernel
def count_moves(kinds: Array) -> tuple[int, int, int]:
    """The numbers of drops and of adds, and the total weight of the drops."""
    drops = adds = droppable = 0
    for kind in kinds:
        drops += _batches(kind.drops)
        adds += _batches(kind.adds)
        droppable += kind.drops * kind.weight
    return drops, adds, droppable


@helper
def _batches(copies: int) -> int:
    count = 0
    while copies >> count:
        count += 1
    return count


@kernel
def list_moves(kinds: Array, goal: Record, moves: Array, drops: int) -> None:
    for sign in range(-1, 2, 2):
        out, start = drops if sign > 0 else drops - 1, goal.pivot
        while 0 <= start < len(kinds):
            if (kinds[start].adds if sign > 0 else kinds[start].drops) == 0:
                start += sign
                continue
            # The kinds that were passed over may tie with this one.
            while start != goal.pivot and _tied_with_next(kinds, start - sign, sign):
                start -= sign
            end = start + sign
            while 0 <= end < len(kinds) and _tied_with_next(kinds, end - sign, sign):
                end += sign
            out = _list_tied(kinds, start, end, sign, moves, out)
            start = end
    last = moves[len(moves) - 1]
    last.weight, last.value, last.kind, last.copies = 1, 0, 0, 0
    for i in range(len(moves)):
        moves[i].below, moves[i].above = i - 1, i + 1


@helper
def _tied_with_next(kinds: Array, k: int, sign: int) -> bool:
    first = min(k, k + sign)
    return tied(kinds[first], kinds[first + 1])


@helper
def _list_tied(kinds: Array, start: int, end: int, sign: int, moves: Array, out: int) -> int:
    """List the moves of kinds with one ratio, in an order whose first few mix into many sums.

    Small batches come first. The kinds are in order of weight, and neighbours would give sums in
    tight clusters, so they are visited in strides of about the golden ratio.
    """
    count = (end - start) * sign
    stride = count * 618 // 1000 + 1
    while gcd(stride, count) != 1:
        stride += 1
    batch, more = 1, True
    while more:
        more = False
        for i in range(count):
            k = start + sign * (i * stride % count)
            left = (kinds[k].adds if sign > 0 else kinds[k].drops) - (batch - 1)
            if left > 0:
                move, copies = moves[out], min(batch, left)
                move.weight, move.value = copies * kinds[k].weight, copies * kinds[k].value
                move.kind, move.copies = k, sign * copies
                out += sign
                more |= left > batch
        batch *= 2
    return out


@helper
def change(move: Record) -> tuple[int, int]:
    """What the move adds to a plan's weight and value."""
    return (move.weight, move.value) if move.copies > 0 else (-move.weight, -move.value)


@helper
def is_useful(move: Record, goal: Record, kinds: Array) -> bool:
    """Whether the move is still allowed, and could reach the target at the pivot's price."""
    kind, pivot = kinds[move.kind], kinds[goal.pivot]
    if not -kind.drops <= move.copies <= kind.adds:
        return False
    weight, value = change(move)
    needed = goal.target - goal.base_value - value
    return gains(needed, goal.slack - weight, pivot.weight, pivot.value)


@kernel
def order_outwards(kinds: Array, goal: Record, moves: Array, drops: int, order: Array) -> None:
    """Decide the moves nearest the pivot first, a drop and an add in turn.

    Ties with the pivot go before the rest, because no bound prunes until they are decided.
    """
    pivot, low, high = kinds[goal.pivot], drops - 1, drops
    for turn in range(len(order)):
        drop = high == len(order)
        if low >= 0 and not drop:
            drop_ties, add_ties = tied(moves[low], pivot), tied(pivot, moves[high])
            drop = drop_ties if drop_ties != add_ties else turn % 2 == 1
        order[turn] = low if drop else high
        low, high = (low - 1, high) if drop else (low, high + 1)


def order_heaviest_first(moves: Array, order: Array, workspace: Workspace) -> None:
    """Decide the heaviest moves first: those left can then repair only a narrow range of slacks."""
    items = workspace.empty(len(order), ITEM)
    as_items(moves, items)
    sort(items, workspace, by_ratio=False)
    order[:] = items["index"][::-1]
    workspace.release(items)


@kernel
def as_items(moves: Array, items: Array) -> None:
    for i in range(len(items)):
        items[i].weight, items[i].value, items[i].index = moves[i].weight, moves[i].value, i


@helper
def apply_to_best(kinds: Array, move: Record) -> None:
    kinds[move.kind].best += move.copies
