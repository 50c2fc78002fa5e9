"""Turns the dispatch mode on and off in a backward pass.

The mode is on if the backward pass is guarded, may run out of memory, has deferred tensors, or
replays or runs a graph again from parameters that a hook might write.

Even then some nodes run without it. Under any mode, some of PyTorch's derivatives take the path
that is meant for tensor subclasses. For products and linear algebra that path rounds differently.
For indexing it allocates the gradient twice. A compiled node is not recorded either: the controller
accounts for it.

A node's prehook only has to turn the mode off. Autograd puts the modes back after each node.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import autograd_state, dispatch, dynamo, saved_tensors, tensor_info
from haversack.pytorch.eager.deferred.deferral import Deferral
from haversack.pytorch.eager.other_threads import OtherThreads
from haversack.pytorch.eager.state import InterceptorState
from haversack.pytorch.eager.unrecorded import UnrecordedCode
from haversack.pytorch.eager.write_watch import WriteWatch

# The beginnings of the names of the nodes that a dispatch mode would change.
_ROUNDS_DIFFERENTLY = (
    "ProdBackward",
    "CumprodBackward",
    "Linalg",
    "DetBackward",
    "SlogdetBackward",
)
_ALLOCATES_TWICE = ("GatherBackward", "IndexBackward", "IndexSelectBackward")
# The temporaries of a node that rounds differently, as a multiple of the gradients that it returns.
_TEMPORARIES = 6


class BackwardHooks:
    def __init__(
        self,
        state: InterceptorState,
        mode: dispatch.HandlerMode,
        unrecorded: UnrecordedCode,
        threads: OtherThreads,
        deferral: Deferral,
        writes: WriteWatch,
    ) -> None:
        self._state = state
        self._mode = mode
        self._unrecorded = unrecorded
        self._threads = threads
        self._deferral = deferral
        self._writes = writes
        self._handles: list[Any] = []

    def begin(self, roots: list[Any], keeps_graph: bool, creates_graph: bool) -> None:
        """Before an outermost backward pass.

        Args:
            roots: The autograd nodes that it begins from.
            keeps_graph: Its `retain_graph`.
            creates_graph: Its `create_graph`.
        """
        state = self._state
        self._threads.pause()
        if not state.thread or state.running is None:
            return
        with dispatch.WithoutModes(), state.activations:
            needs_mode = state.running.backward_begins(roots, keeps_graph, creates_graph)
        if needs_mode or self._deferral.is_busy or self._writes.has_readers:
            self._mode.turn_on()
            self.hook_nodes(roots)
        else:
            self._mode.turn_off()

    def hook_nodes(self, roots: list[Any]) -> None:
        """Before any backward pass, also one inside another, as a reentrant checkpoint has."""
        if not self._mode.is_on():
            return
        for node, _ in saved_tensors.nodes_behind(list(roots), set()):
            name = node.name()
            if autograd_state.is_compiled_node(node):
                before = functools.partial(self._before_node, None, 0)
                self._handles.append(node.register_prehook(before))
            elif name.startswith(_ROUNDS_DIFFERENTLY + _ALLOCATES_TWICE):
                if self._deferral.has_deferred_input(node):
                    continue  # Its gradient is deferred too, which needs the mode.
                device, nbytes = saved_tensors.gradient_bytes(node)
                if name.startswith(_ROUNDS_DIFFERENTLY):
                    nbytes *= _TEMPORARIES
                before = functools.partial(self._before_node, device, nbytes)
                self._handles.append(node.register_prehook(before))
                self._handles.append(node.register_hook(self._after_node))
        self._handles += self._deferral.hook_nodes(roots)

    def end(self) -> None:
        """After an outermost backward pass."""
        state = self._state
        self._threads.resume()
        while self._handles:
            self._handles.pop().remove()
        if not state.thread or state.running is None:
            return
        with dispatch.WithoutModes(), state.activations:
            state.running.backward_ends()
        if state.thread == threading.get_ident():
            self._mode.turn_on()
        else:
            self._mode.turn_off()

    @dynamo.untraced
    def _before_node(self, device: torch.device | None, nbytes: int, _gradients: Any) -> None:
        """The node is about to need `nbytes` on the device. That is None for a compiled node."""
        if device is None:
            self._unrecorded.stop_recording()
        else:
            self._mode.turn_off()
            self._unrecorded.reserve(device, nbytes, kept_bytes=0)

    @dynamo.untraced
    def _after_node(self, gradients: Iterable[Tensor | None], _given: Any) -> None:
        """Count the gradients that the node has made unseen.

        Autograd now adds them to the gradients from other nodes, which may allocate. If no reading
        of the meter will show those sums to the guard, the mode has to.
        """
        activations = self._state.activations
        with activations:
            for gradient in gradients:
                if gradient is not None and tensor_info.is_dense(gradient):
                    activations.ledger.count(gradient)
        running = self._state.running
        if (
            running is not None
            and running.is_guarding_backward
            and not running.guard.can_read_meter
        ):
            self._mode.turn_on()
