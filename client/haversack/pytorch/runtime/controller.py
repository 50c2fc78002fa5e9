"""Gives each call of a compiled graph its plan, and learns from the steps that it observes.

Until a pass like it has been seen, a call gets the plan with which the step holds least. Once the
first step is over, the room is shared among the calls. A pass is observed until its plans stay.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from haversack.errors import brief, warn
from haversack.planning import Planner
from haversack.pytorch.compat import backends, profiler, runtime
from haversack.pytorch.compat.backends import Compiled, DynamoGraph
from haversack.pytorch.runtime.job import Job
from haversack.pytorch.runtime.passes import Observation, Tracker
from haversack.pytorch.runtime.variants import Variants
from haversack.settings import Settings
from haversack.step.profile import CallMemory, CompileRequest, PlanOption
from haversack.step.ranges import SizeRange
from haversack.step.report import StepReport

# A step has at most this many.
_MOST_PASSES = 256


class Controller:
    def __init__(self, settings: Settings, planner: Planner) -> None:
        self._settings, self._planner = settings, planner
        self._job: Job | None = None
        self._thread = 0
        self._tracker: Tracker | None = None
        self._schedule: SizeRange | None = None
        self._strays = False
        """Whether the pass has left its schedule."""
        self._passes = self._steps = self._planned = 0
        self._observed: list[tuple[Observation, bool]] = []
        """This step's passes, and whether the plans of each stay."""
        self._is_closed = self._has_failed = self._has_gap = False

    @property
    def report(self) -> StepReport | None:
        return None if self._job is None else self._job.report

    def install(self) -> ExitStack:
        with ExitStack() as undo:
            undo.enter_context(backends.install(self._adopt))
            undo.enter_context(profiler.giving_way(self._give_way))
            undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
            return undo.pop_all()

    def close(self) -> None:
        """Its graphs keep the plans that they have, and nothing more is observed or compiled."""
        self._give_way()
        self._is_closed = True

    def _adopt(self, source: DynamoGraph) -> Compiled:
        job = order = None
        with self._forgiving():
            job = self._job or Job(self._settings, self._planner, source.device)
            order = job.first_order(source)
            if source.key in job.profile.graphs:
                source.keep()  # As in the later compilation that it is to find in the cache.
        if job is None or order is None:
            return source.compile(None)[0]
        variants = Variants(source, job.profile)
        compiled, option = variants.compile(order)
        if option is None:
            source.release()
            return compiled
        with self._forgiving():
            source.keep()
            if self._job is None:
                self._job, self._thread = job, threading.get_ident()
                job.check_early(option)

        def run(*args: Any) -> Any:
            if self._has_failed or backends.is_tracing():
                return compiled(*args)
            call = compiled
            # A checkpoint around the graph runs it again, and expects the same to be saved.
            is_apart = runtime.is_in_backward() or runtime.has_saved_tensor_hooks()
            with self._forgiving():
                if is_apart or threading.get_ident() != self._thread:
                    call = variants.cautious(source.sizes(args))
                else:
                    call = self._prepare(job, variants, args)
            return call(*args)

        return run

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A job of a kind that was not foreseen must not stop.
            if self._settings.raises:
                raise
            self._has_failed = True
            self._give_way()
            warn(
                f"memory is no longer enforced, and each graph keeps its first plan: {brief(error)}"
            )

    def _prepare(self, job: Job, variants: Variants, args: Any) -> Compiled:
        source = variants.source
        sizes = source.sizes(args)
        extent = source.extent(sizes)
        if self._tracker is None or self._tracker.is_over:
            self._begin_pass(job, source.key, extent)
        assert self._tracker is not None
        order = self._order(job, source.key, sizes, extent, len(self._tracker.calls))
        compiled, option = variants.code(order, sizes)
        self._adopt_option(len(self._tracker.calls), option)
        return functools.partial(self._tracker.run, source.key, extent, option, compiled)

    def _order(
        self, job: Job, graph: str, sizes: tuple[int, ...], extent: int, index: int
    ) -> CompileRequest:
        assignment = self._schedule and self._schedule.assignment
        calls = assignment.seen.calls[index : index + 1] if assignment else ()
        self._strays |= not (calls and calls[0].graph == graph and extent <= calls[0].extent * 1.01)
        if not assignment or self._strays:
            return job.leanest(graph, extent)
        option = assignment.options[index]
        if option.request is None and self._is_closed:
            return job.leanest(graph, extent)
        held = option.held
        room = (
            size * extent // option.extent for size in (held.forward, held.saved, held.backward)
        )
        return option.request or CompileRequest(CallMemory(*room), sizes)

    def _adopt_option(self, index: int, option: PlanOption) -> None:
        """What has just been compiled takes the place of the room that was set aside for it."""
        if self._strays or not (self._schedule and (assignment := self._schedule.assignment)):
            return
        if (wanted := assignment.options[index]).request is None:
            options = [option if each is wanted else each for each in assignment.options]
            self._schedule.compilations[assignment.seen.calls[index].graph] += 1
            self._schedule.assignment = replace(assignment, options=options)

    def _begin_pass(self, job: Job, graph: str, extent: int) -> None:
        strayed = self._strays and self._schedule
        self._end_pass()
        if (job.has_stepped() and self._passes) or self._passes >= _MOST_PASSES:
            self._end_step()
        self._schedule = schedule = job.schedules.find(graph, extent)
        if strayed:
            strayed.is_verified = False
        is_as_expected = job.is_as_expected(schedule)
        schedule.is_verified &= is_as_expected
        observes = (bool(self._observed) or not schedule.is_verified) and not self._is_closed
        self._tracker = Tracker(job.meter if observes else None, self._has_gap)
        self._strays, self._has_gap = False, self._tracker.baseline is None
        if (baseline := self._tracker.baseline) is not None:
            job.note_baseline(baseline, is_first=not self._passes, knows_state=self._steps > 0)
        elif observes:
            job.warn_once("another profiler is running, so the step cannot be measured yet")
        self._passes += 1
        knows_enough = self._steps > 0 or job.is_remembered
        is_stale = schedule.assignment is None or job.has_grown(schedule)
        if knows_enough and is_stale:
            job.schedules.update(schedule, may_compile=self._steps > 0 and not self._is_closed)

    def _end_pass(self) -> None:
        tracker, job, schedule = self._tracker, self._job, self._schedule
        self._tracker = None
        if not (tracker and job and schedule and (observation := tracker.finish(job.profile))):
            return
        if schedule.assignment and not self._strays:
            self._planned = max(self._planned, schedule.assignment.peak_bytes)
        job.schedules.remember(observation.seen)
        if self._steps or job.is_remembered:
            job.schedules.update(schedule, may_compile=self._steps > 0)
            job.check(schedule)
            stays = (
                schedule.assignment is not None
                and [*schedule.assignment.options] == observation.options
            )
            schedule.is_verified = stays and self._steps > 0
            if not self._steps:
                schedule.assignment = None if not stays else schedule.assignment
        else:
            stays = False
        self._observed.append((observation, stays))

    def _after_optimizer(self, *_: object) -> None:
        if torch.compiler.is_compiling() or self._has_failed or not self._passes:
            return
        # With an optimizer for each weight, a step is taken inside the backward pass.
        if threading.get_ident() == self._thread and not runtime.is_in_backward():
            with self._forgiving():
                self._end_pass()
                self._end_step()

    def _end_step(self) -> None:
        assert self._job is not None
        if self._observed:
            observations, stays = zip(*self._observed, strict=True)
            self._job.conclude(
                max(observations, key=lambda each: each.peak_bytes), self._planned, all(stays)
            )
        self._observed, self._passes, self._planned = [], 0, 0
        self._steps += 1

    def _give_way(self) -> None:
        if self._tracker is not None and self._job and threading.get_ident() == self._thread:
            self._tracker.abandon()
