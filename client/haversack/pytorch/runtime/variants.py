"""A graph, compiled once for each plan that it needs.

Dynamo traces a graph once. The controller may then ask for it with several plans, such as a lean
one for the first step and a faster one when the free memory is known. Each request goes through
AOTAutograd and the backend anew, and its code is kept beside the others.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from haversack import progress
from haversack.pytorch.analysis.reruns import Reruns
from haversack.pytorch.compat import saved_tensors
from haversack.pytorch.compat.backends import Compiled, DynamoGraph
from haversack.pytorch.compat.compilation import PendingCompile
from haversack.pytorch.policies.figures import GraphFigures
from haversack.step.interfaces import Captures, WeightShapes
from haversack.step.profile import GraphProfile, Size
from haversack.step.requests import CompileRequest

Unmeasured = Callable[[], AbstractContextManager[None]]
"""Makes a context in which a compilation's memory is not measured as the step's."""


class CompiledGraph:
    """One graph from Dynamo, with its compiled code for each request.

    Only the function that Dynamo calls holds it, so it is freed with Dynamo's code for the frame.
    """

    def __init__(self, dynamo_graph: DynamoGraph) -> None:
        self.dynamo_graph = dynamo_graph
        self.key = dynamo_graph.key
        self.weights = dynamo_graph.parameter_count
        self.shapes = WeightShapes.of(dynamo_graph.parameter_shapes)
        self.activation_bytes = dynamo_graph.activation_bytes
        self.has_dims = bool(dynamo_graph.dims(dynamo_graph.traced_sizes))

        self.code: dict[CompileRequest | None, Compiled] = {}
        self.chunked_requests: set[CompileRequest] = set()
        """Those whose code computes something in chunks."""
        self._is_valid_for: dict[CompileRequest, Callable[[tuple[int, ...]], bool]] = {}
        """For each request: whether its code may run with these values of the symbolic sizes."""
        self._outdated: set[CompileRequest | None] = set()
        """The requests that are to be compiled again at their next use."""
        self._digests: set[str] = set()
        """It has more than one if the plans do not all compute the same."""

        # What the job has shown. Later compilations take it into account.
        self.has_run = False
        self.keeps_checkpoints = False
        self.is_retained = False
        """Whether a backward pass has had `retain_graph=True`."""
        self.job_holds_logits = False
        """Whether the script still held the graph's logits when its backward pass began."""

        # What the latest compilation has shown.
        self.may_run_again = False
        """Whether a forward pass that has failed halfway leaves nothing changed."""
        self.reruns = Reruns()
        self.undoes_checkpoints = False
        self.overwrites_saved = False
        self.returns_logits = False
        self.has_backward = True
        self.gradient_bytes = 0
        self._model_error = 0

    def size(self, sizes: tuple[int, ...]) -> Size:
        dims = self.dynamo_graph.dims(sizes)
        return Size(self.dynamo_graph.extent(dims), dims)

    def extent(self, dims: tuple[int, ...]) -> int:
        return self.dynamo_graph.extent(dims)

    def compile_without_plan(self) -> Compiled:
        """As PyTorch would have compiled it."""
        code, _ = self.dynamo_graph.compile(None)
        return code

    def compile(self, request: CompileRequest, unmeasured: Unmeasured) -> GraphProfile | None:
        """None if the graph could not be planned, or was compiled for this request before."""
        if request in self.code and request not in self._outdated:
            return None
        self._outdated.discard(request)
        pending = PendingCompile(
            request, self.is_retained, self.job_holds_logits, self._model_error
        )
        pending.keeps_checkpoints = self.keeps_checkpoints
        started = time.perf_counter()
        with unmeasured(), progress.shown("compiling"):
            code, is_valid = self.dynamo_graph.compile(pending)
            self.code[request] = code
            self._is_valid_for[request] = is_valid
        if pending.figures is None:
            self._is_valid_for[request] = lambda _: False
            return None

        figures = GraphFigures.from_plain(pending.figures)
        self._note_figures(request, figures)
        extent = self.size(request.sizes or self.dynamo_graph.traced_sizes).extent
        options = [replace(each, extent=extent) for each in figures.estimates]
        options.append(replace(figures.chosen, extent=extent, request=request))
        return GraphProfile(
            name=pending.name,
            gradient_bytes=figures.gradient_bytes,
            options=options,
            flops=figures.flops,
            extent=extent,
            returned_bytes=figures.returned_bytes,
            work=figures.work,
            compile_seconds=time.perf_counter() - started,
            outlook=[replace(each, extent=extent) for each in figures.outlook],
        )

    def _note_figures(self, request: CompileRequest, figures: GraphFigures) -> None:
        self.may_run_again = figures.is_pure
        self.overwrites_saved = figures.for_inductor
        self._digests.add(figures.reruns.digest)
        self.reruns = figures.reruns
        if len(self._digests) > 1:  # A function under `allow_in_graph` may have read a global.
            self.reruns = figures.reruns._replace(with_any_plan=False)
        self.undoes_checkpoints = figures.undoes_checkpoints
        self.has_backward = figures.has_backward
        self.returns_logits = figures.returned_bytes > 0
        self.gradient_bytes = figures.gradient_bytes
        self._model_error = figures.model_error
        if figures.chosen.loss_chunks or figures.chosen.rewrites:
            self.chunked_requests.add(request)

    def usable(self, request: CompileRequest, sizes: tuple[int, ...]) -> CompileRequest:
        """The request if its code is valid for these sizes, else the first, which Dynamo guards."""
        if self._is_valid_for[request](sizes):
            return request
        return next(iter(self._is_valid_for))

    def keep_checkpoints(self) -> None:
        """Compile each plan again at its next use, with the script's checkpoints as written."""
        if not self.keeps_checkpoints:
            self.keeps_checkpoints = True
            self._outdated = set(self.code)

    def allow_retaining(self, node: Any) -> None:
        """Before a backward pass with `retain_graph=True`.

        PyTorch allows one if the graph's very first backward pass was one. Each plan has a first of
        its own, so all but the first plan are compiled again, to overwrite nothing that they save.
        """
        if saved_tensors.has_donated_buffers(node):
            saved_tensors.lend_copies(node, self.overwrites_saved)
        if self.overwrites_saved and not self.is_retained:
            self.is_retained = True
            first_request = next(iter(self.code))
            self.code = {first_request: self.code[first_request]}


class GraphCompiler:
    """The controller's `Compiler`, which leaves the work to each graph."""

    def __init__(self, captures: Captures, unmeasured: Unmeasured) -> None:
        self.captures = captures
        self._unmeasured = unmeasured

    def compile(self, graph: CompiledGraph, request: CompileRequest) -> GraphProfile | None:
        return graph.compile(request, self._unmeasured)

    def usable(
        self, graph: CompiledGraph, request: CompileRequest, sizes: tuple[int, ...]
    ) -> CompileRequest:
        return graph.usable(request, sizes)
