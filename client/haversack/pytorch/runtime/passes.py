"""Follows the calls of one pass and, if it is observed, finds what is held outside them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from haversack.pytorch.compat import runtime
from haversack.pytorch.runtime.meters import Meter
from haversack.step.profile import Call, Microbatch, PlanOption, Profile


@dataclass
class _Call:
    graph: str
    extent: int
    option: PlanOption
    node: Callable[[], object] = lambda: None
    forward: int = 0
    backward: int | None = None
    is_done: bool = False


@dataclass(frozen=True)
class Observation:
    seen: Microbatch
    options: list[PlanOption]
    baseline: int
    peak_bytes: int


class Tracker:
    def __init__(self, meter: Meter | None, follows_gap: bool) -> None:
        """With a meter, the pass is observed if that can be."""
        self.baseline = None if meter is None else meter.start()
        self._meter = None if self.baseline is None else meter
        self._follows_gap = follows_gap
        self.calls: list[_Call] = []
        self._marks = 0
        self._running: _Call | None = None
        self._hooks: list[Any] = []

    @property
    def is_over(self) -> bool:
        """Whether no call still waits for its backward pass."""
        return all(call.is_done or call.node() is None for call in reversed(self.calls))

    def run(
        self, graph: str, extent: int, option: PlanOption, compiled: Callable[..., Any], *args: Any
    ) -> Any:
        call = _Call(graph, extent, option)
        self.calls.append(call)
        call.forward = self._mark()
        since = runtime.next_node_number()
        results = compiled(*args)
        self._mark()
        if (node := runtime.compiled_node(results, since)) is not None:
            call.node = weakref.ref(node)
            node.register_prehook(functools.partial(self._before_backward, call))
        return results

    def abandon(self) -> None:
        """Stop observing."""
        meter, self._meter = self._meter, None
        if meter is not None:
            meter.stop()

    def finish(self, profile: Profile) -> Observation | None:
        """None unless the pass was observed, and had a backward pass."""
        meter, self._meter = self._meter, None
        self._unhook()
        readings = [] if meter is None else meter.stop(self._follows_gap)
        if len(readings) != self._marks + 1 or all(c.backward is None for c in self.calls):
            return None
        starts, peaks, exact = (np.array(column) for column in zip(*readings, strict=True))
        outside, calls = peaks - starts[0], []
        for call in self.calls:
            end = len(readings) if call.backward is None else call.backward
            calls.append(Call(call.graph, call.extent, call.forward, end))
            held = profile.graphs[call.graph].held(call.option, call.extent)
            outside[call.forward + 1 : end] -= held.saved
            own = [(call.forward, held.forward, 0), (end, held.backward, held.saved)]
            for moment, most, before in own[: 1 + (call.backward is not None)]:
                rise = int(peaks[moment] - starts[moment])
                # The graph's figures may be too high, if they were scaled from another size.
                is_known = (
                    exact[moment] and 50 * abs(call.extent - call.option.extent) <= call.extent
                )
                rest = (
                    rise - most
                    if is_known
                    else max(rise - most, -before)
                    if exact[moment]
                    else -before
                )
                outside[moment] += rest - rise
        measured = max(peaks[exact].max(initial=0), starts.max())
        seen = Microbatch(tuple(calls), tuple(outside.tolist()))
        return Observation(
            seen, [call.option for call in self.calls], int(starts[0]), int(measured)
        )

    def _mark(self) -> int:
        """Returns the moment that begins."""
        if self._meter is not None:
            self._meter.mark()
            self._marks += 1
        return self._marks

    def _before_backward(self, call: _Call, _gradients: object) -> None:
        # Compiled autograd traces hooks.
        if torch.compiler.is_compiling() or call.is_done:
            return
        call.is_done = True
        if self._meter is not None:
            self._after_backward(self._running)
            call.backward, self._running = self._mark(), call
            # A hook after the node itself would hold its incoming gradients until then.
            node: Any = call.node()
            following = (each for each, _ in node.next_functions if each is not None)
            after = functools.partial(self._after_backward, call)
            self._hooks += [each.register_prehook(after) for each in following]

    def _after_backward(self, call: _Call | None, _gradients: object = None) -> None:
        if call is not None and call is self._running:
            self._running = None
            self._mark()

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
