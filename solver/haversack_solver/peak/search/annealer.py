"""Drives the annealing kernels, and keeps the best plan that they or anything else have found."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.params import PARAMS
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.search import anneal, ledger
from haversack_solver.peak.search.moves import MOST_ANCESTORS
from haversack_solver.peak.search.state import NEVER, NONE, build
from haversack_solver.workspace import Workspace


class Annealer:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self._workspace = workspace
        self._state = state = build(graph, workspace)
        self._totals = state.totals[0]
        self.choices = (state.tensors["free"] | (state.tensors["transfer"] > 0)).nonzero()[0]
        self.best = np.arange(len(state.marks)) < graph.forward_tensors
        self._pending = np.zeros(MOST_ANCESTORS, np.int32)
        self._search = search = np.zeros(1, anneal.SEARCH)[0]
        ledger.open_books(state)

        costs = state.operations["cost"]
        others = int(state.tensors["save_cost"].sum()) + 2 * int(state.tensors["transfer"].sum())
        cost_bits = (int(costs.sum()) + others).bit_length()
        most_bytes = int(graph.sizes.sum()) + int(graph.scratch_bytes.max(initial=0))
        most_bytes += int(graph.corrections.max(initial=0))
        search["cost_shift"] = anneal.ENERGY_BITS - cost_bits
        search["byte_shift"] = max(most_bytes.bit_length() - anneal.BYTE_BITS, 0)
        search["period"] = 32 + len(self.choices) // 8
        search["rise"], search["fall"] = PARAMS.price_rise, PARAMS.price_fall
        self._energy = Fraction(2) ** int(search["cost_shift"])
        self._typical_size = _typical(graph.sizes[self.choices])
        self._typical_cost = _typical(costs[graph.producers[self.choices]])
        is_large = graph.sizes[self.choices] >= self._typical_size // PARAMS.tiny
        self._lots = np.repeat(self.choices, np.where(is_large, PARAMS.lots, 1))

    @property
    def best_peak(self) -> int:
        return int(self._search["best_peak"])

    @property
    def best_cost(self) -> int:
        """`NEVER` while there is no best plan."""
        return int(self._search["best_cost"])

    def begin(self, limit: int) -> None:
        """Forget the best plan. What follows does not depend on what went before."""
        self._search["limit"], self._search["moves"] = limit, 0
        self._search["best_peak"] = self._search["best_cost"] = NEVER
        self._totals["random"] = 1

    def visit(self, marks: Array) -> tuple[int, int]:
        """Make it the current plan, and return its peak and its cost.

        With only one mark for each tensor, it offloads nothing.
        """
        self._workspace.check()
        marks = np.pad(marks, (0, len(self.best) - len(marks)))
        ledger.adopt(self._state, marks)
        return int(self._totals["peak"]), int(self._totals["cost"])

    def offer(self, marks: Array) -> tuple[int, int]:
        """Visit it, and keep it if it fits and is the cheapest."""
        peak, cost = self.visit(marks)
        if peak <= self._search["limit"] and cost < self.best_cost:
            self.keep()
        return peak, cost

    def keep(self) -> None:
        self.best = self._state.marks.copy()
        self._search["best_peak"] = self._totals["peak"]
        self._search["best_cost"] = self._totals["cost"]

    def saved(self) -> tuple[int, ...]:
        """By the current plan."""
        return tuple(self._state.tensors["saved"].nonzero()[0].tolist())

    def offloaded(self) -> tuple[int, ...]:
        return tuple((self._state.tensors["inbound"] != NONE).nonzero()[0].tolist())

    def lower(self, work: int, heat: int, fall: int, below: int) -> None:
        """One round from the best plan, which ends when that is within the limit."""
        self.visit(self.best)
        self._search["below"] = below
        self._state.prices[:] = 16
        size = 16 * self._typical_size >> int(self._search["byte_shift"])
        self._cool(anneal.lower, work, size * heat // 100, fall, goal=-1)

    def cheapen(self, work: int, heat: int, fall: int, price: Fraction, goal: int) -> None:
        """One round from the current plan, which ends at a cost of `goal`.

        `price` is a guess at what a byte is worth.
        """
        per_unit = price * self._energy * (1 << int(self._search["byte_shift"])) / 2
        self._state.prices[:] = first = min(max(int(per_unit), 1), anneal.HIGHEST_PRICE)
        self._search["least_price"] = 2 * first // PARAMS.least_price + 1
        at_stake = max(2 * price * self._typical_size, Fraction(self._typical_cost, 32))
        typical = min(at_stake, Fraction(self._typical_cost))
        self._cool(anneal.cheapen, work, int(typical * self._energy * heat / 100), fall, goal)

    def _cool(
        self, kernel: Callable[..., None], work: int, heat: int, fall: int, goal: int
    ) -> None:
        start, steps = int(self._totals["work"]), PARAMS.cooling_steps
        for step in range(1, steps + 1 if len(self.choices) else 0):
            self._search["heat"] = heat + 1
            end = start + work * step // steps
            while (done := int(self._totals["work"])) < end:
                self._workspace.check()
                until = min(done + PARAMS.slice_work, end)
                kernel(self._state, self._search, self._lots, self._pending, self.best, until)
                if self._totals["work"] < until or self.best_cost <= goal:
                    return
            heat -= heat * fall // 100


def _typical(values: Array) -> int:
    """The value that the middle of the total falls in, which many tiny values cannot drag down.

    The largest tenth are clipped, or a language model's logits would be typical.
    """
    if not len(values):
        return 0
    ordered = np.sort(values)
    ordered = np.minimum(ordered, ordered[len(ordered) * 9 // 10])
    # Only the results of one operation repeat a value, but that can take a sum past 64 bits.
    totals = np.cumsum(ordered >> max(int(ordered[-1]).bit_length() - 40, 0))
    return int(ordered[np.searchsorted(totals, totals[-1] // 2)])
