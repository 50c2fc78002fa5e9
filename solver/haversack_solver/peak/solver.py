"""The way into the peak planner, for one limit."""

import time

from haversack_solver.peak.plan import Selection, checked_timeline, fits
from haversack_solver.peak.planner import Found, Planner, bytes_needed
from haversack_solver.peak.problem import METHOD, FrontierProblem, Graph, GraphProblem
from haversack_solver.stats import Stats
from haversack_solver.workspace import Footprint, Workspace


def solve(problem: GraphProblem, workspace: Workspace) -> Selection:
    """Raises `Cancelled` or `OutOfWorkspace`, with nothing left held."""
    started = time.perf_counter()
    with workspace.scope():
        planner = Planner(problem.graph, problem.effort, workspace)
        known = (
            [planner.marks_of(problem.start, problem.start_offloaded)] if len(problem.start) else []
        )
        found = planner.plan(problem.peak_bytes, known, planner.effort)
        stats = Stats(METHOD, time.perf_counter() - started, workspace.peak_bytes)
        return checked(problem, found, stats)


def checked(problem: GraphProblem, found: Found, stats: Stats) -> Selection:
    """The search's books are compared with the plain simulation."""
    peak = found.peak_bytes
    figures = found.cost, found.lower_bound, found.out_of_reach
    selection = Selection(found.saved, peak, fits(problem, peak), *figures, stats, found.offloaded)
    checked_timeline(problem, selection)
    return selection


def footprint(problem: GraphProblem | FrontierProblem) -> Footprint:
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
    )
    Planner(chain, 1000, Workspace()).warm_up()
