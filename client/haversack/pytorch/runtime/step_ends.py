"""Tells that a step has ended where no optimizer's hook does: from a change to the weights."""

from __future__ import annotations

import weakref

from torch import Tensor

from haversack.pytorch.compat import runtime
from haversack.pytorch.runtime.live_tensors import LiveTensors


class WeightWatch:
    """Watches the weights' version counters, for an optimizer that is compiled or hand-written."""

    def __init__(self) -> None:
        self._has_optimizer = False
        self._weights: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []

    def note(self, live: LiveTensors) -> None:
        self._has_optimizer, self._weights = live.has_optimizer, self._weights or live.trained

    def has_stepped(self) -> bool:
        """Whether weights changed since the last call. With no optimizer, each microbatch steps."""
        before, self._versions = self._versions, [runtime.version_of(w()) for w in self._weights]
        return bool(before) and (before != self._versions or not self._has_optimizer)
