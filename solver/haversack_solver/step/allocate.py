"""Chooses an option for each call: a multiple-choice knapsack with a row for each moment.

Every graph starts at its cheapest option. While the step is over, the graph whose change buys the
most room for its cost changes. Then each graph in turn takes what room is left, call by call, from
its ready options and one other. Last, one graph gives up room for others, if that is a gain.

Plans are compared by the bytes over on the host, then by those over on the device, added up over
the moments, and then by cost.
"""

import time
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from haversack_solver.columns import Column
from haversack_solver.stats import Stats
from haversack_solver.step.problem import IN_FLIGHT, METHOD, Allocation, StepProblem, check
from haversack_solver.workspace import Footprint, Workspace

# In array cells, of about 2 ns each. The first stage may take ten times this.
_WORK = 300_000_000
_CALL_WORK = 5_000


def solve(problem: StepProblem, workspace: Workspace) -> Allocation:
    started = time.perf_counter()
    with workspace.scope():
        workspace.charge(footprint(problem).most)
        options = _Search(problem, workspace).run()
        stats = Stats(METHOD, time.perf_counter() - started, workspace.peak_bytes)
    allocation = Allocation(tuple(options.tolist()), problem.overrun(options) == 0, stats)
    check(problem, allocation)
    return allocation


def footprint(problem: StepProblem) -> Footprint:
    options, moments = len(problem.graphs), len(problem.rooms)
    needed = 40 * options * (moments + 16) + 256 * (moments + len(problem.call_graphs)) + 4096
    return Footprint(needed, needed)


def warm_up() -> None:
    """There is nothing to compile."""


class _Graph:
    def __init__(self, problem: StepProblem, number: int) -> None:
        self._problem = problem
        self.calls = np.flatnonzero(problem.call_graphs == number)
        options = np.flatnonzero(problem.graphs == number)
        # By cost, and then the ready ones first.
        self.options = options[np.lexsort((problem.ready[options] == 0, problem.costs[options]))]
        self.uniform = np.array([self.usage(np.full(len(self.calls), o)) for o in self.options])
        """Per option: what the graph holds at each moment, if all its calls have it."""
        self.latest_first = self.calls[
            np.argsort(-problem.forward_moments[self.calls], kind="stable")
        ]

    def usage(self, options: Column) -> Column:
        return self._problem.usage(options, self.calls)


class _Search:
    def __init__(self, problem: StepProblem, workspace: Workspace) -> None:
        self._problem, self._workspace, self._work = problem, workspace, 0
        self._offloads = problem.offloads
        self._graphs = [_Graph(problem, number) for number in np.unique(problem.call_graphs)]

    def run(self) -> Column:
        plan = np.zeros(len(self._problem.call_graphs), np.int64)
        for graph in self._graphs:
            plan[graph.calls] = graph.options[0]
        plan = self._squeezed(plan)
        self._work = 0
        for graph in self._graphs:
            self._spare_host(plan, graph)
        plan = self._filled(plan, self._graphs)
        while (better := next(self._trades(plan), None)) is not None:
            plan = better
        return plan

    def _score(self, plan: Column) -> tuple[int, int, int]:
        over = _over(self._problem.usage(plan) - self._problem.rooms)
        return self._problem.host_overrun(plan), int(over), int(self._problem.costs[plan].sum())

    def _spend(self, cells: int) -> None:
        self._workspace.check()
        self._work += cells + _CALL_WORK

    def _squeezed(self, plan: Column) -> Column:
        problem = self._problem
        while self._work < 10 * _WORK and (over := _over(excess := self._excess(plan))):
            changes = []
            for number, graph in enumerate(self._graphs):
                own = plan[graph.calls]
                gains = over - _over(excess - graph.usage(own) + graph.uniform)
                rises = problem.costs[graph.options] * len(own) - problem.costs[own].sum()
                self._spend(graph.uniform.size)
                rows = zip(rises.tolist(), gains.tolist(), graph.options.tolist(), strict=True)
                changes += [(Fraction(r, g), -g, number, option) for r, g, option in rows if g > 0]
            if not changes:
                break
            *_, number, option = min(changes)
            plan[self._graphs[number].calls] = option
        return plan

    def _excess(self, plan: Column) -> Column:
        return self._problem.usage(plan) - self._problem.rooms

    def _filled(self, plan: Column, graphs: list[_Graph]) -> Column:
        """The latest graphs first, since what they save is held for the shortest time."""
        for graph in sorted(graphs, key=lambda g: -self._problem.forward_moments[g.calls].max()):
            plan = min([plan, *self._refills(plan, graph)], key=self._score)
        return plan

    def _refills(self, plan: Column, graph: _Graph) -> Iterator[Column]:
        """All its calls get one option, and then a cheaper one wherever that fits."""
        ready = self._problem.ready[graph.options] != 0
        others = self._excess(plan) - graph.usage(plan[graph.calls])
        overs = _over(others + graph.uniform)
        self._spend(graph.uniform.size)
        fitting = np.flatnonzero(overs == overs.min())
        pairs = [(fitting[0], np.flatnonzero(ready[: fitting[0]]))]
        if len(graph.calls) > 1:
            for base in fitting[ready[fitting]][:2]:
                pairs += [(base, np.array([cheaper])) for cheaper in range(base)]
        if self._offloads:  # The host may be too small for the cheapest that suits the device.
            pairs += [(base, np.flatnonzero(ready[:base])) for base in range(len(ready))]
        for base, cheaper in pairs:
            if self._work < _WORK:
                refilled = plan.copy()
                refilled[graph.calls] = graph.options[base]
                self._spare_host(refilled, graph)
                for option in graph.options[cheaper]:
                    self._upgrade(refilled, graph, option)
                yield refilled

    def _spare_host(self, plan: Column, graph: _Graph) -> None:
        """While the host is over, the latest calls get the ready option that offloads least."""
        problem = self._problem
        ready = graph.options[problem.ready[graph.options] != 0]
        if (over := problem.host_overrun(plan)) and len(ready):
            keys = problem.backward_bytes, problem.saved_bytes, problem.host_bytes
            least = ready[np.lexsort([key[ready] for key in keys])[0]]
            gains = problem.host_bytes[plan[graph.latest_first]] - problem.host_bytes[least]
            gains = np.maximum(gains, 0)
            plan[graph.latest_first[(gains > 0) & (np.cumsum(gains) - gains < over)]] = least

    def _upgrade(self, plan: Column, graph: _Graph, new: int) -> None:
        problem = self._problem
        slack = np.append(np.maximum(-self._excess(plan), 0), 2**62)
        on_host = int(problem.host_bytes[plan].sum())
        for call in graph.latest_first:
            old, start, end = (
                plan[call],
                problem.forward_moments[call],
                problem.backward_moments[call],
            )
            if problem.costs[new] < problem.costs[old]:
                rise = np.full(end + 1 - start, problem.saved_bytes[new] - problem.saved_bytes[old])
                rise[0] = problem.forward_bytes[new] - problem.forward_bytes[old]
                rise[-1] = problem.backward_bytes[new] - problem.backward_bytes[old]
                more_away = problem.offloaded_bytes[new] - problem.offloaded_bytes[old]
                rise[1 + IN_FLIGHT : -1 - IN_FLIGHT] -= more_away
                more = int(problem.host_bytes[new] - problem.host_bytes[old])
                suits_host = more <= max(problem.host_limit_bytes - on_host, 0)
                if suits_host and (rise <= slack[start : end + 1]).all():
                    on_host += more
                    slack[start : end + 1] -= rise
                    plan[call] = new
                self._spend(len(rise))

    def _trades(self, plan: Column) -> Iterator[Column]:
        score = self._score(plan)
        for graph in self._graphs if len(self._graphs) > 1 else ():
            others = [other for other in self._graphs if other is not graph]
            for option in graph.options:
                if self._work >= _WORK:
                    return
                traded = plan.copy()
                traded[graph.calls] = option
                traded = self._filled(self._filled(traded, others), [graph])
                if self._score(traded) < score:
                    yield traded


def _over(excess: Column) -> Column:
    """In units of 16 bytes rounded up, so that the sum stays within 64 bits."""
    return np.sum((np.clip(excess, 0, 2**50) + 15) >> 4, axis=-1)  # type: ignore[no-any-return]
