"""The options of a pass's calls, for each range of sizes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from haversack.step.assignment import Allocate, Assignment, resized
from haversack.step.profile import Microbatch, Profile

# A range reaches this many percent below its top. If sizes vary, its top is this far above the
# batch that opened it.
_DEPTH, _HEADROOM = 17, 6
# The compilations of a graph for one range: one to use the room, and others only if the step
# is over, or far below.
_MOST_COMPILATIONS = 3
_MOST_PASSES = 64


@dataclass
class SizeRange:
    first: str
    top: int
    """The highest extent of the first call that it covers."""
    assignment: Assignment | None = None
    base_bytes: int = 0
    """What it takes to be held when a pass starts."""
    is_verified: bool = False
    compilations: Counter[str] = field(default_factory=Counter)

    def covers(self, graph: str, extent: int) -> bool:
        return graph == self.first and (100 - _DEPTH) * self.top <= 100 * extent <= 100 * self.top


class SizeRanges:
    def __init__(self, profile: Profile, target: int, allocate: Allocate) -> None:
        self._profile, self._target, self._allocate = profile, target, allocate
        self._all: list[SizeRange] = []
        # An earlier run has made the compilations that these were due.
        for seen in sorted(profile.microbatches, key=lambda each: -each.calls[0].extent):
            graphs = {call.graph for call in seen.calls}
            self.find(seen.calls[0].graph, seen.calls[0].extent).compilations.update([*graphs] * 2)

    def find(self, graph: str, extent: int) -> SizeRange:
        """For a pass that begins with this call. It may be new, and have no assignment yet."""
        if covering := [each for each in self._all if each.covers(graph, extent)]:
            return min(covering, key=lambda each: each.top)
        varies = any(each.first == graph for each in self._all)
        self._all.append(SizeRange(graph, extent + extent * _HEADROOM // 100 * varies))
        return self._all[-1]

    def tighten(self, excess: int) -> None:
        self._target -= excess
        for sizes in self._all:
            sizes.assignment, sizes.is_verified = None, False

    def remember(self, seen: Microbatch) -> None:
        """It takes the place of any pass that began alike, unless that one became larger."""
        first, passes = seen.calls[0], self._profile.microbatches
        like = SizeRange(first.graph, first.extent + first.extent * _HEADROOM // 100)
        alike = [each for each in passes if like.covers(each.calls[0].graph, each.calls[0].extent)]
        if not any(_outgrows(each, seen) for each in alike):
            passes[:] = [*(each for each in passes if each not in alike), seen][-_MOST_PASSES:]

    def update(self, sizes: SizeRange, may_compile: bool) -> None:
        """Bring it in line with what has been seen. It is verified if nothing had to change."""
        profile, target, old = self._profile, self._target, sizes.assignment
        if (seen := self._nearest(sizes)) is None:
            return
        graphs = {call.graph for call in seen.calls}
        best = Assignment.best(profile, seen, target, self._allocate, open_to=())
        is_over = best.planned_peak_bytes > target
        is_wasteful = 10 * best.planned_peak_bytes < 9 * target
        most = (_MOST_COMPILATIONS if is_over else 1 + is_wasteful) * may_compile
        open_to = {graph for graph in graphs if sizes.compilations[graph] < most}
        is_full = (
            100 * best.planned_peak_bytes >= 97 * target and len(graphs) == len(seen.calls) == 1
        )
        if open_to and (is_over or (best.cost and not is_full)):
            opened = Assignment.best(profile, seen, target, self._allocate, open_to)
            best = opened.tailored(target, open_to)
        if old and _is_as_good(old, best, target):
            best = Assignment(profile, seen, old.options)
        sizes.assignment, sizes.base_bytes = best, profile.base_bytes

    def _nearest(self, sizes: SizeRange) -> Microbatch | None:
        def distance(seen: Microbatch) -> float:
            low, high = sorted((seen.calls[0].extent, sizes.top))
            return high / low

        passes = [each for each in self._profile.microbatches if each.calls[0].graph == sizes.first]
        return resized(min(passes, key=distance), sizes.top) if passes else None


def _outgrows(old: Microbatch, new: Microbatch) -> bool:
    """Whether it has the same calls and then more, or larger ones after an equal first."""
    if [call.graph for call in old.calls[: len(new.calls)]] != [call.graph for call in new.calls]:
        return False
    larger = [a.extent > b.extent for a, b in zip(old.calls, new.calls, strict=False)]
    return len(old.calls) > len(new.calls) or (
        old.calls[0].extent == new.calls[0].extent and any(larger)
    )


def _is_as_good(old: Assignment, new: Assignment, target: int) -> bool:
    """Whether to keep options that have been measured, rather than change for a small gain."""
    is_alike = [c.graph for c in old.seen.calls] == [c.graph for c in new.seen.calls]
    if not is_alike or not all(option.request for option in (*old.options, *new.options)):
        return False
    peak = Assignment(new.profile, new.seen, old.options).planned_peak_bytes
    return (
        peak <= max(target + target // 200, new.planned_peak_bytes)
        and 100 * old.cost <= 103 * new.cost
    )
