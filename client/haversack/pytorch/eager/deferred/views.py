"""A deferred tensor as a chain of views of its base, and a write through such a chain.

Each view operator becomes reshapes, permutations and slices. After `logits[:, :-1].div_(2)`, the
base is the concatenation of the divided part and the last row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.eager.deferred.terms import Expression, Term
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise.axes import OpKind, kind_of_operator, permutation_of

aten = torch.ops.aten

_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")


@dataclass(eq=False)
class ViewStep:
    """One reshape, permutation, slice or expansion."""

    operator: Any
    args: tuple[Any, ...]
    """Its arguments after the tensor."""
    value: Tensor
    """Its result on the meta device."""

    def of(self, operand: Expression) -> Term:
        return Term(self.operator, (operand, *self.args), {}, self.value)


def views_for(call: OperatorCall, result: Tensor, place: int) -> list[ViewStep]:
    """The views that give one of the results of a call on the meta device."""
    given = call.arguments
    operand = call.args[0]
    kind = kind_of_operator(call.operator)
    if result.dtype is not operand.dtype or not result.numel():
        raise UnsupportedError(call.name)
    if kind is OpKind.RESHAPE or call.name == "_reshape_alias":
        return _reshape(operand, result)
    if kind is OpKind.PERMUTE:
        return [ViewStep(aten.permute.default, (permutation_of(operand.dim(), given),), result)]
    if call.name == "expand":
        is_same = result.numel() == operand.numel()
        expanded = ViewStep(aten.expand.default, (list(result.shape),), result)
        return _reshape(operand, result) if is_same else [expanded]

    dim = given.get("dim", 0) % max(operand.dim(), 1)
    step = 1
    if call.name == "slice":
        sliced = slice(given["start"], given["end"], given["step"])
        start, _, step = sliced.indices(operand.shape[dim])
        length = result.shape[dim]
    elif call.name in _SPLITS:
        start = sum(each.shape[dim] for each in call.result[:place])
        length = result.shape[dim]
    elif call.name in ("select", "unbind"):
        start = given.get("index", place) % operand.shape[dim]
        length = 1
    else:
        raise UnsupportedError(call.name)
    if length == operand.shape[dim]:
        return _reshape(operand, result)
    bounds = dim, start, start + (length - 1) * step + 1, step
    part = aten.slice.Tensor(operand, *bounds)
    return [ViewStep(aten.slice.Tensor, bounds, part), *_reshape(part, result)]


def written(base: Expression, views: Sequence[ViewStep], new: Expression) -> Expression:
    """The base, after `new` has been written through these views."""
    parents = [base]
    for view in views[:-1]:
        parents.append(view.of(parents[-1]))
    for view, parent in zip(reversed(views), reversed(parents), strict=False):
        new = _put_back(view, parent, new)
    return new


def _put_back(view: ViewStep, parent: Expression, new: Expression) -> Expression:
    shape = list(parent.value.shape)
    if view.operator is aten.reshape.default:
        return Term(view.operator, (new, shape), {}, parent.value)
    if view.operator is aten.permute.default:
        [order] = view.args
        inverse = [order.index(axis) for axis in range(len(order))]
        return Term(view.operator, (new, inverse), {}, parent.value)
    if view.operator is not aten.slice.Tensor or view.args[-1] != 1:
        raise UnsupportedError("a write leaves gaps")
    dim, start, end, _ = view.args
    before = [Term.of(aten.slice.Tensor, parent, dim, 0, start, 1)] if start else []
    has_rest = end < shape[dim]
    after = [Term.of(aten.slice.Tensor, parent, dim, end, shape[dim], 1)] if has_rest else []
    return Term(aten.cat.default, ([*before, new, *after], dim), {}, parent.value)


def _reshape(operand: Tensor, result: Tensor) -> list[ViewStep]:
    if operand.shape == result.shape:
        return []
    return [ViewStep(aten.reshape.default, (list(result.shape),), result)]
