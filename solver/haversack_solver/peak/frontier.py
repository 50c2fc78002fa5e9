"""The way into the peak planner, for the whole trade-off between peak, bytes saved and cost.

Peaks are planned for from the highest down, each plan a start for the next. The plans that save
least for their cost are minimum cuts, at prices that halve the widest gap between those so far.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from haversack_solver.peak import solver
from haversack_solver.peak.bounds.units import HIGHEST_PRICE
from haversack_solver.peak.params import PARAMS
from haversack_solver.peak.plan import Frontier, limits_between, undominated
from haversack_solver.peak.planner import Found, Planner
from haversack_solver.peak.problem import FRONTIER, FrontierProblem, GraphProblem
from haversack_solver.stats import Stats
from haversack_solver.workspace import Workspace

footprint, warm_up = solver.footprint, solver.warm_up


def solve(problem: FrontierProblem, workspace: Workspace) -> Frontier:
    """Raises `Cancelled` or `OutOfWorkspace`, with nothing left held."""
    started = time.perf_counter()
    with workspace.scope():
        planner = Planner(problem.graph, problem.effort, workspace)
        found = [*_by_peak(planner), *_by_saving(planner)]
        _retry(planner, found)
        floor = planner.leanest(0).lower_bound
        stats = Stats(FRONTIER, time.perf_counter() - started, workspace.peak_bytes)
        points = []
        for plan in undominated(found):
            workspace.check()
            # What bounds a higher peak bounds this one too.
            bounds = (each.lower_bound for each in found if each.peak_bytes >= plan.peak_bytes)
            plan = replace(plan, lower_bound=max(floor, *bounds))
            points.append(solver.checked(GraphProblem.of(problem.graph, 0), plan, stats))
        return Frontier(tuple(points), stats)


def _by_peak(planner: Planner) -> Iterator[Found]:
    yield (lowest := planner.plan(0, [], planner.effort))
    yield (previous := planner.leanest(0))
    highest = min(previous.peak_bytes, planner.found(planner.stored).peak_bytes)
    effort = planner.effort * PARAMS.frontier_share // 100
    for limit in reversed(limits_between(lowest.peak_bytes, highest, PARAMS.frontier_peaks)):
        if (limit := min(limit, previous.peak_bytes - 1)) > lowest.peak_bytes:
            yield (previous := planner.plan(limit, [lowest.marks, previous.marks], effort))


def _retry(planner: Planner, found: list[Found]) -> None:
    """Of the plans that are cheapest for their peak, those furthest from their bounds are redone.

    A plan that saves least has no bound for its peak yet, and so comes first.
    """
    done, doubtful = {found[0].peak_bytes}, PARAMS.frontier_retries
    for _ in range(PARAMS.frontier_savings + doubtful):
        plans = [
            plan
            for plan in found
            if plan.peak_bytes not in done
            and plan.cost > plan.lower_bound + plan.lower_bound // PARAMS.open_gap
            and all(plan.cost <= o.cost for o in found if o.peak_bytes <= plan.peak_bytes)
        ]
        worst = min(plans, key=lambda plan: Fraction(plan.lower_bound, plan.cost), default=None)
        if worst is None or (worst.lower_bound and not doubtful):
            return
        done.add(limit := worst.peak_bytes)
        if worst.lower_bound:
            doubtful -= 1
            found.append(planner.plan(limit, [], planner.effort))
        else:
            effort = planner.effort * PARAMS.frontier_share // 100
            found.append(planner.plan(limit, [worst.marks], effort))


def _by_saving(planner: Planner) -> list[Found]:
    units = planner.cuts.units
    hull, settled = [planner.leanest(HIGHEST_PRICE), planner.leanest(0)], set()
    for _ in range(PARAMS.frontier_savings):
        gaps = [
            ((lean.cost - cheap.cost) * (cheap.saved_bytes - lean.saved_bytes), position)
            for position, (lean, cheap) in enumerate(pairwise(hull))
            if (lean.cost, cheap.cost) not in settled
        ]
        area, position = max(gaps, default=(0, 0))
        if area <= 0:
            break
        lean, cheap = hull[position : position + 2]
        bytes_more = max(units.of_bytes(cheap.saved_bytes - lean.saved_bytes), 1)
        price = units.of_cost(lean.cost - cheap.cost) // bytes_more
        between = planner.leanest(min(max(price, 0), HIGHEST_PRICE))
        if lean.saved_bytes < between.saved_bytes < cheap.saved_bytes:
            hull.insert(position + 1, between)
        else:
            settled.add((lean.cost, cheap.cost))
    return hull
