"""A block's arguments, kept for its second run.

Containers and the script's own objects are copied, since the block may change them, as it does a
key-value cache. Tensors are shared, without their history. What is not copied, such as a callback
or a generator, is put back like the block's own state.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from haversack.pytorch.compat import runtime
from haversack.pytorch.runtime.blocks.state import MOST_MEMBERS, is_scripts_object

# From the call's arguments to a tensor, as in `kwargs["cache"].layers[0].keys`.
_MOST_DEPTH = 6


def tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    """The tensors in `value`: itself, or those in its tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if not depth or not isinstance(value, tuple | list | dict) or _is_data(value):
        return []
    members = value.values() if isinstance(value, dict) else value
    return [tensor for member in members for tensor in tensors_in(member, depth - 1)]


def copied(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy `value`, with `change` on each tensor. Identity is kept, as for `query is key`."""
    return _copied(change, {}, _MOST_DEPTH, value)


def kept(value: Any) -> tuple[Any, list[Tensor], list[Any]]:
    """A copy without history, the tensors in it, and what else it shares with the original."""
    copies: dict[int, Any] = {}
    duplicate = _copied(without_history, copies, _MOST_DEPTH, value)
    tensors = [each for each in copies.values() if isinstance(each, Tensor)]
    shared = [new for old, new in copies.items() if id(new) == old and not isinstance(new, Tensor)]
    parts = [part for each in shared if isinstance(each, nn.Module) for part in each.modules()]
    return duplicate, tensors, shared + parts


def without_history(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) or not tensor.requires_grad:
        return tensor
    return tensor.detach().requires_grad_()


def private_copy(tensor: Tensor) -> Tensor:
    """Clone a tensor. An expanded one, as a mask often is, stays expanded to save memory."""
    values = tensor.detach()
    if runtime.is_ordinary(tensor):
        lone = tuple(slice(None if stride else 1) for stride in values.stride())
        values = values[lone].clone().expand(values.shape)
    else:
        values = values.clone()
    return values.requires_grad_(tensor.requires_grad)


def _copied(
    change: Callable[[Tensor], Tensor], copies: dict[int, Any], depth: int, old: Any
) -> Any:
    """The recursion of `copied`. A closure would refer to itself, and keep tensors in a cycle."""
    if id(old) not in copies:
        copies[id(old)] = old  # For a member that leads back to it.
        if isinstance(old, Tensor):
            copies[id(old)] = change(old)
        elif depth:
            copies[id(old)] = _rebuilt(old, functools.partial(_copied, change, copies, depth - 1))
    return copies[id(old)]


def _rebuilt(old: Any, of: Callable[[Any], Any]) -> Any:
    kind = type(old)
    if kind in (tuple, list, dict, OrderedDict) and _is_data(old):
        return old
    if kind in (tuple, list):
        return kind(map(of, old))
    if kind in (dict, OrderedDict):
        return kind((key, of(member)) for key, member in old.items())
    if isinstance(old, tuple) and hasattr(old, "_make"):
        return old._make(map(of, old))
    if is_scripts_object(old) and vars(old) and not (callable(old) or hasattr(kind, "__del__")):
        new = old
        with suppress(Exception):  # As from a `__getattr__` that needs the object to be complete.
            new = copy.copy(old)
        if new is not old:
            vars(new).update({name: of(member) for name, member in vars(old).items()})
        return new
    return old


def _is_data(container: Any) -> bool:
    """Whether the container is long and not of tensors, like a vocabulary."""
    members = container.values() if isinstance(container, dict) else container
    return len(container) > MOST_MEMBERS and not isinstance(next(iter(members)), Tensor)
