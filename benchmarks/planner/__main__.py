"""Runs the benchmark, prints its tables, and writes them into docs/peak-benchmarks.md."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

Peer = Callable[[str, int], tuple[int, int, float]]
"""Gives a plan's peak, its cost and the seconds that it took."""

_PERCENTS = (2, 10, 25, 45, 70)
"""The limits, from the peer's lowest peak to the peak of saving all that is stored."""


@click.command(help=__doc__)
@click.option("--peer", "commit", default="d19445b", show_default=True, help="A commit.")
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(commit: str, names: tuple[str, ...]) -> None:
    solver.warm_up()
    plans, curves, totals = [], [], [0.0, 0.0]
    with _peer(commit) as peer:
        for name in names or NAMES:
            row, ours, theirs = _plans(name, peer)
            plans.append(row)
            curves.append(_curve(name, theirs / (len(_PERCENTS) + 1)))
            totals = [totals[0] + ours, totals[1] + theirs]
    plans.append(["All", "", "", f"{totals[1] / totals[0]:.1f}", "", "", ""])
    ratios = ["Times as fast", "Lowest peak / peer's", "Highest cost / peer's"]
    tables = {
        "plans": markdown(["Graph", "Operations", "A solve", *ratios, "Proven within"], plans),
        "frontiers": markdown(
            ["Graph", "Points", "Time / one solve of the peer", "Highest cost / own solve's"],
            curves,
        ),
        "awkward": markdown(["Graph", "Lowest peak", "Simple plan", "Time", "Memory"], _awkward()),
    }
    click.echo("\n\n".join(tables.values()))
    if not names:
        fill_in(Path("docs/peak-benchmarks.md"), tables)


@contextmanager
def _peer(commit: str) -> Iterator[Peer]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", f"{commit}:solver"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        command = [sys.executable, "-m", "benchmarks.planner.worker"]
        pipe, environment = subprocess.PIPE, os.environ | {"PYTHONPATH": folder}
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, text=True
        ) as child:

            def ask(name: str, limit: int) -> tuple[int, int, float]:
                assert child.stdout is not None
                print(json.dumps([name, limit]), file=child.stdin, flush=True)
                peak, cost, seconds = json.loads(child.stdout.readline())
                return peak, cost, seconds

            yield ask


def _solve(graph: Graph, limit: int) -> tuple[Selection, float]:
    started = time.process_time()
    return solver.solve(GraphProblem.of(graph, limit), Workspace()), time.process_time() - started


def _plans(name: str, peer: Peer) -> tuple[list[object], float, float]:
    graph = full_size(name)
    (lowest, ours), (low, _, theirs) = _solve(graph, 0), peer(name, 0)
    high = simulate(graph, {*range(graph.forward_tensors)} - {*graph.fused.tolist()}).peak_bytes
    forward = int(graph.rerun_costs()[: graph.forward_operations].sum())
    costs, gaps = [], []
    for limit in (low + (high - low) * percent // 100 for percent in _PERCENTS):
        (plan, seconds), (_, cost, peer_seconds) = _solve(graph, limit), peer(name, limit)
        ours, theirs = ours + seconds, theirs + peer_seconds
        costs.append(plan.cost / cost if plan.fits else float("inf"))
        if 10 * plan.cost > forward:
            gaps.append(plan.cost / plan.lower_bound - 1)
    each = duration(ours / (len(_PERCENTS) + 1))
    ratios = f"{theirs / ours:.1f}", f"{lowest.peak_bytes / low:.4f}", f"{max(costs):.3f}"
    proven = ", ".join(f"{gap:.1%}" for gap in gaps)
    return [name, f"{graph.operations:,}", each, *ratios, proven], ours, theirs


def _curve(name: str, peer_seconds: float) -> list[object]:
    graph, started = full_size(name), time.process_time()
    points = frontier.solve(FrontierProblem.of(graph), Workspace()).points
    seconds = time.process_time() - started
    least = accumulate((point.cost for point in points), min)
    front = [point for point, cost in zip(points, least, strict=True) if point.cost == cost]
    worst = max(p.cost / max(_solve(graph, p.peak_bytes)[0].cost, 1) for p in front)
    return [
        name,
        f"{len(front)} + {len(points) - len(front)}",
        f"{seconds / peer_seconds:.2f}",
        f"{worst:.3f}",
    ]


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
