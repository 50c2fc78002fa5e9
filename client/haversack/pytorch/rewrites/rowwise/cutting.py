"""Puts loops over chunks of rows in a region's place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import fx

from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.analysis.own_operators import FORWARD_FLOPS
from haversack.pytorch.analysis.pins import overwritten_storages
from haversack.pytorch.compat import nodes
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise import axes, respell, returned, rows
from haversack.pytorch.rewrites.rowwise.axes import Kind, kind_of, name_of, shape_of
from haversack.pytorch.rewrites.rowwise.body import Body
from haversack.pytorch.rewrites.rowwise.builder import Builder, bytes_of, is_pure, value_of
from haversack.pytorch.rewrites.rowwise.layout import product
from haversack.pytorch.rewrites.rowwise.linearity import sole_factor
from haversack.pytorch.rewrites.rowwise.loop import IN_CHUNKS, bounds
from haversack.pytorch.rewrites.rowwise.region import Region
from haversack.pytorch.rewrites.rowwise.stages import Stage, Stages

aten = torch.ops.aten


@dataclass
class Cutter:
    builder: Builder
    compiles: bool
    repeated_flops: int = 0
    """Of the forward pass's matmuls that a second loop computes again."""
    returned_bytes: int = 0
    ignorable: list[int] = field(default_factory=list)
    """The places of the results whose gradient may be storageless."""
    loops: dict[str, list[int]] = field(default_factory=dict)
    """Each with the length of a chunk, and its other sizes."""
    _counted: set[fx.Node] = field(default_factory=set)

    def cut(self, region: Region, chunks: int) -> None:
        """Raises `UnsupportedError`, and the graph is then spoilt: try it on a copy first."""
        builder = self.builder
        builder.origin = region.seed
        for node in region.ends:
            if region.members[node].is_total:
                respell.widen_at_once(builder, node)
        if tangent := returned.separate(region):
            self.ignorable.append(nodes.result_index(tangent) or 0)
        builder.sweep()
        stages = Stages(region.grow(region.rows))
        self.returned_bytes += sum(map(bytes_of, region.returned))
        order, factor = _with_early_gradients(region, stages)
        for stage in order:
            self._add_loop(region, stages, stage, chunks, factor)
        builder.sweep()

    def _add_loop(
        self,
        region: Region,
        stages: Stages,
        stage: Stage,
        chunks: int,
        factor: fx.Node | None,
    ) -> None:
        builder, gradients = self.builder, self.builder.joint.gradient_nodes
        own = [node for node in stage.results if stage.is_backward or node not in gradients]
        builder.anchor = min([max(own).next, *(user for node in own for user in node.users)])
        given = () if stage.is_backward else _behind_returned(region)
        outer = _later_reader(region) if stage.is_backward else _reader(builder, factor)
        body = Body(builder, stages, outer, given)
        text = body.loop(stage.results, self.compiles).text
        count, sizes = region.rows.rows, [*body.symbols]
        arguments = text, chunks, builder.size(count), [*map(builder.size, sizes)], body.operands
        loop = builder.call(IN_CHUNKS, *arguments)
        length = max(end - start for start, end in bounds(nodes.hint_of(count), chunks))
        self.loops[text] = [length, *map(nodes.hint_of, sizes)]
        self._count_flops(loop, body.products - gradients)

        anchor = builder.anchor
        for place, old in enumerate(stage.results):
            end = respell.widened(old) if stages.members[old].is_total else old
            builder.anchor = anchor
            new = _in_place_of(builder, builder.call(getitem, loop, place), old, stages)
            new = builder.cast(new, value_of(end).dtype)
            if factor is not None and old in gradients:
                builder.run_in_forward([new])
                builder.anchor = end
                new = builder.cast(builder.call(aten.mul.Tensor, new, factor), value_of(end).dtype)
            builder.replace(end, new)

    def _count_flops(self, loop: fx.Node, products: set[fx.Node]) -> None:
        loop.meta[FORWARD_FLOPS] = sum(Call.at(node).flops for node in products - self._counted)
        self.repeated_flops += sum(Call.at(node).flops for node in products & self._counted)
        self._counted |= products


def _with_early_gradients(region: Region, stages: Stages) -> tuple[list[Stage], fx.Node | None]:
    """One stage for a loss and its gradients, if these can be scaled by one number afterwards."""
    order = stages.in_order()
    gradients = [node for stage in order if stage.is_backward for node in stage.results]
    if not (gradients and region.is_loss):
        return order, None
    factor = sole_factor(region.builder.joint, gradients)
    early = stages.in_order(constant=factor) if factor else []
    if [stage[:2] for stage in early] != [(0, False), (0, True)]:
        return order, None
    return [Stage(0, False, early[0].results + early[1].results)], factor


def _behind_returned(region: Region) -> Collection[fx.Node]:
    """The matmuls whose whole result exists anyway, for logits that the graph returns."""
    found = list(region.returned)
    for node in found:
        if kind_of(node) is not Kind.PRODUCT:
            found += [n for n in node.all_input_nodes if n in region.members and n not in found]
    return {node for node in found if kind_of(node) is Kind.PRODUCT}


def _reader(builder: Builder, factor: fx.Node | None) -> Callable[[fx.Node], fx.Node]:
    """Gives what a loop reads for a node: with a `factor`, as it would be if that were 1."""

    @functools.cache
    def outer(node: fx.Node) -> fx.Node:
        if node is factor:
            return builder.full([], 1, value_of(node).dtype, node)
        if factor is None or node not in builder.joint.gradient_nodes:
            return node
        if not is_pure(node):
            raise UnsupportedError(node.name)
        args, kwargs = fx.map_arg((node.args, node.kwargs), outer)
        return builder.call(node.target, *args, **kwargs)

    return outer


def _later_reader(region: Region) -> Callable[[fx.Node], fx.Node]:
    """For a loop of the backward pass, by when the graph may have overwritten some inputs."""
    builder = region.builder
    overwritten = overwritten_storages(builder.joint)
    # A maximum of the whole matmul might equal no element of a chunk's, which rounds otherwise.
    if region.returned and any(name_of(node) == "eq" for node in region.members):
        raise UnsupportedError("a gradient looks for the maximum")

    @functools.cache
    def outer(node: fx.Node) -> fx.Node:
        if nodes.storage_of(node) not in overwritten:
            return node
        anchor, builder.anchor = builder.anchor, region.seed
        builder.run_in_forward([copy := builder.call(aten.clone.default, node)])
        builder.anchor = anchor
        return copy

    return outer


def _in_place_of(builder: Builder, made: fx.Node, old: fx.Node, stages: Stages) -> fx.Node:
    if not (layout := stages.members[old]).is_total:
        return rows.scattered(builder, made, layout, old)
    if name_of(old) == "mean":
        shape = shape_of(axes.first_operand(old))
        count: Any = product(shape[dim] for dim in axes.dims_of(old))
        made = builder.call(aten.div.Tensor, made, builder.size(count))
    return rows.laid_out_as(builder, made, old)
