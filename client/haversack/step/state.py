"""The step and the microbatch that are running. The controller shares them with its parts."""

from __future__ import annotations

from dataclasses import dataclass, field

from haversack.step.interfaces import Reading
from haversack.step.ranges import SizeRange
from haversack.step.report import StepReport
from haversack.step.tracker import Tracker
from haversack.step.uncompiled import PassSummary


@dataclass
class RunningMicrobatch:
    tracker: Tracker
    start: Reading
    """The bytes in use when it began, and their peak since the microbatch before."""
    carried_bytes: int
    """As in `Microbatch`."""
    size_range: SizeRange | None = None
    """None until it calls a compiled graph."""
    uncompiled: PassSummary | None = None
    is_in_pass: bool = False
    """Whether a pass of uncompiled code has begun, and not yet ended."""
    is_steady: bool = False
    """Whether it has the sizes and plans of the microbatch before."""
    is_captured: bool = False
    """Whether it runs with CUDA graphs."""
    may_have_benchmarked: bool = False
    """Whether cuDNN may have tried algorithms in it. Nothing is learned from such a peak."""


@dataclass
class RunningStep:
    number: int = 1
    microbatches_begun: int = 0
    """With those that have no backward pass, such as an evaluation's."""
    start_bytes: int = 0
    """The bytes in use when its first microbatch began."""
    reports: list[StepReport] = field(default_factory=list)
    """One for each of its microbatches that was measured and had a backward pass."""

    def begin_next(self) -> None:
        self.number += 1
        self.microbatches_begun = 0
        self.reports = []
