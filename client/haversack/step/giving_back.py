"""Frees what the waiting calls of a microbatch have saved, when memory is short.

The earliest calls go first, since their backward passes come last. A call's tensors are offloaded
if the host has room. Otherwise they are dropped, and the call runs again in its backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence

from haversack.step import fallback
from haversack.step.offloading import OffloadCopies
from haversack.step.params import Params
from haversack.step.profile import Profile
from haversack.step.running import RunningCall


def max_bytes(profile: Profile, calls: Sequence[RunningCall], planned_bytes: int | None) -> int:
    """How much the device may hold before these calls have to give anything back.

    Calls that follow an assignment may use the overhead, which is there for its errors. Calls that
    have their lowest plans may also use the reserve, since all that is left for them is to offload.
    So may those whose assignment counts on the reserve, because no other has a lower peak.

    Args:
        profile: Has the limit.
        calls: The microbatch's calls so far.
        planned_bytes: The peak of the assignment that they follow, or None if there is none.
    """
    if planned_bytes is None:
        if profile.needs_offload or could_save_less(profile, calls):
            return profile.target_bytes
        return profile.max_bytes_without_offload
    if planned_bytes <= profile.limit_bytes and could_save_less(profile, calls):
        return profile.limit_bytes
    return max(profile.max_bytes_without_offload, profile.limit_bytes)


def free(
    profile: Profile,
    calls: Sequence[RunningCall],
    copies: OffloadCopies,
    nbytes: int,
    has_failed: bool,
) -> list[RunningCall]:
    """Free about `nbytes`. Returns the calls that were offloaded or dropped.

    Running again would not lower the peak of a call that has its lowest plan, so such a call is
    dropped only if an allocation `has_failed`.
    """
    freed = []
    for call in calls:
        if nbytes <= 0:
            break
        if call.released_at is not None or call.saved is None or not call.is_waiting:
            continue
        may_drop = call.held.saved > 0 and (has_failed or not _has_lowest_plan(profile, call))
        if may_drop and not copies.fits_on_host(call) and call.saved.drop():
            call.is_dropped = True
            call.movable_bytes = call.held.saved
        elif not copies.offload_now(call):
            continue
        freed.append(call)
        nbytes -= call.movable_bytes
    return freed


def could_save_less(profile: Profile, calls: Sequence[RunningCall]) -> bool:
    """Whether leaner plans would have these calls save noticeably less on the device."""
    on_device = (call for call in calls if call.released_at is None)
    optional_bytes = sum(optional_saved_bytes(profile, call) for call in on_device)
    return optional_bytes > Params.noticeable_share * profile.limit_bytes


def optional_saved_bytes(profile: Profile, call: RunningCall) -> int:
    """What the call saves beyond the least that any known plan of its graph would.

    If no lean plan is known at about its size, all that it saves is taken to be optional.
    """
    if _has_lowest_plan(profile, call):
        return 0
    graph = profile.graphs[call.graph]
    has_lean_estimate = any(
        option.cost and not option.is_compiled and fallback.applies_to(option, call.size)
        for option in graph.options
    )
    if not (has_lean_estimate or fallback.has_lowest_plan(graph, call.size)):
        return call.held.saved
    return call.held.saved - min(graph.held(option, call.size).saved for option in graph.options)


def _has_lowest_plan(profile: Profile, call: RunningCall) -> bool:
    return fallback.is_lowest(profile.graphs[call.graph], call.option, call.size)
