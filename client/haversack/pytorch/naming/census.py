"""The tensors besides the model's that are alive now, or were at a peak."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from haversack.pytorch.compat import saved_tensors, storages, tensor_info
from haversack.pytorch.instances import instances_of
from haversack.pytorch.naming.labels import Sighting, label_by_node
from haversack.pytorch.naming.model import Models
from haversack.tensors import NamedTensor, largest


def reachable(device: torch.device, with_saved: bool) -> list[Sighting]:
    """What Python can reach and, `with_saved`, what those tensors' graphs have saved."""
    tensors = [each for each in instances_of(Tensor) if _is_plain(each, device)]
    if with_saved:
        tensors += [each for each in saved_tensors.saved_behind(tensors) if _is_plain(each, device)]
    # Of several tensors on one storage, the largest names it, and not a flat view of its bytes.
    tensors.sort(key=lambda each: (each.nbytes, each.dim()), reverse=True)
    found = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        found.append(Sighting(weakref.ref(storage), label_by_node(tensor), storage.nbytes()))
    return found


def named(sightings: list[Sighting], models: Models) -> tuple[NamedTensor, ...]:
    """Name them. Each storage counts once, and not at all if `models` has described it."""
    addresses = set()
    tensors = []
    for sighting in sightings:
        storage = sighting.storage()
        if storage is not None:
            # A snapshot is another storage at the same address.
            address = tensor_info.address_of(storages.tensor_on(storage))
            if address in addresses or storages.identity(storage) in models.identities:
                continue
            addresses.add(address)
        if sighting.nbytes:
            tensors.append(models.name(sighting.label, sighting.nbytes))
    return largest(tensors, rows=None)


def _is_plain(tensor: Tensor, device: torch.device) -> bool:
    """A subclass may compute its values when it is asked for its storage."""
    if is_lazy(tensor) or not tensor_info.is_dense(tensor) or not tensor_info.is_real(tensor):
        return False
    return tensor.device == device
