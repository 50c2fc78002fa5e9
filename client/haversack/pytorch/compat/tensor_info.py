"""What kind of tensor something is, its version, and where its memory lies."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from haversack.pytorch.compat.wrappers import Wrapper

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def version_of(tensor: torch.Tensor | None) -> int:
    """The tensor's version counter, which rises with each change in place. -1 if it has none."""
    return -1 if tensor is None or tensor.is_inference() else int(tensor._version)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether the tensor is of no subclass, and has its values in memory at fixed strides."""
    is_special = tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor.is_inference()
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not is_special


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its storage, type, offset, shape and strides say all about its values."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH or not torch._C._has_storage(tensor):
        return False
    return not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def is_held_in_cpp(tensor: torch.Tensor) -> bool:
    """Whether anything besides its Python object holds it, such as a node or a view."""
    return int(tensor._use_count()) > 1  # type: ignore[attr-defined]


def is_view_of_leaf(tensor: torch.Tensor) -> bool:
    """Whether it is a view of a tensor with no node, as each parameter is under FSDP1."""
    return tensor._base is not None and tensor._base.grad_fn is None


def is_real(tensor: torch.Tensor) -> bool:
    """False for the stand-ins that a compiler traces with."""
    return not (is_fake(tensor) or torch._is_functional_tensor(tensor))


def storages_of(tensor: torch.Tensor, device: torch.device) -> list[Any]:
    """The storages on the device, of the tensor itself or, as for a DTensor, of its parts."""
    if isinstance(tensor, Wrapper):
        memory = tensor.memory()
        return [] if memory is None else storages_of(memory, device)
    if is_traceable_wrapper_subclass(tensor):
        names, _ = tensor.__tensor_flatten__()
        found = []
        for name in names:
            part = getattr(tensor, name)
            if isinstance(part, torch.Tensor):
                found += storages_of(part, device)
        return found
    try:
        # The address comes first, since a wrapper has none, and may compute its values if asked.
        if not (address_of(tensor) and tensor.device == device):
            return []
        storage = tensor.untyped_storage()
        return [storage] if storage.nbytes() else []
    except (RuntimeError, NotImplementedError, ValueError):  # Sparse, a wrapper, or still lazy.
        return []


def address_of(tensor: torch.Tensor) -> int:
    """The address of its storage. Unlike `data_ptr`, it does not count as access for writing."""
    return int(torch._C._data_address(tensor))  # type: ignore[attr-defined]


def spanned_elements(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first element to its last."""
    if not tensor.numel():
        return 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)
