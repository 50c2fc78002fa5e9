"""What the peak planner answers: tensor numbers on the wire, and names for the user."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
    stats: Stats = field(compare=False)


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

    @classmethod
    def of(cls, problem: GraphProblem, selection: Selection, names: Sequence[str]) -> "GraphPlan":
        timeline = checked_timeline(problem, selection)
        return cls.along(problem.graph, timeline, names, selection.fits, selection.stats)

    @classmethod
    def along(
        cls, graph: Graph, timeline: Timeline, names: Sequence[str], fits: bool, stats: Stats
    ) -> "GraphPlan":
        flops = int(graph.flops[: graph.forward_operations].sum())
        return cls(
            saved=tuple(names[tensor] for tensor in timeline.saved),
            peak_bytes=timeline.peak_bytes,
            saved_bytes=int(graph.sizes[timeline.saved].sum()),
            recomputed_share=int(graph.flops[timeline.rerun].sum()) / max(flops, 1),
            fits=fits,
            stats=stats,
        )


def fits(problem: GraphProblem, peak_bytes: int) -> bool:
    return peak_bytes <= problem.peak_bytes or problem.peak_bytes == 0


def checked_timeline(problem: GraphProblem, selection: Selection) -> Timeline:
    """Simulate a selection, and raise `BadPlan` unless all that it claims is true."""
    timeline = simulate(problem.graph, selection.saved)
    if tuple(timeline.saved) != selection.saved:
        raise BadPlan("saved is not what the backward pass reads, within the graph's rules")
    if timeline.peak_bytes != selection.peak_bytes:
        raise BadPlan(f"its peak is {timeline.peak_bytes} bytes, not {selection.peak_bytes}")
    if fits(problem, timeline.peak_bytes) != selection.fits:
        raise BadPlan("fits disagrees with its peak")
    return timeline
