"""Decides most items of a large, easy problem before they are sorted.

A histogram of ratios shows in which bucket the greedy plan ends, so only that bucket needs a sort.
That gives a good plan and the pivot's price. An item is decided if, at that price, no plan that
decides it the other way is as good. Rounding in the histogram can only make the sieve coarser.
"""

from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, kernel, product_less
from haversack_solver.knapsack.arithmetic import gains
from haversack_solver.knapsack.items import ITEM, Survey
from haversack_solver.knapsack.problem import MAX_TOTAL
from haversack_solver.knapsack.sorting import sort
from haversack_solver.workspace import Workspace

_MIN_ITEMS = 1500
"""Fewer are sorted in about the time that the sieve takes."""
_BUCKETS = 1024
_ITEMS_PER_NEAR_ITEM = 8
"""If the pivot's bucket has over one item in this many, ratios tie and a price decides little."""


class Rest(NamedTuple):
    """A smaller problem that has every optimal plan of the whole."""

    items: Array
    capacity: int
    fixed_value: int
    """The value of the items that are no longer in it and are saved."""


def sift(
    items: Array, totals: Survey, capacity: int, effort: int, chosen: Array, workspace: Workspace
) -> Rest:
    """Set `chosen` for the items that can be decided, and move the others to the front.

    The items must not all fit. It holds less memory than sorting them would.
    """
    if not _MIN_ITEMS <= len(items) <= effort or totals.weight > MAX_TOTAL:
        return Rest(items, capacity, 0)
    with workspace.scope():
        buckets = workspace.empty(len(items), np.int64)
        weights = workspace.empty(min(_BUCKETS, len(items)), np.int64)
        near = workspace.empty(len(items) // _ITEMS_PER_NEAR_ITEM + 1, ITEM)
        last = _fill_buckets(items, capacity, buckets.view(np.float64), buckets, weights)
        workspace.check()
        count, room, value = _take_before(items, buckets, last, capacity, near)
        if count == len(near):
            return Rest(items, capacity, 0)
        near = near[:count]
        sort(near, workspace, by_ratio=True)
        count, room, value = _decide(items, buckets, last, near, capacity, room, value, chosen)
    return Rest(items[:count], int(room), int(value))


def warm_up() -> None:
    """Sift the smallest problem that is large enough."""
    count = _MIN_ITEMS
    items = np.array([(size, 1, 0) for size in range(1, count + 1)], ITEM)
    totals = Survey(count, int(items["weight"].sum()), count, 1, 1, 0)
    sift(items, totals, count, count, np.zeros(1, np.bool_), Workspace())


@kernel
def _fill_buckets(items: Array, room: int, floats: Array, buckets: Array, weights: Array) -> int:
    """Give each item a bucket, best ratios first. Returns the first that does not fit whole.

    `floats` and `buckets` are one array, since positive floats rise with their bits.
    """
    least, most, shift = (1 << 63) - 1, 0, 0
    for i in range(len(items)):
        floats[i] = items[i].weight / items[i].value
        least, most = min(least, buckets[i]), max(most, buckets[i])
    while (most - least) >> shift >= len(weights):
        shift += 1
    for bucket in range(len(weights)):
        weights[bucket] = 0
    for i in range(len(items)):
        buckets[i] = (buckets[i] - least) >> shift
        weights[np.uint64(buckets[i])] += items[i].weight
    last = 0
    while weights[last] <= room:
        room, last = room - weights[last], last + 1
    return last


@kernel
def _take_before(
    items: Array, buckets: Array, last: int, room: int, near: Array
) -> tuple[int, int, int]:
    """Take the buckets before `last`, and copy its own items to `near` until that is full.

    Returns how many it copied, the room left, and the value taken.
    """
    count = value = 0
    for i in range(len(items)):
        taken = int(buckets[i] < last)
        room, value = room - taken * items[i].weight, value + taken * items[i].value
        if buckets[i] == last:
            near[count] = items[i]
            count += 1
            if count == len(near):
                break
    return count, room, value


@kernel
def _decide(
    items: Array,
    buckets: Array,
    last: int,
    near: Array,
    capacity: int,
    room: int,
    value: int,
    chosen: Array,
) -> tuple[int, int, int]:
    """Finish the plan of `_take_before`, and sift. Returns the fields of a `Rest`."""
    price = (0, 0)
    for item in near:
        if item.weight <= room:
            room, value = room - item.weight, value + item.value
        elif price[0] == 0:
            price = (item.weight, item.value)
    # The plan gains the best later item that fits, which is worth `extra`. `needed` and `slack`
    # count from taking every item above the price.
    needed, slack, extra = value, capacity, 0
    for i in range(len(items)):
        item = items[i]
        extra = max(extra, item.value * int((buckets[i] > last) & (item.weight <= room)))
        # From here on, `buckets` holds 1 for an item above the price, and 0 for the others.
        buckets[i] = above = int(product_less(price[1], item.weight, item.value, price[0]))
        needed, slack = needed - above * item.value, slack - above * item.weight
    count = fixed_value = 0
    for i in range(len(items)):
        item, above = items[i], buckets[i]
        sign = 1 - 2 * above
        if gains(needed + extra - sign * item.value, slack - sign * item.weight, *price):
            items[count] = item
            count += 1
        else:
            chosen[item.index] = above
            capacity, fixed_value = capacity - above * item.weight, fixed_value + above * item.value
    return count, capacity, fixed_value
