"""A graph, compiled once for each plan that it needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from haversack.pytorch.compat.backends import Compiled, DynamoGraph
from haversack.pytorch.compat.compilation import PendingCompile
from haversack.step.profile import CallMemory, CompileRequest, GraphProfile, PlanOption


class Variants:
    """Dynamo holds it, through the function that it calls, and so it is freed with its frame."""

    def __init__(self, source: DynamoGraph) -> None:
        self.source, self.key, self.weights = source, source.key, source.weights
        self.code: dict[CompileRequest | None, Compiled] = {}
        self.is_valid: dict[CompileRequest, Callable[[tuple[int, ...]], bool]] = {}

    def extent(self, sizes: tuple[int, ...]) -> int:
        return self.source.extent(sizes)


class VariantCompiler:
    def compile(self, graph: Variants, request: CompileRequest) -> GraphProfile | None:
        if request in graph.code:
            return None
        pending = PendingCompile(request)
        graph.code[request], graph.is_valid[request] = graph.source.compile(pending)
        if (figures := pending.figures) is None:
            graph.is_valid[request] = lambda _: False
            return None
        extent = graph.extent(request.sizes or graph.source.traced_sizes)
        own, *estimates = (
            PlanOption(CallMemory(*held), extent, cost, flops, None, chunks)
            for *held, cost, flops, chunks in figures["options"]
        )
        options = [*estimates, replace(own, request=request)]
        counts = figures["flops"], extent, figures["returned_bytes"]
        return GraphProfile(pending.name, figures["gradient_bytes"], options, *counts)

    def usable(
        self, graph: Variants, request: CompileRequest, sizes: tuple[int, ...]
    ) -> CompileRequest:
        """The first is the one that Dynamo's guards cover."""
        return request if graph.is_valid[request](sizes) else next(iter(graph.is_valid))
