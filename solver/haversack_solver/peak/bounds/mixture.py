"""The cheapest blend of some plans that on average fits at some moments: a small linear programme.

It is solved by the revised simplex method in exact integers. The basis's inverse is kept times its
determinant, so every division is exact. A moment may also be overrun, at the highest price.
"""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

_MOST_PIVOTS = 100


class _Variable(NamedTuple):
    cost: int
    entries: list[int]
    """Row 0 makes the shares add up to 1. The others are the moments. Missing entries are 0."""
    plan: int | None


class Mixture:
    def __init__(self, costs: Sequence[int], highest_price: int) -> None:
        self._highest_price = highest_price
        self._variables = [_Variable(cost, [1], plan) for plan, cost in enumerate(costs)]
        self._plans = list(self._variables)
        self._basis = self._variables[:1]
        self._inverse = [[1]]
        self._determinant = 1

    def add_plan(self, cost: int, overruns: Sequence[int]) -> None:
        """With the bytes by which it passes the limit at each moment, which may be negative."""
        self._plans.append(_Variable(cost, [1, *overruns], len(self._plans)))
        self._variables.append(self._plans[-1])

    def add_moment(self, overruns: Sequence[int]) -> None:
        """With the bytes by which each plan passes the limit there."""
        row = len(self._basis)
        for plan, overrun in zip(self._plans, overruns, strict=True):
            plan.entries.append(overrun)
        slack = _Variable(0, [0] * row + [1], None)
        excess = _Variable(self._highest_price, [0] * row + [-1], None)
        self._variables += slack, excess
        entries = [0 if each.plan is None else each.entries[row] for each in self._basis]
        added = self._times_inverse(entries)
        sign = -1 if added[0] > 0 else 1
        self._basis.append(excess if sign < 0 else slack)
        self._inverse = [[*each, 0] for each in self._inverse]
        self._inverse.append([*(-sign * each for each in added), sign * self._determinant])

    def solve(self) -> tuple[int, list[int]]:
        """The blend's cost, and what a byte more at each moment would save. Both rounded down."""
        for _ in range(_MOST_PIVOTS):
            duals = self._times_inverse([each.cost for each in self._basis])
            gains = [
                sum(map(mul, duals, each.entries)) - each.cost * self._determinant
                for each in self._variables
            ]
            if max(gains) <= 0:
                break
            self._enter(self._variables[gains.index(max(gains))])
        prices = (-each // self._determinant for each in duals[1:])
        return duals[0] // self._determinant, [min(max(p, 0), self._highest_price) for p in prices]

    def shares(self, whole: int) -> dict[int, int]:
        """By the number of each plan in the blend: its share of `whole`, rounded down."""
        rows = zip(self._basis, self._inverse, strict=True)
        shares = ((each.plan, row[0] * whole // self._determinant) for each, row in rows)
        return {plan: share for plan, share in shares if plan is not None and share}

    def _times_inverse(self, values: Sequence[int]) -> list[int]:
        return [sum(map(mul, values, column)) for column in zip(*self._inverse, strict=True)]

    def _enter(self, variable: _Variable) -> None:
        inverse = self._inverse
        steps = [sum(map(mul, row, variable.entries)) for row in inverse]
        leaving, *others = (row for row, step in enumerate(steps) if step > 0)
        for row in others:
            if inverse[row][0] * steps[leaving] < inverse[leaving][0] * steps[row]:
                leaving = row
        pivot, kept = steps[leaving], inverse[leaving]
        self._inverse = [
            [(a * pivot - step * b) // self._determinant for a, b in zip(row, kept, strict=True)]
            for row, step in zip(inverse, steps, strict=True)
        ]
        self._inverse[leaving], self._basis[leaving], self._determinant = kept, variable, pivot
