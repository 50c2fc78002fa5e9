"""Keeps the old values of the parameters that a compiled call will recompute from.

A script may change a parameter between the passes, as with `weight.data.clamp_(-1, 1)` or
`weight.data = clean`. PyTorch's own plan has saved the activations from the old values. A plan that
recomputes them would use the new ones, and no version counter shows a change through `data`. So
the call's node is given the old values in place of the parameter.

Copying all parameters in advance would double the model. So `eager` tells of a write just before it
happens, and only then is that parameter copied. Nothing tells of a write by NumPy or by another
process, so a parameter that they share is copied at once.

A library may keep many parameters in one buffer, and fill its later parts during the pass. So a
write counts only for the parameters whose bytes it touches, and only their bytes are copied.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, UntypedStorage, nn

from haversack.pytorch.compat import saved_tensors, storages, tensor_info
from haversack.pytorch.eager.recorder import ZERO_3_MARK

Copy = Callable[[range], UntypedStorage]
"""Copies some bytes of one storage, and gives the same copy if it is asked again."""

_SMALL_BYTES = 64 << 10

_waiting: set[weakref.ref[SavedParameters]] = set()
"""Unlike a `WeakSet`, it can be copied while another thread adds to it."""
_latest: deque[weakref.ref[SavedParameters]] = deque(maxlen=4)
"""The last few calls. Each new call checks whether their parameters have left the device."""


def _waiting_calls() -> list[SavedParameters]:
    return [call for reference in _waiting.copy() if (call := reference()) is not None]


def reads(storage: UntypedStorage) -> bool:
    """Whether any call may recompute from this storage. Any thread may ask."""
    return any(call.reads(storage) for call in _waiting_calls())


def before_write(written: Tensor) -> None:
    """Give one copy of each parameter that it overlaps to all the calls that have saved that."""
    storage = written.untyped_storage()
    if calls := [call for call in _waiting_calls() if call.reads(storage)]:
        copy = _copier(storage)
        for call in calls:
            call.use_copies(written, copy)


def ignore_writes(written: Iterable[UntypedStorage]) -> None:
    """Make no copy of these storages for the calls that wait now."""
    calls = _waiting_calls()
    for storage in written if calls else ():
        for call in calls:
            call.forget(storage)


def has_moved(parameter: Tensor, old_data: Tensor) -> bool:
    """Whether a library has taken the parameter off its device, or has split it among ranks."""
    return parameter.device != old_data.device or parameter.numel() != old_data.numel()


class SavedParameters:
    """The parameters of one call, between its passes. Use it with the dispatch modes off."""

    def __init__(self, node: Callable[[], Any], args: Iterable[Any]) -> None:
        """`node` is a weak reference to the call's node, and `args` are the call's arguments."""
        self._node = node
        self._old_data = {each: each.detach() for each in args if _is_plain_parameter(each)}
        """For each parameter: an alias of the data that it had at the call."""
        self._watched: dict[int, set[range]] = {}
        """By a storage's identity: the bytes of each parameter that has no copy yet."""
        for data in self._old_data.values():
            identity = storages.identity(data.untyped_storage())
            self._watched.setdefault(identity, set()).add(_bytes_of(data))
        for data in filter(_needs_copy_at_once, self._old_data.values()):
            self.use_copies(data, _copier(data.untyped_storage()))
        for earlier in _latest:
            if (call := earlier()) is not None:
                call._let_go_if_moved()
        _latest.append(weakref.ref(self))
        _waiting.add(weakref.ref(self, _waiting.discard))

    def _let_go_if_moved(self) -> None:
        """A library may move each layer's parameters off the device, so do not keep them there."""
        first = next(iter(self._old_data.items()), None)
        if first is not None and has_moved(*first):
            self._old_data = {}
            self._watched = {}

    def reads(self, storage: UntypedStorage) -> bool:
        return bool(self._watched.get(storages.identity(storage)))

    def forget(self, storage: UntypedStorage) -> None:
        self._watched.pop(storages.identity(storage), None)

    def use_copies(self, written: Tensor, copy: Copy) -> None:
        """The tensor is about to be written. Only what the node has saved is copied."""
        storage = written.untyped_storage()
        watched = self._watched.get(storages.identity(storage), set())
        written_bytes = _bytes_of(written)
        touched = [each for each in watched if _overlap(each, written_bytes)]

        def from_copy(saved: Tensor) -> Tensor | None:
            data = self._old_data.get(saved, saved)
            if not (tensor_info.is_dense(data) and data.untyped_storage() is storage):
                return None
            saved_bytes = _bytes_of(data)
            if not any(_overlap(each, saved_bytes) for each in touched):
                return None
            return storages.tensor_on(copy(saved_bytes), data.dtype, 0, data.shape, data.stride())

        if touched:
            self._replace(from_copy)
            watched.difference_update(touched)

    def restore_swapped(self) -> None:
        """Before the backward pass: undo, for the node alone, each assignment to a `data`."""
        swapped = {
            parameter: data
            for parameter, data in self._old_data.items()
            if tensor_info.address_of(parameter) != tensor_info.address_of(data)
        }
        if swapped:
            self._replace(swapped.get)

    def _replace(self, stand_in_for: Callable[[Tensor], Tensor | None]) -> None:
        def replacement(saved: Tensor) -> Callable[[], Tensor] | None:
            stand_in = stand_in_for(saved)
            return None if stand_in is None else lambda: stand_in

        if (node := self._node()) is not None:
            saved_tensors.replace_saved(node, replacement)


def _is_plain_parameter(argument: Any) -> bool:
    """ZeRO-3 gathers the same values again by itself."""
    if not isinstance(argument, nn.Parameter) or hasattr(argument, ZERO_3_MARK):
        return False
    return tensor_info.is_dense(argument)


def _needs_copy_at_once(data: Tensor) -> bool:
    """A GPU has no room to spare for a second copy of its large parameters."""
    is_affordable = data.is_cpu or data.nbytes <= _SMALL_BYTES
    return is_affordable and storages.has_other_writer(data.untyped_storage())


def _bytes_of(tensor: Tensor) -> range:
    """The part of its storage from its first element to its last."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + tensor_info.spanned_elements(tensor) * tensor.element_size())


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _copier(storage: UntypedStorage) -> Copy:
    @functools.cache
    def copy(part: range) -> UntypedStorage:
        return storages.tensor_on(storage)[part.start : part.stop].clone().untyped_storage()

    return copy
