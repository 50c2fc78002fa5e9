"""Searches the plans of a training graph for a goal.

`TrainingTrials.best` runs one search. `find_plan` calls it without offloading, with it, or both.
A first plan for an expected room usually skips `find_plan`: see `MemoryPolicy._find_for_expected`.

The solver plans on a cost model, and each plan is then checked against the backend's code. If it
holds more or much less than expected, the cost model is corrected by what the check saw, and solved
again. One form may take these rounds, under a limit of 10 GiB:

    round   expected   checked
      1       9.95      10.60    over the limit: correct the cost model
      2       9.95       9.90    fits, as expected: done

A plan's need is explained in `limit`. Margins and tolerances are in thousandths, and are compared
in integers, so that every rank decides alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from haversack.offers import Offer
from haversack.pytorch.analysis.corrections import corrected
from haversack.pytorch.analysis.description import Description
from haversack.pytorch.policies.candidates import Candidate, TrainingForm
from haversack.pytorch.policies.goal import Found, Goal, OffloadRule
from haversack.pytorch.policies.limit import CallLimit
from haversack.pytorch.policies.search import CheckedPlan, search
from haversack.pytorch.policies.solver import PeakSolver
from haversack.settings import Settings
from haversack_solver.columns import Column
from haversack_solver.peak.plan import Selection
from haversack_solver.peak.problem import GraphProblem
from haversack_solver.peak.timeline import Timeline

# For each round: how far below the limit the solver aims, to allow for the cost model's error.
# Under Inductor a round takes long, and the cost model is less exact.
_AOT_EAGER_MARGINS = (0, 1, 5, 20)
_INDUCTOR_MARGINS = (5, 5, 10, 20)
# The first round also allows for `Goal.cost_model_error`, up to this.
_MAX_EXPECTED_ERROR = 45
# A plan that is this close to what was expected, or to the limit, gets no further round.
_TOLERANCE = 20
# The same for a plan that fits, if the goal takes the first fit.
_FIRST_FIT_TOLERANCE = 100
# If a form's plans all miss the limit, and exceed its first estimate by this, it is solved once
# more for a higher limit.
_FAR_OFF = 100


def find_plan(original: TrainingForm, goal: Goal, solver: PeakSolver) -> Found:
    """The best plan on the device or, if that is not low enough, the best one that offloads."""
    offload = goal.offload
    if offload is None:
        return trials_for(original, goal, solver).best()

    on_device = None
    if offload.above_bytes and goal.min_need_bytes <= offload.above_bytes:
        trials = trials_for(original, goal, solver)
        if trials.may_reach(offload.above_bytes):
            on_device = trials.best()
            if goal.limit.need(on_device.candidate) <= offload.above_bytes:
                return on_device
    return _find_with_offload(original, goal, offload, solver, on_device)


def _find_with_offload(
    original: TrainingForm,
    goal: Goal,
    offload: OffloadRule,
    solver: PeakSolver,
    on_device: Found | None,
) -> Found:
    """The best plan that may offload, unless `on_device` needs no more."""
    host_room = offload.host.room
    original.allow_offloading(offload.host, host_room.limit_bytes // goal.calls)
    limit = replace(goal.limit, peak_bytes=offload.peak_bytes)
    enough_bytes = max(offload.above_bytes, offload.peak_bytes)
    seeks_lowest = goal.limit.peak_bytes == 0
    offload_goal = replace(goal, limit=limit, low_enough_bytes=enough_bytes if seeks_lowest else 0)

    found = trials_for(original, offload_goal, solver).best()
    need_bytes = limit.need(found.candidate)
    if on_device and limit.need(on_device.candidate) <= need_bytes:
        found = on_device
    is_final = not host_room.is_last_resort or need_bytes <= enough_bytes
    return replace(found, depends_on_host=host_room.is_last_resort, is_final=is_final)


def trials_for(original: TrainingForm, goal: Goal, solver: PeakSolver) -> TrainingTrials:
    """Trials that aim at the leanest of the goal's limits that costs little."""
    full = TrainingTrials(original, goal, solver, aim=goal.limit)
    if not goal.leaner_limits or full.default_fits():
        return full
    if not full.may_reach(goal.limit.peak_bytes):
        return full
    max_cost = full.offers()[0].cost + goal.max_extra_cost
    for aim in goal.leaner_limits:
        leaner = TrainingTrials(original, goal, solver, aim)
        offer = leaner.offers()[0]
        if offer.peak_bytes <= aim.peak_bytes and offer.cost <= max_cost:
            return leaner
    return full


def offers_of(
    original: TrainingForm,
    goal: Goal,
    settings: Settings,
    offer: Callable[[TrainingForm], Offer[TrainingForm]],
) -> list[Offer[TrainingForm]]:
    """The forms' offers, best first. Ranks that must agree get only the original form."""
    if original.must_agree:
        return [offer(original)]
    return original.forms.offers(settings, offer, goal.limit.peak_bytes, goal.enough)


class _Solution(NamedTuple):
    """The solver's answer, before it is checked."""

    problem: GraphProblem
    offsets: Column
    """From `CallLimit.offsets`. They are a part of `problem`."""
    selection: Selection


class TrainingTrials:
    """The `Trials` of a graph that has a backward pass."""

    max_forms = 2
    """Each check lowers both halves of the graph, so few forms are tried."""

    def __init__(
        self, original: TrainingForm, goal: Goal, solver: PeakSolver, aim: CallLimit
    ) -> None:
        """Each form is first solved for `aim`, which may be leaner than the goal's limit."""
        self._original = original
        self._aim = aim
        self._goal = goal
        self._limit = goal.limit
        self._solver = solver
        self._expected_error = min(goal.cost_model_error, _MAX_EXPECTED_ERROR)
        first, *later = _INDUCTOR_MARGINS if original.for_inductor else _AOT_EAGER_MARGINS
        self._margins = (first + self._expected_error, *later)
        self._offered: dict[TrainingForm, _Solution] = {}
        """The solution behind each form's offer, with which its first round begins."""
        self._measured_error = 0

    def best(self) -> Found:
        """PyTorch's own plan if it fits, else the cheapest that does, else the lowest."""
        limit_bytes = self._limit.peak_bytes
        if self.default_fits():
            return Found(self._original.default, limit_bytes)
        best = search(self, limit_bytes)
        # If nothing fits, PyTorch's own plan may even be the lowest.
        if best.need_bytes > limit_bytes and self._min_need_of_default() <= best.need_bytes:
            default = self._with_figures(self._original.default)
            if default.step_bytes <= best.step_bytes:
                best = default
        return Found(best.plan, limit_bytes, self._measured_error)

    def default_fits(self) -> bool:
        """Whether PyTorch's own plan fits. It is checked only if it has a chance."""
        limit = self._limit
        if not limit.peak_bytes or self._min_need_of_default() > limit.peak_bytes:
            return False
        return limit.need(self._original.default) <= limit.peak_bytes

    def may_reach(self, need_bytes: int) -> bool:
        """Whether the cost model has a plan within this need. If not, none is worth a check."""
        if self.default_fits():
            return True
        return min(offer.peak_bytes for offer in self.offers()) <= need_bytes

    def offers(self) -> list[Offer[TrainingForm]]:
        if self._original.has_broken_rewrite:
            return [offer for offer in self._offers if not offer.form.choices]
        return self._offers

    def check(self, form: TrainingForm) -> list[CheckedPlan[Candidate]]:
        limit_bytes = self._limit.peak_bytes
        tried = self._rounds(form, limit_bytes, self._margins)

        expected_bytes = tried[0].timeline.peak_bytes
        checked_bytes = min(map(self._limit.need, tried))
        is_too_high = checked_bytes > max(limit_bytes, self._goal.low_enough_bytes)
        if is_too_high and not _is_within(checked_bytes, expected_bytes, _FAR_OFF):
            # The backend may have compiled that one plan badly, and its corrections then mislead.
            looser_bytes = expected_bytes + (checked_bytes - expected_bytes) // 4
            tried += self._rounds(form, looser_bytes, self._margins[:1])

        # Code that could not even be generated must not be handed to the job.
        if form.choices and form.check_failure:
            self._original.refuse_rewrites(form.check_failure)
            return []
        return [self._with_figures(candidate) for candidate in tried]

    def is_worth_checking(self, promised_bytes: int, reached_bytes: int) -> bool:
        if reached_bytes <= self._goal.low_enough_bytes:
            return False
        return not _is_within(reached_bytes, promised_bytes, _TOLERANCE)

    @cached_property
    def _offers(self) -> list[Offer[TrainingForm]]:
        goal = replace(self._goal, limit=self._aim)
        return offers_of(self._original, goal, self._solver.settings, self._offer)

    def _offer(self, form: TrainingForm) -> Offer[TrainingForm]:
        solution = self._solve(form, form.description, self._aim, self._margins[0], start=None)
        self._offered[form] = solution
        selection = solution.selection
        return Offer(form, selection.peak_bytes, selection.cost + form.summary.extra_cost)

    def _solve(
        self,
        form: TrainingForm,
        description: Description,
        limit: CallLimit,
        margin: int,
        start: Timeline | None,
    ) -> _Solution:
        """`description` is the form's, with the corrections so far."""
        offsets = limit.offsets(form, margin_bytes=limit.peak_bytes * margin // 1000)
        problem = GraphProblem.of(
            description.graph.with_room(offsets),
            limit.peak_bytes,
            effort=self._solver.settings.effort,
            start=start.saved if start else self._goal.starts.get(form, ()),
            start_offloaded=start.offloaded if start else (),
        )
        return _Solution(problem, offsets, self._solver.solve(problem))

    def _rounds(
        self, form: TrainingForm, limit_bytes: int, margins: tuple[int, ...]
    ) -> list[Candidate]:
        """Solve, check and correct, at most once for each margin. Returns the plans tried."""
        description = form.description
        limit = replace(self._limit, peak_bytes=limit_bytes)
        tried: list[Candidate] = []
        for margin in margins:
            solution = self._offered.pop(form, None)
            if solution is None:
                start = tried[-1].timeline if tried else None
                solution = self._solve(form, description, limit, margin, start)
            selection = solution.selection
            if any(_is_same_plan(each.timeline, selection) for each in tried):
                break

            latest = form.check_plan(solution.problem, selection.saved, selection.offloaded)
            tried.append(
                replace(latest, lower_bound=selection.lower_bound, offsets=solution.offsets)
            )
            checked_bytes = self._limit.need(latest)
            expected_bytes = latest.timeline.peak_bytes
            if len(tried) == 1:
                estimated_bytes = max(self._limit.estimated_need(form, latest.timeline), 1)
                self._measured_error = max(1000 * checked_bytes // estimated_bytes - 1000, 0)
                # Room that was left for an error which has not come is not worth another round.
                without_error = expected_bytes - limit_bytes * self._expected_error // 1000
                expected_bytes = min(max(checked_bytes, without_error), expected_bytes)

            if (
                latest.checked is None
                or _has_converged(checked_bytes, expected_bytes, limit_bytes)
                or self._is_good_enough(checked_bytes, expected_bytes)
            ):
                break
            description = corrected(description, latest.timeline, latest.checked)
        return tried

    def _is_good_enough(self, checked_bytes: int, expected_bytes: int) -> bool:
        """Whether the goal is content with this plan, though a further round might improve it."""
        if checked_bytes <= self._goal.low_enough_bytes:
            return True
        if checked_bytes > self._limit.peak_bytes:
            return False
        if self._aim is not self._limit:
            return True  # It was meant to leave room.
        wastes_little = 1000 * checked_bytes >= (1000 - _FIRST_FIT_TOLERANCE) * expected_bytes
        return self._goal.takes_first_fit and wastes_little

    def _min_need_of_default(self) -> int:
        """If this is too high, PyTorch's own plan is not worth a check."""
        original = self._original
        need_bytes = self._limit.min_need_of_default(original)
        if self._goal.trusts_cost_model:
            return max(need_bytes, self._limit.estimated_need(original, original.default_timeline))
        return need_bytes

    def _with_figures(self, candidate: Candidate) -> CheckedPlan[Candidate]:
        need_bytes = self._limit.need(candidate)
        step_bytes = need_bytes
        if self._goal.calls > 1:
            step_bytes = self._limit.held(candidate).with_waiting(self._goal.calls - 1)
        return CheckedPlan(candidate, need_bytes, step_bytes, candidate.cost)


def _is_same_plan(plan: Timeline, selection: Selection) -> bool:
    return plan.saved == list(selection.saved) and plan.offloaded == list(selection.offloaded)


def _is_within(nbytes: int, reference_bytes: int, tolerance: int) -> bool:
    """Whether `nbytes` exceeds the reference by at most `tolerance` thousandths."""
    return 1000 * nbytes <= (1000 + tolerance) * reference_bytes


def _has_converged(checked_bytes: int, expected_bytes: int, limit_bytes: int) -> bool:
    """Whether a corrected cost model would have nothing better to offer."""
    is_as_expected = 1000 * abs(checked_bytes - expected_bytes) <= _TOLERANCE * checked_bytes
    if checked_bytes <= limit_bytes:
        fills_limit = 1000 * (limit_bytes - checked_bytes) <= _TOLERANCE * limit_bytes
        return is_as_expected or fills_limit
    # Over the limit, give up only if even the cost model has no plan that fits, and it is right.
    is_far_over = not _is_within(checked_bytes, limit_bytes, _TOLERANCE)
    return expected_bytes > limit_bytes and is_as_expected and is_far_over
