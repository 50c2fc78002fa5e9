"""Keeps the old contents of a storage for whoever still needs them, before it is changed.

A waiting operation, a deferred tensor or a compiled call may read a storage later. The recorder
sees the operators that write it. But an optimizer's fused step, `resize_` and an export to NumPy
reach no dispatch mode, and are reported here. So are the writes of operators that are not recorded:
those of other threads, and those of a hook in a backward pass that is not guarded.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from haversack.pytorch.compat import (
    autograd_state,
    dispatch,
    dynamo,
    patches,
    storages,
    tensor_info,
)
from haversack.pytorch.eager.deferred.writes import Writes
from haversack.pytorch.eager.operators import OperatorTraits
from haversack.pytorch.eager.recorder import tensors_in
from haversack.pytorch.eager.recovery import Recovery
from haversack.pytorch.eager.state import InterceptorState
from haversack.pytorch.runtime import first_calls, saved_parameters


class WriteWatch:
    def __init__(self, state: InterceptorState, recovery: Recovery, deferred: Writes) -> None:
        self._state = state
        self._recovery = recovery
        self._deferred = deferred

    def install(self, undo: ExitStack) -> None:
        """Patch `UntypedStorage.resize_` and `Tensor.record_stream`, until `undo` is closed."""
        stock_resize = patches.RESIZE_STORAGE.stock
        stock_record_stream = patches.RECORD_STREAM.stock

        @dynamo.untraced
        def resize(storage: UntypedStorage, nbytes: int) -> Any:
            if torch.compiler.is_compiling():
                return stock_resize(storage, nbytes)
            self._before_resize(storage, nbytes)
            allocate = functools.partial(stock_resize, storage, nbytes)
            return self._recovery.with_retries(storage.device, allocate)

        @dynamo.untraced
        def record_stream(tensor: Tensor, stream: Any) -> Any:
            if tensor_info.is_dense(tensor) and storages.is_sealed(tensor):
                storages.unseal(tensor.untyped_storage())
            return stock_record_stream(tensor, stream)

        undo.enter_context(patches.RESIZE_STORAGE.by(resize))
        undo.enter_context(patches.RECORD_STREAM.by(record_stream))

    def before_write(self, tensor: Tensor) -> None:
        """Copy its old values for the deferred tensors and the compiled calls that read them."""
        storage = tensor.untyped_storage()
        self._deferred.before_write(storage)
        for copy in (
            functools.partial(first_calls.before_write, storage),
            functools.partial(saved_parameters.before_write, tensor),
        ):
            self._recovery.with_retries(storage.device, copy)

    @property
    def has_readers(self) -> bool:
        """Whether a replay or a dropped call is still to read a parameter or an input."""
        return bool(self._state.activations.held_parameters) or first_calls.any_is_dropped()

    def needed_among_written(
        self, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
    ) -> list[Tensor]:
        """What an unrecorded operator writes, if someone may need its old values."""
        written = tensors_in([argument.of(args, kwargs) for argument in traits.written])
        return list(filter(self._may_be_needed, written))

    def _may_be_needed(self, tensor: Tensor) -> bool:
        """Whether it is a parameter that was recorded, or an input of a compiled call."""
        if not tensor_info.is_dense(tensor):
            return False
        storage = tensor.untyped_storage()
        ref = self._state.activations.ledger.find(storage)
        value = None if ref is None else ref.value
        if value is not None and value.is_parameter:
            return True
        return first_calls.reads(storage) or saved_parameters.reads(storage)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A fused optimizer may write unseen, or inside a backward pass that has no mode."""
        state = self._state
        activations = state.activations
        self._deferred.before_step()
        # PyTorch itself refuses a graph whose saved parameters have been stepped.
        dense = filter(tensor_info.is_dense, first_calls.stepped_by(optimizer))
        saved_parameters.ignore_writes(each.untyped_storage() for each in dense)
        if state.thread and state.running is not None:
            with dispatch.WithoutModes():
                copy = functools.partial(first_calls.before_step, optimizer)
                self._recovery.with_retries(state.running.start.device, copy)
        if not autograd_state.is_in_backward():
            activations.stale.optimizer_steps()
        if state.thread or activations.held_parameters:
            with dispatch.WithoutModes(), activations:
                activations.before_parameter_update(first_calls.stepped_by(optimizer))

    def before_export(self, tensor: Tensor) -> None:
        """Unrecorded code may write the tensor from now on. A parameter has no seal to show it."""
        state = self._state
        if state.thread:
            with state.owner.forgiving(), dispatch.WithoutModes(), state.activations:
                self.before_write(tensor)
                state.activations.make_parameter_opaque(tensor.untyped_storage())

    def _before_resize(self, storage: UntypedStorage, nbytes: int) -> None:
        # FSDP will gather the same values again.
        saved_parameters.ignore_writes([storage])
        first_calls.ignore_writes(storage)
        state = self._state
        running = state.running
        if running is None or storage.device.type != running.start.device.type:
            return
        if not nbytes:
            self._deferred.before_freeing(storage)
        with state.owner.forgiving(), dispatch.WithoutModes(), state.activations:
            running.before_resize(storage, nbytes)
