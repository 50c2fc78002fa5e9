"""Measures a job from outside: under `observe`, and for the reports of `peak` and `budget`.

It counts steps, and reads the allocator's statistics. It sets nothing, allocates nothing on the
device, and keeps out of the compiler.
"""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch
from torch.optim import optimizer as optimizers

from haversack import resources
from haversack.jobs import CurvePoint, Figures, OutOfMemory
from haversack.log import find_rank
from haversack.pytorch.compat import autograd_state, dispatch, peak_stats
from haversack.pytorch.report import GraphReport, Outcome
from haversack.pytorch.runtime import cpu_meter, explanations
from haversack.pytorch.runtime.devices import is_accelerator
from haversack.settings import Settings
from haversack.step.summary import Ending, JobSummary
from haversack.step.tally import TIMED_STEPS, seconds_added

# A forward pass takes about this share of both passes' time.
_FORWARD_SHARE = 1 / 3


class Observer:
    """Gives the figures of a job that has no controller.

    Args:
        settings: The arguments of `register`.
        graphs: The reports of the job's graphs. The list grows as they are planned.
        on_training: Is given the job's device, and returns whether the job is this observer's.
    """

    def __init__(
        self,
        settings: Settings,
        graphs: Sequence[GraphReport],
        on_training: Callable[[torch.device], bool],
    ) -> None:
        self._settings = settings
        self._graphs = graphs
        self._on_training = on_training
        self._device: torch.device | None = None
        """None until the job trains."""
        self._device_bytes = 0
        self._limit_bytes = 0
        self._rank: str | None = None
        self._backward_passes = _StepCounter()
        self._optimizer_steps = _StepCounter()
        self._has_new_gradients = False
        self._sees_backward = False

    def install(self, sees_backward: bool) -> ExitStack:
        """Without `sees_backward`, the hook on `backward()` is left to an earlier registration."""
        self._sees_backward = sees_backward
        with ExitStack() as undo:
            if sees_backward:
                undo.enter_context(
                    autograd_state.around_backward(self._before_backward, self._after_backward)
                )
            undo.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
            return undo.pop_all()

    @property
    def steps(self) -> int:
        return self._steps.count

    def figures(self) -> Figures:
        """Safe on any thread."""
        peak_bytes, recent_peak_bytes = self._peaks()
        step_seconds = self._steps.median_seconds
        graphs = list(self._graphs)
        share = _recompute_share(graphs)
        failed_graphs = [each for each in graphs if each.outcome is Outcome.NOT_PLANNED]
        planning_seconds = sum(each.seconds or 0 for each in graphs)
        return Figures(
            device_bytes=self._device_bytes or None,
            limit_bytes=self._limit_bytes or None,
            peak_bytes=peak_bytes,
            recent_peak_bytes=recent_peak_bytes,
            unplanned_bytes=peak_bytes if self._settings.observe else None,
            step_seconds=step_seconds,
            recompute_share=0.0 if self._settings.observe else share,
            steps=self.steps,
            fallbacks=len(failed_graphs),
            fitting_seconds=planning_seconds + seconds_added(self.steps, step_seconds, share),
        )

    def curve(self) -> tuple[CurvePoint, ...]:
        return ()

    def summary(self, ending: Ending) -> JobSummary | None:
        """None if this process has not trained."""
        if self._device is None:
            return None
        peak_bytes, _ = self._peaks()
        return JobSummary(
            ending,
            steps=self.steps,
            peak_bytes=peak_bytes,
            limit_bytes=self._limit_bytes,
            peak_step=None,
            peak_batch=(),
            unplanned_bytes=None,
            step_seconds=self._steps.median_seconds,
            fitting_share=None,
            planning_seconds=0.0,
            rank=self._rank,
            is_observed=True,
        )

    def examine(self, error: BaseException) -> OutOfMemory:
        self._note_device(None)
        device = self._device or _main_device()
        return explanations.examine_unplanned(error, device, self._limit_bytes)

    @property
    def _steps(self) -> _StepCounter:
        """A compiled or hand-written optimizer calls no hook. Each backward pass then counts."""
        return self._optimizer_steps if self._optimizer_steps.count else self._backward_passes

    def _before_backward(self, call: autograd_state.Backward) -> None:
        if not self._has_accelerator:
            with suppress(Exception):  # Observing must never stop a job.
                self._note_device(autograd_state.device_of(call.roots))

    def _after_backward(self, call: autograd_state.Backward, error: BaseException | None) -> None:
        if error is None and not (autograd_state.is_in_backward() or dispatch.is_transformed()):
            self._has_new_gradients = True
            self._backward_passes.add()

    def _after_step(self, *_: object) -> None:
        if torch.compiler.is_compiling() or autograd_state.is_in_backward():
            return
        if not self._sees_backward:
            with suppress(Exception):
                self._note_device(None)
        # Several optimizers may share one step.
        if self._has_new_gradients or not self._sees_backward:
            self._has_new_gradients = False
            self._optimizer_steps.add()

    @property
    def _has_accelerator(self) -> bool:
        return self._device is not None and is_accelerator(self._device)

    def _note_device(self, hint: torch.device | None) -> None:
        """Settle on the job's device. It changes only once more, from the CPU to an accelerator."""
        device = hint if hint is not None and is_accelerator(hint) else _main_device()
        has_moved = is_accelerator(device) and not self._has_accelerator
        if self._device is not None and not has_moved:
            return
        if not self._on_training(device):
            return
        self._device_bytes = total_bytes(device)
        if is_accelerator(device):
            peak_stats.keep_highest(device)
        self._limit_bytes = self._limit_on(device)
        self._rank = find_rank()
        self._device = device

    def _limit_on(self, device: torch.device) -> int:
        """What `memory` asks for, within what `set_per_process_memory_fraction` allows."""
        allowed = self._device_bytes
        module = torch.get_device_module(device)
        if hasattr(module, "get_per_process_memory_fraction"):
            allowed = int(allowed * module.get_per_process_memory_fraction(device))
        memory = self._settings.memory
        if memory is None:
            return allowed
        asked = memory.size or int(self._device_bytes * (memory.share or 0))
        return min(asked, allowed) if asked else allowed

    def _peaks(self) -> tuple[int | None, int | None]:
        """The highest peak so far, and the peak since the script last reset the statistics."""
        device = self._device
        if device is None:
            return None, None
        if is_accelerator(device):
            return peak_stats.highest(device)
        peak_bytes = cpu_meter.process_peak_bytes()
        return peak_bytes, peak_bytes


class _StepCounter:
    def __init__(self) -> None:
        self.count = 0
        self._ended: float | None = None
        self._seconds: deque[float] = deque(maxlen=TIMED_STEPS)

    @property
    def median_seconds(self) -> float | None:
        return statistics.median_low(self._seconds) if self._seconds else None

    def add(self) -> None:
        now = time.perf_counter()
        if self._ended is not None:
            self._seconds.append(now - self._ended)
        self._ended = now
        self.count += 1


def _recompute_share(graphs: list[GraphReport]) -> float | None:
    """The time that recomputing adds, as a share of both passes."""
    shares = [each.recomputed_share for each in graphs if each.recomputed_share is not None]
    return _FORWARD_SHARE * statistics.fmean(shares) if shares else None


def total_bytes(device: torch.device) -> int:
    """All the memory that the device has."""
    if not is_accelerator(device):
        return resources.memory_limit()
    return int(torch.get_device_module(device).get_device_properties(device).total_memory)


def _main_device() -> torch.device:
    if torch.cuda.is_initialized() and torch.cuda.max_memory_reserved() > 0:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
