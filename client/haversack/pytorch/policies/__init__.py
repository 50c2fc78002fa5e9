"""From a graph to a choice of saved tensors. A policy is used for one graph.

Its `choose` leaves the graph's nodes as they are. Its `apply` then edits them, and returns what to
save.

budget        a share of the bytes that PyTorch would save
peak          the most that the graph may hold at once
memory        `peak`, for the room that a step has given the graph
candidates    the plans that `peak` compares, each with what it really holds
forms         goes through what the rewrites offer, for as long as that helps
forward_only  the form of a graph that has no backward pass
advice        why a peak may not hold, or is out of reach
"""

from dataclasses import dataclass, field

from haversack.pytorch.report import GraphReport


@dataclass(frozen=True)
class Choice:
    """What a policy has decided for a graph, as the user is told of it."""

    report: GraphReport
    warnings: list[str] = field(default_factory=list)
    """Each warning is the rest of a sentence that begins with "graph NAME"."""
