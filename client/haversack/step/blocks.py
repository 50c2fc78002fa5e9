"""The options of an uncompiled block, from what it was seen to save.

It runs as written, or checkpointed, or with only the first part of it checkpointed. The last kind
takes up the room that is too small for a whole block.

A checkpointed call shows what the block would hold as written. Calls of several sizes show how each
saved tensor grows. At a size that those do not explain, the block is checkpointed, and so measured.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from haversack.step.profile import (
    AS_WRITTEN,
    CHECKPOINTED,
    CallMemory,
    CompileRequest,
    GraphProfile,
    Growth,
    PlanOption,
    Size,
)
from haversack_solver.columns import Column

# The powers that a dim may have in a tensor's size. The first that explains the samples wins.
_POWERS = 1, 0, 2
_MOST_VARYING_DIMS = 5
# What was measured is trusted up to this multiple of the largest size.
_MOST_EXTRAPOLATION = 1.5
_MOST_SAMPLES = 16
# The partial options, each with the share of the bytes that it lets go of.
_PARTS = {CompileRequest(CallMemory(0, n, 0)): n / 4 for n in (3, 2, 1)}
# Any recomputation, however short, costs this share of a whole second run.
_FIXED_COST = 0.1
# A backward pass takes about as long as two forward passes.
_PASSES = 3


@dataclass(frozen=True)
class Sample:
    """What one checkpointed call of a block has shown, at one size."""

    size: Size
    saved: tuple[int, ...] = ()
    """The bytes of each tensor that only the block as written holds."""
    places: tuple[float, ...] = ()
    """Where each tensor is last saved, as a share of all that the block saves."""
    copied: int = 0
    """The bytes of the input's copy, which only the checkpoint holds."""
    flops: int = 1
    cost: int = 1
    input_bytes: int = 0
    """The bytes of the block's main input, if a checkpoint could offload that."""


class BlockFigures:
    """Collects the samples of a block, and turns them into its options."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._samples: dict[tuple[int, ...], Sample] = {}
        self._explained: dict[Size, bool] = {}
        self.shares: dict[CompileRequest | None, float] = {CHECKPOINTED: 1.0}
        """Per option that runs again: the share of its saved tensors that it lets go of."""

    def explains(self, size: Size) -> bool:
        if size not in self._explained:
            self._explained[size] = self._explains(size)
        return self._explained[size]

    def add(self, sample: Sample) -> bool:
        """Take in a sample. Returns whether the options have changed."""
        known = self._samples.get(sample.size.dims)
        if known and sum(sample.saved) <= sum(known.saved):
            return False
        self._samples[sample.size.dims] = sample
        if len(self._samples) > _MOST_SAMPLES:
            del self._samples[min(self._samples, key=math.prod)]
        self._explained.clear()
        return True

    def profile(self, size: Size) -> GraphProfile:
        """The block's options, at its largest sample. `size` stands in until there is one."""
        base = max(self._samples.values(), key=lambda s: s.size.extent, default=Sample(size))
        ones = (1,) * len(base.size.dims)
        powers, sizes = self._powers(base)
        classes = tuple(dict.fromkeys([ones, *powers]))
        copied = np.array([base.copied * (each == ones) for each in classes])

        def by_class(is_counted: NDArray[np.bool_]) -> Column:
            rows = np.array([[own == each for own in powers] for each in classes], np.int64)
            return np.array(rows @ (sizes * is_counted))

        def option(request: CompileRequest, share: float) -> PlanOption:
            places, copy = np.array(base.places), copied * (request != AS_WRITTEN)
            whole, kept = by_class(places > 0), by_class(places > share)
            rows = [tuple(row.tolist()) for row in (whole, kept + copy, whole + copy)]
            again = 1 if share == 1 else 1 - int(kept.sum()) / max(int(whole.sum()), 1)
            cost = math.ceil(base.cost * (_FIXED_COST + (1 - _FIXED_COST) * again))
            price = (0, 0) if request == AS_WRITTEN else (cost, round(base.flops * again))
            growth = Growth(base.size.dims, classes, *((row,) for row in rows))
            held = CallMemory(*map(sum, rows))
            return PlanOption(held, base.size.extent, *price, request, growth=growth)

        self.shares |= {request: _place_of(base, part) for request, part in _PARTS.items()}
        options = [*itertools.starmap(option, self.shares.items()), option(AS_WRITTEN, 0)]
        figures = base.flops, base.size.extent, 0, base.cost * _PASSES, base.input_bytes
        return GraphProfile(self._name, 0, options, *figures)

    def _explains(self, size: Size) -> bool:
        """Whether the samples predict this size: its dims vary only in ways that theirs do."""
        largest = max((each.size.extent for each in self._samples.values()), default=0)
        if size.extent > _MOST_EXTRAPOLATION * largest:
            return False
        steps = np.log([*self._samples, size.dims]) - np.log(next(iter(self._samples)))
        ranks = [np.linalg.matrix_rank(each, tol=1e-9) for each in (steps, steps[:-1])]
        return bool(ranks[0] == ranks[1])

    def _powers(self, base: Sample) -> tuple[list[tuple[int, ...]], Column]:
        """Per saved tensor: the powers of its dims, and its bytes, raised to cover every sample."""
        samples = list(self._samples.values())
        if not sum(base.saved):
            return [], np.zeros(0, np.int64)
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
        sizes = np.rint(np.multiply(base.saved, margin)).astype(np.int64)
        return list(map(tuple, candidates[chosen].tolist())), sizes


def _place_of(sample: Sample, part: float) -> float:
    """The place up to which the saved tensors come nearest to this part of all their bytes."""

    def miss(place: float) -> float:
        pairs = zip(sample.saved, sample.places, strict=True)
        return abs(sum(size for size, own in pairs if own <= place) - part * sum(sample.saved))

    return min(sample.places, key=miss, default=1)
