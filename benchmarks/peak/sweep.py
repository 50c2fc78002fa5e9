"""One model's steps: stock PyTorch's, a checkpoint on every block, and Haversack at their peaks."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch._functorch import config
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

import haversack
from benchmarks.peak.devices import DEVICES, build
from benchmarks.peak.results import AMPLE, CHECKPOINT, HAVERSACK, LOWEST, STOCK, Point, frontier

BUDGETS = {"dry": (1, 0.8, 0.6, 0.2, 0.05), "cpu": (1, 0.6, 0.3)}
BUDGETS["cuda"] = BUDGETS["dry"]


@contextmanager
def generated_code() -> Iterator[list[str]]:
    """Collects inductor's output, without the comments that hold paths and counters."""
    found: list[str] = []

    def keep(code: str) -> None:
        found.append(re.sub(r"(?m)^# (AOT ID|kernel path):.*", "", code))

    with mock.patch.object(GraphLowering, "save_output_code", keep):
        yield found


class Bench:
    def __init__(self, device: str, model: str, precision: str) -> None:
        self._names = device, model, precision
        self._device = DEVICES[device]()
        self._job = build(self._device, model, precision)
        self._points: list[Point] = []
        # Some blocks of `transformers` set a global, which Dynamo refuses inside a checkpoint.
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    def points(self) -> list[Point]:
        times = zip(self._points, self._device.seconds(), strict=True)
        return [replace(point, seconds=seconds) for point, seconds in times]

    def run_rivals(self) -> list[Point]:
        for budget in BUDGETS[self._names[0]]:
            self._step(STOCK, str(budget), config.patch(activation_memory_budget=budget))
        plain, self._job = self._job, build(self._device, *self._names[1:])
        for block in self._job.blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        self._step(CHECKPOINT, "", nullcontext())
        self._job = plain
        return self.points()

    def run_haversack(self, rivals: list[Point]) -> None:
        """With memory to spare, at its lowest, and at each peak that a rival is worth using for."""
        plain, *budgets, blocks = rivals
        self._plan(AMPLE, 100 * plain.peak_bytes)
        self._plan(LOWEST, "min")
        for rival in [*frontier(budgets), blocks]:
            if rival.peak_bytes < plain.peak_bytes:
                self._plan(rival.label, rival.peak_bytes)

    def _plan(self, setting: str, peak: int | str) -> None:
        # Code from a cache would be no evidence of what is generated.
        with (
            config.patch(enable_autograd_cache=False),
            torch._inductor.config.patch(fx_graph_cache=False),
        ):
            registration = haversack.register(peak=peak, chunk=False, offload=False)
            self._step(HAVERSACK, setting, registration)
        [plan] = registration.plans
        assert isinstance(plan, haversack.GraphPlan)
        self._points[-1] = replace(
            self._points[-1],
            asked_bytes=peak if isinstance(peak, int) else None,
            reported_bytes=plan.peak_bytes,
            fits=plan.fits,
        )

    def _step(self, way: str, setting: str, settings: AbstractContextManager[object]) -> None:
        with settings, generated_code() as code:
            peak = self._device.compile(self._job)
        digest = hashlib.sha256("".join(code).encode()).hexdigest()[:16]
        self._points.append(Point(*self._names, way, setting, peak, 0.0, digest))
