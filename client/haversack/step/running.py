"""A call of a graph or a block, from its forward pass to the end of its backward pass."""

from __future__ import annotations

from dataclasses import dataclass, field

from haversack.step.interfaces import Saved
from haversack.step.profile import CallMemory, PlanOption, Size


@dataclass(eq=False)
class RunningCall:
    graph: str
    size: Size
    option: PlanOption
    held: CallMemory
    forward: int
    backward: int | None = None
    """Its two moments."""
    saved: Saved | None = None
    retained: list[int] = field(default_factory=list)
    """The moments in which a backward pass ran through it, and kept the graph."""
    allows_retaining: bool = False
    """Whether `held` is that of such a pass, and so too high for one that frees what was saved."""
    dropped: int | None = None
    movable_bytes: int = 0
    """What the device is expected to gain while the host has what the call saved."""
    left: int | None = None
    returned: int | None = None
    """The first moment in which the device is without that, and the first with it again."""

    @property
    def is_waiting(self) -> bool:
        return self.backward is None and self.saved is not None and self.saved.is_held()
