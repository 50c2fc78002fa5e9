"""The forms of one graph: as it was traced, or as rewrites have changed it. Which to plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from haversack.sizes import format_size
from haversack_solver.peak.plan import GraphPlan
from haversack_solver.peak.problem import Graph

T = TypeVar("T")

# A further rewrite must lower the peak by this many percent, since it takes longer to run.
_LEAST_GAIN = 2


@dataclass(frozen=True)
class RewriteChoice:
    loss_chunks: int = 0
    extra_cost: int = 0
    """Beyond that of the graph as it was traced, before anything is recomputed."""
    repeated_flops: int = 0
    """Of the matmuls that the backward pass computes again, whatever the plan."""
    returned_bytes: int = 0
    """Of the logits that the graph returns."""
    rewrites: tuple[str, ...] = ()
    """As in `GraphPlan`."""

    def priced(self, plan: GraphPlan, graph: Graph) -> GraphPlan:
        """A plan of this form's graph, with what the form itself costs."""
        flops = max(int(graph.flops[: graph.forward_operations].sum()), 1)
        return replace(
            plan,
            loss_chunks=self.loss_chunks,
            rewrites=self.rewrites,
            cost=plan.cost + self.extra_cost,
            lower_bound=plan.lower_bound + self.extra_cost,
            recomputed_share=min(plan.recomputed_share + self.repeated_flops / flops, 1.0),
        )


@dataclass(frozen=True)
class Offer(Generic[T]):
    """A form's best plan for a limit."""

    owner: T
    peak_bytes: int
    cost: int


def is_better(new: Offer[T], old: Offer[T], limit: int) -> bool:
    if old.peak_bytes <= limit:
        return new.peak_bytes <= limit and new.cost < old.cost
    return new.peak_bytes <= max(limit, old.peak_bytes * (100 - _LEAST_GAIN) // 100)


def ranked(offers: Sequence[Offer[T]], limit: int) -> list[Offer[T]]:
    """The best, and then the others by their peaks. The milder forms must come first."""
    best = offers[0]
    for offer in offers:
        best = offer if is_better(offer, best, limit) else best
    return [best, *sorted((o for o in offers if o is not best), key=lambda o: o.peak_bytes)]


def in_words(loss_chunks: int, rewrites: Sequence[str], offloaded_bytes: int = 0) -> list[str]:
    words = [f"computes the loss in {loss_chunks} chunks"] * bool(loss_chunks) + [*rewrites]
    offloads = f"offloads {format_size(offloaded_bytes)} to the host (unverified on a real device)"
    return words + [offloads] * bool(offloaded_bytes)


def about_logits(returned_bytes: int) -> str:
    """A sentence to go on from one that says that a limit is out of reach."""
    if not returned_bytes:
        return ""
    return (
        f". The logits that are returned beside the loss take {format_size(returned_bytes)} of it: "
        "compile a function that returns only the loss, like `lambda **batch: model(**batch).loss`"
    )
