"""The operators that rewrites put into a graph, whose time and memory only they can tell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from haversack.pytorch.analysis.calls import Call

FORWARD_FLOPS = "haversack_forward_flops"
"""In the meta of such a node: how many of the model's own forward flops it stands for."""


class Estimate(NamedTuple):
    """The time and the scratch memory of one call of a rewrite's own operator."""

    cost: int
    """In picoseconds."""
    scratch_bytes: int


_known: dict[Any, tuple[Callable[[Call], Estimate], Callable[[Call], int]]] = {}
_holding: dict[Any, Callable[[Call], int]] = {}


def register(
    operator: Any, estimate: Callable[[Call], Estimate], checked_scratch: Callable[[Call], int]
) -> None:
    """`estimate` is quick, for planning. `checked_scratch` is exact, for a call on fake tensors."""
    _known[operator] = estimate, checked_scratch


def register_holding(operator: Any, change: Callable[[Call], int]) -> None:
    """For one that takes memory out of the graph's sight, or gives that back: the bytes more."""
    _holding[operator] = change


def is_own(call: Call) -> bool:
    return call.operator in _known


def holding(call: Call) -> int:
    return _holding[call.operator](call) if call.operator in _holding else 0


def estimate(call: Call) -> Estimate | None:
    return _known[call.operator][0](call) if call.operator in _known else None


def checked_scratch(call: Call) -> int | None:
    return _known[call.operator][1](call) if call.operator in _known else None
