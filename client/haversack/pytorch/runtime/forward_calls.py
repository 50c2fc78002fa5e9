"""Runs each call of a graph that has no backward pass with a plan that fits the room just then."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from haversack.pytorch.compat import backends
from haversack.pytorch.compat.backends import Compiled
from haversack.pytorch.runtime.variants import GraphCompiler, Planned, Variants
from haversack.step.forward_only import ForwardOnly, request_for
from haversack.step.params import Params
from haversack.step.profile import GraphProfile


class Host(Protocol):
    """The job."""

    @property
    def compiler(self) -> GraphCompiler: ...

    @property
    def params(self) -> Params: ...

    def room_without_backward(self, device: torch.device) -> int:
        """0 if such a call is not planned here and now."""

    def forgiving(self) -> AbstractContextManager[None]: ...


def adopt(job: Host, graph: Variants) -> Compiled:
    """For a graph that is traced with gradients switched off."""
    room = 0
    with job.forgiving():
        room = job.room_without_backward(graph.source.device)
    if not room:
        return graph.source.compile(None)[0]
    figures = job.compiler.compile(graph, request := request_for(room, (), job.params))
    return planned(job, graph, figures, graph.code[request])


def planned(job: Host, graph: Variants, figures: GraphProfile | None, first: Compiled) -> Compiled:
    """`first` is its first compilation, which has no `figures` if nothing in it can be cut."""
    if figures is None:
        graph.source.release()
        return first
    with job.forgiving():
        graph.source.keep()
    plans = ForwardOnly[Planned](graph, figures, job.compiler, job.params)

    def run(*args: Any) -> Any:
        code = first
        with job.forgiving():
            if not backends.is_tracing() and (
                room := job.room_without_backward(graph.source.device)
            ):
                code = graph.code[plans.plan(graph.source.sizes(args), room)]
        return code(*args)

    return run
