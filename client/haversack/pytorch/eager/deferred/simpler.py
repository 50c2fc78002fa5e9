"""Writes an operator on deferred tensors in others that work row by row, or that move rows.

Each rule takes the operator's own arguments. It raises `UnsupportedError` if they need a whole
tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haversack.pytorch.analysis.calls import OperatorCall
from haversack.pytorch.compat import dispatch, wrappers
from haversack.pytorch.eager.deferred.tensor import Deferred
from haversack.pytorch.eager.deferred.terms import Term, shaped
from haversack.pytorch.rewrites.interface import UnsupportedError
from haversack.pytorch.rewrites.rowwise.simplify import COMPOUND

aten = torch.ops.aten

Rule = Callable[..., Any]
Numbers = NDArray[np.int64]

# ATen's numbers for a loss's `reduction`.
_NONE = 0
_MEAN = 1
# PyTorch's own decompositions serve for these. The others of `COMPOUND` need none, or have a rule.
_DECOMPOSED = {name for name in COMPOUND if "softmax" not in name and name != "logsumexp"}
_DECOMPOSED |= {"native_layer_norm", "soft_margin_loss", "binary_cross_entropy"}
_IN_TWO_STEPS = {"sum": torch.sum, "mean": torch.mean, "amax": torch.amax, "amin": torch.amin}
# For the reductions of all elements: the same reduction along one axis.
_OF_ALL: dict[Any, Rule] = {
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.any.default: torch.any,
    aten.all.default: lambda x, dim, keepdim: ~torch.any(x.logical_not(), dim, keepdim),
}


def rule_for(call: OperatorCall) -> Rule | None:
    """What to call in the operator's place, or None if it has no rule."""
    if call.operator in _RULES:
        return _RULES[call.operator]
    if _is_extreme(call) and call.args[0].requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("its derivative looks for the very number, in another loop")
    if call.operator in _OF_ALL and call.args[0].dtype is torch.uint8:
        return None
    if call.name in _IN_TWO_STEPS or call.operator in _OF_ALL:
        return _reduction_rule(call)
    return wrappers.decomposition(call.operator) if call.name in _DECOMPOSED else None


def _is_extreme(call: OperatorCall) -> bool:
    """Whether it finds a largest or smallest value, and not its place."""
    if call.name == "linalg_vector_norm":
        return math.isinf(call.arguments["ord"])
    return call.name in ("amax", "amin") or call.operator in (aten.max.default, aten.min.default)


def _reduction_rule(call: OperatorCall) -> Rule | None:
    """A reduction along the columns and some rows becomes two, with the columns first."""
    operand = call.args[0]
    given = call.arguments
    dims = [dim % operand.dim() for dim in given.get("dim") or range(operand.dim())]
    columns = [dim for dim in dims if operand.shape[dim] == operand.columns][-1:]
    if call.operator in _OF_ALL:
        first = _OF_ALL[call.operator]
        return lambda _: call.operator(first(operand, columns[0] if columns else -1, True))
    if len(dims) < 2 or not columns:
        return None

    def in_two_steps(*_args: Any, **_kwargs: Any) -> Tensor:
        reduce: Any = _IN_TWO_STEPS[call.name]
        dtype = given.get("dtype") or operand.dtype
        is_rounded = call.name in ("sum", "mean") and dtype.is_floating_point
        wide = {"dtype": torch.promote_types(dtype, torch.float32)} if is_rounded else {}
        result = call.operator(
            reduce(operand, columns, True, **wide), *call.args[1:], **call.kwargs
        )
        return result.to(dtype) if is_rounded else result  # type: ignore[no-any-return]

    return in_two_steps


# Losses.


def _class_weights(
    scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor, Tensor | int]:
    """For each row: whether it counts, its class as an index into `scores`, and its weight."""
    if scores.dim() < 2 or target.shape != (scores.shape[0], *scores.shape[2:]):
        raise UnsupportedError("the labels do not fit")
    counts = target != ignored
    classes = torch.where(counts, target, 0).long()
    return counts, classes.unsqueeze(1), 1 if weight is None else weight[classes]


def _nll_loss(
    scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    counts, index, weights = _class_weights(scores, target, weight, ignored)
    wide = torch.promote_types(scores.dtype, torch.float32)
    losses = torch.where(counts, -scores.gather(1, index).squeeze(1).to(wide) * weights, 0)
    if reduction == _NONE:
        return losses.to(scores.dtype), losses.new_zeros((), dtype=scores.dtype)
    total_weight = (counts.to(wide) * weights).sum()
    loss = losses.sum() / total_weight if reduction == _MEAN else losses.sum()
    return loss.to(scores.dtype), total_weight.to(scores.dtype)


def _nll_loss_backward(
    gradient: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    counts, index, weights = _class_weights(scores, target, weight, ignored)
    scaled = gradient / total_weight if reduction == _MEAN else gradient
    picked = torch.where(counts, -scaled * weights, 0).unsqueeze(1)
    return scores.new_zeros(scores.shape).scatter(1, index, picked)


def _dropout(
    operand: Tensor, probability: float, is_training: bool | None
) -> tuple[Tensor, Tensor]:
    """The mask is drawn whole, from the same random numbers, and applied to each chunk."""
    if is_training is False or not 0 < probability < 1:
        raise UnsupportedError("it draws nothing")
    mask = aten.native_dropout(torch.empty_like(operand), probability, is_training)[1]
    return aten.native_dropout_backward(operand, mask, 1 / (1 - probability)), mask


def _batched_matmul(left: Tensor, right: Tensor) -> Tensor:
    if not has_shared_weight(left, right):
        raise UnsupportedError("each matrix has its own weight")
    return plain_matmul(left, right)


def has_shared_weight(left: Tensor, right: Tensor) -> bool:
    """Whether a `bmm` has the same weight for its whole batch, and so could be an `mm`.

    `einsum` has a batch of one. A frozen weight is broadcast, if the rows are not contiguous.
    """
    is_valid = left.dim() == right.dim() == 3 and left.shape[0] == right.shape[0] > 0
    return is_valid and (right.shape[0] == 1 or right.stride(0) == 0)


def plain_matmul(left: Tensor, right: Tensor) -> Tensor:
    product = torch.mm(left.reshape(-1, left.shape[-1]), right[0])
    return product.view(*left.shape[:2], -1)


# Moves.


def _slice_backward(
    gradient: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    start, end, _ = slice(start, end).indices(sizes[dim])
    if step != 1:
        raise UnsupportedError("the slice has gaps")
    pieces = [gradient]
    for place, length in ((0, start), (2, sizes[dim] - end)):
        if length:
            shape = list(sizes)
            shape[dim] = length
            pieces.insert(place, _zeros(gradient, shape))
    return torch.cat(pieces, dim)


def _select_backward(gradient: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    start = index % sizes[dim]
    return _slice_backward(gradient.unsqueeze(dim), sizes, dim, start, start + 1, 1)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim)


def _index_select(operand: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(operand, [*[None] * (dim % operand.dim()), index.reshape(-1)])


def _index(operand: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    columns = _column_index(operand, indices)
    if columns is not None:
        return operand.gather(-1, columns)
    rows, columns = _row_numbers(operand, indices)
    if columns is None:
        rest = operand.shape[sum(_axes_of(each) for each in indices) :]
        return _rows_of(operand.reshape(-1, *rest), rows.ravel()).view(*rows.shape, *rest)
    picked = _rows_of(operand.reshape(-1, operand.shape[-1]), rows.ravel())
    return picked.gather(1, columns.reshape(-1, 1)).view(rows.shape)


def _index_add(base: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1) -> Tensor:
    indices = [*[None] * (dim % base.dim()), index.reshape(-1)]
    return _index_put(base, indices, values if alpha == 1 else alpha * values, accumulate=True)


def _index_fill(base: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    is_filled = torch.zeros(base.shape[dim], dtype=torch.bool, device=base.device)
    later_axes = [1] * (base.dim() - 1 - dim % base.dim())
    return base.masked_fill(is_filled.index_fill(0, index, True).view(-1, *later_axes), value)


def _index_put(
    base: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    values = values.to(base.device) if values.dim() == 0 else values
    if values.device != base.device or values.dtype is not base.dtype:
        raise UnsupportedError("the values are elsewhere")
    columns = _column_index(base, indices)
    if columns is not None:
        put = Tensor.scatter_add if accumulate else Tensor.scatter
        return put(base, -1, columns, values.expand(columns.shape))
    rows, columns = _row_numbers(base, indices)
    if not accumulate or len(np.unique(rows)) < rows.size:
        raise UnsupportedError("a row is replaced, or gets several values")
    if columns is None:
        rest = base.shape[sum(_axes_of(each) for each in indices) :]
        added = values.expand(*rows.shape, *rest).reshape(-1, *rest)
    else:
        rest = base.shape[-1:]
        picked = values.expand(rows.shape).reshape(-1, 1)
        added = _zeros(base, [rows.size, *rest]).scatter(1, columns.reshape(-1, 1), picked)
    # Each row of the base gets its row of `added`, or else the row of zeros after those.
    places = np.full(base.numel() // math.prod(rest), rows.size)
    places[rows.ravel()] = np.arange(rows.size)
    with_zeros = torch.cat([added, _zeros(base, [1, *rest])])
    return base + _rows_of(with_zeros, places).view(base.shape)


def _column_index(operand: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """For `operand[..., index]`: the same as an index for `gather`."""
    *others, index = indices
    if len(indices) < operand.dim() or any(each is not None for each in others):
        return None
    if index is None or index.dim() != 1 or isinstance(index, Deferred):
        raise UnsupportedError("the columns get several axes")
    numbers = torch.arange(operand.shape[-1], device=operand.device)[index]
    return numbers.expand(*operand.shape[:-1], -1)


def _row_numbers(
    operand: Tensor, indices: Sequence[Tensor | None]
) -> tuple[Numbers, Tensor | None]:
    """The rows that indices of the first axes pick, and the columns if those are picked too."""
    if any(each is None or isinstance(each, Deferred) for each in indices):
        raise UnsupportedError("an axis is skipped")
    given: list[Any] = list(indices)
    columns = None
    if sum(map(_axes_of, given)) == operand.dim():
        if _is_mask(given[-1]):
            raise UnsupportedError("a mask picks the columns")
        columns = torch.arange(operand.shape[-1], device=operand.device)[given.pop()]
    shape = operand.shape[: sum(map(_axes_of, given))]
    with dispatch.WithoutModes():
        numbers = torch.arange(math.prod(shape), device="cpu").view(shape)
        rows = numbers[tuple(each.cpu() for each in given)]
        if columns is not None:
            rows = rows.expand(torch.broadcast_shapes(rows.shape, columns.shape))
            columns = columns.expand(rows.shape)
        if not rows.numel():
            raise UnsupportedError("no row is picked")
        return np.array(rows.numpy()), columns


def _rows_of(operand: Tensor, numbers: Numbers) -> Tensor:
    if not isinstance(operand, Deferred):
        raise UnsupportedError("the rows are whole")
    like = shaped([len(numbers), *operand.shape[1:]], operand.dtype)
    term = Term(aten.index_select.default, (operand.expression(), 0, numbers), {}, like)
    return operand.with_contents(term)


def _zeros(beside: Tensor, shape: Sequence[int]) -> Tensor:
    if not isinstance(beside, Deferred):
        raise UnsupportedError("the tensor is whole")
    return beside.with_contents(Term.filled(shaped(shape, beside.dtype), 0, beside.device))


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _axes_of(index: Tensor | None) -> int:
    return index.dim() if index is not None and _is_mask(index) else 1


_RULES: dict[Any, Rule] = {
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.native_dropout.default: _dropout,
    aten.bmm.default: _batched_matmul,
    aten.slice_backward.default: _slice_backward,
    aten.select_backward.default: _select_backward,
    aten.stack.default: _stack,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.index_put.default: _index_put,
    aten.index_add.default: _index_add,
    aten.index_fill.int_Scalar: _index_fill,
    aten.index_fill.int_Tensor: _index_fill,
}
