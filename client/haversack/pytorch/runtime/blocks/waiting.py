"""Tells a tracker when the backward pass of a block's call begins and ends."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import runtime
from haversack.pytorch.offload.saved import Shipment
from haversack.pytorch.runtime.blocks.rerun import Rerun
from haversack.step.running import RunningCall
from haversack.step.tracker import Tracker


class Waiting:
    """A block's call between its passes. It hooks autograd's nodes, and is the call's `Saved`."""

    def __init__(
        self, tracker: Tracker, call: RunningCall, before: Sequence[Any], nodes: Sequence[Any]
    ) -> None:
        """`before` are autograd's nodes for its inputs, and `nodes` those for its results."""
        hook = _Hook(tracker, call, before)
        for node in nodes:
            node.register_prehook(hook.begin)
        # Only those nodes hold the hook, so it lives as long as the call's graph.
        self._hook = weakref.ref(hook, runtime.untraced(lambda _: tracker.call_dropped(call)))
        self._shipment: Shipment | None = None

    def allow_offloading(self, rerun: Rerun, place: int, shipment: Shipment) -> None:
        """Let `send` offload the checkpoint's main input, which is at `place` among its tensors."""
        self._rerun, self._place, self._shipment = weakref.ref(rerun), place, shipment

    def is_held(self) -> bool:
        return self._hook() is not None

    def send(self) -> bool:
        """Offload a checkpoint's input. A block as written spreads its tensors over many nodes."""
        if self._shipment is not None and (rerun := self._rerun()):
            rerun.offload(self._place, self._shipment)
        return bool(self._shipment)

    def release(self) -> None:
        if self._shipment:
            self._shipment.release()

    def fetch(self) -> None:
        if self._shipment:
            self._shipment.fetch()


def nodes_of(tensors: Sequence[Tensor]) -> list[Any]:
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]


class _Hook:
    """The pre-hooks on a block's results and input, between which its backward pass runs."""

    def __init__(self, tracker: Tracker, call: RunningCall, before: Sequence[Any]) -> None:
        self._tracker, self._call, self._before = tracker, call, before
        self._handles: list[Any] = []

    @runtime.untraced
    def begin(self, _gradients: object) -> None:
        if torch.compiler.is_compiling() or self._call.backward is not None:
            return
        self._tracker.backward_begins(self._call, keeps_graph := runtime.keeps_graph())
        if self._tracker.is_measuring and not keeps_graph:
            self._handles = [node.register_prehook(self._end) for node in self._before]
            runtime.after_backward(self._unhook)

    @runtime.untraced
    def _end(self, _gradients: object = None) -> None:
        self._tracker.backward_ends(self._call)

    @runtime.untraced
    def _unhook(self) -> None:
        self._end()
        while self._handles:
            self._handles.pop().remove()
