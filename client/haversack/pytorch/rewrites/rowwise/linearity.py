"""Whether the gradients may be made in the forward pass for a loss of weight 1, and scaled later.

That spares computing the logits twice. It is right if one number carries all the incoming gradient,
and the operations after it are linear in it. A hook that clips gradients is not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx

from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.rowwise.axes import Kind, is_zero, kind_of, name_of, shape_of

# In any other type a gradient would underflow or be cut off, without its loss scale.
_SCALE_FREE = (torch.float64, torch.float32, torch.bfloat16)
_IN_THE_FIRST = {
    *("convert_element_type", "_to_copy", "clone", "expand", "neg", "sum", "div", "slice"),
    *("gather", "select", "tanh_backward", "sigmoid_backward", "silu_backward", "gelu_backward"),
    *("nll_loss_backward", "slice_backward", "select_backward", "threshold_backward"),
    *("_log_softmax_backward_data", "_softmax_backward_data"),
}
# The positions of the terms that make up the result.
_TERMS = {
    **dict.fromkeys(("add", "sub", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("scatter", "scatter_add"), (0, 3)),
    **dict.fromkeys(("masked_fill", "constant_pad_nd"), (0, 2)),
    "where": (1, 2),
}


def sole_factor(joint: Joint, gradients: Iterable[fx.Node]) -> fx.Node | None:
    """The earliest single number that these are proportional to, if there is one."""
    pending, factor = set(gradients), None
    for node in reversed(joint.graph.nodes):
        if node not in pending:
            continue
        if len(pending) == 1 and shape_of(node) == ():
            factor = node
        if node.op == "placeholder" or not is_linear(node, joint.gradient_nodes):
            break
        if any(each.dtype not in _SCALE_FREE for each in nodes.tensors_in(node.meta["val"])):
            break
        pending.remove(node)
        pending.update(joint.gradient_nodes.intersection(node.all_input_nodes))
    return factor


def is_linear(node: fx.Node, varying: Collection[fx.Node]) -> bool:
    """In those of its inputs that are among `varying`, taken together."""

    def varies(value: Any) -> bool:
        return isinstance(value, fx.Node) and value in varying

    name, kind = name_of(node), kind_of(node)
    places = {position for position, value in enumerate(node.args) if varies(value)}
    if node.kwargs.get("rounding_mode") or any(map(varies, node.kwargs.values())):
        return False
    if name == "cat":
        terms: Any = node.args[0]
        return all(varies(term) or is_zero(term) for term in terms)
    if name in _TERMS:
        terms = [value for position, value in enumerate(node.args) if position in _TERMS[name]]
        return places <= {*_TERMS[name]} and all(varies(t) or is_zero(t) for t in terms)
    if name in ("mul", "mm"):
        return len(places) == 1
    return places == {0} and (name in _IN_THE_FIRST or kind in (Kind.RESHAPE, Kind.PERMUTE))
