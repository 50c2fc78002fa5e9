"""Makes room in a pass that has no plan, by dropping what is cheapest to recompute.

A value's score is the time that its replay involves, divided by the bytes that it frees. The lowest
score goes first. That time includes the dropped values right before and after it, since they would
all come back together. They are its **stretch**:

    a (held) ──▶ b (dropped) ──▶ c (held) ──▶ d (dropped) ──▶ e (held)
                 └────────── the stretch of c ───────────┘

So casts, norms and activation functions go first, and matmuls later. As the stretches grow, the
narrow tensors between them score ever higher, and stay. This is the rule of Kirisame et al.,
"Dynamic Tensor Rematerialization" (arXiv 2006.09616), without its term for staleness.

What cannot be dropped is offloaded to the host, from the oldest on.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from typing import NamedTuple

import torch

from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.values import Operation, Value

# Within one backward pass, a value is dropped only so often. That bounds the pass's time.
_MAX_DROPS = 3
# Rather than let an allocation fail, a backward pass resets those counts up to this many times.
_MAX_RESETS = 256
# A value whose score has risen by less than this since it was queued is still taken to be the best.
_SCORE_SLACK = 1.1
# The values that were too costly to drop are looked at again once this much more is held.
_GROWTH_TO_RECONSIDER = 1.2


class Stretch(NamedTuple):
    """A value together with the dropped values that it would join."""

    cost: int
    """The time to replay them all, in picoseconds."""
    saved_bytes: int
    """What would be back on the device at once, when the backward pass reaches them."""


class Evictor:
    """Evicts from one device."""

    def __init__(self, activations: Activations, device: torch.device) -> None:
        self._activations = activations
        self._device = device
        self._offered = [each for each in activations.held if each not in activations.shared]
        """The values that can be freed, and have no score yet."""
        self._queue: list[tuple[float, int, Value]] = []
        """A heap by score. Among equal scores, the value that was queued first comes first."""
        self._order = itertools.count()
        self._staying: dict[Value, None] = {}
        """What cannot be dropped, or not without making too long a stretch."""
        self._held_when_reconsidered = 0
        self._drops_since_reset: Counter[Value] = Counter()
        self._resets = 0

    def backward_begins(self) -> None:
        self._drops_since_reset.clear()
        self._resets = 0
        self.reconsider_all()

    def allow_more_drops(self) -> None:
        """The job is about to run out of memory, which is worse than a slow backward pass."""
        if self._resets < _MAX_RESETS:
            self._resets += 1
            self._drops_since_reset.clear()
        self.reconsider_all()

    def offer(self, value: Value) -> None:
        """The script has let go of a held value, so it may be evicted."""
        self._offered.append(value)

    def drop(self, target_bytes: int, max_stretch_bytes: int) -> bool:
        """Drop values until the device is under the target. Returns whether it is.

        No stretch grows beyond `max_stretch_bytes`, or beyond all that is held if that is more. So
        even if the target cannot be met, enough values are kept to bound each replay.
        """
        live_bytes = self._activations.ledger.live_bytes
        self._reconsider()
        while live_bytes[self._device] > target_bytes:
            self._queue_offered()
            if not self._queue:
                return False
            self._evict_next(max(max_stretch_bytes, self._activations.held_bytes))
        return True

    def reconsider_all(self) -> None:
        """Have the next `drop` look again at the values that had to stay."""
        self._held_when_reconsidered = 0

    def _reconsider(self) -> None:
        held_bytes = self._activations.held_bytes
        if held_bytes > _GROWTH_TO_RECONSIDER * self._held_when_reconsidered:
            self._held_when_reconsidered = held_bytes
            self._offered += self._staying
            self._staying = {}

    def _queue_offered(self) -> None:
        offered = self._offered
        self._offered = []
        for value in offered:
            if value.device == self._device and self._is_candidate(value):
                self._push(_score(value, _stretch_with(value)), value)

    def _push(self, score: float, value: Value) -> None:
        heapq.heappush(self._queue, (score, next(self._order), value))

    def _is_candidate(self, value: Value) -> bool:
        """Whether it can still be freed. One that is in use again will be offered again later."""
        if value.held is None:
            return False
        if not self._activations.can_free(value):
            self._activations.shared[value] = None
        return value not in self._activations.shared

    def _evict_next(self, max_stretch_bytes: int) -> None:
        queued_score, _, value = heapq.heappop(self._queue)
        if not self._is_candidate(value):
            return
        stretch = _stretch_with(value)
        score = _score(value, stretch)
        if score > _SCORE_SLACK * queued_score:  # Its neighbours have been dropped meanwhile.
            self._push(score, value)
            return
        if not value.is_needed:
            self._activations.stop_holding_if_unneeded(value)
            return
        may_drop = (
            stretch.saved_bytes <= max_stretch_bytes and self._drops_since_reset[value] < _MAX_DROPS
        )
        recipe = self._activations.recipe_for(value) if may_drop else None
        if recipe is None:
            self._staying[value] = None
        else:
            self._activations.drop(value, recipe)
            self._drops_since_reset[value] += 1

    def offload(self, target_bytes: int) -> bool:
        """Send what could not be dropped to the host. Returns whether that has been enough."""
        live_bytes = self._activations.ledger.live_bytes
        for value in sorted(self._staying, key=lambda each: each.number):
            if live_bytes[self._device] <= target_bytes:
                break
            if not self._is_candidate(value):
                del self._staying[value]
            elif self._activations.offload(value) and value.host_copy is not None:
                value.host_copy.release()
                del self._staying[value]
        return live_bytes[self._device] <= target_bytes


def _score(value: Value, stretch: Stretch) -> float:
    """Picoseconds of replay for each byte freed. The value with the lowest is dropped first."""
    if not value.is_needed:
        return value.spare_score or 0.0
    return stretch.cost / value.nbytes


def _stretch_with(value: Value) -> Stretch:
    if not value.is_needed or value.operation is None:
        return Stretch(0, 0)
    operations: set[Operation] = set()
    values = {value}
    before = [value]
    while before:
        operation = before.pop().operation
        if operation is not None and operation not in operations:
            operations.add(operation)
            absent = [
                each for each in operation.inputs if each.is_absent and each.storage_ref is None
            ]
            values.update(absent)
            before += absent
    after = [value]
    while after:
        for operation in after.pop().readers - operations:
            operations.add(operation)
            values.update(operation.missing_results.values())
            after += operation.missing_results.values()
    cost = sum(operation.footprint.cost for operation in operations)
    return Stretch(cost, sum(each.nbytes for each in values if each.saves or each is value))
