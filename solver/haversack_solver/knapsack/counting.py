"""A bound and a reduction from the number of copies in a plan.

The linear relaxation takes k whole copies and part of another. A plan has either at most k or at
least k + 1. In each case, charge a *fee* for every copy and pay it back for that many: no plan of
the case loses by that, so the relaxation is a bound at any fee of the right sign. At the best fee
it is far lower where value is about weight plus a constant, and it prices every kind anew.

Everything here counts from the plan that makes all the drops.
"""

from typing import NamedTuple

from haversack_solver.jit import Array, Record, helper, kernel, product_less
from haversack_solver.knapsack.arithmetic import worth
from haversack_solver.knapsack.kinds import affordable, fitting
from haversack_solver.knapsack.problem import MAX_TOTAL
from haversack_solver.workspace import Workspace

_SPAN_COST = 2
_USUAL_TRIALS = 6
_MAX_TRIALS = 40
_NEGLIGIBLE_SHARE = 1 / 256
"""Trials stop when what is left to gain is below this share of the gap, and of the gain so far."""


class Case(NamedTuple):
    """The plans with at most `copies` if the fee is positive, and at least that many otherwise."""

    bound: int
    fee: int
    copies: int
    """These three are of whole plans, with the copies that are already fixed."""


class _Relaxation(NamedTuple):
    """The linear relaxation at one fee."""

    bound: int
    fee: int
    copies: int
    """Whole copies taken."""
    value: int
    """Their value, with fees paid and paid back."""
    slack: int
    pivot_weight: int
    pivot_value: int


class _Tangent(NamedTuple):
    """A line that touches the bound at one fee. It only guides trials, so floats do no harm."""

    fee: int
    slope: float
    intercept: float


def cost(spans: int) -> int:
    """Roughly the effort that `fix` takes."""
    return _USUAL_TRIALS * (_SPAN_COST * spans + 256)


def fix(kinds: Array, goal: Record, spans: Array, room: int, workspace: Workspace) -> list[Case]:
    """Lower the bound and fix counts. `spans` are the open kinds, and lose their order.

    It may rule out the base plan, by making some adds or drops negative. Returns the cases
    that may hold a better plan.
    """
    floor, fixed, total, copies = map(int, _totals(kinds, goal, spans))
    needed = int(goal["target"]) - floor
    # Below this, values with their fees stay within the limit on totals.
    most_fee = (MAX_TOTAL - total) // (copies + 1)
    plain = _relaxation(spans, room, 0, 0)
    cases = [_best_fee(spans, room, plain, sign * most_fee, needed, workspace) for sign in (1, -1)]
    goal["bound"] = min(int(goal["bound"]), floor + max(case.bound for case in cases))
    prices = [
        (case.fee, needed - case.value, case.slack, case.pivot_weight, case.pivot_value)
        for case in cases
        if case.bound >= needed
    ]
    if prices:
        _narrow(kinds, spans, prices[0], prices[-1])
    return [
        Case(floor + case.bound, case.fee, fixed + plain.copies + more)
        for more, case in enumerate(cases)
        if case.bound >= needed
    ]


def _best_fee(
    spans: Array, room: int, plain: _Relaxation, limit: int, needed: int, workspace: Workspace
) -> _Relaxation:
    """The lowest bound for a fee from 0 to `limit`, or any that is below `needed`.

    The bound is convex in the fee. Each trial is where the tangents on either side of its lowest
    point cross, and no bound is below that crossing.
    """
    sign = 1 if limit > 0 else -1
    count = plain.copies + (sign < 0)
    # A tangent falls, on the way to the limit, for as long as the relaxation breaks the count.
    falling = rising = _tangent(plain, count)
    best, fee = plain, limit
    if limit == 0 or falling.slope * sign >= 0:
        return best
    for _ in range(_MAX_TRIALS):
        workspace.check()
        trial = _relaxation(spans, room, fee, count)
        best, tangent = min(best, trial), _tangent(trial, count)
        falling, rising = (tangent, rising) if tangent.slope * sign < 0 else (falling, tangent)
        if best.bound < needed or (rising.fee - falling.fee) * sign <= 1:
            break
        crossing = (rising.intercept - falling.intercept) / (falling.slope - rising.slope)
        to_gain = best.bound - (falling.intercept + falling.slope * crossing)
        if to_gain < min(best.bound - needed, plain.bound - best.bound) * _NEGLIGIBLE_SHARE:
            break
        fee = sign * min(max(round(crossing * sign), abs(falling.fee) + 1), abs(rising.fee) - 1)
    return best


def _tangent(trial: _Relaxation, count: int) -> _Tangent:
    """What the trial's own copies would be worth at other fees."""
    part = trial.slack / trial.pivot_weight if trial.pivot_value > 0 else 0.0
    missing = count - trial.copies
    intercept = trial.value - trial.fee * missing + part * (trial.pivot_value + trial.fee)
    return _Tangent(trial.fee, missing - part, intercept)


def _relaxation(spans: Array, room: int, fee: int, count: int) -> _Relaxation:
    return _Relaxation(*map(int, _relax(spans, room, fee, count)))


@kernel
def _totals(kinds: Array, goal: Record, spans: Array) -> tuple[int, int, int, int]:
    """The value and copies of the plan that makes all the drops, and then those of the spans."""
    floor, fixed, total, copies = goal.base_value, 0, 0, 0
    for kind in kinds:
        fixed += kind.greedy - kind.drops
    for span in spans:
        floor -= kinds[span.kind].drops * span.value
        total += span.copies * span.value
        copies += span.copies
    return floor, fixed, total, copies


@kernel
def _relax(spans: Array, room: int, fee: int, count: int) -> tuple[int, ...]:
    """The fields of a `_Relaxation`. Quickselect finds the pivot without a sort."""
    start, end, copies, value, pivot = 0, len(spans), 0, fee * count, (1, 0)
    seed = 1  # Of a fixed sequence of guesses, which no natural order of the spans defeats.
    while start < end:
        seed = seed * 48271 % 2147483647
        guess = spans[start + seed % (end - start)]
        price = (guess.weight, guess.value - fee) if guess.value > fee else (1, 0)
        ties = start + _move_to_front(spans[start:end], fee, price, 1)
        fits, left, more, gain = _take(spans[start:ties], room, fee)
        if not fits:
            end = ties
            continue
        room, copies, value = left, copies + more, value + gain
        if price[1] == 0:
            break
        start = ties + _move_to_front(spans[ties:end], fee, price, 0)
        fits, room, more, gain = _take(spans[ties:start], room, fee)
        copies, value = copies + more, value + gain
        if not fits:
            pivot = price
            break
    return value + worth(room, pivot[0], pivot[1]), fee, copies, value, room, pivot[0], pivot[1]


@helper
def _move_to_front(spans: Array, fee: int, price: tuple[int, int], strictly: int) -> int:
    """Put first the spans whose ratio is above the price, or not below it. Returns how many."""
    count = 0
    for span in spans:
        weight, value, kind, copies = span.weight, span.value, span.kind, span.copies
        above = product_less(price[1], weight, value - fee, price[0])
        below = product_less(value - fee, price[0], price[1], weight)
        # Swapping every time is quicker than a branch that is mispredicted half of the time.
        first = spans[count]
        span.weight, span.value, span.kind = first.weight, first.value, first.kind
        span.copies = first.copies
        first.weight, first.value, first.kind, first.copies = weight, value, kind, copies
        count += int(above if strictly else not below)
    return count


@helper
def _take(spans: Array, room: int, fee: int) -> tuple[bool, int, int, int]:
    """Take copies until one does not fit. Returns whether all did, the room, copies and value."""
    copies = value = 0
    for span in spans:
        taken = fitting(span.weight, span.copies, room)
        room -= taken * span.weight
        copies += taken
        value += taken * (span.value - fee)
        if taken < span.copies:
            return False, room, copies, value
    return True, room, copies, value


@kernel
def _narrow(kinds: Array, spans: Array, one: tuple[int, ...], other: tuple[int, ...]) -> None:
    """Keep the counts that either case allows. See `fix` for the fields of a case."""
    for span in spans:
        kind, ours, theirs = kinds[span.kind], _allowed(span, one), _allowed(span, other)
        kind.adds = max(ours[1], theirs[1]) - kind.drops
        kind.drops -= min(ours[0], theirs[0])


@helper
def _allowed(span: Record, prices: tuple[int, ...]) -> tuple[int, int]:
    """The fewest and the most of a span's copies that a plan on target can have in one case."""
    fee, needed, slack, run, rise = prices
    weight, value, copies = span.weight, span.value - fee, int(span.copies)
    if product_less(rise, weight, value, run):
        return copies - affordable(copies, -weight, -value, needed, slack, (run, rise)), copies
    if product_less(value, run, rise, weight):
        return 0, affordable(copies, weight, value, needed, slack, (run, rise))
    return 0, copies
