"""The options of a microbatch's calls, for each range of sizes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from haversack.step.assignment import Allocate, Assignment, resized
from haversack.step.params import Params
from haversack.step.profile import Microbatch, Profile


@dataclass
class SizeRange:
    first: str
    """The graph that its microbatches begin with."""
    bottom: int
    top: int
    """The extents of that first call that it covers."""
    assignment: Assignment | None = None
    base_bytes: int = 0
    """What it takes to be held when a microbatch starts."""
    is_verified: bool = False
    compilations: Counter[str] = field(default_factory=Counter)

    def covers(self, graph: str, extent: int) -> bool:
        return graph == self.first and self.bottom <= extent <= self.top


class SizeRanges:
    def __init__(self, profile: Profile, allocate: Allocate, params: Params) -> None:
        self._profile, self._allocate, self._params = profile, allocate, params
        self.target = profile.target_for(profile.limit_bytes)
        self._all: list[SizeRange] = []
        # An earlier run has made the compilations that these were due.
        for seen in sorted(profile.microbatches, key=lambda each: -each.calls[0].extent):
            spent = dict.fromkeys((call.graph for call in seen.calls), params.most_compilations - 1)
            self.find(seen.calls[0].graph, seen.calls[0].extent).compilations.update(spent)

    def find(self, graph: str, extent: int) -> SizeRange:
        """For a microbatch that begins with this call. It may be new, and have no assignment."""
        if covering := [each for each in self._all if each.covers(graph, extent)]:
            return min(covering, key=lambda each: each.top)
        self._all.append(self._around(graph, extent, any(e.first == graph for e in self._all)))
        return self._all[-1]

    def tighten(self, excess: int) -> None:
        self.target -= excess
        for sizes in self._all:
            sizes.assignment, sizes.is_verified = None, False

    def remember(self, seen: Microbatch) -> None:
        """It takes the place of any that began alike, unless that one became larger."""
        known = self._profile.microbatches
        like = self._around(seen.calls[0].graph, seen.calls[0].extent, varies=True)
        alike = [each for each in known if like.covers(each.calls[0].graph, each.calls[0].extent)]
        if not any(_outgrows(each, seen) for each in alike):
            known[:] = [*(e for e in known if e not in alike), seen][
                -self._params.most_remembered :
            ]

    def update(self, sizes: SizeRange, may_compile: bool) -> None:
        """Bring its assignment in line with what has been seen."""
        profile, target, params = self._profile, self.target, self._params
        if (seen := self._nearest(sizes)) is None:
            return
        graphs = {call.graph for call in seen.calls}
        best = Assignment.best(profile, seen, target, self._allocate, open_to=())
        is_over = best.planned_peak_bytes > target
        is_wasteful = best.planned_peak_bytes < params.wasteful_share * target
        most = (params.most_compilations if is_over else 1 + is_wasteful) * may_compile
        open_to = {graph for graph in graphs if sizes.compilations[graph] < most}
        is_full = len(seen.calls) == 1 and best.planned_peak_bytes >= params.full_share * target
        if open_to and (is_over or (best.cost and not is_full)):
            opened = Assignment.best(profile, seen, target, self._allocate, open_to)
            best = opened.tailored(target, open_to)
        if sizes.assignment and self._is_as_good(sizes.assignment, best):
            best = Assignment(profile, seen, sizes.assignment.options)
        sizes.assignment, sizes.base_bytes = best, profile.base_bytes

    def _around(self, graph: str, extent: int, varies: bool) -> SizeRange:
        top = extent + int(extent * self._params.range_headroom) * varies
        return SizeRange(graph, top - int(top * self._params.range_depth), top)

    def _nearest(self, sizes: SizeRange) -> Microbatch | None:
        def distance(seen: Microbatch) -> float:
            low, high = sorted((seen.calls[0].extent, sizes.top))
            return high / low

        known = [each for each in self._profile.microbatches if each.calls[0].graph == sizes.first]
        return resized(min(known, key=distance), sizes.top) if known else None

    def _is_as_good(self, old: Assignment, new: Assignment) -> bool:
        """Whether to keep options that have been measured, rather than change for a small gain."""
        is_alike = [c.graph for c in old.seen.calls] == [c.graph for c in new.seen.calls]
        if not is_alike or not (old.is_compiled and new.is_compiled):
            return False
        peak = Assignment(new.profile, new.seen, old.options).planned_peak_bytes
        most = max(self.target * (1 + self._params.tolerated_excess), new.planned_peak_bytes)
        return peak <= most and old.cost <= (1 + self._params.tolerated_cost) * new.cost


def _outgrows(old: Microbatch, new: Microbatch) -> bool:
    """Whether it has the same calls and then more, or larger ones after an equal first."""
    if [call.graph for call in old.calls[: len(new.calls)]] != [call.graph for call in new.calls]:
        return False
    larger = [a.extent > b.extent for a, b in zip(old.calls, new.calls, strict=False)]
    return len(old.calls) > len(new.calls) or (
        old.calls[0].extent == new.calls[0].extent and any(larger)
    )
