"""Adds up a job's microbatches and steps for its summary and its record on the server.

"Unplanned" figures are estimates of what the job would have needed without Haversack.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Sequence

from haversack.jobs import MAX_CURVE_POINTS, CurvePoint, Figures
from haversack.step.assignment import Assignment
from haversack.step.curve import PeakAndTime, compiled_points, undominated
from haversack.step.interfaces import Reading
from haversack.step.observation import Observation
from haversack.step.profile import GraphProfile, PlanOption, Profile
from haversack.step.report import StepReport
from haversack.step.running import RunningCall
from haversack.step.summary import Ending, JobSummary
from haversack.step.uncompiled import PassSummary

TIMED_STEPS = 101
# A microbatch stands for the job on its curve if it needs this share of what the largest does.
_LARGE_ENOUGH = 0.95


def seconds_added(steps: int, step_seconds: float | None, share: float | None) -> float:
    """The time that fitting has added to these steps, if each took this `share` longer."""
    if step_seconds is None or share is None or share <= 0:
        return 0.0
    return steps * step_seconds * share / (1 + share)


class Tally:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._steps = 0
        self._has_backward = False
        """Whether the running step has had a backward pass."""
        self._step_began = time.perf_counter()
        self._step_seconds: deque[float] = deque(maxlen=TIMED_STEPS)
        self._peak_bytes = 0
        self._peak_step: int | None = None
        self._peak_batch: tuple[int, ...] = ()
        self._unplanned_bytes = 0
        self._max_unplanned_rise = 0
        self._trained_microbatches = 0
        """Those that had a backward pass, of all steps together."""
        self._sum_of_shares = 0.0
        """Over those: the time that fitting added to each, as a share of its unplanned time."""
        self._latest_work = 0
        """The estimated picoseconds of the latest microbatch, without Haversack."""
        self._surprises = 0
        self._surprised_in_step = -1
        self._compiled_points: list[PeakAndTime] = []
        self._points_compilations = 0
        self._points_unplanned_bytes = 0
        """The compilations so far and the highest unplanned peak, when those points were found."""
        self._pass_start_bytes = 0
        self._after_pass_bytes = 0
        """The most that was in use when an uncompiled pass began, and after one had ended."""

    @property
    def steps(self) -> int:
        return self._steps

    def note_surprise(self) -> None:
        """Count the running step as one that had to give activations back."""
        if self._surprised_in_step != self._steps:
            self._surprised_in_step = self._steps
            self._surprises += 1

    def note_peak(self, peak_bytes: int, batch: tuple[int, ...]) -> None:
        """Note a peak of the running step."""
        if peak_bytes > self._peak_bytes:
            self._peak_bytes = peak_bytes
            self._peak_step = self._steps + 1
            self._peak_batch = batch

    def note_gap(self, peak_bytes: int) -> None:
        """Note a peak between microbatches, where code runs as it would without Haversack."""
        # The limit does not cover how the script makes its model.
        if not (self._trained_microbatches or self._steps):
            return
        self._unplanned_bytes = max(self._unplanned_bytes, peak_bytes)
        if peak_bytes > self._peak_bytes:
            self._peak_bytes = peak_bytes
            self._peak_step = None
            self._peak_batch = ()

    def note_microbatch(
        self,
        calls: Sequence[RunningCall],
        summary: PassSummary | None,
        readings: list[Reading],
        batch: tuple[int, ...],
    ) -> None:
        """Note a microbatch that has ended. It has no readings if it was not measured."""
        self._note_costs(calls, summary)
        if readings:
            self.note_peak(max(reading.peak for reading in readings), batch)
        if readings and summary is not None and not calls:
            self._note_uncompiled(summary, readings)

    def _note_uncompiled(self, summary: PassSummary, readings: list[Reading]) -> None:
        """A microbatch with no compiled call. Its readings are of its pass, and of the rest."""
        start, peak = readings[0]
        if summary.spared_bytes is None:
            unplanned = start + self._max_unplanned_rise
        else:
            unplanned = peak + summary.spared_bytes
            self._max_unplanned_rise = max(self._max_unplanned_rise, unplanned - start)
        later = [reading.peak for reading in readings[1:]]
        self._unplanned_bytes = max(self._unplanned_bytes, unplanned, *later)
        self._pass_start_bytes = max(self._pass_start_bytes, start)
        self._after_pass_bytes = max([self._after_pass_bytes, *later])

    def note_compiled(self, observed: Observation, summary: PassSummary | None) -> None:
        """Note a measured microbatch that has compiled calls."""
        profile = self._profile
        unplanned = observed.peak_bytes
        ran = Assignment(profile, observed.microbatch, observed.options)
        if ran.cost:
            stock_options = [
                _stock_option(profile.graphs[call.graph]) or option
                for call, option in ran.calls_with_options()
            ]
            stock = Assignment(profile, observed.microbatch, stock_options)
            unplanned += stock.peak_bytes - ran.peak_bytes
        if summary is not None:
            unplanned += summary.spared_bytes or 0
        self._unplanned_bytes = max(self._unplanned_bytes, unplanned)

        highest = self._points_unplanned_bytes
        has_changed = self._points_compilations != profile.compilations or unplanned > highest
        if observed.has_backward and has_changed and unplanned >= _LARGE_ENOUGH * highest:
            self._points_compilations = profile.compilations
            self._points_unplanned_bytes = max(unplanned, highest)
            self._compiled_points = compiled_points(profile, observed)

    def _note_costs(self, calls: Sequence[RunningCall], summary: PassSummary | None) -> None:
        if not (any(call.backward for call in calls) or (summary and summary.has_backward)):
            return
        unplanned = summary.unplanned_cost if summary else 0
        extra = summary.extra_cost if summary else 0
        for call in calls:
            work = self._profile.graphs[call.graph].work_at(call.size)
            unplanned += work
            extra += call.option.cost_at(call.size)
            if call.is_dropped:
                extra += work // 3  # Its forward pass has run twice.
        self._sum_of_shares += extra / unplanned if unplanned else 0
        self._latest_work = unplanned or self._latest_work
        self._trained_microbatches += 1
        self._has_backward = True

    def note_backward(self) -> None:
        """Note any backward pass, even of a graph that runs under the script's own hooks."""
        self._has_backward = True

    def step_ends(self, has_microbatches: bool) -> None:
        if not (has_microbatches or self._has_backward):
            return
        now = time.perf_counter()
        self._step_seconds.append(now - self._step_began)
        self._step_began = now
        self._steps += 1
        self._has_backward = False

    def figures(self, latest: StepReport | None, rises: Sequence[tuple[int, float]]) -> Figures:
        """The figures for the server. `rises` are as in `curve`. Safe on any thread."""
        summary = self.summary(Ending.INTERRUPTED)
        offloaded_bytes = latest.offloaded_bytes if latest else 0
        share = summary.fitting_share
        offload_share = None if share is None else self._offload_share(offloaded_bytes)
        if share is not None and offload_share and self._profile.graphs:
            # A graph's price has its copies in it, and an uncompiled pass's does not.
            offload_share = min(offload_share, max(share, 0))
            share -= offload_share
        points = self._points(rises)
        has_choice = len(points) > 1 or bool(share or offload_share)
        total_share = (share or 0) + (offload_share or 0)
        return Figures(
            limit_bytes=summary.limit_bytes,
            peak_bytes=summary.peak_bytes,
            recent_peak_bytes=latest.measured_bytes if latest else None,
            unplanned_bytes=summary.unplanned_bytes,
            lowest_bytes=points[0].peak_bytes if points and has_choice else None,
            offloaded_bytes=offloaded_bytes if latest else None,
            step_seconds=summary.step_seconds,
            recompute_share=share,
            offload_share=offload_share,
            steps=summary.steps,
            surprises=self._surprises,
            fitting_seconds=seconds_added(summary.steps, summary.step_seconds, total_share),
        )

    def curve(self, rises: Sequence[tuple[int, float]]) -> tuple[CurvePoint, ...]:
        """What other limits would cost.

        Args:
            rises: For each plan of an uncompiled pass: its peak above its start, and its time
                relative to the unplanned time.
        """
        limit_for = self._profile.limit_for
        return tuple(CurvePoint(limit_for(peak), time) for peak, time in self._points(rises))

    def _points(self, rises: Sequence[tuple[int, float]]) -> list[PeakAndTime]:
        if not (self._steps and self._trained_microbatches and self._peak_bytes):
            return []
        points = list(self._compiled_points)
        if not points:
            for rise_bytes, relative_time in rises:
                peak_bytes = max(self._pass_start_bytes + rise_bytes, self._after_pass_bytes)
                points.append(PeakAndTime(peak_bytes, relative_time))
        points.append(PeakAndTime(self._peak_bytes, 1 + self._mean_share))
        points.append(PeakAndTime(max(self._unplanned_bytes, self._peak_bytes), 1.0))
        return undominated(points, lambda point: point, MAX_CURVE_POINTS)

    @property
    def _mean_share(self) -> float:
        return self._sum_of_shares / self._trained_microbatches

    def _offload_share(self, offloaded_bytes: int) -> float:
        if not (offloaded_bytes and self._latest_work):
            return 0.0
        cost = self._profile.host.offload_cost(offloaded_bytes, self._latest_work)
        return cost / self._latest_work

    def summary(self, ending: Ending) -> JobSummary:
        steps = self._steps
        if self._has_backward and ending is Ending.FINISHED:
            steps += 1  # Without an optimizer, a step's end shows only when the next begins.
        has_trained = steps > 0 and self._trained_microbatches > 0
        unplanned_bytes = None
        # What a step that ran out of memory would have needed is not known.
        if has_trained and ending is not Ending.OUT_OF_MEMORY:
            unplanned_bytes = self._unplanned_bytes or None
        return JobSummary(
            ending,
            steps=steps,
            peak_bytes=self._peak_bytes or None,
            limit_bytes=self._profile.limit_bytes,
            peak_step=self._peak_step,
            peak_batch=self._peak_batch,
            unplanned_bytes=unplanned_bytes,
            step_seconds=statistics.median_low(self._step_seconds) if self._step_seconds else None,
            fitting_share=self._mean_share if has_trained else None,
            planning_seconds=0.0,
        )


def _stock_option(graph: GraphProfile) -> PlanOption | None:
    """PyTorch's own plan, which is the option that costs nothing."""
    return next((option for option in reversed(graph.options) if option.cost == 0), None)
