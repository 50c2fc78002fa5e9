"""Rewrites a joint graph, so that its loss is computed in chunks of rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from haversack.pytorch.analysis import pins
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.scratch import allocated_bytes
from haversack.pytorch.compat import nodes
from haversack.pytorch.compat.partition import Joint
from haversack.pytorch.rewrites.loss import returned, simplify
from haversack.pytorch.rewrites.loss.builder import (
    Builder,
    UnsupportedError,
    is_pure,
    shape_of,
    value_of,
)
from haversack.pytorch.rewrites.loss.linearity import sole_factor
from haversack.pytorch.rewrites.loss.loop import Loop
from haversack.pytorch.rewrites.loss.region import Region, projections

aten = torch.ops.aten

# With more projections of one size than this, the job has cut up its loss itself.
_MOST_PROJECTIONS = 3


@dataclass
class Chunking:
    chunks: int = 0
    repeated_flops: int = 0
    """Of the projections that the backward pass computes again."""
    returned_bytes: int = 0
    """Of the logits that the graph returns."""
    ignorable: list[int] = field(default_factory=list)
    """The places of the results whose gradient may be storageless."""


def largest_projections(joint: Joint) -> list[fx.Node]:
    """Those that might be cut up. It changes nothing, and is quick."""
    sizes = {node: nodes.hint(value_of(node).numel()) for node in projections(joint)}
    found = [node for node, size in sizes.items() if 2 * size >= max(sizes.values())]
    return found if len(found) <= _MOST_PROJECTIONS else []


def chunk(joint: Joint, chunks: int) -> Chunking:
    """Raises `UnsupportedError`, and the graph is then spoilt: try it on a copy first."""
    builder, chunking = Builder(joint), Chunking(chunks)
    sources = largest_projections(joint)
    if not sources:
        raise UnsupportedError("no projection feeds a softmax")
    simplify.simplify(builder)
    for source in sources:
        if source in joint.forward:  # A second term of the same logits is gone by now.
            _chunk(builder, simplify.simplify_products(builder, source), chunking)
    return chunking


def _chunk(builder: Builder, source: fx.Node, chunking: Chunking) -> None:
    joint = builder.joint
    builder.origin = source
    for total in Region(joint, source).totals:
        simplify.widen_at_once(builder, total)
    for reader in list(Region(joint, source).size_readers()):
        builder.anchor = reader
        builder.replace(reader, builder.size(reader.meta["val"]))
    builder.tidy()
    if tangent := returned.separate(builder, Region(joint, source)):
        chunking.ignorable.append(nodes.result_index(tangent) or 0)
    region = Region(joint, source)
    if region.rows < 2 * chunking.chunks:
        raise UnsupportedError("there are too few rows")
    chunking.returned_bytes += sum(allocated_bytes(value_of(each)) for each in region.returned)

    gradients = [node for node in region.results() if node in joint.gradient_nodes]
    values = [node for node in region.results() if node not in joint.gradient_nodes]
    if not (values and gradients):
        raise UnsupportedError("the loss or its gradient is made elsewhere")
    # Without its loss scale, a gradient in float16 would underflow.
    is_safe = all(value_of(node).dtype is not torch.float16 for node in region.axes)
    factor = sole_factor(joint, gradients) if is_safe else None
    if factor is not None and _reads_the_loss(joint, region, factor, gradients):
        factor = None

    builder.anchor, first = source.next, len(builder.made)
    loop = Loop(builder, region, _in_forward(builder, region, factor), bool(region.returned))
    made = loop.run([*values, *(gradients if factor else ())], chunking.chunks)
    made = {old: builder.cast(new, _dtype(region, old)) for old, new in made.items()}
    builder.run_in_forward(made.values())
    for node in builder.made[first:]:
        node.meta[pins.IN_CHUNKS] = True
    if factor is None:
        chunking.repeated_flops += Call.at(source).flops
        made |= _in_backward(builder, region, gradients, chunking.chunks)
    for old, new in made.items():
        end = simplify.widened(old) if old in region.totals else old
        builder.anchor = end
        if factor is not None and old in gradients:
            new = builder.call(aten.mul.Tensor, new, factor)
        builder.replace(end, builder.cast(new, value_of(end).dtype))
    builder.tidy()


def _dtype(region: Region, result: fx.Node) -> torch.dtype:
    return value_of(simplify.widened(result) if result in region.totals else result).dtype


def _reads_the_loss(joint: Joint, region: Region, factor: fx.Node, ends: list[fx.Node]) -> bool:
    """Whether a row's gradient depends on other rows, as in preference losses, or on a kernel."""
    forward, seen = set(joint.forward), set(pending := list(ends))
    while pending:
        node = pending.pop()
        is_inside = node in region.axes or node in ends
        if node is factor or (node in forward and node not in region.descendants):
            continue
        if not is_inside and any(source in region.axes for source in node.all_input_nodes):
            return True
        if node.op == "call_function" and not is_pure(node):
            return True
        pending += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return False


def _in_forward(
    builder: Builder, region: Region, factor: fx.Node | None
) -> Callable[[fx.Node], fx.Node]:
    """Gives each node as the forward pass can compute it, with 1 for the factor."""
    forward = set(builder.joint.forward)

    @functools.cache
    def outer(node: fx.Node) -> fx.Node:
        if node is factor:
            return builder.full(shape_of(node), 1, value_of(node).dtype, node)
        if node in region.descendants and (node in forward or node in region.axes):
            raise UnsupportedError("a row depends on other rows")
        if node in forward or node.op != "call_function":
            return node
        args, kwargs = fx.map_arg((node.args, node.kwargs), outer)
        return builder.call(node.target, *args, **kwargs)

    return outer


def _in_backward(
    builder: Builder, region: Region, gradients: list[fx.Node], chunks: int
) -> dict[fx.Node, fx.Node]:
    joint = builder.joint
    builder.anchor = min(gradients)
    # Reading a gradient keeps the first chunk out of the forward pass.
    given = [n for n in joint.graph.nodes if n.op == "placeholder" and n in joint.gradient_nodes]
    numbers = [n for n in given if isinstance(n.meta["val"], torch.Tensor) and not shape_of(n)]
    return Loop(builder, region, lambda node: node, False).run(gradients, chunks, numbers)
