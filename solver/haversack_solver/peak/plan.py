"""What the peak planner answers: tensor numbers on the wire, and names for the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import median
from typing import Protocol, TypeVar

from haversack_solver.errors import BadPlan
from haversack_solver.peak.problem import Graph, GraphProblem
from haversack_solver.peak.timeline import Timeline, simulate
from haversack_solver.stats import Stats

DEFAULT = "default"
"""The method of a plan that is PyTorch's own."""


@dataclass(frozen=True)
class Selection:
    saved: tuple[int, ...]
    peak_bytes: int
    fits: bool
    cost: int
    lower_bound: int
    out_of_reach: bool
    """Whether it is proven that no plan has the peak asked for."""
    stats: Stats = field(compare=False)
    offloaded: tuple[int, ...] = ()
    """Those of `saved` that wait on the host."""

    @property
    def gap(self) -> float:
        """The share of its cost that a better plan might spare."""
        return 1 - self.lower_bound / self.cost if self.cost else 0.0


@dataclass(frozen=True)
class Frontier:
    points: tuple[Selection, ...]
    """By ascending peak."""
    stats: Stats = field(compare=False)

    @property
    def gap(self) -> float:
        """The median, without the plans that are there only because they save less."""
        least = accumulate((point.cost for point in self.points), min)
        return median(p.gap for p, cost in zip(self.points, least, strict=True) if p.cost == cost)


@dataclass(frozen=True)
class GraphPlan:
    """What one compiled graph saves under `peak=`. Equality ignores `stats`."""

    saved: tuple[str, ...]
    """The names of the joint graph's nodes whose results are kept, inputs and weights aside."""
    peak_bytes: int
    """The most that forward and backward will hold: gradients in, weights out."""
    saved_bytes: int
    recomputed_share: float
    """The share of the forward pass's matmul, convolution and attention flops that is repeated."""
    fits: bool
    """False if the peak asked for was not reached. This is then the lowest plan found."""
    stats: Stats = field(compare=False)
    cost: int = 0
    """The price of what is recomputed and saved: estimated picoseconds, for a job's own graph."""
    lower_bound: int = 0
    """No plan of the graph as described costs less, within the same peak."""
    loss_chunks: int = 0
    """The chunks of rows that the loss is computed in, or 0 if it is left as it is."""
    rewrites: tuple[str, ...] = ()
    """What else is changed in the graph, in words, such as an MLP that is computed in chunks."""
    offloaded_bytes: int = 0
    """What waits for the backward pass on the host. It is no part of `saved_bytes`."""

    @classmethod
    def of(cls, problem: GraphProblem, selection: Selection, names: Sequence[str]) -> "GraphPlan":
        timeline = checked_timeline(problem, selection)
        plan = cls.along(problem.graph, timeline, names, selection.fits, selection.stats)
        return replace(plan, lower_bound=selection.lower_bound)

    @classmethod
    def along(
        cls, graph: Graph, timeline: Timeline, names: Sequence[str], fits: bool, stats: Stats
    ) -> "GraphPlan":
        flops = int(graph.flops[: graph.forward_operations].sum())
        offloaded = int(graph.sizes[timeline.offloaded].sum())
        return cls(
            saved=tuple(names[tensor] for tensor in timeline.saved),
            peak_bytes=timeline.peak_bytes,
            saved_bytes=int(graph.sizes[timeline.saved].sum()) - offloaded,
            recomputed_share=int(graph.flops[timeline.rerun].sum()) / max(flops, 1),
            fits=fits,
            stats=stats,
            cost=timeline.cost,
            offloaded_bytes=offloaded,
        )


def fits(problem: GraphProblem, peak_bytes: int) -> bool:
    return peak_bytes <= problem.peak_bytes or problem.peak_bytes == 0


def limits_between(lowest: int, highest: int, count: int) -> list[int]:
    """Above `lowest`, and closer together there, where a curve is steep."""
    steps = (n * (n + count) * (highest - lowest) // (2 * count**2) for n in range(1, count + 1))
    return sorted({lowest + step for step in steps if step > 0})


class _Axes(Protocol):
    @property
    def peak_bytes(self) -> int: ...
    @property
    def saved_bytes(self) -> int: ...
    @property
    def cost(self) -> int: ...


_Plan = TypeVar("_Plan", bound=_Axes)


def undominated(plans: Sequence[_Plan]) -> list[_Plan]:
    """By ascending peak."""
    kept: list[_Plan] = []
    for plan in sorted(plans, key=lambda p: (p.peak_bytes, p.cost, p.saved_bytes)):
        if not any(k.cost <= plan.cost and k.saved_bytes <= plan.saved_bytes for k in kept):
            kept.append(plan)
    return kept


def checked_timeline(problem: GraphProblem, selection: Selection) -> Timeline:
    """Simulate a selection, and raise `BadPlan` unless all that it claims is true."""
    timeline = simulate(problem.graph, selection.saved, selection.offloaded)
    if tuple(timeline.saved) != selection.saved:
        raise BadPlan("saved is not what the backward pass reads, within the graph's rules")
    if tuple(timeline.offloaded) != selection.offloaded:
        raise BadPlan("offloaded has a tensor that is not saved, or that cannot be away")
    if problem.graph.sizes[timeline.offloaded].sum() > problem.graph.host_bytes:
        raise BadPlan("what it offloads takes more than host_bytes")
    if timeline.peak_bytes != selection.peak_bytes:
        raise BadPlan(f"its peak is {timeline.peak_bytes} bytes, not {selection.peak_bytes}")
    if fits(problem, timeline.peak_bytes) != selection.fits:
        raise BadPlan("fits disagrees with its peak")
    if timeline.cost != selection.cost:
        raise BadPlan(f"its cost is {timeline.cost}, not {selection.cost}")
    if not 0 <= selection.lower_bound <= selection.cost or (
        selection.out_of_reach and selection.fits
    ):
        raise BadPlan("it disproves its own bound")
    return timeline
