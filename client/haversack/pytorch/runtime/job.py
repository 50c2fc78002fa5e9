"""Ties a controller to a running job's graphs, calls and steps."""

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
from haversack.pytorch.report import log
from haversack.pytorch.runtime import calls
from haversack.pytorch.runtime.live_tensors import LiveTensors
from haversack.pytorch.runtime.meters import meter_for
from haversack.pytorch.runtime.step_ends import WeightWatch
from haversack.pytorch.runtime.store import ProfileFiles
from haversack.pytorch.runtime.variants import VariantCompiler, Variants
from haversack.settings import Settings
from haversack.step.controller import Controller
from haversack.step.params import Params
from haversack.step.phases import Phase
from haversack.step.report import StepReport
from haversack.wire.step import ALLOCATE


class Job:
    def __init__(self, settings: Settings, planner: Planner) -> None:
        self._settings, self._planner = settings, planner
        self._controller: Controller[Variants] | None = None
        """From the first graph that has a plan, which also shows the device and the thread."""
        self._device, self._thread = torch.device("cpu"), 0
        self._weights = WeightWatch()
        self._has_announced = False

    @property
    def report(self) -> StepReport | None:
        return self._controller.report if self._controller else None

    def install(self) -> ExitStack:
        with ExitStack() as undo:
            undo.enter_context(backends.install(self._adopt))
            undo.enter_context(profiler.giving_way(self._give_way))
            undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
            return undo.pop_all()

    def close(self) -> None:
        self._stop(Phase.CLOSED)

    def _adopt(self, source: DynamoGraph) -> Compiled:
        graph, request = Variants(source), None
        with self._forgiving():
            if (controller := self._controller) is None:
                self._device, controller = source.device, self._new_controller(source.device)
            self._weights.note(live := LiveTensors.take(self._device))
            held = live.inventory
            if counts := self._meter.glance():
                held = replace(held, live_bytes=counts[0])
            request = controller.first_request(graph, held)
            if controller.knows(graph):
                source.keep()  # As in the later compilation that it is to find in the cache.
        if request is None:
            return source.compile(None)[0]
        option = controller.add_graph(graph, request)
        first = graph.code[request]
        if option is None:
            source.release()
            return first
        with self._forgiving():
            source.keep()
            if self._controller is None:
                self._controller, self._thread = controller, threading.get_ident()
                controller.check_early(option, held)

        def run(*args: Any) -> Any:
            call = first
            if controller.phase is not Phase.FAILED and not backends.is_tracing():
                with self._forgiving():
                    call = self._prepare(controller, graph, source.sizes(args))
            return call(*args)

        return run

    def _new_controller(self, device: torch.device) -> Controller[Variants]:
        settings, planner = self._settings, self._planner
        assert settings.memory is not None
        self._meter = meter_for(device)
        return Controller(
            self._meter,
            VariantCompiler(),
            lambda problem: planner.ask(ALLOCATE, problem)[0],
            ProfileFiles(settings),
            Params(settings.memory, settings.raises),
        )

    def _prepare(
        self, controller: Controller[Variants], graph: Variants, sizes: tuple[int, ...]
    ) -> Compiled:
        # A checkpoint around the graph runs it again, and expects the same to be saved.
        if runtime.has_saved_tensor_hooks() or not self._is_followed():
            return graph.code[controller.plan_apart(graph, sizes).request]
        tracker, call = controller.call_begins(graph, sizes, self._weights.has_stepped)
        self._announce()
        return functools.partial(calls.run, tracker, call, graph.code[call.option.request])

    def _after_optimizer(self, *_: object) -> None:
        controller = self._controller
        if torch.compiler.is_compiling() or controller is None or not controller.phase.is_active:
            return
        # With an optimizer for each weight, a step is taken inside the backward pass.
        if self._is_followed():
            with self._forgiving():
                controller.step_ends()
                self._announce()

    def _is_followed(self) -> bool:
        return threading.get_ident() == self._thread and not runtime.is_in_backward()

    def _announce(self) -> None:
        if not self._has_announced and (report := self.report) and report.settled:
            self._has_announced = True
            log(report)
            self._planner.tell(report)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A job of a kind that was not foreseen must not stop.
            if self._settings.raises:
                raise
            self._stop(Phase.FAILED)
            warn(
                f"memory is no longer enforced, and each graph keeps its first plan: {brief(error)}"
            )

    def _stop(self, phase: Phase) -> None:
        self._give_way()
        if self._controller and self._controller.phase is not Phase.FAILED:
            self._controller.phase = phase

    def _give_way(self) -> None:
        if self._controller and threading.get_ident() == self._thread:
            self._controller.stop_measuring()
