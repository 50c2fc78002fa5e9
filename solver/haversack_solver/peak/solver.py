"""The way into the peak planner: first any plan that fits, then the cheapest one found.

The first stage does not depend on the peak asked for, except in when it stops. So every peak at or
above the lowest one that it reports is reached.
"""

import time
from collections.abc import Callable

import numpy as np

from haversack_solver.jit import Array
from haversack_solver.peak import anneal, ledger
from haversack_solver.peak.moves import MOST_ANCESTORS
from haversack_solver.peak.plan import Selection, fits
from haversack_solver.peak.problem import METHOD, Graph, GraphProblem
from haversack_solver.peak.state import build, bytes_needed
from haversack_solver.stats import Stats
from haversack_solver.workspace import Footprint, Workspace

# Work is counted in units of about 5 ns, and shared out by the number of tensors to decide on.
_DEFAULT_WORK_PER_CHOICE = 300_000
_MOST_DEFAULT_WORK = 300_000_000
_ROUND_WORK_PER_CHOICE = 90_000
# The work between two looks at the cancel flag.
_SLICE = 500_000
_COOLING_STEPS = 64


def solve(problem: GraphProblem, workspace: Workspace) -> Selection:
    """Raises `Cancelled` or `OutOfWorkspace`, with nothing left held."""
    started = time.perf_counter()
    with workspace.scope():
        saved, peak = _Planner(problem.graph, workspace).plan(problem.peak_bytes, problem.effort)
        stats = Stats(METHOD, time.perf_counter() - started, workspace.peak_bytes)
        return Selection(saved, peak, fits(problem, peak), stats)


def footprint(problem: GraphProblem) -> Footprint:
    needed = bytes_needed(problem.graph)
    return Footprint(needed, needed)


def warm_up() -> None:
    """Compile every kernel, or load it from the cache, so that no request has to."""
    ones = [1] * 4
    chain = Graph.of(
        2,
        flops=ones,
        moved_bytes=ones,
        scratch_bytes=ones,
        sizes=[1, 1],
        producers=[0, 1],
        readers=[1, 2, 3],
        read_tensors=[0, 1, 0],
        fused=[0],
    )
    solve(GraphProblem.of(chain, 0, effort=1000), Workspace())


class _Planner:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self._graph = graph
        self._workspace = workspace
        self._state = build(graph, workspace)
        self._totals = self._state.totals[0]
        self._choices = self._state.tensors["free"].nonzero()[0]
        self._pending = np.zeros(MOST_ANCESTORS, np.int32)
        self._best = ~self._state.tensors["fused"][: graph.forward_tensors]
        self._search = np.zeros(1, anneal.SEARCH)[0]
        ledger.open_books(self._state)

    def plan(self, limit: int, effort: int | None) -> tuple[tuple[int, ...], int]:
        """The tensors to save, and their peak."""
        search, choices = self._search, len(self._choices)
        if effort is None:
            effort = min(_DEFAULT_WORK_PER_CHOICE * choices, _MOST_DEFAULT_WORK)
        self._return_to_best()
        search["best_peak"], search["best_cost"] = self._totals["peak"], self._totals["cost"]
        if choices:
            search["limit"] = limit
            typical_size = _typical(self._graph.sizes[self._choices])
            self._cool(anneal.lower, effort * 2 // 5, typical_size, percent=8)
            search["limit"] = max(limit, search["best_peak"])
            self._cheapen(max(effort - int(self._totals["work"]), 0))
        self._return_to_best()
        saved = self._state.tensors["saved"].nonzero()[0]
        return tuple(saved.tolist()), int(self._totals["peak"])

    def _return_to_best(self) -> None:
        self._workspace.check()
        ledger.adopt(self._state, self._best)

    def _cheapen(self, work: int) -> None:
        search, operations, tensors = self._search, self._state.operations, self._state.tensors
        cost_bits = (int(operations["cost"].sum()) + int(tensors["save_cost"].sum())).bit_length()
        most_bytes = int(self._graph.sizes.sum()) + int(self._graph.scratch_bytes.max())
        most_bytes += int(self._graph.corrections.max(initial=0))
        byte_shift = max(most_bytes.bit_length() - anneal.BYTE_BITS, 0)
        search["cost_shift"], search["byte_shift"] = anneal.ENERGY_BITS - cost_bits, byte_shift
        search["period"] = 32 + len(self._choices) // 8
        typical_cost = _typical(operations["cost"][tensors["producer"][self._choices]])
        heat = typical_cost << anneal.ENERGY_BITS >> cost_bits

        rounds = max(work // (_ROUND_WORK_PER_CHOICE * len(self._choices)), 1)
        for number in range(rounds):
            if search["best_cost"] == 0:
                return
            search["price"] = (1 << anneal.ENERGY_BITS - 2) // ((most_bytes >> byte_shift) + 1)
            # A cool round polishes the best plan. A hot one can leave it, as a tight limit needs.
            if (rounds - number) % 2:
                self._cool(anneal.cheapen, work // rounds, heat // 6, percent=5)
            else:
                self._cool(anneal.cheapen, work // rounds, heat, percent=7)

    def _cool(self, kernel: Callable[..., None], work: int, heat: int, percent: int) -> None:
        """Run `kernel` from the best plan, while the heat falls by `percent` at each step."""
        self._return_to_best()
        start = int(self._totals["work"])
        for step in range(1, _COOLING_STEPS + 1):
            self._search["heat"] = heat + 1
            end = start + work * step // _COOLING_STEPS
            while (done := int(self._totals["work"])) < end:
                self._workspace.check()
                until = min(done + _SLICE, end)
                kernel(self._state, self._search, self._choices, self._pending, self._best, until)
                if self._totals["work"] < until:
                    return
            heat -= heat * percent // 100


def _typical(values: Array) -> int:
    """The value that the middle of the total falls in, which many tiny values cannot drag down.

    The largest tenth are clipped, or a language model's logits would be typical.
    """
    ordered = np.sort(values)
    ordered = np.minimum(ordered, ordered[len(ordered) * 9 // 10])
    # Only the results of one operation repeat a value, but that can take a sum past 64 bits.
    totals = np.cumsum(ordered >> max(int(ordered[-1]).bit_length() - 40, 0))
    return int(ordered[np.searchsorted(totals, totals[-1] // 2)])
