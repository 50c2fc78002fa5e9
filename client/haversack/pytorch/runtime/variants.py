"""A graph, compiled once for each plan that it needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from haversack.pytorch.compat.backends import Compiled, DynamoGraph
from haversack.pytorch.compat.compilation import PendingCompile
from haversack.step.profile import CallMemory, CompileRequest, GraphProfile, PlanOption, Profile


class Variants:
    def __init__(self, source: DynamoGraph, profile: Profile) -> None:
        self.source, self._profile = source, profile
        self._cautious: CompileRequest | None = None
        self._compiled: dict[CompileRequest, tuple[Compiled, Callable[..., bool]]] = {}

    @property
    def first(self) -> tuple[Compiled, PlanOption]:
        """The one that Dynamo's guards cover."""
        order, (compiled, _) = next(iter(self._compiled.items()))
        return compiled, self._option(order)

    def cautious(self, sizes: tuple[int, ...]) -> Compiled:
        """Always the same: the one for a step that is unknown, in this run or the first."""
        if self._cautious is None:
            orders = (option.request for option in self._profile.graphs[self.source.key].options)
            self._cautious = max(filter(None, orders), key=lambda order: order.repeats)
        return self.code(self._cautious, sizes)[0]

    def compile(self, order: CompileRequest) -> tuple[Compiled, PlanOption | None]:
        """The option is None for a graph that has no plan, such as one without gradients."""
        source, sent = self.source, PendingCompile(order)
        self._compiled[order] = compiled, _ = source.compile(sent)
        if (figures := sent.figures) is None:
            return compiled, None
        extent = source.extent(order.sizes or source.traced_sizes)
        own, *estimates = (
            PlanOption(CallMemory(*held), extent, cost, flops, None, chunks)
            for *held, cost, flops, chunks in figures["options"]
        )
        new = GraphProfile(sent.name, figures["gradient_bytes"], [], figures["flops"], extent)
        graph = self._profile.graphs.setdefault(source.key, new)
        graph.returned_bytes = figures["returned_bytes"]
        # The latest estimates are those of the most likely sizes.
        kept = [o for o in graph.options if o.request not in (None, order)]
        estimates = estimates or [option for option in graph.options if not option.request]
        graph.options = [*kept, *estimates, replace(own, request=order)]
        return compiled, graph.options[-1]

    def code(self, order: CompileRequest, sizes: tuple[int, ...]) -> tuple[Compiled, PlanOption]:
        """Compiles it if need be."""
        if order not in self._compiled and self.compile(order)[1] is None:
            self._compiled[order] = self.first[0], lambda _: False
        compiled, is_valid = self._compiled[order]
        return (compiled, self._option(order)) if is_valid(sizes) else self.first

    def _option(self, order: CompileRequest) -> PlanOption:
        return next(o for o in self._profile.graphs[self.source.key].options if o.request == order)
