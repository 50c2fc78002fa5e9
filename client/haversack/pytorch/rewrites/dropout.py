"""Lets a dropout's result be recomputed from its saved mask, which is a quarter of its size.

One operation makes both, and may not run again. Inductor takes it apart by itself, unless
`fallback_random` is set, and then it cannot compile the operation that would be added here.
"""

from __future__ import annotations

from operator import getitem

import torch
from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.cuts import needed_by_backward
from haversack.pytorch.analysis.pins import is_random, must_recompute
from haversack.pytorch.compat.nodes import rewrite
from haversack.pytorch.rewrites.interface import Edit, Rewrite

aten = torch.ops.aten


class Dropout(Rewrite):
    """Separates a dropout's result from its mask, so that a plan may save the mask alone."""

    name = "dropout"

    def apply(self, edit: Edit, choice: None) -> None:
        results = [] if edit.for_inductor else _separate(edit.joint.graph)

        def finish(saved: list[fx.Node]) -> list[fx.Node]:
            rerun = needed_by_backward(edit.joint, set(saved)).difference(saved)
            _rejoin([result for result in results if result not in rerun])
            return saved

        edit.finishers.append(finish)


def _separate(graph: fx.Graph) -> list[fx.Node]:
    """Make each result an operation on the dropout's input and mask, and return those nodes."""
    results = []
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        parts = {user.args[1]: user for user in node.users if user.target is getitem}
        chance = Call.at(node).arguments["p"]
        is_plain = len(parts) == 2 and isinstance(chance, float) and chance < 1
        if is_plain and is_random(node) and not must_recompute(node):
            result, mask = parts[0], parts[1]
            node.append(mask)
            # The gradient's formula is the same product of input, mask and scale.
            arguments = node.args[0], mask, 1 / (1 - chance)
            rewrite(result, aten.native_dropout_backward.default, arguments)
            results.append(result)
    return results


def _rejoin(results: list[fx.Node]) -> None:
    """Undo `_separate`, so that the forward pass does not compute these twice."""
    for result in results:
        mask = result.all_input_nodes[1]
        rewrite(result, getitem, (mask.args[0], 0))
