"""The operators that a deferred tensor has noted, as a graph of terms over plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import dispatch
from haversack.pytorch.eager.deferred.leaves import Leaf
from haversack.pytorch.rewrites.interface import UnsupportedError

aten = torch.ops.aten

META = torch.device("meta")
MOVES = aten.slice.Tensor, aten.index_select.default, aten.cat.default
"""The operators that may pick or join rows."""


class Term:
    """One call of an operator that has not run. It never changes."""

    __slots__ = ("args", "beginnings", "depth", "inputs", "is_kept", "kwargs", "operator", "value")

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any], value: Any) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        """Like `args`, it has a term or a leaf in the place of each tensor."""
        self.value = value
        """Its result on the meta device."""
        self.inputs: list[Term | Leaf] = []
        mapped((args, tuple(kwargs.values())), (Term, Leaf), self.inputs.append)
        self.depth: int = 1 + max(
            (each.depth for each in self.inputs if type(each) is Term), default=0
        )
        self.beginnings = self._find_beginnings()
        """How often one row computes each matmul, or each move with all that lies behind it."""
        self.is_kept = False
        """Whether all its leaves are safe from later writes."""

    @classmethod
    def of(cls, operator: Any, *args: Any) -> Term:
        return cls(operator, args, {}, on_meta(operator, args, {}))

    @classmethod
    def filled(cls, like: Tensor, fill: Any, device: torch.device) -> Term:
        kwargs = {"dtype": like.dtype, "device": device}
        return cls(aten.full.default, (list(like.shape), fill), kwargs, like)

    @property
    def work(self) -> float:
        """About how many matmuls one row takes."""
        return sum(self.beginnings.values())

    def _find_beginnings(self) -> dict[int, float]:
        terms = [each for each in self.inputs if isinstance(each, Term)]
        if not terms:
            return {id(self): 1} if self.inputs else {}
        if self.operator in MOVES:  # What lies behind a move is computed anew for it.
            whole = max(sum(each.value.numel() for each in self.inputs), 1)
            return {id(self): sum(each.work * each.value.numel() for each in terms) / whole}
        return {key: count for each in terms for key, count in each.beginnings.items()}

    def call(self, tensor_for: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        """Its args and kwargs, with what `tensor_for` gives for each expression."""
        kwargs = {name: mapped(v, (Term, Leaf), tensor_for) for name, v in self.kwargs.items()}
        return mapped(self.args, (Term, Leaf), tensor_for), kwargs


Expression = Term | Leaf


def mapped(item: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """An operator's argument, with `function` applied to all that is of these kinds."""
    if isinstance(item, kinds):
        return function(item)
    if type(item) is list or type(item) is tuple:
        return type(item)([mapped(each, kinds, function) for each in item])
    return item


def on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The shapes, types and strides of a call's results."""
    args = mapped(args, (Term, Leaf), _value)
    kwargs = {name: mapped(each, (Term, Leaf), _value) for name, each in kwargs.items()}
    if kwargs.pop("pin_memory", None):
        raise UnsupportedError("the result is to be pinned")
    if "device" in kwargs:
        kwargs["device"] = META
    try:
        with dispatch.WithoutModes():
            return operator(*args, **kwargs)
    except Exception as error:  # If the call itself is wrong, the real kernel says so.
        raise UnsupportedError(str(operator)) from error


def shaped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor on the meta device."""
    with dispatch.WithoutModes():
        return torch.empty(shape, dtype=dtype, device=META)


def in_order(
    ends: Iterable[Expression], stops: Callable[[Term], bool] | None = None
) -> list[Expression]:
    """The ends and all that they are made from, each after its inputs.

    A term for which `stops` is true is left out, and its inputs are not searched.
    """
    found: dict[Expression, None] = {}
    for end in ends:
        _visit(end, stops, found)
    return list(found)


def _visit(
    expression: Expression, stops: Callable[[Term], bool] | None, found: dict[Expression, None]
) -> None:
    if expression in found:
        return
    if isinstance(expression, Term):
        if stops and stops(expression):
            return
        for each in expression.inputs:
            _visit(each, stops, found)
    found[expression] = None


def leaves_of(end: Expression) -> list[Leaf]:
    return [each for each in in_order([end]) if isinstance(each, Leaf)]


def _value(expression: Expression) -> Any:
    return expression.value
