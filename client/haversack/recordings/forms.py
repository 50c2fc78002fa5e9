"""The forms of one graph: with its loss whole, or in some number of chunks. Which to plan."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from haversack.sizes import format_size
from haversack_solver.peak.plan import GraphPlan
from haversack_solver.peak.problem import Graph

T = TypeVar("T")

# More chunks must lower the peak by this many percent, since they take longer to compile and run.
_LEAST_GAIN = 2


@dataclass(frozen=True)
class RewriteChoice:
    loss_chunks: int = 0
    extra_cost: int = 0
    """Beyond that of the graph with its loss whole, before anything is recomputed."""
    repeated_flops: int = 0
    """Of the projections that the backward pass computes again, whatever the plan."""
    returned_bytes: int = 0
    """Of the logits that the graph returns."""

    def priced(self, plan: GraphPlan, graph: Graph) -> GraphPlan:
        """A plan of this form's graph, with what the form itself costs."""
        flops = max(int(graph.flops[: graph.forward_operations].sum()), 1)
        return replace(
            plan,
            loss_chunks=self.loss_chunks,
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


def ranked(offers: Iterable[Offer[T]], limit: int) -> list[Offer[T]]:
    """The best first. `offers` come by rising chunks, and are taken only while those help."""

    def is_better(new: Offer[T], old: Offer[T]) -> bool:
        if old.peak_bytes <= limit:
            return new.peak_bytes <= limit and new.cost < old.cost
        return new.peak_bytes <= max(limit, old.peak_bytes * (100 - _LEAST_GAIN) // 100)

    taken: list[Offer[T]] = []
    for offer in offers:
        taken.append(offer)
        if len(taken) > 2 and not is_better(offer, taken[-2]):
            break
    best = taken[0]
    for offer in taken:
        best = offer if is_better(offer, best) else best
    return [best, *sorted((o for o in taken if o is not best), key=lambda o: o.peak_bytes)]


def in_words(loss_chunks: int) -> list[str]:
    return [f"computes the loss in {loss_chunks} chunks"] if loss_chunks else []


def about_logits(returned_bytes: int) -> str:
    """A sentence to go on from one that says that a limit is out of reach."""
    if not returned_bytes:
        return ""
    return (
        f". The logits that are returned beside the loss take {format_size(returned_bytes)} of it: "
        "compile a function that returns only the loss, like `lambda **batch: model(**batch).loss`"
    )
