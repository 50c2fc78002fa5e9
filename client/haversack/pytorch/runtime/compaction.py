"""Moves gradients out of the allocator's large segments, as a last resort.

A fixed segment can be freed only whole. A plan that keeps more leaves more large segments in the
cache, and a small gradient that lands in one pins all of it.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from haversack.pytorch.compat import patches, storages, tensor_info
from haversack.pytorch.instances import instances_of


def compact_gradients(device: torch.device) -> bool:
    """Copy all gradients to the host and back. Returns whether the allocator then holds less."""
    # A captured graph may have a gradient's address.
    if any(each["segment_pool_id"] != (0, 0) for each in torch.cuda.memory_snapshot()):
        return False
    gradients = [each.grad for each in instances_of(nn.Parameter) if each.grad is not None]
    movable = [each for each in gradients if each.device == device and _is_alone(each)]
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    reserved_bytes = torch.cuda.memory_reserved(device)
    # While a pass is recorded, `resize_` is replaced by one that would give memory back.
    resize = patches.RESIZE_STORAGE.stock
    on_host = []
    try:
        for gradient in movable:
            storage = gradient.untyped_storage()
            on_host.append((storage, storage.cpu()))
            resize(storage, 0)
        torch.cuda.empty_cache()
    finally:
        largest_first = sorted(on_host, key=lambda pair: pair[1].nbytes(), reverse=True)
        for storage, copy in largest_first:
            resize(storage, copy.nbytes())
            storage.copy_(copy)
    return torch.cuda.memory_reserved(device) < reserved_bytes


def _is_alone(tensor: Tensor) -> bool:
    """Whether nothing else uses its storage, as DDP's bucket or a NumPy array would."""
    if not tensor_info.is_dense(tensor):
        return False
    storage = tensor.untyped_storage()
    return storages.count_tensors(storage) == 1 and storages.may_seal(storage)
