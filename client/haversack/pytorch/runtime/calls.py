"""Runs one call of a graph, and tells its tracker when its two passes begin and end."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import nodes, runtime, saved_tensors
from haversack.pytorch.offload.host import Host
from haversack.pytorch.offload.saved import Shipment
from haversack.pytorch.runtime.variants import Variants
from haversack.step.running import RunningCall
from haversack.step.tracker import Tracker


def run(
    graph: Variants,
    tracker: Tracker,
    call: RunningCall,
    args: tuple[Any, ...],
    host: Host | None,
) -> Any:
    since = runtime.next_node_number()
    results = graph.code[call.option.request](*args)
    # A graph may hand on its result only by changing an input.
    node = runtime.compiled_node(results, since) or runtime.compiled_node(args, since)
    waiting = node and _Waiting(graph, tracker, call, node, host)
    if waiting and host:
        waiting.given, waiting.results = _weak(args), _weak(results)
    if waiting and graph.returns_logits:
        waiting.logits = weakref.ref(max(nodes.tensors_in(results), key=torch.Tensor.numel))
    tracker.forward_ends(call, waiting)
    return results


def input_bytes(args: Iterable[Any]) -> int:
    """The bytes of the activations among the arguments, which are those that have a `grad_fn`."""
    given = [each for each in args if isinstance(each, Tensor) and each.grad_fn]
    return sum(each.untyped_storage().nbytes() for each in given if runtime.is_ordinary(each))


def _weak(values: Iterable[Any]) -> list[weakref.ref[Tensor]]:
    return [weakref.ref(each) for each in values if isinstance(each, Tensor)]


class _Waiting:
    """A compiled call between its passes. It hooks autograd's node, and is the call's `Saved`."""

    def __init__(
        self,
        graph: Variants,
        tracker: Tracker,
        call: RunningCall,
        node: Any,
        host: Host | None,
    ) -> None:
        self._graph, self._tracker, self._call, self._host = graph, tracker, call, host
        self._shipment: Shipment | None = None
        self.given: list[weakref.ref[Tensor]] = []
        self.results: list[weakref.ref[Tensor]] = []
        self._node = weakref.ref(node, runtime.untraced(lambda _: tracker.call_dropped(call)))
        self._hooks: list[Any] = []
        self.logits: Callable[[], object] = lambda: None
        node.register_prehook(self._before_backward)

    def is_held(self) -> bool:
        return self._node() is not None

    def send(self) -> bool:
        """Offload saved tensors. Weights, masks and results stay, since others hold them anyway."""
        if not (self._host and (node := self._node())):
            return False
        shipment = self._shipment = Shipment(self._host)
        given, results = (
            [t for ref in refs if (t := ref()) is not None] for refs in (self.given, self.results)
        )
        staying = [tensor for tensor in given if not tensor.grad_fn] + results
        device = self._host.link.device
        addresses = {s.data_ptr() for t in staying for s in runtime.storages_of(t, device)}

        def replacement(tensor: Tensor) -> Callable[[], Tensor] | None:
            stays = any(s.data_ptr() in addresses for s in runtime.storages_of(tensor, device))
            offloaded = None if stays else shipment.send(tensor)
            return offloaded.take if offloaded else None

        saved_tensors.replace_saved(node, replacement)
        return bool(shipment)

    def release(self) -> None:
        if self._shipment:
            self._shipment.release()

    def fetch(self) -> None:
        if self._shipment:
            self._shipment.fetch()

    @runtime.untraced
    def _before_backward(self, _gradients: object) -> None:
        # Compiled autograd traces hooks.
        if torch.compiler.is_compiling() or self._call.backward is not None:
            return
        node: Any = self._node()
        self._graph.job_holds_logits = self.logits() is not None
        if keeps_graph := runtime.keeps_graph():
            self._graph.allow_retaining(node)
        self._call.allows_retaining = self._graph.is_retained
        self._tracker.backward_begins(self._call, keeps_graph)
        if self._tracker.is_measuring and not keeps_graph:
            # A hook after the node itself would hold its incoming gradients until then.
            self._hooks = [
                n.register_prehook(self._after_backward) for n in runtime.next_nodes(node)
            ]
            runtime.after_backward(self._unhook)

    @runtime.untraced
    def _after_backward(self, _gradients: object = None) -> None:
        self._tracker.backward_ends(self._call)

    @runtime.untraced
    def _unhook(self) -> None:
        self._after_backward()
        while self._hooks:
            self._hooks.pop().remove()
