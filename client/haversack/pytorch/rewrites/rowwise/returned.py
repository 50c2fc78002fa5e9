"""Logits that the graph returns beside its loss, and the gradient that they rarely get.

Autograd hands a compiled graph zeros for a result that the loss ignores. So the path of that
gradient is taken out of the graph, into an operator that skips it if the gradient is storageless: a
tensor with a shape and no memory. While the job runs, a storageless one stands in for those zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from haversack.errors import warn
from haversack.pytorch.analysis.pins import STORAGELESS, is_view
from haversack.pytorch.compat import nodes, storageless_grad
from haversack.pytorch.rewrites.rowwise import programs
from haversack.pytorch.rewrites.rowwise.axes import name_of
from haversack.pytorch.rewrites.rowwise.builder import Builder, descendants, is_pure, value_of
from haversack.pytorch.rewrites.rowwise.linearity import is_linear
from haversack.pytorch.rewrites.rowwise.region import Region
from haversack.pytorch.rewrites.rowwise.respell import widened


def separate(region: Region) -> fx.Node | None:
    """Returns the incoming gradient that may now be storageless, or None if nothing was changed."""
    builder = region.builder
    joint, tangent = builder.joint, _tangent(builder, region)
    if tangent is None or not storageless_grad.is_safe():
        return None
    tangents = [n for n in joint.backward if n.op == "placeholder" and n not in joint.inputs]
    reached = descendants(joint.graph, [tangent])
    own = reached - descendants(joint.graph, {*tangents} - {tangent})
    ends = [end for end in region.ends if end in reached]
    path = reached - descendants(joint.graph, ends) | {*ends}
    sums = [
        node for node in joint.graph.nodes if node in path - own and own & {*node.all_input_nodes}
    ]
    mixed = path - own - {*sums}
    if (
        any(name_of(node) != "add" or node.kwargs for node in sums)
        or not all(is_pure(n) and is_linear(n, joint.gradient_nodes) for n in path - {tangent})
        or not all(joint.gradient_nodes.intersection(n.all_input_nodes) <= path for n in mixed)
        or not path - own <= {*region.members, *ends}
        or any(user.op == "output" for node in path - {*ends} for user in node.users)
        or own.intersection(ends)
    ):
        return None
    terms = {node: sorted(node.all_input_nodes, key=own.__contains__) for node in sums}
    if any(other in reached for other, _ in terms.values()):
        return None
    for end in ends:
        _add_later(builder, region, widened(end), tangent, path, {n: terms[n][1] for n in sums})
    for node in sums:
        builder.anchor = node
        builder.replace(node, builder.cast(terms[node][0], value_of(node).dtype))
    tangent.meta[STORAGELESS] = True
    builder.sweep()
    return tangent


def _tangent(builder: Builder, region: Region) -> fx.Node | None:
    """The input that brings the logits' gradient, if exactly one result holds the logits."""
    if len(region.returned) != 1:
        return None
    [logits] = region.returned
    results = [each for each in nodes.tree_leaves(builder.graph.output_node().args) if each]
    if [*map(nodes.storage_of, results)].count(nodes.storage_of(logits)) != 1:
        return None
    tangents = (node for node in builder.joint.backward if node.op == "placeholder")
    found = (node for node in tangents if nodes.result_of(builder.graph, node) is logits)
    return next(found, None)


def _add_later(
    builder: Builder,
    region: Region,
    end: fx.Node,
    tangent: fx.Node,
    path: set[fx.Node],
    same: dict[fx.Node, fx.Node],
) -> None:
    """The program makes the logits and the casts of weights again, which spares saving them."""
    steps, inputs, pending = set(), set(), [end]
    while pending:
        node = pending.pop()
        is_cheap = is_view(node) or name_of(node) in ("convert_element_type", "_to_copy", "full")
        if node in same:
            pending.append(same[node])
        elif node is not tangent and (
            node is end or node in path or node in region.members or is_cheap
        ):
            pending += () if node in steps else node.all_input_nodes
            steps.add(node)
        else:
            inputs.add(node)
    order = [node for node in builder.graph.nodes if node in inputs - {tangent}]
    tensors = [node for node in order if isinstance(node.meta["val"], Tensor)]
    sizes = [node for node in order if node not in tensors]
    in_order = [node for node in builder.graph.nodes if node in steps]
    program = _program([tangent, *tensors, *sizes], in_order, same)
    builder.anchor = end.next
    given = {"program": program, "gradient": tangent, "operands": tensors, "sizes": sizes}
    [total] = builder.write(torch.ops.haversack.add_returned.default, {"total": end}, **given)
    builder.replace(end, total, but=total.all_input_nodes)


def _program(inputs: list[fx.Node], steps: list[fx.Node], same: dict[fx.Node, fx.Node]) -> str:
    """The last step gives the result. A node in `same` is read as its value there."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def copy_of(node: fx.Node) -> fx.Node:
        return copy_of(same[node]) if node in same else copies[node]

    for node in steps:
        copies[node] = graph.node_copy(node, copy_of)
    graph.output([copies[steps[-1]]])
    return programs.write(graph)


@torch.library.custom_op("haversack::add_returned", mutates_args={"total"})
def _add_returned(
    total: Tensor, program: str, gradient: Tensor, operands: Sequence[Tensor], sizes: Sequence[int]
) -> None:
    """Adds what the program makes of the logits' gradient, unless that is storageless."""
    if gradient.untyped_storage().nbytes():
        with torch.autocast(total.device.type, enabled=False):
            total += programs.read(program).forward(gradient, *operands, *sizes)[0]


def with_ignorable(
    compiled: Callable[..., Any], name: str, places: Sequence[int]
) -> Callable[..., Any]:
    """`compiled`, whose results at `places` get a storageless gradient if the loss ignores them."""

    @functools.cache
    def say_they_are_used() -> None:
        warn(
            f"graph {name}: the logits that it returns got a gradient, which takes more memory and "
            "time than was planned. Compute all of the loss inside the compiled function, or set "
            "chunk_loss=False"
        )

    @functools.wraps(compiled, assigned=())
    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        losses = [
            place
            for place, each in enumerate(results)
            if isinstance(each, Tensor) and each.grad_fn is not None and each.dim() == 0
        ]
        if losses and all(results[place].requires_grad for place in places):
            passed = (results[place] for place in (*places, *losses))
            function: Any = IgnorableLogits
            outputs = function.apply(len(places), say_they_are_used, *passed)
            for place, output in zip((*places, *losses), outputs, strict=True):
                results[place] = output
        return results

    return run


class IgnorableLogits(torch.autograd.Function):
    """The losses pass through it too, so that its backward pass runs."""

    @staticmethod
    def forward(ctx: Any, count: int, if_used: Callable[[], None], *results: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.layouts = [(t.shape, t.dtype, t.device) for t in results[:count]]
        ctx.if_used = if_used
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        passed = list(gradients)
        for place, layout in enumerate(ctx.layouts):
            if passed[place] is None:
                passed[place] = storageless_grad.zeros(*layout)
            elif not torch.compiler.is_compiling():  # Compiled autograd traces this.
                ctx.if_used()
        return None, None, *passed
