"""Meeting in the middle: the best plan made of one search state and one set of undecided moves.

Two lists of s states give s * s plans in time s. Where ratios tie, bounds prune nothing until some
plan fills the capacity exactly, and this finds one long before the search would. If the second
list covers every move that is left, the result is optimal.
"""

import numpy as np

from haversack_solver.jit import Array, Record, helper, kernel
from haversack_solver.knapsack.kinds import improve, reset_best
from haversack_solver.knapsack.moves import apply_to_best, change, is_useful
from haversack_solver.knapsack.states import STATE, next_state
from haversack_solver.knapsack.trail import BLOCK_STEPS, replay

MAX_MOVES = 62
"""A partner's link is simply a bit for each move."""

_MAX_PARTNERS = 1 << 19
_MAX_WORK = 1 << 21
_MOVES_PER_SPREAD_PAIR = 32
"""With fewer undecided moves than this for each pair, the next moves are spread well enough."""


def buffer_length(states: int) -> int:
    """Room for two lists of partners for `states` states."""
    return 2 * min(2 * states, _MAX_PARTNERS)


def spread(undecided: int, states: int) -> list[int]:
    """Places among the undecided moves: the last two, the two in the middle, and so on by halves.

    There are just enough for as many partners as states, and none if few moves are undecided.
    """
    pairs = max(states.bit_length() // 2, 2)
    if undecided < _MOVES_PER_SPREAD_PAIR * pairs:
        return []
    starts = {2 * ((undecided // 2 - 1) >> halvings) for halvings in range(pairs)}
    return [start + step for start in sorted(starts, reverse=True) for step in (0, 1)]


def pairing_bytes(states: int) -> int:
    return buffer_length(states) * STATE.itemsize + MAX_MOVES * np.dtype(np.int32).itemsize


@kernel
def list_partners(
    front: Record,
    goal: Record,
    kinds: Array,
    moves: Array,
    candidates: Array,
    used: Array,
    buffer: Array,
) -> tuple[int, int, bool]:
    """List the undominated sets of as many of the candidate moves as half of `buffer` holds.

    Their slack and value are changes. Returns where the list starts and ends in `buffer`, and
    whether it covers all the useful candidates.
    """
    half = len(buffer) // 2
    buffer[0].slack = buffer[0].value = buffer[0].link = 0
    start, count, steps, work, complete = 0, 1, 0, 0, True
    for move in candidates:
        if is_useful(moves[move], goal, kinds):
            if steps == MAX_MOVES or 2 * count > half or work > min(4 * half, _MAX_WORK):
                complete = False
                break
            work += 2 * count
            source, target = buffer[start : start + count], buffer[half - start :]
            count = _with_and_without(source, target, moves[move], 1 << steps, goal.capacity)
            start, used[steps] = half - start, move
            steps += 1
    front.work += work
    return start, start + count, complete


@helper
def _with_and_without(states: Array, out: Array, move: Record, bit: int, capacity: int) -> int:
    weight, value = change(move)
    plain, moved, written, top_value = 0, 0, 0, -(1 << 62) - 1
    for _ in range(2 * len(states)):
        slack, total, link, is_plain = next_state(states, plain, moved, weight, value, bit)
        plain, moved = plain + is_plain, moved + 1 - is_plain
        if total > top_value and slack >= -capacity:
            out[written].slack, out[written].value, out[written].link = slack, total, link
            written, top_value = written + 1, total
    return written


@kernel
def list_singles(front: Record, moves: Array, by_weight: Array, out: Array) -> int:
    """List the undominated partners that are one undecided move. A link is its index."""
    written = 0
    for i in range(2 * len(by_weight)):
        # Drops from the heaviest down, and then adds from the lightest up.
        adding = i >= len(by_weight)
        index = by_weight[2 * len(by_weight) - 1 - i if adding else i]
        weight, value = change(moves[index])
        usable = moves[index].turn >= front.turn and (weight > 0) == adding
        if usable and (written == 0 or value > out[written - 1].value):
            out[written].slack, out[written].value, out[written].link = -weight, value, index
            written += 1
    return written


@kernel
def best_pair(states: Array, partners: Array, goal: Record) -> tuple[int, int]:
    """The links of the best state and partner that fit together, or -1s if none is on target.

    Each state's best partner is the heaviest that fits, which gets lighter as states get heavier.
    """
    links, p = (-1, -1), len(partners) - 1
    for state in states:
        while p >= 0 and state.slack + partners[p].slack < 0:
            p -= 1
        if p < 0:
            break
        if state.value + partners[p].value >= goal.target:
            improve(goal, state.value + partners[p].value)
            links = state.link, partners[p].link
    return links


@kernel
def keep_pair(
    link: int, partner: Array, front: Record, kinds: Array, moves: Array, order: Array, trail: Array
) -> None:
    """Write the plan of a state and its partner's moves into the kinds."""
    reset_best(kinds)
    replay(link, (front.steps - 1) // BLOCK_STEPS, trail, order, moves, kinds)
    for move in partner:
        apply_to_best(kinds, moves[move])
