"""Holds values that autograd has not saved, because a recipe may want to begin from them.

    residual (bfloat16) ──cast──▶ residual (float32) ──▶ norm

Autograd saves only the wide copy. Its recipe would have to go back through the whole layer, unless
the narrow one is still there. So an operation's input is held if it is much narrower than the
result, or if it is a source, which nothing could bring back. A spare that gains no reader is
evicted at no cost.
"""

from __future__ import annotations

import torch

from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.compat import autograd_state
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.recorder import CurrentCall
from haversack.pytorch.eager.values import Operation, Value

# A spare must outlast the results that could be dropped because of it. Their score is that of their
# own operation and its neighbours. So a spare's is this many times that of the operation...
_NEIGHBOURS = 4
# ...plus this many passes over memory.
_PASSES = 32
_MEBIBYTE = 1 << 20


class Spares:
    def __init__(self, activations: Activations, device: torch.device) -> None:
        self._activations = activations
        self._min_score = _PASSES * Prices.on(device).of_bytes(_MEBIBYTE) / _MEBIBYTE
        self._held: list[tuple[int, Value]] = []
        """Each with the number that autograd was about to give its next node."""
        self._cut_at = -1

    def hold_inputs(self, operation: Operation, call: CurrentCall, is_crowded: bool) -> None:
        """Unless memory `is_crowded`, only sources are held, so the peak stays the script's own."""
        result_bytes = sum(value.nbytes for value, _ in call.results)
        for value in operation.inputs:
            if value.is_needed or not value.is_sealed or value.storage_ref is None:
                continue
            is_source = value.operation is None and value.nbytes <= result_bytes
            if is_source or (is_crowded and 2 * value.nbytes <= result_bytes):
                spare_score = (
                    self._min_score + _NEIGHBOURS * operation.footprint.cost / result_bytes
                )
                self._hold(value, spare_score)

    def release_after(self, node: int) -> None:
        """The backward pass has reached this node, and so needs no spare that was made after it."""
        while self._held and self._held[-1][0] > node + 1:
            self._activations.stop_holding_if_unneeded(self._held.pop()[1])

    def cut_recipes(self, number: int) -> None:
        """Make a source of each value that the script holds. `number` is the next operation's."""
        if number == self._cut_at:
            return
        self._cut_at = number
        for ref in list(self._activations.ledger.refs.values()):
            value = ref.value
            if (
                value is None
                or value.operation is None
                or value.result_index in value.operation.missing_results
            ):
                continue
            if value.held is None or not self._activations.can_free(value):
                value.operation = None

    def _hold(self, value: Value, spare_score: float) -> None:
        assert value.storage_ref is not None
        storage = value.storage_ref() if value.held is None else None
        if storage is not None:
            self._activations.hold(value, storage)
            self._held.append((autograd_state.next_node_number(), value))
        value.spare_score = max(spare_score, value.spare_score or 0)
