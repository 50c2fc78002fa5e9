"""Where a step runs, and how its peak and its time are found there."""

from __future__ import annotations

import statistics
import time
import types
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from benchmarks.peak import models
from benchmarks.peak.models import Job
from examples.measure import measure_step

_ROUNDS = 9


class Device(Protocol):
    narrow: int
    """What its models' widths are divided by."""

    def place(self, build: Callable[[], Job]) -> Job: ...

    def compile(self, job: Job) -> int:
        """Compile under the settings in force, and return the peak of a step."""

    def seconds(self) -> Sequence[float]:
        """The time of each step compiled so far."""


class Dry:
    """Generated code for an H100, at real widths. Times are estimates."""

    narrow = 1

    def __init__(self) -> None:
        from benchmarks.dry import step

        self._dry = step
        self._seconds: list[float] = []

    def place(self, build: Callable[[], Job]) -> Job:
        return self._dry.place(build)

    def compile(self, job: Job) -> int:
        figures = self._dry.measure(job)
        self._seconds.append(figures.seconds)
        return figures.peak_bytes

    def seconds(self) -> Sequence[float]:
        return self._seconds


class Cpu:
    """Real steps of narrowed models, on one thread. They take turns to be timed."""

    narrow = 16

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._steps: list[Callable[[], None]] = []

    def place(self, build: Callable[[], Job]) -> Job:
        return build()

    def compile(self, job: Job) -> int:
        # Dynamo keeps graphs by code object, and each setting needs a graph of its own.
        source = (lambda job: job()).__code__.replace()
        compiled = torch.compile(types.FunctionType(source, globals()), fullgraph=True)

        def step() -> None:
            compiled(job).backward()
            job.zero_grad()

        step()
        self._steps.append(step)
        peak = self._peak(lambda: compiled(job))
        job.zero_grad()
        return peak

    def seconds(self) -> Sequence[float]:
        rounds = [[self._time(step) for step in self._steps] for _ in range(_ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _peak(self, forward: Callable[[], torch.Tensor]) -> int:
        return measure_step(forward).peak_bytes

    def _time(self, step: Callable[[], None]) -> float:
        started = time.thread_time()
        step()
        return time.thread_time() - started


class Cuda(Cpu):
    """Real steps at real widths."""

    narrow = 1

    def place(self, build: Callable[[], Job]) -> Job:
        with torch.device("cuda"):
            return build()

    def _peak(self, forward: Callable[[], torch.Tensor]) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        forward().backward()
        return torch.cuda.max_memory_allocated() - before

    def _time(self, step: Callable[[], None]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return time.perf_counter() - started


DEVICES: dict[str, Callable[[], Device]] = {"dry": Dry, "cpu": Cpu, "cuda": Cuda}


def build(device: Device, model: str, precision: str) -> Job:
    return device.place(lambda: models.build(model, precision, device.narrow))
