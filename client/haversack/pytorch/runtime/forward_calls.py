"""Runs each call of a graph that has no backward pass with a plan that fits the room just then."""

from __future__ import annotations

from typing import Any

from haversack.pytorch.compat import backends
from haversack.pytorch.compat.backends import Compiled
from haversack.pytorch.runtime.state import JobState
from haversack.pytorch.runtime.variants import CompiledGraph
from haversack.step.forward_only import ForwardOnly, request_for
from haversack.step.profile import GraphProfile
from haversack.step.requests import CompileRequest


def adopt(state: JobState, graph: CompiledGraph) -> Compiled:
    """Compile a graph that was traced with gradients off. Returns what Dynamo is to call."""
    room = 0
    with state.forgiving():
        room = state.room_without_backward(graph.dynamo_graph.device)
    if not room:
        return graph.compile_without_plan()
    request = request_for(room, (), state.params)
    profile = state.compiler.compile(graph, request)
    return with_plans(state, graph, profile, request)


def with_plans(
    state: JobState,
    graph: CompiledGraph,
    profile: GraphProfile | None,
    first_request: CompileRequest,
) -> Compiled:
    """Wrap a graph, so that each call picks a plan.

    Args:
        state: The job.
        graph: It has been compiled once.
        profile: What that compilation has returned. None if nothing in the graph can be chunked.
        first_request: What it was compiled for.
    """
    if profile is None:
        graph.dynamo_graph.release()
        return graph.code[first_request]
    with state.forgiving():
        graph.dynamo_graph.keep()
    plans = ForwardOnly[CompiledGraph](graph, profile, state.compiler, state.params)

    def run(*args: Any) -> Any:
        request = first_request
        with state.forgiving():
            device = graph.dynamo_graph.device
            room = 0 if backends.is_tracing() else state.room_without_backward(device)
            if room:
                request = plans.plan(graph.dynamo_graph.sizes(args), room)
        if request in graph.chunked_requests:
            state.has_chunked_forward_call = True
        return graph.code[request](*args)

    return run
