"""The two options of an uncompiled block, from what it was seen to save.

A checkpointed call shows what the block would hold as written. Calls of several sizes show how each
saved tensor grows. At a size that those do not explain, the block is checkpointed, and so measured.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from haversack.step.profile import (
    AS_WRITTEN,
    CHECKPOINTED,
    CallMemory,
    GraphProfile,
    Growth,
    PlanOption,
    Size,
)

# Of one dim, in a tensor's size. The first is preferred where several explain the same.
_POWERS = 1, 0, 2
_MOST_VARYING_DIMS = 5
# What was measured is trusted up to this multiple of the largest size.
_MOST_EXTRAPOLATION = 1.5
_MOST_SAMPLES = 16


@dataclass(frozen=True)
class Sample:
    size: Size
    saved: tuple[int, ...] = ()
    """The bytes of each tensor that only the block as written holds."""
    copied: int = 0
    """Those that only the checkpoint holds."""
    flops: int = 1
    cost: int = 1


class BlockFigures:
    def __init__(self, name: str) -> None:
        self._name = name
        self._samples: dict[tuple[int, ...], Sample] = {}
        self._explained: dict[Size, bool] = {}

    def explains(self, size: Size) -> bool:
        if size not in self._explained:
            self._explained[size] = self._explains(size)
        return self._explained[size]

    def add(self, sample: Sample) -> bool:
        """Returns whether the options have changed."""
        known = self._samples.get(sample.size.dims)
        if known and sum(sample.saved) <= sum(known.saved):
            return False
        self._samples[sample.size.dims] = sample
        if len(self._samples) > _MOST_SAMPLES:
            del self._samples[min(self._samples, key=math.prod)]
        self._explained.clear()
        return True

    def profile(self, size: Size) -> GraphProfile:
        """`size` stands in until there is a sample."""
        base = max(self._samples.values(), key=lambda s: s.size.extent, default=Sample(size))
        ones = (1,) * len(base.size.dims)
        classes = {ones: 0} | self._classes(base)
        saved = tuple(classes.values())
        copied = tuple(base.copied * (powers == ones) for powers in classes)
        both = tuple(map(sum, zip(saved, copied, strict=True)))

        def option(rows: list[tuple[int, ...]], is_rerun: bool) -> PlanOption:
            growth = Growth(base.size.dims, tuple(classes), *((row,) for row in rows))
            price = base.cost * is_rerun, base.flops * is_rerun
            request = CHECKPOINTED if is_rerun else AS_WRITTEN
            held = CallMemory(*map(sum, rows))
            return PlanOption(held, base.size.extent, *price, request, growth=growth)

        options = [option([saved, copied, both], True), option([saved] * 3, False)]
        return GraphProfile(self._name, 0, options, base.flops, base.size.extent)

    def _explains(self, size: Size) -> bool:
        """Whether its dims differ from the samples' only as those differ among themselves."""
        largest = max((each.size.extent for each in self._samples.values()), default=0)
        if size.extent > _MOST_EXTRAPOLATION * largest:
            return False
        steps = np.log([*self._samples, size.dims]) - np.log(next(iter(self._samples)))
        ranks = [np.linalg.matrix_rank(each, tol=1e-9) for each in (steps, steps[:-1])]
        return bool(ranks[0] == ranks[1])

    def _classes(self, base: Sample) -> dict[tuple[int, ...], int]:
        """The bytes of `base` by their powers of the dims, raised until no sample has more."""
        samples = list(self._samples.values())
        if not sum(base.saved):
            return {}
        steps = np.log([each.size.dims for each in samples]) - np.log(base.size.dims)
        varies = [bool(column.any()) for column in steps.T]
        choices = [_POWERS if each else _POWERS[:1] for each in varies]
        is_alike = all(len(each.saved) == len(base.saved) for each in samples)
        if not is_alike or sum(varies) > _MOST_VARYING_DIMS:
            choices = [_POWERS[:1]] * len(varies)
        candidates = np.array(list(itertools.product(*choices)))
        expected = candidates @ steps.T  # Per candidate and sample, the log of the growth.
        chosen = np.zeros(len(base.saved), int)
        if len(candidates) > 1:
            seen = np.log([each.saved for each in samples]).T - np.log(base.saved)[:, None]
            chosen = np.abs(seen[:, None] - expected).sum(axis=2).round(6).argmin(axis=1)
        totals = np.array(base.saved) @ np.exp(expected[chosen])
        margin = float(max([sum(each.saved) for each in samples] / totals))
        classes: dict[tuple[int, ...], int] = {}
        for powers, size in zip(map(tuple, candidates[chosen].tolist()), base.saved, strict=True):
            classes[powers] = classes.get(powers, 0) + round(size * margin)
        return classes
