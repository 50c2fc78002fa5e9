"""Who holds a storage, and whether anyone may have written to it.

A kernel outside the dispatcher has to ask a tensor for a writable pointer. PyTorch's copy-on-write
storages notice that, in C++ and on any thread. Here they serve twice:

- A **seal** is a lazy clone that is dropped at once. The storage stays marked until someone asks
  for a writable pointer, and nothing is ever copied.
- A **snapshot** is a lazy clone that is kept. Whoever asks for a writable pointer gets a copy, and
  the snapshot keeps the old values.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import dynamo, patches, tensor_info
from haversack.pytorch.compat.patching import replaced

_unsealable: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_arrays: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
"""For each storage: the NumPy arrays on it that are still alive."""
_C: Any = torch._C
_IN_PLACE_OR_VIEW = _C.DispatchKey.ADInplaceOrView

is_sealed = _C._is_cow_tensor
snapshot: Any = torch._lazy_clone


def seal(tensor: Tensor) -> bool:
    """Seal its storage. Returns False for memory that PyTorch does not own, such as an array's."""
    try:
        snapshot(tensor)
    except RuntimeError:
        return False
    return True


def unseal(storage: UntypedStorage) -> None:
    """Remove its seal. None may stay sealed, since the allocator's `record_stream` ignores it."""
    storage.data_ptr()


def separate(tensor: Tensor, snapshot: Tensor) -> None:
    """After an allocation has failed: part a sealed tensor from its snapshot, which is then void.

    To copy a shared storage, PyTorch first gives up its reference and then allocates. If that
    fails, the two have one reference between them, and the first to go would free them both.
    """
    storage = tensor.untyped_storage()
    address = tensor_info.address_of(tensor)
    try:
        unseal(storage)
    except RuntimeError:  # Now it has certainly happened, so the next try allocates nothing.
        unseal(storage)
    if tensor_info.address_of(tensor) == address:
        # The tensor has taken that reference. The snapshot has none, and must never give one up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(snapshot))


def never_seal(tensor: Tensor) -> None:
    if tensor_info.is_dense(tensor):
        _unsealable.add(tensor.untyped_storage())


def may_seal(storage: UntypedStorage) -> bool:
    """False if an array points into it, since a write through that would not break the seal.

    `Tensor.numpy` marks such a storage by forbidding to resize it. `noting_exports` finds others.
    """
    return storage.resizable() and storage not in _unsealable


def has_other_writer(storage: UntypedStorage) -> bool:
    """Whether it is known to be shared with a library or a process that could write it unseen."""
    if storage in _unsealable or _arrays.get(storage):
        return True
    if storage.device.type == "cpu":
        return bool(storage.is_shared())
    return not storage.resizable()  # Another process or library has allocated it.


@contextmanager
def noting_exports(before: Callable[[Tensor], None]) -> Iterator[None]:
    """Note the storages that are shared with NumPy, by DLPack or by CUDA's array interface.

    `before` is given each tensor that is about to be shared.
    """

    def noting(export: Any, note: Callable[[Tensor, Any], None]) -> Any:
        @functools.wraps(export)
        @dynamo.untraced
        def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not tensor_info.is_dense(tensor):
                return export(tensor, *args, **kwargs)
            before(tensor)
            exported = export(tensor, *args, **kwargs)
            note(tensor, exported)
            return exported

        return run

    interface = vars(Tensor)["__cuda_array_interface__"]
    with (
        patches.EXPORT_NUMPY.by(noting(patches.EXPORT_NUMPY.stock, _note_array)),
        patches.EXPORT_DLPACK.by(noting(patches.EXPORT_DLPACK.stock, _note_address)),
        replaced(
            Tensor, "__cuda_array_interface__", property(noting(interface.fget, _note_address))
        ),
    ):
        yield


def _note_array(tensor: Tensor, array: Any) -> None:
    storage = tensor.untyped_storage()
    if isinstance(array, np.ndarray):  # A subclass may return anything.
        _arrays.setdefault(storage, weakref.WeakValueDictionary())[id(array)] = array


def _note_address(tensor: Tensor, _exported: Any) -> None:
    never_seal(tensor)


def identity(storage: UntypedStorage) -> int:
    """A number that no other living storage has. Unlike `data_ptr`, it breaks no seal."""
    return int(storage._cdata)


def count_tensors(storage: UntypedStorage) -> int:
    """How many tensors use the storage."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def alias_with_version(tensor: Tensor) -> Tensor:
    """`detach`, also inside a dispatch mode, where that would not share the version counter."""
    with _C._SetExcludeDispatchKeyGuard(_IN_PLACE_OR_VIEW, False):
        return tensor.detach()


def version_counter_of(tensor: Tensor) -> Tensor:
    """An empty tensor whose version rises with this one's, and which keeps no memory alive."""
    counter = alias_with_version(tensor)
    counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def tensor_on(storage: UntypedStorage, dtype: torch.dtype = torch.uint8, *layout: Any) -> Tensor:
    """A new tensor on a storage. `layout` is an offset, a shape and strides, or nothing for all."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
