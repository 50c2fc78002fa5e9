"""Runs one call of a graph, and tells its tracker when its two passes begin and end."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from haversack.pytorch.compat import runtime
from haversack.pytorch.compat.backends import Compiled
from haversack.step.tracker import RunningCall, Tracker


def run(tracker: Tracker, call: RunningCall, compiled: Compiled, *args: Any) -> Any:
    since = runtime.next_node_number()
    results = compiled(*args)
    if (node := runtime.compiled_node(results, since)) is None:
        tracker.forward_ends(call, lambda: False)
        return results
    alive = weakref.ref(node)
    tracker.forward_ends(call, lambda: alive() is not None)
    hooks: list[Any] = []

    def before_backward(_gradients: object) -> None:
        # Compiled autograd traces hooks.
        if torch.compiler.is_compiling() or call.has_run_backward:
            return
        tracker.backward_begins(call)
        if tracker.is_measuring:
            # A hook after the node itself would hold its incoming gradients until then.
            running: Any = alive()
            following = (each for each, _ in running.next_functions if each is not None)
            hooks.extend(each.register_prehook(after_backward) for each in following)
            runtime.after_backward(unhook)

    def after_backward(_gradients: object) -> None:
        tracker.backward_ends(call)

    def unhook() -> None:
        while hooks:
            hooks.pop().remove()

    node.register_prehook(before_backward)
    return results
