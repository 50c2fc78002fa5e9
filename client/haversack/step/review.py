"""Judges a microbatch that has run: its report, and what to say if it was over the limit."""

from __future__ import annotations

from haversack.step.assignment import Assignment
from haversack.step.interfaces import Meter
from haversack.step.notices import Cause, Notices
from haversack.step.profile import Profile
from haversack.step.report import StepReport, shortfall
from haversack.step.tracker import Observation


def cause_of(observed: Observation, planned: Assignment | None, strays: bool) -> Cause:
    """The likely cause, in case the microbatch was over the limit."""
    if observed.peak_moment >= observed.seen.planned_moments:
        return Cause.NO_GRAPH_WAITS
    if planned and planned.planned_peak_bytes > planned.profile.limit_bytes:
        return Cause.NO_LOWER_PLAN
    if any(call.dropped is not None for call in observed.seen.calls[:-1]):
        return Cause.EARLIER_GRAPH
    if observed.has_retained:
        return Cause.RETAINED
    if not planned:
        return Cause.NOT_KNOWN_YET
    return Cause.MORE_CALLS if strays else Cause.MORE_OUTSIDE


class Review:
    """Compares what was measured with the limit, warns of an excess, and makes the report."""

    def __init__(self, profile: Profile, meter: Meter, notices: Notices) -> None:
        self._profile, self._meter, self._notices = profile, meter, notices

    def between_microbatches(self, step: int, peak: int) -> None:
        if step and peak > self._profile.limit_bytes:
            self._notices.exceeded(step, peak, self._profile.limit_bytes, Cause.NO_GRAPH_WAITS)

    def microbatch(self, step: int, observed: Observation, cause: Cause, is_final: bool) -> None:
        """Warn if the microbatch was over the limit. `is_final` if no better plans will come."""
        limit = self._profile.limit_bytes
        if observed.peak_bytes <= limit or self._notices.has_told_of(observed.peak_bytes):
            return
        if is_final:
            model = self._meter.inventory().model_bytes
            self._notices.cannot_fit(shortfall(self._as_it_ran(observed), limit, model))
        else:
            self._notices.exceeded(step, observed.peak_bytes, limit, cause)

    def report(
        self,
        observed: Observation,
        planned: int | None,
        stays: bool,
        reserved: int | None,
        offloaded: int,
    ) -> StepReport:
        ran, profile = self._as_it_ran(observed), self._profile
        return StepReport(
            profile.limit_bytes,
            planned or ran.peak_bytes,
            observed.peak_bytes,
            profile.resident_bytes,
            ran.recomputed_share,
            stays,
            observed.peak_bytes <= profile.limit_bytes,
            ran.loss_chunks,
            reserved,
            ran.rewrites,
            offloaded,
        )

    def _as_it_ran(self, observed: Observation) -> Assignment:
        return Assignment(self._profile, observed.seen, observed.options)
