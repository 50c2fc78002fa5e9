"""Finds and changes what has been saved for a backward pass, after the fact."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from haversack.pytorch.compat import runtime


def replace_saved(node: Any, replacement: Callable[[Tensor], Callable[[], Tensor] | None]) -> None:
    """`replacement` gives, for each saved tensor, what is to bring it back. None leaves it."""
    try:
        tensors = node.saved_tensors
    except RuntimeError:  # One has been changed in place, which only its backward pass may refuse.
        return
    for saved, tensor in zip(node._raw_saved_tensors, tensors, strict=True):
        if not saved.unpack_hook and (bring_back := replacement(tensor)):
            saved.register_hooks(functools.partial(_first, bring_back), _called)


def saved_behind(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that the autograd graphs of `tensors` have saved. Many have no Python object."""
    pending, seen = [each.grad_fn for each in tensors], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [each for each, _ in node.next_functions]
        for name in _saved_names(type(node)):
            with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
                saved = getattr(node, name)
                found = (each.data for each in (saved if isinstance(saved, tuple) else [saved]))
                yield from (each for each in found if isinstance(each, Tensor))


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def has_donated_buffers(node: Any) -> bool:
    """Whether PyTorch takes the node's compiled backward pass to overwrite what was saved."""
    function = node._forward_cls
    return function.compiled_bw is not None and function.metadata.bw_donated_idxs != []


def lend_copies(node: Any, overwrites: bool) -> None:
    """Let a node with donated buffers run with `retain_graph=True`, which PyTorch would refuse."""
    metadata = node._forward_cls.metadata
    donated, metadata.bw_donated_idxs = metadata.bw_donated_idxs, []
    runtime.after_backward(lambda: setattr(metadata, "bw_donated_idxs", donated))
    first = len(node.symints)
    for index, saved in enumerate(node._raw_saved_tensors, first):
        if overwrites and index in (donated or ()) and not saved.unpack_hook:
            with contextlib.suppress(RuntimeError):  # An earlier backward pass has freed it.
                saved.register_hooks(Tensor.detach, _copy_if_kept)


def _first(packed: Any, _tensor: Tensor) -> Any:
    return packed


@runtime.untraced
def _called(bring_back: Callable[[], Tensor]) -> Tensor:
    return bring_back()


def _copy_if_kept(tensor: Tensor) -> Tensor:
    if not runtime.keeps_graph():
        return tensor
    layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
    return _view_of(tensor.untyped_storage().clone(), *layout)


def _view_of(storage: Any, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
