"""Keeps a job's plans for uncompiled passes, and decides when to make one.

A pass with no plan predicts each operator's memory, and evicts as it goes. That is safe, but takes
time on the host. Once a pass of about the same size recurs, its trace goes to the peak planner.
Later passes follow that plan for as long as they run the same operators on tensors no larger.
While a server solves, the passes go on evicting, so none of them waits for it.

A plan is solved again if its passes miss its peak, and given up if two in a row leave it.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from haversack.pytorch.eager import solving
from haversack.pytorch.eager.plans import PassStart, Plan
from haversack.pytorch.offload.host import HostPool
from haversack.step.params import Params

PendingPlan = Generator[None, None, bool]
"""Yields while it lacks the planner's answer. Returns whether its plan will be used."""


class _Rise(NamedTuple):
    """How far one pass's peak lay above its start."""

    start: PassStart
    nbytes: int


@dataclass
class _PassHistory:
    """What is known of the passes of one `PassStart.kind`."""

    plans: list[Plan] = field(default_factory=list)
    """The latest comes first."""
    evicting_passes: list[PassStart] = field(default_factory=list)
    """Recent passes that had to evict."""
    highest: _Rise | None = None
    rise_per_byte: float = 0
    """How far a peak has risen for each byte of its modules' inputs."""
    must_record: bool = False
    has_departed: bool = False
    useless_plans: int = 0
    """How many plans in a row were of no use. Each one doubles the wait for the next."""
    passes_to_wait: int = 0
    pending: list[PendingPlan] = field(default_factory=list)


class PlanCache:
    def __init__(self, solve: solving.Solve, params: Params) -> None:
        self._solve = solve
        self._params = params
        self._histories: dict[Any, _PassHistory] = {}

    # Whether a pass needs to be recorded.

    def ample_peak(self, start: PassStart) -> int | None:
        """The pass's likely peak, if that is so far below the target that it needs no recording."""
        history = self._history(start)
        if history.must_record or history.highest is None:
            return None
        growth = start.growth_over(history.highest.start)
        # Attention grows with the square of a length.
        peak = start.live_bytes + round(history.highest.nbytes * growth**2)
        return peak if peak <= self._params.crowded_share * start.target_bytes else None

    def note_rise(self, start: PassStart, rise_bytes: int, must_record: bool) -> None:
        """After any pass. With `must_record`, no pass of its kind goes unrecorded again."""
        history = self._history(start)
        if must_record:
            history.must_record = True
        if history.highest is None or rise_bytes > history.highest.nbytes:
            history.highest = _Rise(start, rise_bytes)

    def rise_per_byte(self, start: PassStart) -> float:
        return self._history(start).rise_per_byte

    def note_module_inputs(
        self, start: PassStart, rise_bytes: int, module_input_bytes: int
    ) -> None:
        """After a pass whose modules were given tensors of so many bytes in all."""
        self._history(start).rise_per_byte = max(rise_bytes, 0) / module_input_bytes

    # Keeping plans.

    def find(self, start: PassStart) -> Plan | None:
        plans = self._history(start).plans
        return next((plan for plan in plans if plan.serves(start, self._params)), None)

    def add(self, plan: Plan) -> None:
        history = self._history(plan.start)
        history.plans = [plan, *history.plans][: self._params.max_kinds]

    def forget_all(self) -> None:
        """The device offers less than the plans were made for."""
        for history in self._histories.values():
            history.plans.clear()
            history.pending.clear()

    def has_departed(self, start: PassStart) -> bool:
        """Whether a pass of this kind has ever left its plan, and then had to evict."""
        return self._history(start).has_departed

    def note_departure(self, plan: Plan, has_evicted: bool) -> None:
        """A pass has left this plan. If the next one does too, the plan is given up."""
        history = self._history(plan.start)
        if has_evicted:
            history.has_departed = True
        plan.departures += 1
        if plan.departures > 1 and plan in history.plans:
            history.plans.remove(plan)
            if not plan.keeps_all:
                self.note_useless(plan.start)

    def check(self, plan: Plan, start: PassStart, rise_bytes: int, host: HostPool | None) -> bool:
        """Compare a plan with the peak of a pass that followed it. Returns whether it stays."""
        history = self._history(start)
        params = self._params
        plan.departures = 0
        plan.was_completed = True
        if plan.keeps_all:
            plan.rise_bytes = max(plan.rise_bytes, rise_bytes)
            return True

        error_bytes = rise_bytes - plan.rise_bytes
        max_rise_bytes = start.room + params.tolerated_excess * start.target_bytes
        is_over = plan.fits and rise_bytes > max_rise_bytes
        is_full_size = start.shapes == plan.start.shapes
        is_far_below = -error_bytes > params.regained_share * start.target_bytes
        is_wasteful = is_full_size and is_far_below and plan.corrections == 0
        if not (is_over or is_wasteful):
            history.useless_plans = 0
            return True

        history.plans.remove(plan)
        if plan.corrections >= params.max_compilations:
            self.note_useless(start)
            return False
        margin_bytes = plan.margin_bytes + error_bytes
        draft = replace(plan, margin_bytes=margin_bytes, corrections=plan.corrections + 1)
        self._advance(history, self._solve_and_add(draft, math.inf, host))
        return False

    # Making plans.

    def is_worth_solving(self, start: PassStart) -> bool:
        """Note a pass that had to evict. Returns whether to plan it, as its size has recurred."""
        history = self._history(start)
        params = self._params
        recurs = any(start.is_like(each, params.range_depth) for each in history.evicting_passes)
        history.evicting_passes = [start, *history.evicting_passes][: params.max_sizes_per_kind]
        history.passes_to_wait -= 1
        return recurs and history.passes_to_wait < 0 and not history.pending

    def note_useless(self, start: PassStart) -> None:
        """A plan was of no use, so wait longer before making the next."""
        history = self._history(start)
        history.passes_to_wait = 2**history.useless_plans - 1
        history.useless_plans += 1

    def solve(self, draft: Plan, evicting_peak: int, host: HostPool | None) -> bool:
        """Plan a pass that was traced. Returns whether a plan is to be used, or may yet be.

        `evicting_peak` is the peak of that pass under the guard.
        """
        history = self._history(draft.start)
        return self._advance(history, self._solve_and_add(draft, evicting_peak, host))

    def collect(self, start: PassStart) -> bool:
        """Take the answers that have come. Returns whether a plan is new, or is still pending."""
        history = self._history(start)
        pending = history.pending
        history.pending = []
        outcomes = [self._advance(history, each) for each in pending]
        return any(outcomes)

    def _advance(self, history: _PassHistory, pending: PendingPlan) -> bool:
        """Returns whether its plan is now used, or is still pending."""
        try:
            next(pending)
        except StopIteration as end:
            return bool(end.value)
        history.pending.append(pending)
        return True

    def _solve_and_add(
        self, draft: Plan, evicting_peak: float, host: HostPool | None
    ) -> PendingPlan:
        """Discard a plan that does not fit, if it peaks above the guard.

        The guard can go lower than any plan, since it may drop a value twice.
        """
        plan = yield from solving.solve_draft(self._solve, draft, host)
        if plan.fits or plan.start.live_bytes + plan.rise_bytes <= evicting_peak:
            self.add(plan)
            return True
        self.note_useless(plan.start)
        return False

    def _history(self, start: PassStart) -> _PassHistory:
        histories = self._histories
        if start.kind not in histories and len(histories) >= self._params.max_ranges:
            oldest = next(iter(histories))
            del histories[oldest]
        return histories.setdefault(start.kind, _PassHistory())
