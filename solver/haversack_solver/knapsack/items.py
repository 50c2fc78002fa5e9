"""The items that need a decision.

These are the *open* items. An item needs none if it is worthless or too large (never saved), or
weighs nothing (always saved).
"""

from typing import NamedTuple

import numpy as np

from haversack_solver.jit import Array, helper, kernel, record
from haversack_solver.knapsack.arithmetic import gcd, worth
from haversack_solver.knapsack.problem import INT64_MAX
from haversack_solver.workspace import Workspace

ITEM = record(weight=np.int64, value=np.int64, index=np.int64)


class Survey(NamedTuple):
    """Totals over the items that need a decision."""

    items: int
    weight: int
    """Stops growing at 2**63 - 1."""
    value: int
    weight_gcd: int
    value_gcd: int
    free_value: int
    """The value of the other items that are always saved."""


def survey(weights: Array, values: Array, capacity: int) -> Survey:
    return Survey(*_survey(weights, values, capacity))


def gather(
    weights: Array, values: Array, capacity: int, count: int, chosen: Array, workspace: Workspace
) -> Array:
    """The `count` items that need a decision. `chosen` is reset to those that are always saved."""
    items = workspace.empty(count, ITEM)
    _gather(weights, values, capacity, items, chosen)
    return items


@helper
def is_open(weight: int, value: int, capacity: int) -> bool:
    return (weight > 0) & (weight <= capacity) & (value > 0)


@kernel
def _survey(weights: Array, values: Array, capacity: int) -> tuple[int, int, int, int, int, int]:
    count = weight = value = weight_gcd = value_gcd = free_value = 0
    for i in range(len(weights)):
        if weights[i] == 0:
            free_value += values[i]
        elif is_open(weights[i], values[i], capacity):
            count += 1
            weight += min(weights[i], INT64_MAX - weight)
            value += values[i]
            weight_gcd = gcd(weight_gcd, weights[i])
            value_gcd = gcd(value_gcd, values[i])
    return count, weight, value, weight_gcd, value_gcd, free_value


@kernel
def _gather(weights: Array, values: Array, capacity: int, items: Array, chosen: Array) -> None:
    count = 0
    for i in range(len(weights)):
        chosen[i] = weights[i] == 0 and values[i] > 0
        if is_open(weights[i], values[i], capacity):
            item = items[count]
            item.weight, item.value, item.index = weights[i], values[i], i
            count += 1


@kernel
def relaxed_value(items: Array, capacity: int) -> int:
    """The optimum if an item could be saved in part, for items sorted by ratio."""
    value = 0
    for item in items:
        if item.weight > capacity:
            return value + worth(capacity, item.weight, item.value)
        capacity -= item.weight
        value += item.value
    return value
