"""Runs one call of a graph, and tells its tracker when its two passes begin and end."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from haversack.pytorch.compat import nodes, runtime, saved_tensors
from haversack.pytorch.runtime.variants import Variants
from haversack.step.tracker import RunningCall, Tracker


def run(
    graph: Variants,
    tracker: Tracker,
    call: RunningCall,
    args: tuple[Any, ...],
    after_spill: Callable[[], None] | None,
) -> Any:
    """`after_spill` is None where there is no other memory to move saved tensors to."""
    since = runtime.next_node_number()
    results = graph.code[call.option.request](*args)
    # A graph may hand on its result only by changing an input.
    node = runtime.compiled_node(results, since) or runtime.compiled_node(args, since)
    waiting = node and _Waiting(graph, tracker, call, node, after_spill)
    if waiting and graph.returns_logits:
        waiting.logits = weakref.ref(max(nodes.tensors_in(results), key=torch.Tensor.numel))
    tracker.forward_ends(call, waiting)
    return results


class _Waiting:
    """A call between its passes."""

    def __init__(
        self,
        graph: Variants,
        tracker: Tracker,
        call: RunningCall,
        node: Any,
        after_spill: Callable[[], None] | None,
    ) -> None:
        self._graph, self._tracker, self._call, self._after_spill = (
            graph,
            tracker,
            call,
            after_spill,
        )
        self._node = weakref.ref(node, runtime.untraced(lambda _: tracker.call_dropped(call)))
        self._hooks: list[Any] = []
        self.logits: Callable[[], object] = lambda: None
        node.register_prehook(self._before_backward)

    def is_held(self) -> bool:
        return self._node() is not None

    def spill(self) -> bool:
        node = self._node()
        if not (self._after_spill and node and saved_tensors.move_to_host(node)):
            return False
        self._after_spill()
        return True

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
