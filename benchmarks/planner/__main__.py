"""Runs the benchmark, prints its tables, and writes them into docs/peak-benchmarks.md."""

import time
from itertools import accumulate
from pathlib import Path

import click

from benchmarks.pages import duration, fill_in, markdown, size
from benchmarks.planner import awkward
from benchmarks.planner.graphs import NAMES, full_size
from haversack_solver.peak import frontier, solver
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import FrontierProblem, Graph, GraphProblem
from haversack_solver.peak.timeline import simulate
from haversack_solver.workspace import Workspace

_PERCENTS = (2, 10, 25, 45, 70)
"""The limits, from the lowest peak to the peak of saving all that is stored."""


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names: tuple[str, ...]) -> None:
    solver.warm_up()
    rows = [[name, *_plans(graph := full_size(name)), *_curve(graph)] for name in names or NAMES]
    frontiers = ["Frontier's points", "Their highest cost / own solve's"]
    tables = {
        "plans": markdown(["Graph", "Operations", "A solve", "Proven within", *frontiers], rows),
        "awkward": markdown(["Graph", "Lowest peak", "Simple plan", "Time", "Memory"], _awkward()),
    }
    click.echo("\n\n".join(tables.values()))
    if not names:
        fill_in(Path("docs/peak-benchmarks.md"), tables)


def _solve(graph: Graph, limit: int) -> tuple[Selection, float]:
    started = time.process_time()
    return solver.solve(GraphProblem.of(graph, limit), Workspace()), time.process_time() - started


def _plans(graph: Graph) -> list[str]:
    lowest, total = _solve(graph, 0)
    low, gaps = lowest.peak_bytes, []
    high = simulate(graph, {*range(graph.forward_tensors)} - {*graph.fused.tolist()}).peak_bytes
    forward = int(graph.rerun_costs()[: graph.forward_operations].sum())
    for limit in (low + (high - low) * percent // 100 for percent in _PERCENTS):
        plan, seconds = _solve(graph, limit)
        total += seconds
        if 10 * plan.cost > forward:
            gaps.append(f"{plan.cost / plan.lower_bound - 1:.1%}")
    return [f"{graph.operations:,}", duration(total / (len(_PERCENTS) + 1)), ", ".join(gaps)]


def _curve(graph: Graph) -> list[str]:
    points = frontier.solve(FrontierProblem.of(graph), Workspace()).points
    least = accumulate((point.cost for point in points), min)
    front = [point for point, cost in zip(points, least, strict=True) if point.cost == cost]
    worst = max(p.cost / max(_solve(graph, p.peak_bytes)[0].cost, 1) for p in front)
    return [f"{len(front)} + {len(points) - len(front)}", f"{worst:.3f}"]


def _awkward() -> list[list[str]]:
    cases = {f"Chain of {n:,}": awkward.chain(n) for n in (3_000, 10_000, 30_000, 200_000)}
    cases["Fan of 10,000"] = awkward.fan(10_000)
    rows = []
    for name, (graph, simple) in cases.items():
        plan, seconds = _solve(graph, 0)
        peaks = size(plan.peak_bytes), size(simulate(graph, simple).peak_bytes)
        rows.append([name, *peaks, duration(seconds), size(plan.stats.peak_bytes)])
    return rows


if __name__ == "__main__":
    main()
