"""A training job under `memory`: installs its hooks, and gives its figures for reports."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from haversack.jobs import CurvePoint, Figures, OutOfMemory
from haversack.planning import Planner
from haversack.pytorch.compat import backends, profiler, storages
from haversack.pytorch.runtime import failures, module_calls
from haversack.pytorch.runtime.compiled import CompiledCode
from haversack.pytorch.runtime.state import JobState
from haversack.pytorch.runtime.step_hooks import StepHooks
from haversack.pytorch.runtime.uncompiled import UncompiledCode
from haversack.reporting.plans import PlanStore
from haversack.settings import Settings
from haversack.step.phases import Phase
from haversack.step.report import StepReport
from haversack.step.summary import Ending, JobSummary
from haversack_solver.errors import Error


class TrainingJob:
    """What a `Registration` holds under `memory`.

    Args:
        settings: The arguments of `register`.
        planner: Solves the job's problems, on its server or in this process.
        store: Remembers the job's plans for its next run.
        on_training: Is called with the device when the job begins to train, maybe several times.
        on_settled: Is called with the step's report once the plans have settled.
    """

    def __init__(
        self,
        settings: Settings,
        planner: Planner,
        store: PlanStore,
        on_training: Callable[[torch.device], object],
        on_settled: Callable[[StepReport], None],
    ) -> None:
        self._process = os.getpid()
        self._state = JobState(settings, planner, store, on_training, on_settled)
        self._uncompiled = UncompiledCode(self._state)
        self._compiled = CompiledCode(self._state, self._uncompiled)
        self._step_hooks = StepHooks(self._state, self._compiled, self._uncompiled)

    def install(self) -> ExitStack:
        """Hook into PyTorch, until the returned stack is closed."""
        state = self._state
        compiled = self._compiled
        with ExitStack() as undo:
            undo.enter_context(
                backends.install(compiled.adopt, compiled.before_compiling, state.forgiving)
            )
            undo.enter_context(module_calls.install(self._uncompiled))
            undo.enter_context(storages.noting_exports(state.interceptor.writes.before_export))
            undo.enter_context(state.interceptor.threads.install())
            undo.enter_context(profiler.giving_way(state.pause_meter))
            undo.enter_context(self._step_hooks.install())
            undo.enter_context(failures.before_traceback(state.note_error))
            undo.callback(self._uncompiled.end_pass)
            _jobs.add(self)
            return undo.pop_all()

    def close(self) -> None:
        state = self._state
        is_own_process = self._process == os.getpid()
        if controller := state.active_controller():
            with contextlib.suppress(Error):  # Its last microbatch may have a warning to give.
                controller.end_microbatch()
        if state.controller and is_own_process:
            with contextlib.suppress(RuntimeError):  # The device may have failed.
                if (peak_bytes := state.meter.peak_since_mark()) is not None:
                    state.controller.tally.note_gap(peak_bytes)
        state.stop(Phase.CLOSED)
        state.has_closed = True
        if is_own_process:
            state.undo_at_close.close()

    def leave_fork(self) -> None:
        """Stop measuring in a forked child, such as a loader's worker, or it records for ever."""
        self._state.meter.pause()
        self._state.thread = 0
        self._state.interceptor.leave_fork()

    @property
    def report(self) -> StepReport | None:
        controller = self._state.controller
        return controller.report if controller else None

    @property
    def steps(self) -> int:
        controller = self._state.controller
        return controller.tally.steps if controller else 0

    def figures(self) -> Figures:
        """The figures for the server. The reporter's thread calls this."""
        state = self._state
        controller = state.controller
        if controller is None:
            return Figures()
        figures = controller.tally.figures(controller.report, state.owner.outlook.rises())
        return replace(
            figures,
            unplanned_bytes=figures.unplanned_bytes if self._knows_unplanned_peak else None,
            fitting_seconds=figures.fitting_seconds + self._planning_seconds,
            fallbacks=1 if state.has_failed else 0,
        )

    def curve(self) -> tuple[CurvePoint, ...]:
        """The step's relative time under various limits."""
        controller = self._state.controller
        if controller is None:
            return ()
        return controller.tally.curve(self._state.owner.outlook.rises())

    def examine(self, error: BaseException) -> OutOfMemory:
        return self._state.owner.explanations.examine(error)

    def summary(self, ending: Ending) -> JobSummary | None:
        """None if this process has not begun a step."""
        state = self._state
        if state.controller is None or self._process != os.getpid():
            return None
        summary = state.controller.tally.summary(ending)
        has_changed_graphs = state.settings.compile or state.owner.has_undone_checkpoints
        return replace(
            summary,
            rank=state.rank,
            unplanned_bytes=summary.unplanned_bytes if self._knows_unplanned_peak else None,
            planning_seconds=self._planning_seconds,
            is_compiled_without_checkpoints=has_changed_graphs,
            is_complete=not state.has_failed,
        )

    @property
    def _knows_unplanned_peak(self) -> bool:
        """The controller takes code without a backward pass to have run as it is written.

        If an evaluation was computed in chunks, nothing has measured what it would have needed.
        """
        state = self._state
        return not (state.has_chunked_forward_call or state.owner.has_chunked_between_passes)

    @property
    def _planning_seconds(self) -> float:
        return self._state.recompile_time.seconds + self._state.planner.step_seconds


def _after_fork() -> None:
    for job in _jobs:
        job.leave_fork()


_jobs: weakref.WeakSet[TrainingJob] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
