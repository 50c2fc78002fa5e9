"""When the CUDA graphs that a script has asked for may be captured.

A captured graph keeps its memory in a private pool, which other code cannot use and the allocator
cannot shrink. A replay moves no counter. So a job runs uncaptured while its plans may change, and
those plans leave room for the pool beside the rest.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from haversack.step.interfaces import Captures
from haversack.step.notices import Notices
from haversack.step.params import Params
from haversack.step.profile import Microbatch, PlanOption, Profile


class Capture:
    """Decides for each microbatch whether it runs with CUDA graphs, and when their pool goes."""

    def __init__(self, captures: Captures, notices: Notices, params: Params) -> None:
        self._captures, self._notices, self._params = captures, notices, params
        self._captured: list[PlanOption] | None = None
        """The plans that have memory in the pool."""
        self._count, self._is_refused = 0, False
        self.is_on = False

    @property
    def is_planned_for(self) -> bool:
        return self._captures.are_wanted and not self._is_refused

    def before_microbatch(self, options: list[PlanOption] | None, is_ample: bool) -> None:
        """Switch CUDA graphs on for these plans, or off for None: plans that may still change.

        If memory `is_ample`, the pool of other plans is kept and shared.
        """
        if not self._captures.are_wanted:
            return
        is_outdated = self._is_refused or (options != self._captured and not is_ample)
        if is_outdated and self.release() and self._count >= self._params.most_captures:
            self.refuse("its plans keep changing")
        self.is_on = not self._is_refused and options is not None
        if self.is_on and self._captured is None:
            self._captured, self._count = options or [], self._count + 1
        self._captures.switch(self.is_on)

    def refuse(self, reason: str) -> None:
        """Give up CUDA graphs for this run. Their pool goes at the next `release` or microbatch."""
        if self.is_planned_for:
            self._is_refused, self.is_on = True, False
            self._captures.switch(False)
            self._notices.no_cuda_graphs(reason)

    def release(self) -> bool:
        """Free the captured graphs and their pool. Returns whether there was one."""
        had_pool, self._captured = self._captured is not None, None
        if had_pool:
            self._captures.release()
        return had_pool

    def hand_back(self) -> None:
        """The controller has stopped, so let the script have its CUDA graphs unless refused."""
        self._captures.switch(not self._is_refused)


def with_pool(seen: Microbatch, profile: Profile) -> Microbatch:
    """The microbatch as it would run with CUDA graphs.

    Their pool stays as large as the graphs' peak, so the peak of the code between them adds to it.
    """
    outside = np.array([*seen.outside, 0])
    is_graph, gradients = np.zeros(len(outside), bool), np.zeros(len(outside), np.int64)
    for call in seen.calls:
        is_graph[[call.forward, call.backward]] = True
        gradients[call.backward :] += profile.graphs[call.graph].gradient_bytes  # In the pool.
    eager = (outside - gradients)[~is_graph].max(initial=0)
    return replace(seen, outside=tuple((outside + eager * is_graph)[:-1].tolist()))
