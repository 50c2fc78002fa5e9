"""`register`: hooks into PyTorch, lists each graph, and undoes it all."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import torch

from haversack.jobs import Mode
from haversack.log import log, say
from haversack.pytorch.compat import backends, hook
from haversack.pytorch.graphs import Graphs
from haversack.pytorch.offload import host
from haversack.pytorch.report import GraphReport
from haversack.pytorch.runtime import failures, module_calls
from haversack.pytorch.runtime.endings import Exit, ExitWatch
from haversack.pytorch.runtime.job import TrainingJob
from haversack.pytorch.runtime.live_record import LiveRecord
from haversack.pytorch.runtime.observer import Observer
from haversack.remote.credentials import TLS, Token
from haversack.settings import Settings
from haversack.step.report import StepReport
from haversack.step.summary import Ending, JobSummary
from haversack_solver.knapsack.plan import Plan
from haversack_solver.peak.plan import GraphPlan

_lock = threading.Lock()
_open: list[Registration] = []  # Oldest first. The last one plans.
observers: list[Callable[[GraphReport], None]] = []
"""Callbacks for the graphs of every registration. `haversack run` sums up a job from them."""
summary_observers: list[Callable[[JobSummary], None]] = []
"""The same for the summary of each registration that closes."""


def register(
    target: str | None = None,
    *,
    budget: float | None = None,
    peak: int | str | None = None,
    memory: int | str | None = None,
    compile: bool = False,
    keep_checkpoints: bool = False,
    chunk: bool = True,
    chunk_loss: bool = True,
    offload: int | str | Literal[False] = "auto",
    on_error: Literal["local", "raise"] = "local",
    effort: int | None = None,
    record: str | os.PathLike[str] | None = None,
    tls: TLS | bool | None = None,
    token: Token | None = None,
    timeout: float | None = None,
    observe: bool = False,
    job: str | None = None,
    team: str | None = None,
) -> Registration:
    """Make Haversack choose the saved activations of every graph that is compiled from now on.

    Under `memory`, it also chooses which activations of uncompiled code are recomputed.

    Args:
        target: The server, as "host:port". None reads HAVERSACK_TARGET; with neither, the solver
            runs in this process.
        budget: The share of activation memory to keep, from 0 (recompute all that can be) to 1
            (PyTorch's default). None leaves PyTorch's `activation_memory_budget` as it is. A
            `region_activation_memory_budget` overrides both.
        peak: Instead of `budget`, the most memory that each graph's forward and backward may
            hold, parameters and optimizer state aside: bytes, a size like "20GiB", a share of the
            peak without a budget like "40%", or "min".
        memory: Instead of either, all that this process's tensors may take on their device:
            "auto", bytes, a size like "70GiB", or a share of the device like "90%".
        compile: Under `memory`, whether to compile the whole model of a script that compiles
            none or only a part of it.
        keep_checkpoints: Under `memory`, whether the script's own checkpoints all stay. Otherwise
            they are undone where there is room.
        chunk: Under `peak` or `memory`, whether losses, MLPs and other row-wise parts may be
            computed in chunks of rows. That changes the order of sums, and so the rounding.
        chunk_loss: False leaves losses whole, and lets other parts be cut.
        offload: Under `peak` or `memory`, the host memory that saved tensors may wait in. "auto"
            offloads only if nothing else fits, within this rank's share of what is free. A size
            allows that much, wherever it is cheaper than recomputing. False forbids it.
        on_error: When the server fails, "local" warns and computes the same plan in this process,
            and when a limit is out of reach it warns and uses the lowest plan. "raise" fails the
            compilation.
        effort: A limit on the solver's work, as in `solve`.
        record: A folder to write each graph's problem and plan to, for the `haversack` command.
        tls: As in `Client`.
        token: As in `Client`.
        timeout: The most seconds to wait for one answer of the server. A step never waits,
            and a compilation waits no longer than solving in this process takes.
        observe: Measure and report, but change nothing. `memory` is then only the limit that the
            peak is compared with.
        job: The name under which the server lists the job and remembers its plans. None reads
            HAVERSACK_JOB, and otherwise makes one from the script's name.
        team: Whose job it is, for the server's lists. None reads HAVERSACK_TEAM.

    Returns:
        The registration. It lasts until it is closed, or its `with` block ends.
    """
    settings = Settings.of(
        target=target,
        budget=budget,
        peak=peak,
        memory=memory,
        compile=compile,
        keep_checkpoints=keep_checkpoints,
        chunk=chunk,
        chunk_loss=chunk_loss,
        offload=offload,
        on_error=on_error,
        effort=effort,
        record=record,
        tls=tls,
        token=token,
        timeout=timeout,
        observe=observe,
        job=job,
        team=team,
    )
    return Registration(settings)


class Registration:
    """Haversack's place in PyTorch, for all threads. Made by `register`.

    Of several open registrations the latest plans, and they may be closed in any order.
    """

    def __init__(self, settings: Settings) -> None:
        # So that `haversack run --record` also records a script that registers for itself.
        if settings.record is None and _open:
            settings = replace(settings, record=_open[-1]._settings.record)
        self._settings: Settings = settings
        self._graphs = Graphs(settings, observers)
        planner = self._graphs.planner
        self._job: TrainingJob | None = None
        self._observer: Observer | None = None
        if settings.mode is Mode.MEMORY:
            store = self._graphs.store
            self._job = TrainingJob(
                settings, planner, store, self._training_begins, self._step_settled
            )
        elif settings.observe or planner.courier is not None:
            self._observer = Observer(settings, self._graphs.reports, self._training_begins)
        measured = self._job or self._observer
        self._exits = ExitWatch(lambda: measured.steps if measured else 0)
        self._record: LiveRecord | None = None
        if planner.courier is not None and measured is not None:
            self._record = LiveRecord(settings, planner, measured, self._exits)
        self._process = os.getpid()
        self._host_pools = host.HostPools(settings.offload)
        self._superseded = False
        self._summary: JobSummary | None = None
        with _lock:
            self._undo = self._install()
            for earlier in _open:
                earlier._superseded = True
            _open.append(self)
        atexit.register(self._close_at_exit)

    @property
    def graphs(self) -> list[GraphReport]:
        """What happened to each training graph so far, whether or not the solver was asked."""
        return list(self._graphs.reports)

    @property
    def plans(self) -> list[Plan | GraphPlan]:
        """The plans made so far, in order."""
        return [graph.plan for graph in self.graphs if graph.plan is not None]

    @property
    def step(self) -> StepReport | None:
        """Under `memory`: the latest step that was measured, if any."""
        return self._job.report if self._job else None

    @property
    def summary(self) -> JobSummary | None:
        """Under `memory` or `observe`: how the job has gone. None until a step has begun."""
        return self._summary or self._summed_up(Ending.FINISHED)

    def close(self) -> None:
        """Give PyTorch its earlier settings back. Graphs already compiled keep their plans."""
        self._close_after(sys.exc_info()[1])

    def _close_at_exit(self) -> None:
        self._close(self._exits.of_process())

    def _close_after(self, error: BaseException | None) -> None:
        if error is not None and self._record is not None and self in _open:
            self._record.note_error(error)
        self._close(Exit.of(error))

    def _close(self, how: Exit) -> None:
        with _lock:
            if self not in _open:
                return
            self._uninstall()
        atexit.unregister(self._close_at_exit)
        if self._job:
            self._job.close()
        self._host_pools.release()
        self._summary = self._summed_up(how.ending)
        if self._summary is not None:
            _publish(self._summary)
        if self._record is not None:
            self._record.end(how)
        self._graphs.close()
        if not (self.graphs or self._summary or self._superseded or observers):
            self._log_that_nothing_happened()

    def _uninstall(self) -> None:
        """Hooks come off in reverse order, so later registrations' come off too, and go back on."""
        position = _open.index(self)
        for registration in reversed(_open[position:]):
            registration._undo.close()
        del _open[position]
        for later in _open[position:]:
            later._undo = later._install()
        planning = [each for each in _open if not each._settings.observe]
        if planning:
            host.use(planning[-1]._host_pools)

    def _log_that_nothing_happened(self) -> None:
        if self._job or self._settings.observe:
            log("no training step was begun while registered")
        else:
            log(
                "no training graph reached the partitioner while registered. Register before the "
                "first call of a torch.compile model that needs gradients, and use the inductor "
                "or aot_eager back end"
            )

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._close_after(error)

    def _training_begins(self, device: torch.device) -> bool:
        """A process is one job, even if its script registers under `haversack run`."""
        is_latest = _open[-1:] == [self]
        if is_latest and self._record is not None:
            self._record.training_begins(device)
        return is_latest

    def _step_settled(self, step: StepReport) -> None:
        if self._record is not None:
            self._record.step_settled(step)

    def _summed_up(self, ending: Ending) -> JobSummary | None:
        if self._observer is not None and self._settings.observe:
            return self._observer.summary(ending) if self._process == os.getpid() else None
        summary = self._job.summary(ending) if self._job else None
        if summary is None:
            return None
        # The job has timed all but each graph's first plan.
        first_seconds: dict[str, float] = {}
        for graph in self.graphs:
            first_seconds.setdefault(graph.name, graph.seconds or 0)
        planning_seconds = summary.planning_seconds + sum(first_seconds.values())
        return replace(summary, planning_seconds=planning_seconds)

    def _install(self) -> ExitStack:
        undo = ExitStack() if self._settings.observe else self._install_planning()
        if self._observer is not None:
            has_job = any(each._job for each in _open)
            undo.enter_context(self._observer.install(sees_backward=not has_job))
        if self._job or self._observer:
            undo.enter_context(self._exits.install())
        if self._record is not None:
            undo.enter_context(self._record.install())
            undo.enter_context(failures.before_traceback(self._record.note_error))
        return undo

    def _install_planning(self) -> ExitStack:
        undo = hook.install(self._settings.cache_key(), self._settings.budget, self._graphs)
        host.use(self._host_pools)
        if self._job:
            undo.enter_context(self._job.install())
        else:
            undo.enter_context(backends.install(None))
            undo.enter_context(module_calls.install(None))
        return undo


def _publish(summary: JobSummary) -> None:
    # The closing lines of `haversack run` do not depend on the script's logging.
    write = say if observers else log
    for line in summary.lines():
        write(line, summary.rank)
    for observer in summary_observers:
        observer(summary)
