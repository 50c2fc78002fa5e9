"""Looks at a job when a warning or an error is due, and gives the controller what it finds."""

from __future__ import annotations

import contextlib
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from haversack.jobs import MAX_TENSORS, OutOfMemory
from haversack.pytorch.compat import dispatch, modules, patching
from haversack.pytorch.eager.boundaries import PassBoundaries
from haversack.pytorch.naming import allocations, census, labels
from haversack.pytorch.naming.model import Models
from haversack.pytorch.runtime import failures
from haversack.pytorch.runtime.live_tensors import LiveTensors
from haversack.pytorch.runtime.meters import JobMeter
from haversack.settings import Settings
from haversack.step import advice
from haversack.step.controller import Controller
from haversack.step.findings import Findings, Parts, StepStage
from haversack.tensors import largest

# What a guarded pass held at its peak explains another peak that differs by at most this share.
_SAME_PEAK_SHARE = 0.25
_OPTIMIZER_FOLDER = str(Path(torch.optim.__file__).parent)
_AUTOGRAD_FILE = torch.autograd.graph.__file__


class ExplainedJob(Protocol):
    """What the explanations need from the `JobState`."""

    @property
    def controller(self) -> Controller[Any] | None: ...

    @property
    def meter(self) -> JobMeter: ...

    @property
    def device(self) -> torch.device: ...


class Explanations:
    def __init__(self, job: ExplainedJob, settings: Settings, passes: PassBoundaries) -> None:
        self._job = job
        self._settings = settings
        self._passes = passes

    def look(self, peak_bytes: int | None, error: BaseException | None = None) -> Findings:
        """Find the largest tensors, for a warning or an error. If that fails, none are named.

        Args:
            peak_bytes: The past peak to explain. None explains what is alive now.
            error: The out-of-memory error, if there is one.
        """
        settings = self._settings
        findings = Findings(
            saved_bytes=self._passes.activations.held_bytes,
            chunk=settings.chunk,
            chunk_loss=settings.chunk_loss,
            could_offload=settings.offload.size == 0 and self._job.meter.can_offload,
        )
        with (
            contextlib.suppress(Exception),
            dispatch.WithoutModes(),
            dispatch.without_torch_functions(),
        ):
            return self._with_tensors(findings, peak_bytes, error)
        return findings

    def add_note(self, error: BaseException) -> None:
        """If memory has run out, note on the error what holds it, before that is freed."""
        if (controller := self._job.controller) is not None:
            with contextlib.suppress(Exception):
                failures.add_note(error, lambda: self._note(controller, error))
        failures.tell_listener(error)

    def examine(self, error: BaseException) -> OutOfMemory:
        """What held the memory at this error, for the server."""
        if (controller := self._job.controller) is None:
            return examine_unplanned(error, self._job.device, 0)
        if not failures.has_note(error):
            self._note(controller, error)
        assert controller.latest_failure is not None
        parts, findings = controller.latest_failure
        return _for_server(error, parts, controller.limit_bytes, findings, advice.advise)

    def _note(self, controller: Controller[Any], error: BaseException) -> str:
        findings = self.look(None, error)._replace(stage=_stage_of(error, controller))
        with dispatch.WithoutModes():
            # By now, much may have been freed.
            live_bytes = allocations.allocated_bytes(error) or self._job.meter.live_bytes
            return controller.memory_ran_out(live_bytes, findings)

    def _with_tensors(
        self, findings: Findings, peak_bytes: int | None, error: BaseException | None
    ) -> Findings:
        device = self._job.device
        models = Models(device)
        model = models.describe(self._job.meter.inventory())
        controller = self._job.controller
        if peak_bytes is None:
            # A graph's plan has better names for what the graph has saved.
            has_graphs = controller is not None and controller.has_waiting_calls
            sightings = labels.sightings(self._passes.activations.ledger, device)
            sightings += census.reachable(device, with_saved=not has_graphs)
            module = self._module_of(error)
            refused_bytes = None if error is None else allocations.refused_bytes(error)
            findings = findings._replace(failed=allocations.wanted(models, module, refused_bytes))
        else:
            sightings = self._sightings_at(peak_bytes)
        return findings._replace(tensors=census.named(sightings, models), model=model)

    def _module_of(self, error: BaseException | None) -> weakref.ref[nn.Module] | None:
        """The module whose allocation has failed."""
        if error is not None and (left := modules.innermost_left(error)) is not None:
            return weakref.ref(left)
        running = self._passes.interceptor.running
        return None if running is None else running.labels.running_module()

    def _sightings_at(self, peak_bytes: int) -> list[labels.Sighting]:
        """What a pass was seen to hold at such a peak, and what the script holds all along."""
        peak = self._passes.peak
        reachable = census.reachable(self._job.device, with_saved=False)
        lasting = [each for each in reachable if not each.label.operator]
        if peak is None or abs(peak.live_bytes - peak_bytes) > _SAME_PEAK_SHARE * peak_bytes:
            return lasting
        return [*peak.sightings, *lasting]


def examine_unplanned(error: BaseException, device: torch.device, limit: int) -> OutOfMemory:
    """What held the memory at an error, in a job with no controller and so no labelled tensors.

    Args:
        error: The out-of-memory error.
        device: The device that the job trains on.
        limit: The job's limit in bytes, or 0 if it has none.
    """
    with dispatch.WithoutModes(), dispatch.without_torch_functions():
        models = Models(device)
        inventory = LiveTensors.take(device, with_saved=True).inventory
        model = models.describe(inventory)
        module = modules.innermost_left(error)
        reference = None if module is None else weakref.ref(module)
        findings = Findings(
            tensors=census.named(census.reachable(device, with_saved=True), models),
            failed=allocations.wanted(models, reference, allocations.refused_bytes(error)),
            model=model,
        )
    held_bytes = allocations.allocated_bytes(error) or inventory.live_bytes
    model_bytes = min(inventory.model_bytes, held_bytes)
    parts = Parts(model_bytes, 0, held_bytes - model_bytes, 0)
    return _for_server(error, parts, limit or held_bytes, findings, advice.advise_unplanned)


def _for_server(
    error: BaseException,
    parts: Parts,
    limit: int,
    findings: Findings,
    advise: Callable[[Parts, int, Findings], str],
) -> OutOfMemory:
    failed = findings.failed
    tensors = list(largest([*findings.tensors, *findings.model.tensors], MAX_TENSORS))
    if failed is not None:
        tensors = [*tensors[: MAX_TENSORS - 1], failed]
        tensors.sort(key=lambda tensor: tensor.total_bytes, reverse=True)
    requested_bytes = allocations.refused_bytes(error)
    whole = parts._replace(outside=parts.outside + (requested_bytes or 0))
    return OutOfMemory(
        requested_bytes=requested_bytes,
        held_bytes=sum(parts),
        tensors=tuple(tensors),
        advice=advise(whole, limit, findings),
    )


def batch_of(inputs: Iterable[Any]) -> tuple[int, ...]:
    """The shape of the first input that is no parameter."""
    for each in inputs:
        if type(each) is torch.Tensor and not each.is_nested and each.dim():
            return tuple(each.shape)
    return ()


def _stage_of(error: BaseException, controller: Controller[Any]) -> StepStage:
    """Where in the step the error arose, judged by the files on its stack."""
    unwound_frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    frames = itertools.chain(unwound_frames, patching.callers())
    files = {frame.f_code.co_filename for frame in frames}
    if any(file.startswith(_OPTIMIZER_FOLDER) for file in files) and controller.is_idle:
        return StepStage.OPTIMIZER
    is_in_backward = any(file.startswith(_AUTOGRAD_FILE) for file in files)
    return StepStage.PASS if is_in_backward or not controller.is_idle else StepStage.BETWEEN_STEPS
