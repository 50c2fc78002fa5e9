"""What a plan knows of each operator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from haversack.pytorch.eager.footprints import Footprint


@dataclass(slots=True)
class OperatorEntry:
    """One operator of a forward pass, and what a plan has to do there."""

    operator: Any
    footprint: Footprint
    elements: int
    """The elements of all its results."""
    must_record: bool
    """Whether it writes, draws or breaks a seal. Then even a partly recorded pass records it."""
    is_in_custom_function: bool
    is_factory: bool
    """Whether it reads no tensor, so that no earlier result shows that it has grown."""

    is_replayed: bool = False
    is_offloaded: bool = False
    """Whether one of its results, or an input that it is the first to read, goes to the host."""
    starts_search: bool = False
    """Whether a search that the plan makes begins from its results."""
    search_depth: int = 0
    """How many of the latest autograd nodes to search for saved tensors, before it runs."""
    evicts: bool = False
    """Whether the script has just let go of something that is to leave the device."""
