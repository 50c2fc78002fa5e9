"""The plans for calls of which nothing is known yet, and whether the job can fit at all."""

from __future__ import annotations

from haversack.recordings.forms import about_logits
from haversack.step.interfaces import Graph, Inventory
from haversack.step.params import Params
from haversack.step.profile import CallMemory, CompileRequest, GraphProfile, PlanOption, Profile
from haversack.step.report import out_of_reach


def first_request(graph: Graph, held: Inventory, target: int, params: Params) -> CompileRequest:
    """A graph that has a fraction of the weights is taken to be one of so many blocks."""
    repeats = (
        round(held.weights / graph.weights) if graph.weights else params.repeats_without_weights
    )
    free = max(target - held.live_bytes - held.state_bytes - held.gradient_bytes, 0)
    room = int(free * params.ample_share)
    # Rounded down, so that it is the same in the next run's cache key.
    return CompileRequest(CallMemory(0, 0, 1 << room.bit_length() >> 1), (), max(repeats, 1))


def leanest(graph: GraphProfile, extent: int, params: Params) -> CompileRequest:
    """Of a graph's requests so far, the one for a call of which nothing is known."""
    options = {option.request: option for option in graph.options if option.request}
    repeats = max(request.repeats for request in options)

    def need(request: CompileRequest) -> int:
        held = graph.held(options[request], extent)
        return repeats * held.saved + held.backward

    option = options[request := min(options, key=need)]
    has_outgrown = not option.cost and extent > params.outgrown_ratio * option.extent
    return CompileRequest(CallMemory(0, 0, 0), (), max(repeats, 1)) if has_outgrown else request


def early_shortfall(profile: Profile, option: PlanOption, held: Inventory) -> str | None:
    """Before the job's first graph runs: why even this much is over the limit, if it is."""
    resident, limit = held.live_bytes + held.state_bytes, profile.limit_bytes
    logits = sum(graph.returned_bytes for graph in profile.graphs.values())
    # Its chunks suit a job that keeps the logits. More may lower the forward pass.
    forward = logits if logits and option.loss_chunks else option.held.forward
    own = max(forward, option.held.backward)
    if resident + max(own, held.gradient_bytes) <= limit:
        return None
    gradients = max(held.gradient_bytes - own, 0)
    return out_of_reach(limit, resident, gradients, own) + about_logits(logits)
