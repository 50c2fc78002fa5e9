"""The copies of a parcel as four operators, whose order follows from their operands alone.

    forward:   leaving = offload(x)   ...   ticket = wait_offload(leaving, x)
    backward:  coming = reload(ticket)   ...   x = wait_reload(coming)

A compiler frees or overwrites `x` only after its last reader, and so not before the first wait. It
gets no sight of the reloaded tensor before the second.

A ticket is a tensor on the CPU that is saved in the place of `x`. It has the shape of `x`, for the
graph's symbolic sizes, but only one element: the number of its parcel.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from haversack.pytorch.analysis import own_operators
from haversack.pytorch.analysis.calls import Call
from haversack.pytorch.compat import nodes, runtime
from haversack.pytorch.offload import host
from haversack.pytorch.offload.parcel import Layout, Parcel, storage_bytes
from haversack_solver.errors import Error

# With a fixed layout, inductor might give the two readers of `x` a copy each.
_TAGS = torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe


class _Kept:
    """In the place of a parcel, if the host has no room."""

    def __init__(self, data: Tensor) -> None:
        self._data = data.clone()  # The graph goes on to use the original's memory.

    def release(self) -> None: ...

    def fetch(self) -> None: ...

    def take(self) -> Tensor:
        return self._data.clone()


class _Untouched(NamedTuple):
    ticket: Tensor


_Entry = tuple[Parcel | _Kept, Layout]
_entries: dict[int, _Entry] = {}
_numbers = itertools.count()
_tickets: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@torch.library.custom_op("haversack::offload", mutates_args=(), tags=_TAGS)
def _offload(x: Tensor) -> Tensor:
    start, width = x.storage_offset(), x.element_size()
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    data = storage_bytes(x)[start * width : (start + span * bool(x.numel())) * width]
    parcel = Parcel.sent(host.of(x.device), data) or _Kept(data)
    return _ticket((parcel, Layout.of(x)._replace(offset=0)))


@torch.library.custom_op("haversack::wait_offload", mutates_args=(), tags=_TAGS)
def _wait_offload(leaving: Tensor, x: Tensor) -> Tensor:
    (entry := _entry_of(leaving))[0].release()
    return _ticket(entry)


@torch.library.custom_op("haversack::reload", mutates_args=(), tags=_TAGS)
def _reload(ticket: Tensor, dtype: torch.dtype) -> Tensor:
    (entry := _entry_of(ticket))[0].fetch()
    return _ticket(entry)


@torch.library.custom_op("haversack::wait_reload", mutates_args=(), tags=_TAGS)
def _wait_reload(
    coming: Tensor, dtype: torch.dtype, order: Sequence[int], device: torch.device
) -> Tensor:
    """`order` has the dims from the outermost in memory, as the backward pass expects them."""
    parcel, layout = _entry_of(coming)
    x, wanted = layout.over(parcel.take()), _empty(coming, dtype, order, torch.device("meta"))
    steps = zip(x.shape, x.stride(), wanted.stride(), strict=True)
    if x.storage_offset() or any(size > 1 and own != other for size, own, other in steps):
        return _empty(coming, dtype, order, device).copy_(x)
    return x.as_strided(x.shape, wanted.stride())


def _blank(like: Tensor, *_: object) -> Tensor:
    return torch.empty_strided(like.shape, [0] * like.dim(), dtype=torch.int64, device="cpu")


def _empty(like: Tensor, dtype: torch.dtype, order: Sequence[int], device: torch.device) -> Tensor:
    return torch.empty_permuted(like.shape, [*order], dtype=dtype, device=device)


def _ticket(entry: _Entry) -> Tensor:
    """The parcel lives as long as any of its tickets does."""
    _entries[number := next(_numbers)] = entry
    ticket = torch.tensor(number, device="cpu").as_strided(
        shape := entry[1].shape, [0] * len(shape)
    )
    weakref.finalize(ticket.untyped_storage(), _entries.pop, number)
    _tickets.add(ticket.untyped_storage())
    return ticket


def _entry_of(ticket: Tensor) -> _Entry:
    if (entry := _entries.get(int(ticket.as_strided((), ())))) is None:
        raise Error("an offloaded tensor was freed before its backward pass: use offload=False")
    return entry


def _reloaded_bytes(call: Call) -> int:
    ticket, dtype = call.args[:2]
    return int(nodes.hint(ticket.numel()) * dtype.itemsize)


def keeping_tickets(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The script's saved-tensor hooks get all but the tickets, which a cast would spoil."""

    @functools.wraps(compiled, assigned=())
    def run(*args: Any) -> Any:
        if (hooks := runtime.saved_tensor_hooks()) is None:
            return compiled(*args)
        with saved_tensors_hooks(*map(functools.partial, (_pack, _unpack), hooks)):
            return compiled(*args)

    return run


@runtime.untraced
def _pack(scripts: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    is_ticket = runtime.is_ordinary(tensor) and tensor.untyped_storage() in _tickets
    return _Untouched(tensor) if is_ticket else scripts(tensor)


@runtime.untraced
def _unpack(scripts: Callable[[Any], Tensor], packed: Any) -> Tensor:
    return packed.ticket if isinstance(packed, _Untouched) else scripts(packed)


for _each in (_offload, _wait_offload, _reload):
    _each.register_fake(_blank)
_wait_reload.register_fake(_empty)

OFFLOAD, WAIT_OFFLOAD = (
    torch.ops.haversack.offload.default,
    torch.ops.haversack.wait_offload.default,
)
RELOAD, WAIT_RELOAD = torch.ops.haversack.reload.default, torch.ops.haversack.wait_reload.default

own_operators.register_holding(RELOAD, _reloaded_bytes)
own_operators.register_holding(WAIT_RELOAD, lambda call: -_reloaded_bytes(call))
