"""A plan for a pass of uncompiled code, and the passes that it serves."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from haversack.pytorch.eager.entries import OperatorEntry
from haversack.pytorch.eager.trace import TracedGraph, ValueKey
from haversack.step.params import Params


class PassStart(NamedTuple):
    """What is known of a pass when it begins."""

    module: str
    """The type of the module that is called first."""
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the tensors that this module is given."""
    device: torch.device
    live_bytes: int
    target_bytes: int

    @property
    def room(self) -> int:
        return self.target_bytes - self.live_bytes

    @property
    def kind(self) -> Any:
        """Equal for passes that differ at most in their tensors' sizes and in their room."""
        return self.module, self.device, tuple(map(len, self.shapes))

    def growth_over(self, other: PassStart) -> float:
        """The largest factor by which any of its tensors has grown, counting only axes that grew.

        From the shape [8, 512] to [4, 1024], that is 2.
        """
        growth = 1.0
        for shape, old_shape in zip(self.shapes, other.shapes, strict=True):
            sizes = zip(shape, old_shape, strict=True)
            growth = max(growth, math.prod(max(new / max(old, 1), 1) for new, old in sizes))
        return growth

    def is_like(self, other: PassStart, tolerance: float) -> bool:
        """Whether neither is smaller than the other by more than this share."""
        growth = max(self.growth_over(other), other.growth_over(self))
        return (1 - tolerance) * growth <= 1


@dataclass(eq=False)
class Plan:
    """What one kind of pass drops and offloads. A new one, or **draft**, keeps everything."""

    start: PassStart
    entries: list[OperatorEntry]
    """One for each operator of the forward pass that it was made from."""
    rise_bytes: int
    """How far its peak lies above what is in use when the pass begins."""
    can_record_partly: bool
    """False if its passes need every operator to be recorded."""
    keeps_all: bool = True
    dropped: frozenset[ValueKey] = frozenset()
    """The values that are replayed, whether or not autograd saves them."""
    last_search_depth: int = 0
    """How many of the latest autograd nodes to search, before the backward pass."""
    offloaded: dict[ValueKey, int] = field(default_factory=dict)
    """The values that are offloaded, each with the backward nodes after which it is fetched."""
    in_flight_bytes: int = 0
    """How much may be on its way to the host at once."""
    fits: bool = True
    """False for the lowest plan of a pass that cannot fit."""
    held_when_short: int | None = None
    """The bytes of the activations that eviction could not free, if the pass could not fit."""
    needs_offload: bool = False
    """Whether eviction had to offload. Otherwise the plan does so only if the user has asked."""
    traced: TracedGraph | None = None
    margin_bytes: int = 0
    """What its passes were seen to take beyond the planner's figure."""
    corrections: int = 0
    """How often it has been solved again with another margin."""
    departures: int = 0
    """How many passes in a row have left it."""
    was_completed: bool = False
    """Whether any pass has followed it to the end."""

    @cached_property
    def forward_cost(self) -> int:
        return sum(entry.footprint.cost for entry in self.entries)

    def serves(self, start: PassStart, params: Params) -> bool:
        """Whether a pass is no larger than the plan's, and has about the same room."""
        if start.growth_over(self.start) > 1:
            return False
        if self.keeps_all:
            return self.rise_bytes <= start.room
        gained_share = (start.room - self.start.room) / start.target_bytes
        has_room = gained_share >= -params.noticeable_share or self.rise_bytes <= start.room
        if self.fits and not has_room:
            return False
        if gained_share > params.regained_share:  # A new plan would be faster.
            return False
        return start.is_like(self.start, params.range_depth)
