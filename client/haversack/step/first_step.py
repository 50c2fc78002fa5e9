"""The plans for calls of which nothing is known yet, and whether the job can fit at all."""

from __future__ import annotations

from haversack.recordings.forms import about_logits
from haversack.step.interfaces import Graph, Inventory
from haversack.step.params import Params
from haversack.step.profile import (
    CallMemory,
    CompileRequest,
    GraphProfile,
    PlanOption,
    Profile,
    Size,
)
from haversack.step.report import Parts, out_of_reach


def first_request(graph: Graph, held: Inventory, target: int, params: Params) -> CompileRequest:
    """A graph that has a fraction of the weights is taken to be one of so many blocks."""
    repeats = (
        round(held.weights / graph.weights) if graph.weights else params.repeats_without_weights
    )
    free = max(target - held.live_bytes - held.state_bytes - held.gradient_bytes, 0)
    room = int(free * params.ample_share)
    return CompileRequest(CallMemory(rounded(free, 3), 0, rounded(room, 1)), (), max(repeats, 1))


def rounded(size: int, digits: int) -> int:
    """Down to so many binary digits, so that it is the same in the next run's cache key."""
    dropped = max(size.bit_length() - digits, 0)
    return size >> dropped << dropped


def leanest(graph: GraphProfile, size: Size) -> PlanOption:
    """Of those that are compiled, the one with which a step is likely to hold least."""
    compiled = [option for option in graph.options if option.request]

    def need(option: PlanOption) -> int:
        held = graph.held(option, size)
        return repeats * held.saved + held.backward

    repeats = _repeats(graph)
    return min(compiled, key=need)


def cautious_request(
    graph: GraphProfile, size: Size, room: int | None, params: Params
) -> CompileRequest:
    """For a call that was not foreseen. `room` is what is left under the target, if known."""
    option, lowest = leanest(graph, size), CompileRequest(CallMemory(0, 0, 0), (), _repeats(graph))
    assert option.request is not None
    if option.cost or any(each.request == lowest for each in graph.options):
        return option.request
    # It is PyTorch's own plan, which was only chosen because there was room to spare.
    held = graph.held(option, size)
    is_tight = room is not None and max(held.forward, held.backward) > params.ample_share * room
    return (
        lowest
        if is_tight or size.extent > params.outgrown_ratio * option.extent
        else option.request
    )


def is_lowest(graph: GraphProfile, option: PlanOption, size: Size) -> bool:
    """Whether no other plan of the graph is likely to hold less."""
    was_sought = option.cost or (option.request and not option.request.room.backward)
    return bool(was_sought) and graph.held(option, size) == graph.held(leanest(graph, size), size)


def early_shortfall(profile: Profile, option: PlanOption, held: Inventory) -> str | None:
    """Before the job's first graph runs: why even this much is over the limit, if it is."""
    logits = sum(graph.returned_bytes for graph in profile.graphs.values())
    # Its chunks suit a job that keeps the logits. More may lower the forward pass.
    forward = logits if logits and option.loss_chunks else option.held.forward
    own = max(forward, option.held.backward)
    kept = max(held.live_bytes - held.model_bytes, 0)
    # What the script holds now, such as a checkpoint that it has loaded, it may soon let go of.
    parts = Parts(held.model_bytes + held.state_bytes, 0, max(held.gradient_bytes - own, 0), own)
    if sum(parts) <= profile.limit_bytes:
        return None
    return out_of_reach(profile.limit_bytes, parts._replace(kept=kept)) + about_logits(logits)


def _repeats(graph: GraphProfile) -> int:
    return max([1, *(option.request.repeats for option in graph.options if option.request)])
