"""The tensors, parameters and optimizers that exist, found through the garbage collector."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from haversack.pytorch.compat import nodes, saved_tensors, storages, tensor_info
from haversack.pytorch.instances import instances_of
from haversack.step.interfaces import Inventory, WeightShapes


@dataclass(frozen=True)
class LiveTensors:
    """One count of the tensors on a device, with what it found of parameters and optimizers."""

    inventory: Inventory
    """Its live bytes are the tensors that Python can reach, their gradients, and DDP's buckets."""
    has_optimizer: bool
    trained: list[weakref.ref[Tensor]]
    """The first and the last of the parameters that take a gradient."""

    @classmethod
    def take(cls, device: torch.device, with_saved: bool = False) -> LiveTensors:
        """Count them, which takes about as long as a full garbage collection.

        Args:
            device: Only memory on this device counts.
            with_saved: Whether to walk autograd's graphs too, and count what they have saved.
        """
        # Asking for DDP itself would take twice as long, because it has an abstract base class.
        found = instances_of(Tensor, Optimizer, nn.Module)
        tensors = [each for each in found if _is_real_tensor(each)]
        optimizers = [each for each in found if isinstance(each, Optimizer)]
        wrappers = [each for each in found if isinstance(each, DistributedDataParallel)]

        parameters = [each for each in tensors if isinstance(each, nn.Parameter)]
        trained = _trained(parameters)
        # A view may refuse to say whether it is a leaf, as FSDP's do once their base has changed.
        leaves = [each for each in tensors if storages.base_of(each) is each and each.is_leaf]
        gradients = [each.grad for each in leaves if each.grad is not None]
        optimizer_state = []
        for optimizer in optimizers:
            optimizer_state += nodes.tensors_in(list(getattr(optimizer, "state", {}).values()))
        saved = saved_tensors.saved_behind(tensors) if with_saved else []

        bucket_bytes = _bucket_bytes(wrappers, gradients, device)
        live_bytes = _bytes([*tensors, *gradients, *saved], device) + bucket_bytes
        model_bytes = _bytes([*parameters, *gradients, *optimizer_state], device) + bucket_bytes
        parameter_count = sum(each.numel() for each in parameters)
        coming_gradient_bytes = _bytes((each for each in trained if each.grad is None), device)
        coming_state_bytes = sum(_coming_state_bytes(each, device) for each in optimizers)
        shapes = WeightShapes.of([(tuple(each.shape), each.requires_grad) for each in parameters])
        inventory = Inventory(
            live_bytes,
            model_bytes,
            parameter_count,
            coming_gradient_bytes,
            coming_state_bytes,
            shapes,
        )
        first_and_last = trained[:1] + trained[-1:]
        return cls(inventory, bool(optimizers), [weakref.ref(each) for each in first_and_last])


def _is_real_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and tensor_info.is_real(value)


def _trained(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.requires_grad]


def _bytes(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Each storage counts once."""
    found = {storage for tensor in tensors for storage in tensor_info.storages_of(tensor, device)}
    return sum(storage.nbytes() for storage in found)


def _bucket_bytes(
    wrappers: list[DistributedDataParallel], gradients: list[Tensor], device: torch.device
) -> int:
    """DDP's buckets, unless the gradients are views of them and so have counted them already."""
    # Even with `gradient_as_bucket_view`, gradients from under `no_sync` lie outside the buckets.
    are_views = any(_bytes([each], device) > each.numel() * each.itemsize for each in gradients)
    return sum(
        _bytes(_trained(wrapper.parameters()), device)
        for wrapper in wrappers
        if not (wrapper.gradient_as_bucket_view and are_views)
    )


def _coming_state_bytes(optimizer: Any, device: torch.device) -> int:
    """What its first step will allocate. 0 after that, or for another library's optimizer."""
    has_no_state_yet = hasattr(optimizer, "state") and not optimizer.state
    # Other libraries may shard or quantise their state.
    if not has_no_state_yet or not type(optimizer).__module__.startswith("torch.optim."):
        return 0
    total = 0
    for group in optimizer.param_groups:
        parameter_bytes = _bytes(_trained(group["params"]), device)
        if "betas" in group:  # Adam and its kin keep two moments.
            total += 2 * parameter_bytes
        elif group.get("momentum"):
            total += parameter_bytes
    return total
