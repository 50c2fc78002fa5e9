"""Plans one graph for any number of limits.

The bound's minimum cuts give plans to start from, and annealing mends and polishes them until the
gap is closed. If that finds nothing within the limit, the peak is lowered first, with no regard to
cost. That stage depends on the limit only in when it stops, so every limit at or above the lowest
peak that it reports is reached.

A plan that has some bytes on the host would fit a device that much larger without offloading, and
cost no more there. So the bound for that larger device is a bound for the three-way choice too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak.bounds import cuts
from haversack_solver.peak.bounds.branching import branched
from haversack_solver.peak.bounds.pricing import Blend, blend
from haversack_solver.peak.bounds.relaxation import SAVED
from haversack_solver.peak.params import PARAMS
from haversack_solver.peak.problem import Graph
from haversack_solver.peak.search import starts, state
from haversack_solver.peak.search.annealer import Annealer
from haversack_solver.peak.search.offloads import Offloads
from haversack_solver.peak.search.state import NEVER
from haversack_solver.workspace import Workspace

# Offloading adds this many starts for each other one, counting their length.
_PLANS_WITH_OFFLOADING = 3


@dataclass(frozen=True)
class Found:
    marks: Array
    saved: tuple[int, ...]
    peak_bytes: int
    saved_bytes: int
    cost: int
    lower_bound: int
    out_of_reach: bool = False
    offloaded: tuple[int, ...] = ()


def bytes_needed(graph: Graph) -> int:
    """For the search, the bound, the plans kept, and the plain simulation that checks them."""
    plans = (
        PARAMS.frontier_peaks + 2 * PARAMS.frontier_savings + PARAMS.crossings
    ) * graph.forward_tensors
    simulation = 400 * (graph.operations + len(graph.sizes)) + 80 * len(graph.readers)
    plans *= 1 + _PLANS_WITH_OFFLOADING * graph.offloads
    return state.bytes_needed(graph) + cuts.bytes_needed(graph) + 12 * plans + simulation


class Planner:
    def __init__(self, graph: Graph, effort: int | None, workspace: Workspace) -> None:
        workspace.charge(bytes_needed(graph))
        self._graph = graph
        self._annealer = Annealer(graph, workspace)
        self._offloads = Offloads(graph)
        self.cuts = cuts.Cuts(graph, workspace)
        self.effort = PARAMS.default_work(len(self._annealer.choices)) if effort is None else effort
        self.stored = ~np.isin(np.arange(graph.forward_tensors), graph.fused)
        """The plan that saves all that the forward pass stores anyway."""

    def plan(self, limit: int, known: Sequence[Array], effort: int) -> Found:
        """The cheapest plan found within the limit or, failing that, at the lowest peak found."""
        annealer, bound = self._annealer, 0
        if limit:
            bound = self._cheapen(limit, [self.stored, *known], effort)
            if annealer.best_cost < NEVER:
                return self.found(annealer.best, bound)
        out_of_reach = bound == NEVER
        self._lower(limit, known, effort * PARAMS.lowering_share // 100)
        low = annealer.best
        if annealer.best_peak > limit:  # As if this peak had been asked for.
            bound = self._cheapen(limit := annealer.best_peak, [self.stored, *known], effort)
            if annealer.best_cost < NEVER:
                annealer.offer(low)
                return self.found(annealer.best, bound, out_of_reach)
        bound = self._cheapen(limit, [low], effort * PARAMS.after_lowering_share // 100)
        return self.found(annealer.best, bound, out_of_reach)

    def found(self, marks: Array, bound: int = 0, out_of_reach: bool = False) -> Found:
        peak, cost = self._annealer.visit(marks)
        saved, offloaded, sizes = (
            self._annealer.saved(),
            self._annealer.offloaded(),
            self._graph.sizes,
        )
        saved_bytes = int(sizes[list(saved)].sum() - sizes[list(offloaded)].sum())
        return Found(marks, saved, peak, saved_bytes, cost, bound, out_of_reach, offloaded)

    def leanest(self, price: int) -> Found:
        """The cheapest plan at any peak, if each byte saved has this price in the cuts' units."""
        until = self._until(self.effort, PARAMS.pricing_share)
        cut, value = self.cuts.cheapest({SAVED: price}, until)
        return self.found(cut.marks, 0 if price else self.cuts.units.to_cost(value))

    def marks_of(self, saved: Sequence[int], offloaded: Sequence[int] = ()) -> Array:
        marks = np.zeros((2, self._graph.forward_tensors), bool)
        marks[0, list(saved)] = marks[1, list(offloaded)] = True
        return marks.ravel() if len(offloaded) else marks[0]

    def warm_up(self) -> None:
        self.plan(0, [], self.effort)
        self.leanest(1)
        self._annealer.cheapen(self.effort, 1, 1, Fraction(1), goal=-1)

    def _lower(self, limit: int, known: Sequence[Array], work: int) -> None:
        annealer = self._annealer

        def try_out(marks: Array) -> int:
            if (peak := annealer.visit(marks)[0]) < annealer.best_peak:
                annealer.keep()
            return peak

        annealer.begin(limit)
        for marks in self._with_offloads([self.stored, *known, *self._stretches()]):
            try_out(marks)
        if not len(annealer.choices):
            return
        starts.Checkpoints(self._graph).search(try_out)
        for heat, fall, below in PARAMS.lowering:
            annealer.lower(work // len(PARAMS.lowering), heat, fall, below)

    def _cheapen(self, limit: int, known: Sequence[Array], work: int) -> int:
        """Returns a lower bound, which is `NEVER` if no plan can fit."""
        annealer, units = self._annealer, self.cuts.units
        annealer.begin(limit)
        room = units.of_bytes(limit + self._offloads.most_bytes)
        root = blend(self.cuts, room, units.total + 1, self._until(work, PARAMS.pricing_share))
        if root.bound > units.total:
            return NEVER
        bound, price = units.to_cost(root.bound), units.to_price(sum(root.prices.values()))
        plans = [*known, *_roundings(root)]
        if self._offloads.most_bytes:
            others, their_price = self._smaller_devices(limit, work)
            plans, price = [*plans, *others, *self._stretches()], max(price, their_price)
        start = self._best_start(limit, price, self._with_offloads(plans))
        given, rounds = annealer.best_cost, len(PARAMS.cheapening)
        for number, (heat, fall) in enumerate(PARAMS.cheapening, 1):
            if number == 2 and annealer.best_cost > bound + bound // PARAMS.open_gap:
                bound = self._branch(room, root, work)
            goal = bound + bound // PARAMS.closed_gap
            if annealer.best_cost <= goal:
                break
            # A plan that was given only because it fits may be far from any cheap one.
            is_worthy = annealer.best_cost < (NEVER if number == rounds else given)
            annealer.visit(annealer.best if is_worthy else start)
            annealer.cheapen(work // rounds, heat, fall, price, goal)
        return bound

    def _smaller_devices(self, limit: int, work: int) -> tuple[list[Array], Fraction]:
        """Plans for the device alone, and for that with as much as can be offloaded unnoticed.

        With them comes a guess at what a byte is worth.
        """
        units, plans = self.cuts.units, []
        price = Fraction(*self._offloads.time) / PARAMS.least_price
        for more in sorted({0, self._offloads.hidden_bytes(self._saved_by(self.stored))}):
            until = self._until(work, PARAMS.pricing_share)
            root = blend(self.cuts, units.of_bytes(limit + more), units.total + 1, until)
            if root.bound <= units.total:
                plans += _roundings(root)
                price = units.to_price(sum(root.prices.values())) or price
        return plans, price

    def _stretches(self) -> list[Array]:
        """Plans that are cut into equal stretches, with what crosses between them on the host."""
        plans: list[Array] = []

        def peak_of(marks: Array) -> int:
            plans.append(np.append(marks, self._offloads.earliest(self._saved_by(marks))))
            return self._annealer.visit(plans[-1])[0]

        if self._offloads.most_bytes:
            starts.Checkpoints(self._graph, is_offloaded=True).search(peak_of)
        return plans

    def _with_offloads(self, plans: Sequence[Array]) -> Iterator[Array]:
        """Each plan as it is and, if it offloads nothing, in the ways that it could."""
        for marks in plans:
            yield marks
            if self._offloads.most_bytes and len(marks) == self._graph.forward_tensors:
                ways = self._offloads.ways(self._saved_by(marks))
                yield from (np.append(marks, way) for way in ways)

    def _saved_by(self, marks: Array) -> Array:
        self._annealer.visit(marks)
        return self.marks_of(self._annealer.saved())

    def _best_start(self, limit: int, price: Fraction, plans: Iterator[Array]) -> Array:
        def energy(marks: Array) -> tuple[Fraction, int]:
            peak, cost = self._annealer.offer(marks)
            return cost + 3 * price * max(peak - limit, 0), peak

        return min(plans, key=energy)

    def _branch(self, room: int, root: Blend, work: int) -> int:
        annealer, units = self._annealer, self.cuts.units

        def goal(case: Blend) -> int:
            for cut in case.shares:
                if units.to_cost(cut.cost) < annealer.best_cost and cut.held.max() <= room:
                    annealer.offer(cut.marks)
            cost = annealer.best_cost
            return min(units.of_cost(cost - cost // (PARAMS.closed_gap + 2)), units.total + 1)

        bound = branched(self.cuts, room, root, self._until(work, PARAMS.branching_share), goal)
        return NEVER if bound > units.total else units.to_cost(bound)

    def _until(self, work: int, share: int) -> int:
        return self.cuts.work + work * share // 100


def _roundings(root: Blend) -> list[Array]:
    plans = [cut.marks for cut in root.shares]
    return [*plans, *starts.crossings(plans[0], plans[-1], PARAMS.crossings)]
