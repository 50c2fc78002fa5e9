"""Estimates what a pass would have held without Haversack, and how long it would have taken.

PyTorch would hold all that autograd has saved, also what was dropped or offloaded here. It would
not hold what an undone checkpoint keeps, but would compute that again in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from haversack.pytorch.analysis.prices import Prices
from haversack.pytorch.compat import autograd_state, nodes, tensor_info
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.chunking import Chunking
from haversack.pytorch.eager.follower import PlanFollower
from haversack.pytorch.eager.footprints import Footprint
from haversack.pytorch.eager.plans import Plan
from haversack.pytorch.eager.values import Value
from haversack.step.uncompiled import PassSummary

# How much longer a backward pass takes than its forward pass, until one has been seen.
_BACKWARD_RATIO = 2.0


@dataclass(slots=True)
class _UndoneCheckpoint:
    last_node: int
    """The number of its last autograd node."""
    kept_bytes: int
    """What its function has saved, beyond what the checkpoint would have."""


class Unplanned:
    """Follows one pass, for as long as it is guarded. Costs are in picoseconds."""

    def __init__(self, activations: Activations, device: torch.device, chunking: Chunking) -> None:
        self._chunking = chunking
        self._activations = activations
        self._device = device
        self._highest_bytes = 0
        self._highest_unplanned_bytes = 0
        self._undone: list[_UndoneCheckpoint] = []
        self._undone_bytes = 0
        self._undone_inputs: list[Value] = []
        """The inputs of the latest undone checkpoint, which it would have kept."""
        self.forward_cost = 0
        self.backward_cost = 0
        self.undone_cost = 0
        self.replayed_cost = 0
        self.replayed_flops = 0

    @property
    def spared_bytes(self) -> int:
        """How much higher its peak would have been. Undone checkpoints can make it negative."""
        return self._highest_unplanned_bytes - self._highest_bytes

    @property
    def chunking_flops(self) -> int:
        """Those of the matmuls that chunks have repeated."""
        return max(self._chunking.repeated_flops, 0)

    @property
    def chunking_cost(self) -> int:
        flops = self.chunking_flops
        itemsize = self._chunking.itemsize
        return Prices.on(self._device).of_flops(flops, itemsize, False) if flops else 0

    def after_operator(self, footprint: Footprint, is_in_backward: bool) -> None:
        if is_in_backward:
            self.backward_cost += footprint.cost
            # From here on, a checkpoint would hold its activations too.
            while (
                self._undone and self._undone[-1].last_node >= autograd_state.current_node_number()
            ):
                self._undone_bytes -= self._undone.pop().kept_bytes
        else:
            self.forward_cost += footprint.cost
        live_bytes = self._activations.ledger.live_bytes[self._device] + footprint.scratch_bytes
        unplanned_bytes = live_bytes + self._activations.evicted_bytes - self._undone_bytes
        spared_bytes = self._chunking.take_spared_bytes()
        if spared_bytes:
            unplanned_bytes += spared_bytes - footprint.scratch_bytes
        self._highest_bytes = max(self._highest_bytes, live_bytes)
        self._highest_unplanned_bytes = max(self._highest_unplanned_bytes, unplanned_bytes)

    def call_undone(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        follower: PlanFollower | None,
    ) -> Any:
        """Call a checkpoint's function without the checkpoint."""
        if follower is not None:
            first = follower.position
            results = function(*args, **kwargs)
            entries = follower.plan.entries[first : follower.position]
            self.undone_cost += sum(entry.footprint.cost for entry in entries)
            return results
        self._count_freed_inputs()
        bytes_before = self._all_bytes
        cost_before = self.forward_cost
        results = function(*args, **kwargs)
        returned_bytes = sum(
            value.nbytes for value in self._values_of(results) - self._values_of(args)
        )
        kept_bytes = self._all_bytes - bytes_before - returned_bytes
        self._undone.append(_UndoneCheckpoint(autograd_state.next_node_number() - 1, kept_bytes))
        self._undone_bytes += kept_bytes
        self._undone_inputs = list(self._values_of(args))
        self.undone_cost += self.forward_cost - cost_before
        return results

    def _count_freed_inputs(self) -> None:
        """The latest checkpoint would have kept its inputs, even those that are freed by now."""
        inputs = self._undone_inputs
        self._undone_inputs = []
        freed_bytes = sum(
            each.nbytes for each in inputs if each.storage_ref is None and not each.saves
        )
        if freed_bytes:
            self._undone[-1].kept_bytes -= freed_bytes
            self._undone_bytes -= freed_bytes

    def _values_of(self, tensors: Any) -> set[Value]:
        dense = filter(tensor_info.is_dense, nodes.tensors_in(tensors))
        refs = (self._activations.ledger.find(each.untyped_storage()) for each in dense)
        return {ref.value for ref in refs if ref is not None and ref.value is not None}

    @property
    def _all_bytes(self) -> int:
        return self._activations.ledger.live_bytes[self._device] + self._activations.evicted_bytes


class Comparison:
    """Adds the estimates to each pass's summary. A planned pass gets those of the guarded ones."""

    def __init__(self) -> None:
        self._backward_ratio = _BACKWARD_RATIO
        self._undone_share = 0.0

    def add_to(self, summary: PassSummary, seen: Unplanned, plan: Plan | None) -> PassSummary:
        """`plan` is the one that the pass has followed, at least for a while."""
        forward_cost = max(seen.forward_cost, 0 if plan is None else plan.forward_cost)
        if forward_cost and (plan is None or seen.undone_cost):
            self._undone_share = min(seen.undone_cost / forward_cost, 1)
        # A backward pass with room is not followed, and would seem to cost far less.
        if plan is None and 2 * seen.backward_cost > forward_cost > 0:
            self._backward_ratio = seen.backward_cost / forward_cost
        undone_cost = int(self._undone_share * forward_cost)
        both_passes = int((1 + self._backward_ratio) * forward_cost)
        if plan is None:
            knows_peak = True
        elif self._undone_share:
            knows_peak = False
        else:
            ran_as_written = plan.keeps_all and not seen.chunking_cost
            knows_peak = ran_as_written or not summary.is_planned
        return replace(
            summary,
            recomputed_flops=seen.replayed_flops + seen.chunking_flops,
            spared_bytes=seen.spared_bytes if knows_peak else None,
            unplanned_cost=max(both_passes - seen.chunking_cost, 0) + undone_cost,
            extra_cost=seen.replayed_cost + seen.chunking_cost - undone_cost,
        )
