"""Decides most items of an easy problem before they are sorted.

A histogram of ratios shows in which bucket the greedy plan ends, so only that bucket needs a sort.
That gives a good plan, and the pivot's value per weight as a price. An item's *profit* is its value
less its weight at that price. A plan that leaves out a profit, or takes a loss, falls that far
below the linear relaxation. If the good plan falls less far, the item is decided.
"""

import math
from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, carve, helper, kernel
from haversack_solver.knapsack.items import ITEM, is_open
from haversack_solver.knapsack.problem import INT64_MAX
from haversack_solver.knapsack.sorting import sort_few
from haversack_solver.workspace import Workspace

_MIN_ITEMS = 64
"""Fewer are sorted in about the time that the sieve takes."""
_BUCKETS = 1024
_ITEMS_PER_NEAR_ITEM = 8
"""If the pivot's bucket has over one item in this many, ratios tie and a price decides little."""
_MAX_NEAR_ITEMS = 1 << 15
"""Sorting more in one call would delay cancellation."""
_ROUNDING = 2.0**-44
"""As a share of the total value, this is well above what rounding can hide in all the profits."""
_INDEX_BYTES = np.dtype(np.int64).itemsize


class Rest(NamedTuple):
    """A smaller problem that has every optimal plan of the whole."""

    items: Array
    capacity: int
    fixed_value: int
    """The value of the items that are no longer in it and are saved."""


def sizes(items: int, effort: int) -> tuple[int, int]:
    """How many buckets to use, or 0 for no sieve, and the most items that the pivot's may have."""
    if not _MIN_ITEMS <= items <= effort:
        return 0, 0
    return min(_BUCKETS, items), min(items // _ITEMS_PER_NEAR_ITEM, _MAX_NEAR_ITEMS)


def scratch_bytes(items: int, buckets: int, most_near: int) -> int:
    return (items + buckets) * _INDEX_BYTES + 2 * most_near * ITEM.itemsize


def sift(
    columns: tuple[Array, Array, int], count: int, effort: int, chosen: Array, workspace: Workspace
) -> Rest:
    """Set `chosen` for the items that can be decided, and list the others.

    `columns` are the weights, the values and the capacity. `count` of the items are open.
    """
    items, shape = workspace.empty(count, ITEM), sizes(len(chosen), effort)
    scratch = workspace.empty(scratch_bytes(len(chosen), *shape), np.uint8)
    count, room, value = sift_into(*columns, *shape, scratch, items, chosen)
    workspace.release(scratch)
    return Rest(items[:count], int(room), int(value))


@kernel
def sift_into(
    weights: Array,
    values: Array,
    capacity: int,
    buckets: int,
    most_near: int,
    scratch: Array,
    items: Array,
    chosen: Array,
) -> tuple[int, int, int]:
    """Returns the numbers of a `Rest`. Its count is -1 if `items` is too short."""
    price, gap = 0.0, math.inf
    if buckets:
        price, gap = _price(weights, values, capacity, buckets, most_near, scratch)
    room, fixed_value = capacity, 0
    # This loop has no branches, so it works on several items at once.
    for i in range(len(weights)):
        weight, value = weights[i], values[i]
        decided = (weight == 0) | (value - price * weight > gap)
        chosen[i] = saved = decided & (weight <= capacity) & (value > 0)
        room, fixed_value = room - weight * saved, fixed_value + value * saved
    count = 0
    for i in range(len(weights)):
        weight, value = weights[i], values[i]
        if abs(value - price * weight) <= gap and is_open(weight, value, capacity):
            if count == len(items):
                return -1, 0, 0
            items[count].weight, items[count].value, items[count].index = weight, value, i
            count += 1
    return count, room, fixed_value


@helper
def _price(
    weights: Array, values: Array, capacity: int, buckets: int, most_near: int, scratch: Array
) -> tuple[float, float]:
    """The pivot's price, and how far a good plan is below the relaxation. Else 0 and infinity."""
    keys, scratch = carve(scratch, len(weights), np.int64)
    histogram, scratch = carve(scratch, buckets, np.int64)
    near, scratch = carve(scratch, most_near, ITEM)
    spare, scratch = carve(scratch, most_near, ITEM)
    _fill_buckets(weights, values, capacity, keys, histogram)
    last, room = 0, capacity
    while last < buckets and histogram[last] <= room:
        last, room = last + 1, room - histogram[last]
    count = 0
    for i in range(len(keys)):
        if keys[i] == last:
            if count == most_near:
                return 0.0, math.inf
            near[count].weight, near[count].value, near[count].index = weights[i], values[i], i
            count += 1
    sort_few(near[:count], spare)
    price, gap = 0.0, math.inf
    for item in near[:count]:
        if item.weight <= room:
            room, gap = room - item.weight, gap - item.value
        elif price == 0:
            price = item.value / item.weight
            gap = room * price
    # The plan also takes the best later item that fits.
    extra = total = 0
    for i in range(len(keys)):
        extra = max(extra, values[i] * ((keys[i] > last) & (weights[i] <= room)))
        total += values[i]
    return price, gap - extra + total * _ROUNDING


@helper
def _fill_buckets(
    weights: Array, values: Array, capacity: int, keys: Array, histogram: Array
) -> None:
    """Add up each bucket's weight, best ratios first. An item's key is its bucket, or negative."""
    least, most = INT64_MAX, 0
    for i in range(len(keys)):
        # Positive floats rise with their bits.
        bits = np.float64(weights[i] / max(values[i], 1)).view(np.int64)
        keys[i] = bits if is_open(weights[i], values[i], capacity) else -1
        least, most = min(least, keys[i] & INT64_MAX), max(most, keys[i])
    shift = 0
    while (most - least) >> shift >= len(histogram):
        shift += 1
    for bucket in range(len(histogram)):
        histogram[bucket] = 0
    for i in range(len(keys)):
        keys[i] = (keys[i] - least) >> shift
        if keys[i] >= 0:
            at = np.uint64(keys[i])
            histogram[at] = min(histogram[at], INT64_MAX - weights[i]) + weights[i]
