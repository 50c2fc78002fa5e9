"""Brings a value back, from the host or by replaying the operations that made it.

    x ──mm──▶ h ──gelu──▶ g          x is held; h and g were dropped

To `unpack` g, `_waiting_before` collects `mm` and `gelu`. `_replay` runs each of them on new
tensors over its inputs' storages, and `Activations.adopt` holds the results that are needed.

The operations run in their original order. Each input is let go as soon as its last reader has run,
and a result that another waiting operation reads is kept for it. So nothing is computed twice,
unless memory is so short that it has to be dropped again.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import (
    autograd_state,
    dispatch,
    kernel_settings,
    storages,
    tensor_info,
)
from haversack.pytorch.compat.triton_kernels import TritonLaunch
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.recorder import tensors_in
from haversack.pytorch.eager.values import Layout, Operation, Save, Value, View, layout_of
from haversack.pytorch.runtime import failures

# Each failed try doubles the memory that is freed for the next. So many doublings free all of it.
_MAX_DOUBLINGS = 5


class ReplayListener(Protocol):
    """What a replay needs from the running `Pass`."""

    def before_allocating(self, device: torch.device, nbytes: int) -> None:
        """Make room for this much."""

    def give_back(self, device: torch.device, needed_bytes: int, tries: int) -> bool:
        """Free memory after an allocation has failed. Returns whether anything was freed."""

    def came_back(self, value: Value, is_replayed: bool) -> None:
        """A value is held again, after a fetch from the host or a replay.

        A replayed one need not have been dropped: it may be only the input of another replay.
        """

    def replayed(self, operation: Operation) -> None:
        """An operation has run again."""


def unpack(save: Save, activations: Activations, listener: ReplayListener) -> Tensor:
    """The tensor that autograd had saved. Call it with the dispatch modes off."""
    if save.is_discarded:
        raise failures.discarded()
    tensor = save.alias
    if save.was_modified or (tensor is not None and tensor_info.version_of(tensor) != save.version):
        _, _, shape, _ = save.layout
        raise autograd_state.modified_in_place(f"a tensor of shape {list(shape)}")
    if tensor is not None and not save.value.readers:  # It has never left, and no replay reads it.
        activations.shared[save.value] = None
        return tensor
    with dispatch.BelowAutograd():
        if tensor is None:
            _bring_back(save.value, activations, listener)
            assert save.value.held is not None
            tensor = storages.tensor_on(save.value.held, *save.layout)
        value = save.value
        if value.readers:  # The node may overwrite it.
            activations.protect(value, tensor)
        activations.shared[value] = None
    return tensor


def _bring_back(value: Value, activations: Activations, listener: ReplayListener) -> None:
    all_tries = itertools.count()
    while value.held is None:
        if value.host_copy is not None:
            _fetch(value, activations, listener)
            continue
        for operation in _waiting_before(value):
            for operand in operation.inputs:
                if operand.snapshot is not None:  # Nobody else can reach one without a snapshot.
                    activations.verify(operand)
            if any(operand.is_absent for operand in operation.inputs):
                break  # It was dropped again, to make room.
            if operation.missing_results:
                _replay_with_tries(operation, activations, listener, all_tries)


def _waiting_before(value: Value) -> list[Operation]:
    """The operations that have to run for an absent value, in their original order."""
    found: set[Operation] = set()
    pending = [value]
    while pending:
        operation = pending.pop().operation
        assert operation is not None
        if operation not in found:
            found.add(operation)
            pending += [operand for operand in operation.inputs if operand.is_absent]
    return sorted(found, key=lambda operation: operation.number)


def _fetch(value: Value, activations: Activations, listener: ReplayListener) -> None:
    """Bring an offloaded value back to the device."""
    host_copy = value.host_copy
    assert host_copy is not None
    if not host_copy.is_on_device:
        listener.before_allocating(value.device, value.nbytes)
    activations.adopt(value, host_copy.take().untyped_storage())
    value.host_copy = None
    listener.came_back(value, is_replayed=False)


def _replay_with_tries(
    operation: Operation,
    activations: Activations,
    listener: ReplayListener,
    all_tries: Iterator[int],
) -> None:
    """Replay an operation. Whenever it runs out of memory, free some and try again.

    Its inputs are not freed, so that no try undoes the replay so far. `all_tries` also counts the
    tries of earlier operations, or two could take turns at freeing each other's result.
    """

    def give_back(tries: int) -> bool:
        tries = max(tries, min(next(all_tries), _MAX_DOUBLINGS))
        footprint = operation.footprint
        needed_bytes = footprint.result_bytes + footprint.scratch_bytes
        activations.in_use = operation.inputs
        try:
            return listener.give_back(footprint.device, needed_bytes, tries)
        finally:
            activations.in_use = ()

    run = functools.partial(_replay, operation, activations, listener)
    try:
        run()
    except RuntimeError as error:
        failures.try_again(error, run, give_back)


def _replay(operation: Operation, activations: Activations, listener: ReplayListener) -> None:
    given = _inputs_with_room(operation, activations, listener)
    results = _call(operation, given, activations)

    # The first results are the inputs that it has overwritten.
    made = {index: given[operand] for index, operand in enumerate(operation.overwritten)}
    for index, tensor in enumerate(results, len(operation.overwritten)):
        if index in operation.missing_results:
            made[index] = _laid_out(tensor, operation, index).untyped_storage()
    listener.replayed(operation)
    for index, value in list(operation.missing_results.items()):
        activations.adopt(value, made[index])
        listener.came_back(value, is_replayed=True)
        for operand in activations.stop_waiting(value):
            activations.stop_holding_if_unneeded(operand)


def _inputs_with_room(
    operation: Operation, activations: Activations, listener: ReplayListener
) -> dict[Value, UntypedStorage]:
    """Returns the storage to give the operation for each input, after making room for its results.

    An input that it overwrites is copied if anything else needs the old contents.
    """
    activations.in_use = operation.inputs
    try:
        for operand in operation.inputs:
            if operand.held is None:
                _fetch(operand, activations, listener)
        given = {operand: _checked_storage(operand) for operand in operation.inputs}
        to_copy = [each for each in operation.overwritten if not _may_overwrite(each, given[each])]
        footprint = operation.footprint
        needed_bytes = footprint.result_bytes + footprint.scratch_bytes
        needed_bytes += sum(each.nbytes for each in to_copy)
        listener.before_allocating(footprint.device, needed_bytes)
    finally:
        activations.in_use = ()
    # Making room may have given an input another reader.
    to_copy = [each for each in operation.overwritten if not _may_overwrite(each, given[each])]
    return given | {operand: given[operand].clone() for operand in to_copy}


def _call(
    operation: Operation, given: dict[Value, UntypedStorage], activations: Activations
) -> list[Tensor]:
    """Run the operation on these storages, and leave their seals and snapshots as they were."""
    tensors: dict[Value, Tensor] = {}
    args = [_filled(each, given, tensors) for each in operation.args]
    kwargs = {name: _filled(each, given, tensors) for name, each in operation.kwargs.items()}
    sealed = [each for each in tensors if each.is_sealed and given[each] is each.held]
    protected = [each for each in sealed if each.snapshot is not None]
    for operand in protected:
        operand.snapshot = None  # Some kernels ask for a writable pointer only to read.
    try:
        activations.samples.compare(operation, given)
        return tensors_in(_as_recorded(operation, args, kwargs))
    finally:
        for operand in sealed:
            if operand in protected:
                activations.protect(operand, tensors[operand])
            elif not storages.is_sealed(tensors[operand]):
                storages.seal(tensors[operand])


def _as_recorded(operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Run it with the settings, and for a Triton kernel the current device, that it had."""
    is_launch = isinstance(operation.function, TritonLaunch)
    if kernel_settings.are_in_force(operation.settings) and not is_launch:
        return operation.function(*args, **kwargs)
    device = torch.accelerator.device_index(operation.footprint.device.index)
    with kernel_settings.in_force(operation.settings), device:
        return operation.function(*args, **kwargs)


def _filled(item: Any, given: dict[Value, UntypedStorage], tensors: dict[Value, Tensor]) -> Any:
    """An argument, with a tensor in the place of each view. Those are added to `tensors`."""
    if type(item) is View:
        tensor = storages.tensor_on(given[item.value], *item.layout)
        tensors[item.value] = tensor
        return tensor
    if type(item) is list or type(item) is tuple:
        return type(item)([_filled(each, given, tensors) for each in item])
    return item


def _checked_storage(value: Value) -> UntypedStorage:
    """The storage of a held input. Raises if it is a parameter that was freed or changed."""
    storage = value.held
    assert storage is not None
    if not value.is_parameter:
        return storage
    if storage.nbytes() < value.nbytes:
        raise RuntimeError(
            "Haversack has to recompute an activation from a parameter whose storage was freed, "
            "and has not been gathered again. Raise the memory limit, or checkpoint that module"
        )
    if not value.is_sharded and tensor_info.version_of(value.version_counter) != value.version:
        raise autograd_state.modified_in_place(
            "a parameter that Haversack recomputes an activation from"
        )
    return storage


def _may_overwrite(value: Value, storage: UntypedStorage) -> bool:
    """Whether the operation that is about to run is the last to need these contents."""
    is_last_reader = len(value.readers) == 1 and not value.saves
    return is_last_reader and storages.count_tensors(storage) == 0


def _laid_out(tensor: Tensor, operation: Operation, index: int) -> Tensor:
    """A replayed result, in the layout that it first had.

    A kernel's choice of strides can depend on settings that the script has changed since.
    """
    layout: Layout = operation.layouts[index]
    if layout_of(tensor) == layout:
        return tensor
    _, _, shape, _ = layout
    if tensor.shape != shape:
        raise RuntimeError(
            f"Haversack recomputed {operation.function}, and got the shape {list(tensor.shape)} "
            f"where the forward pass had {list(shape)}"
        )
    storage = torch.UntypedStorage(operation.missing_results[index].nbytes, device=tensor.device)
    return storages.tensor_on(storage, *layout).copy_(tensor)
