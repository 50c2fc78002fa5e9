"""Predicts the next microbatch from those that were measured.

Microbatches are of one kind if they call the same graphs in the same order. A kind keeps a sample
for each size, and a prediction scales the nearest sample. Two things are added to it:

- The kind's surplus: what only some of its microbatches held outside the calls. If every fifth step
  computes a penalty that takes 2 GiB, every step leaves 2 GiB free at that moment.
- Room for the other kinds that begin with the same graph, since nothing tells beforehand which one
  comes next. If some steps call the model twice, the first call always leaves room for the second.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from haversack.step import fallback
from haversack.step.params import Params
from haversack.step.profile import Microbatch, Profile, Size
from haversack_solver.columns import Column

_NO_MOMENT = -1


@dataclass
class _MicrobatchKind:
    """What was measured of the microbatches that call the same graphs in the same order."""

    samples: list[Microbatch] = field(default_factory=list)
    """One microbatch for each size."""
    surplus: Microbatch | None = None
    """Its `outside` has what some microbatches held beyond the samples, at its own size."""
    count: int = 0
    missed: int = 0
    """How many microbatches of other kinds have begun with the same graph since this one ran."""
    is_from_first_step: bool = False

    def expected(self, size: Size) -> Microbatch:
        sample = _resized(self.nearest(size), size)
        if self.surplus is None:
            return sample
        return _with_outside(sample, np.add(sample.outside, _resized(self.surplus, size).outside))

    def nearest(self, size: Size) -> Microbatch:
        return min(self.samples, key=lambda sample: _distance(sample.first.size, size))


class Kinds:
    """Sorts the measured microbatches into kinds, and predicts the next from them."""

    def __init__(self, profile: Profile, params: Params) -> None:
        self._profile = profile
        self._params = params
        self._kinds: dict[Hashable, _MicrobatchKind] = {}
        self._growth_in_first_passes = 0
        """The bytes that the first step's passes allocated for good, such as a workspace."""
        self.revision = 0
        """A counter that rises whenever the predictions for all sizes may have changed."""

    @property
    def max_carried_bytes(self) -> int:
        """The most that a measured microbatch began with, beyond its step's start."""
        samples = (sample for kind in self._kinds.values() for sample in kind.samples)
        return max((sample.carried_bytes for sample in samples), default=0)

    def all(self) -> list[Microbatch]:
        """Every sample, with its kind's surplus."""
        return [
            kind.expected(sample.first.size)
            for kind in self._kinds.values()
            for sample in kind.samples
        ]

    def note_first_growth(self, growth_bytes: int, optimizer_state_bytes: int) -> None:
        """The first step has left `growth_bytes` behind, which include the optimizer's state.

        Later steps begin with them, so they are taken off what the samples hold after their passes.
        """
        growth_bytes = max(growth_bytes, 0)
        self._growth_in_first_passes = max(growth_bytes - optimizer_state_bytes, 0)
        for kind in self._kinds.values():
            for index, sample in enumerate(kind.samples):
                outside = np.array(sample.outside)
                after = outside[sample.planned_moments :]
                after -= np.clip(after, 0, growth_bytes)
                kind.samples[index] = _with_outside(sample, outside)

    def learn(self, measured: Microbatch, is_first_step: bool) -> bool:
        """Take in a microbatch. Returns whether the prediction for its size has changed."""
        graph = measured.first.graph
        previous_main = self._main_kind(graph)
        kind = self._kind_of(measured)
        for other in self._beginning_with(graph):
            other.missed += 1
        kind.missed = 0
        kind.count += 1

        if kind.samples:
            has_changed = self._merge(kind, measured, is_first_step)
        else:
            kind.samples = [measured]
            has_changed = True
        kind.is_from_first_step = is_first_step
        if kind.count == 1 or self._main_kind(graph) is not previous_main:
            self.revision += 1
        return has_changed

    def expected(self, graph: str, size: Size) -> Microbatch | None:
        """Predict a microbatch that begins with this call. Its `outside` includes carried bytes."""
        main_kind = self._main_kind(graph)
        if main_kind is None:
            return None
        main = main_kind.expected(size)
        outside = np.array(main.outside) + main.carried_bytes
        for kind in self._beginning_with(graph):
            if kind is not main_kind:
                self._leave_room(main, outside, kind.expected(size))
        return Microbatch(main.calls, tuple(outside.tolist()))

    @property
    def _noticeable_bytes(self) -> float:
        return self._params.noticeable_share * self._profile.limit_bytes

    def _kind_of(self, measured: Microbatch) -> _MicrobatchKind:
        """Microbatches that begin with accumulated gradients are a kind of their own."""
        moments = len(measured.outside)  # A backward pass that an error has ended has fewer.
        calls = tuple((call.graph, call.forward, call.backward) for call in measured.calls)
        carries_gradients = measured.carried_bytes > self._noticeable_bytes
        key = (moments, calls, carries_gradients)
        if key not in self._kinds:
            if len(self._kinds) >= self._params.max_kinds:
                rarest = min(self._kinds, key=lambda each: self._kinds[each].count)
                del self._kinds[rarest]
            # What the first microbatch of a step has held now and then, a later one may hold too.
            first_of_step = self._kinds.get((moments, calls, False))
            surplus = first_of_step.surplus if first_of_step else None
            self._kinds[key] = _MicrobatchKind(surplus=surplus)
        return self._kinds[key]

    def _merge(self, kind: _MicrobatchKind, measured: Microbatch, is_first_step: bool) -> bool:
        """Merge a microbatch into its kind. Returns whether it differs from what was known."""
        size = measured.first.size
        sample = kind.nearest(size)
        headroom = self._params.range_headroom
        sample_size = sample.first.size
        is_same_size = size.is_within(sample_size, headroom) and sample_size.is_within(
            size, headroom
        )
        # The first step is not typical, so a later microbatch of its size replaces its sample.
        is_provisional = kind.is_from_first_step and not is_first_step
        more, less = _differences(measured, sample)

        if more.max() > self._noticeable_bytes and not (is_provisional and is_same_size):
            return self._add_surplus(kind, measured, more)
        if not is_same_size:
            self._add_sample(kind, measured)
            return True

        # What only the sample held is a surplus too, unless later steps begin with it.
        if is_provisional:
            less -= self._growth_in_first_passes
        self._add_surplus(kind, measured, less)

        pairs = list(zip(measured.calls, _resized(sample, size).calls, strict=True))
        same_size = self._params.same_size
        has_larger_call = not all(new.size.is_within(old.size, same_size) for new, old in pairs)
        has_smaller_call = not all(old.size.is_within(new.size, headroom) for new, old in pairs)
        carries_more = measured.carried_bytes > sample.carried_bytes + self._noticeable_bytes
        if not (is_provisional or has_larger_call or carries_more):
            return False
        if has_smaller_call:  # The later calls have sizes of their own, and the largest may return.
            calls = tuple(replace(new, size=new.size.joined(old.size)) for new, old in pairs)
            outside = np.maximum(measured.outside, sample.outside)
            measured = _with_outside(replace(measured, calls=calls), outside)
        kind.samples.remove(sample)
        self._add_sample(kind, measured)
        return True

    def _add_sample(self, kind: _MicrobatchKind, measured: Microbatch) -> None:
        kind.samples = [*kind.samples, measured][-self._params.max_sizes_per_kind :]

    def _add_surplus(self, kind: _MicrobatchKind, measured: Microbatch, surplus: Column) -> bool:
        """Returns whether it is noticeably more than the kind's surplus so far."""
        known = np.zeros_like(surplus)
        if kind.surplus is not None:
            known = np.array(_resized(kind.surplus, measured.first.size).outside)
        if (surplus - known).max() <= self._noticeable_bytes:
            return False
        kind.surplus = _with_outside(measured, np.maximum(surplus, known))
        self.revision += 1
        return True

    def _beginning_with(self, graph: str) -> list[_MicrobatchKind]:
        kinds = self._kinds.values()
        return [kind for kind in kinds if kind.samples and kind.samples[0].first.graph == graph]

    def _main_kind(self, graph: str) -> _MicrobatchKind | None:
        """The kind that is planned for: the longest of the recent, common ones."""
        kinds = self._beginning_with(graph)
        if not kinds:
            return None
        recent = [kind for kind in kinds if kind.missed < self._params.max_missed] or kinds
        min_count = self._params.common_share * max(kind.count for kind in recent)
        common = [kind for kind in recent if kind.count > min_count]

        def length(kind: _MicrobatchKind) -> tuple[int, int]:
            return len(kind.samples[0].calls), len(kind.samples[0].outside)

        return max(common, key=length, default=None)

    def _leave_room(self, main: Microbatch, outside: Column, other: Microbatch) -> None:
        """Raise `outside`, which is `main`'s, so that its plans leave room for `other` too.

        The calls that both begin with run `main`'s plans. The further calls of `other` are
        unforeseen, and run their leanest plans.
        """
        shared_calls = self._count_shared_calls(main, other)
        moments = len(other.outside)
        # Per moment of `other`, with one more for the calls that have no backward pass: what it
        # holds besides the shared calls, and the moment of `main` in which those hold as much.
        needed = np.array([*other.outside, 0]) + other.carried_bytes
        main_moments = np.full(moments + 1, _NO_MOMENT)

        for own, call in zip(main.calls[:shared_calls], other.calls, strict=False):
            has_backward = own.backward < len(outside)
            main_moments[call.forward + 1 : call.end_of_wait] = own.forward + 1
            main_moments[call.forward] = own.forward
            main_moments[call.backward] = own.backward if has_backward else own.forward + 1
        for call in other.calls[shared_calls:]:
            graph = self._profile.graphs[call.graph]
            held = graph.held(fallback.leanest(graph, call.size), call.size)
            needed[call.forward + 1 : call.end_of_wait] += held.saved
            needed[call.forward] += held.forward
            needed[call.backward] += held.backward

        matched = np.flatnonzero(main_moments[:moments] != _NO_MOMENT)
        np.maximum.at(outside, main_moments[matched], needed[matched])

    def _count_shared_calls(self, main: Microbatch, other: Microbatch) -> int:
        count = 0
        for own, call in zip(main.calls, other.calls, strict=False):
            if own.graph != call.graph or not call.size.is_within(own.size, self._params.same_size):
                break
            count += 1
        return count


def _distance(first: Size, second: Size) -> float:
    """How far apart two sizes are, by the ratios of their dims, or else of their extents."""
    pairs = list(zip(first.dims, second.dims, strict=False)) or [(first.extent, second.extent)]
    return sum(abs(math.log(one / other)) for one, other in pairs)


def _differences(measured: Microbatch, sample: Microbatch) -> tuple[Column, Column]:
    """Per moment: how much more and how much less was held outside the calls than in the sample.

    Only what the calls' sizes cannot explain counts, and only until the last backward pass.
    """
    pairs = zip(measured.calls, sample.calls, strict=True)
    ratios = [new.size.ratio_to(old.size) for new, old in pairs]
    highest = _scaled_up(sample.outside, max(ratios))
    lowest = np.multiply(sample.outside, min(*ratios, 1)).astype(np.int64)
    more = measured.outside - highest
    less = lowest - measured.outside
    more[measured.planned_moments :] = 0
    less[measured.planned_moments :] = 0
    return more, less


def _resized(microbatch: Microbatch, size: Size) -> Microbatch:
    """The microbatch, scaled so that its first call has this size. `outside` never shrinks."""
    old_size = microbatch.first.size
    if size == old_size:
        return microbatch
    ratio = size.ratio_to(old_size)
    new_dims = dict(zip(old_size.dims, size.dims, strict=False))
    is_unambiguous = len(new_dims) == len(old_size.dims)

    def scaled(own: Size) -> Size:
        if own == old_size:
            return size
        if own.extent == 1:  # It has no symbolic sizes.
            return own
        extent = max(math.ceil(own.extent * ratio), 2)
        # A later call's dims are known only if each of them was one of the first call's.
        if is_unambiguous and all(dim in new_dims for dim in own.dims):
            return Size(extent, tuple(new_dims[dim] for dim in own.dims))
        return Size(extent)

    calls = tuple(replace(call, size=scaled(call.size)) for call in microbatch.calls)
    return _with_outside(replace(microbatch, calls=calls), _scaled_up(microbatch.outside, ratio))


def _scaled_up(outside: tuple[int, ...], ratio: float) -> Column:
    return np.maximum(np.multiply(outside, ratio).astype(np.int64), outside)


def _with_outside(microbatch: Microbatch, outside: Column) -> Microbatch:
    return replace(microbatch, outside=tuple(outside.tolist()))
