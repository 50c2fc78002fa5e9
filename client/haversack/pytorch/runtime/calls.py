"""Runs one call of a graph, and tells its tracker when its two passes begin and end."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import nodes, runtime, saved_tensors
from haversack.pytorch.offload.host import Host
from haversack.pytorch.offload.saved import Shipment, is_movable_input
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
    waiting = node and _Waiting(graph, tracker, call, node)
    if waiting and host:
        waiting.allow_offloading(Shipment(host), args, results)
    if waiting and graph.returns_logits:
        waiting.logits = weakref.ref(max(nodes.tensors_in(results), key=torch.Tensor.numel))
    tracker.forward_ends(call, waiting)
    return results


def input_bytes(args: Iterable[Any]) -> int:
    """The bytes of the activations among a call's arguments."""
    given = [each for each in args if isinstance(each, Tensor) and _is_activation(each)]
    return sum(storage.nbytes() for storage in {each.untyped_storage() for each in given})


def _is_activation(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and is_movable_input(tensor)


class _Waiting:
    """A compiled call between its passes. It hooks autograd's node, and is the call's `Saved`."""

    def __init__(
        self,
        graph: Variants,
        tracker: Tracker,
        call: RunningCall,
        node: Any,
    ) -> None:
        self._graph, self._tracker, self._call = graph, tracker, call
        self._shipment: Shipment | None = None
        self._weights: list[weakref.ref[Tensor]] = []
        self._staying: list[weakref.ref[Any]] = []
        self._node = weakref.ref(node, runtime.untraced(lambda _: tracker.call_dropped(call)))
        self._hooks: list[Any] = []
        self.logits: Callable[[], object] = lambda: None
        node.register_prehook(self._before_backward)

    def is_held(self) -> bool:
        return self._node() is not None

    def allow_offloading(self, shipment: Shipment, args: Iterable[Any], results: Any) -> None:
        """Weights, masks and the call's own results will stay, since others hold them anyway."""
        self._shipment, others = shipment, [r for r in results if isinstance(r, Tensor)]
        for each in args:
            if isinstance(each, nn.Parameter):  # They are many, so their storages can wait.
                self._weights.append(weakref.ref(each))
            elif isinstance(each, Tensor) and not _is_activation(each):
                others.append(each)
        # A slice may be gone by the time that its storage matters.
        storages = (s for each in others for s in runtime.storages_of(each, shipment.device))
        self._staying = [*map(weakref.ref, storages)]

    def send(self) -> bool:
        if (shipment := self._shipment) is None or not (node := self._node()):
            return False
        device, weights = shipment.device, (ref() for ref in self._weights)
        staying = [
            s for each in weights if each is not None for s in runtime.storages_of(each, device)
        ]
        staying += [storage for ref in self._staying if (storage := ref()) is not None]
        addresses = {storage.data_ptr() for storage in staying}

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
