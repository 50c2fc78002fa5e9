"""Records one operator: what it reads, what it overwrites, and what it makes.

A result gets a recipe only if the whole call can be repeated. Otherwise it is a source, which is
kept or offloaded. Autocast, adapters, hooks and caches need no care here: they have all acted by
the time that an operator arrives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from haversack.pytorch.compat import dispatch, storages, tensor_info
from haversack.pytorch.eager import randomness
from haversack.pytorch.eager.activations import Activations
from haversack.pytorch.eager.entries import OperatorEntry
from haversack.pytorch.eager.footprints import Footprint
from haversack.pytorch.eager.operators import OperatorTraits
from haversack.pytorch.eager.values import OUTSIDE, Operation, Value, View, layout_of

# A source of at most this size is copied before it is overwritten, in case a recipe needs it.
_SMALL_BYTES = 64 << 10
# Arguments of these types are recorded as they are.
_CONSTANT_TYPES = {
    *(int, float, bool, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
}
# ZeRO-3 gathers such a parameter only for its own node. Holding it would undo the sharding.
ZERO_3_MARK = "ds_id"


@dataclass(slots=True)
class CurrentCall:
    """One call of an operator while it runs. If it is replayable, it becomes an `Operation`."""

    number: int
    function: Callable[..., Any]
    """What to call. For a random operator, that is a `Draw`."""
    footprint: Footprint
    is_replayable: bool
    inputs: dict[Value, Tensor] = field(default_factory=dict)
    identities: set[int] = field(default_factory=set)
    """The identities of all the storages that it is given."""
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Like `args`, it has a `View` in the place of each tensor."""
    overwritten: list[Value] = field(default_factory=list)
    results: list[tuple[Value, Tensor]] = field(default_factory=list)
    """The new contents of what it overwrites, and then what it allocates."""
    first_seen: list[Value] = field(default_factory=list)
    """The inputs that the recorder had not seen before, other than parameters."""
    has_broken_seal: bool = False
    """Whether its kernel has asked for a writable pointer to an input that it only reads."""
    is_on_side_stream: bool = False
    refuses_seals: bool = False
    """Whether its inputs and results must stay unsealed."""
    has_effects: bool = False
    """Whether it may change anything besides its results."""
    entry: OperatorEntry | None = None
    """Its entry in the plan, if the pass follows one."""


class Recorder:
    """Turns the operators on one kind of device into operations and values."""

    def __init__(self, activations: Activations, device: torch.device) -> None:
        self._activations = activations
        self._ledger = activations.ledger
        self._device_type = device.type
        self._streams = {device: dispatch.current_stream(device)}
        """Only work on one stream of each device is replayed. By default it is the default one."""
        self.unreplayable_bytes = 0
        """A running total of the results that have no recipe."""
        self.effects = 0
        """A running count of the calls whose effects a second run would repeat or change."""
        self.oldest_written = 0
        """The lowest number of any value that was overwritten, since the caller set this."""

    def begin(
        self, call: CurrentCall, traits: OperatorTraits, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Note an operator's inputs before it runs, and copy any that a replay still needs.

        The caller sets `call.is_replayable` if it wants a recipe. This clears it if there is none.
        """
        device = call.footprint.device
        is_on_our_device = device.type == self._device_type
        if is_on_our_device and not self.is_on_main_stream(device):
            call.is_on_side_stream = True
        call.has_effects = bool(traits.written or traits.statistics) or not traits.is_replayable
        if not is_on_our_device or call.is_on_side_stream:
            call.is_replayable = False
        if not traits.is_replayable or call.footprint.makes_discrete_choice:
            call.is_replayable = False
        if not traits.is_replayable or kwargs.get("generator") is not None:
            self.effects += 1
        if call.is_replayable and randomness.draws_numbers(traits, args, kwargs):
            draw = randomness.repeatable(call.function, kwargs, device)
            if draw is None:
                call.is_replayable = False
            else:
                call.function = draw

        call.args = [self._record_argument(call, each) for each in args]
        call.kwargs = {name: self._record_argument(call, each) for name, each in kwargs.items()}
        if traits.statistics:
            self._leave_out_statistics(call, traits, args, kwargs)
        for argument in traits.written:
            for tensor in tensors_in(argument.of(args, kwargs)):
                self._record_write(call, tensor)
        call.refuses_seals = traits.refuses_seals or (traits.is_custom and device.type == "cpu")
        if call.is_on_side_stream or call.refuses_seals or not traits.declares_writes:
            self._make_inputs_opaque(call)
        for value in call.inputs:
            value.snapshot = None  # Some kernels ask for a writable pointer only to read.

    def is_on_main_stream(self, device: torch.device) -> bool:
        return dispatch.current_stream(device) == self._streams.get(device, 0)

    def reseal(self, call: CurrentCall) -> None:
        """Restore the seals and snapshots of the inputs that it only read, even if it failed."""
        for value, tensor in call.inputs.items():
            if value.storage_ref is None or not value.is_sealed or value in call.overwritten:
                continue
            if not storages.is_sealed(tensor):
                call.has_broken_seal = True
                value.is_sealed = storages.seal(tensor)
            if value.readers:
                self._activations.protect(value, tensor)

    def finish(self, call: CurrentCall, result: Any, is_counted_only: bool) -> Operation | None:
        """Note an operator's results. Returns its operation, or None if it cannot be replayed.

        With `is_counted_only`, the ledger counts the results, but they get no values.
        """
        layouts = {}
        for index, tensor in enumerate(tensors_in(result), len(call.overwritten)):
            if not self._is_plain(tensor):
                continue
            storage = tensor.untyped_storage()
            if storages.identity(storage) in call.identities or self._ledger.find(storage):
                continue
            ref = self._ledger.add(storage, tensor.device, is_new=True)
            if ref.nbytes and not is_counted_only:
                value = Value(ref.nbytes, ref.device, call.number, index)
                ref.value = value
                value.storage_ref = ref
                value.is_movable = not call.is_on_side_stream
                call.results.append((value, tensor))
                layouts[index] = layout_of(tensor)
        self._note_resized(call)

        if not (call.is_replayable and getattr(call.function, "is_repeatable", True)):
            self.unreplayable_bytes += sum(value.nbytes for value, _ in call.results)
            return None
        if "device" in call.kwargs and call.results:
            first_result, _ = call.results[0]
            call.kwargs["device"] = first_result.device  # A bare "cuda" may mean another GPU later.
        inputs = tuple(call.inputs)
        operation = Operation(
            call.number, call.function, call.args, call.kwargs, inputs, call.footprint
        )
        operation.overwritten = tuple(call.overwritten)
        operation.layouts = layouts
        for value, tensor in call.results:
            value.is_sealed = storages.seal(tensor)
            value.operation = operation if value.is_sealed else None
        return operation

    def _record_argument(self, call: CurrentCall, item: Any) -> Any:
        """The argument as an `Operation` keeps it."""
        item_type = type(item)
        if item_type in _CONSTANT_TYPES:
            return item
        if item_type is list or item_type is tuple:
            return item_type([self._record_argument(call, each) for each in item])
        if not isinstance(item, Tensor):
            # Triton's types and functions are constants too. Any other object may have a state.
            if not item_type.__module__.startswith(("triton.language", "triton.runtime")):
                call.is_replayable = False
            return item
        if self._is_plain(item) and item.numel():
            return self._record_tensor(call, item)
        is_cpu_scalar = item.is_cpu and tensor_info.is_dense(item) and item.dim() == 0
        if call.is_replayable and (
            is_cpu_scalar or (tensor_info.is_dense(item) and not item.numel())
        ):
            return item.clone()
        call.is_replayable = False
        return None

    def _record_tensor(self, call: CurrentCall, tensor: Tensor) -> View | None:
        storage = tensor.untyped_storage()
        identity = storages.identity(storage)
        call.identities.add(identity)
        ref = self._ledger.refs.get(identity)
        value = None if ref is None else ref.value
        if value is not None:
            value = self._activations.verify(value, tensor)
        if tensor.device != call.footprint.device:
            call.is_replayable = False
        if call.is_replayable:
            value = self._watch_for_writes(call, value, tensor, storage)
        if value is None:
            return None
        call.inputs[value] = tensor
        return View(value, layout_of(tensor))

    def _watch_for_writes(
        self, call: CurrentCall, value: Value | None, tensor: Tensor, storage: UntypedStorage
    ) -> Value:
        """Make sure that a later write to an input will be noticed. Returns the input's value.

        A parameter is watched by its version, and any other tensor by a seal.
        """
        base = storages.base_of(tensor)
        if value is not None and value.is_parameter:
            if hasattr(base, ZERO_3_MARK):
                call.is_replayable = False
            return value
        is_parameter = type(base) is not Tensor and isinstance(base, nn.Parameter)
        if value is not None and value.is_sealed and not is_parameter:
            return value

        if value is None:
            ledger = self._ledger
            ref = ledger.find(storage) or ledger.add(storage, tensor.device, is_new=False)
            value = Value(ref.nbytes, ref.device, call.number, -1 - len(call.inputs))
            ref.value = value
            value.storage_ref = ref
            if not is_parameter:
                call.first_seen.append(value)
        elif is_parameter or value.operation is not None:
            # Nothing has watched it, so its contents may have changed.
            value = self._activations.make_opaque(value, storage)

        if is_parameter:
            if storages.has_other_writer(storage):
                call.is_replayable = False
            elif not value.saves:
                value.is_parameter = True
                value.version_counter = storages.version_counter_of(base)
                value.version = tensor_info.version_of(base)
                call.is_replayable = call.is_replayable and not hasattr(base, ZERO_3_MARK)
        elif storages.may_seal(storage):
            value.is_sealed = storages.seal(tensor)
        return value

    def _record_write(self, call: CurrentCall, tensor: Tensor) -> None:
        """The call is about to write this tensor in place, so its storage gets a new value."""
        storage = None
        old = None
        if self._is_plain(tensor):
            storage = tensor.untyped_storage()
            self._activations.on_write(tensor)
            ref = self._ledger.find(storage)
            old = None if ref is None else ref.value
        if old is None or storage is None:
            self.oldest_written = OUTSIDE
            call.is_replayable = False
            return
        made_at = old.number if old.result_index >= 0 else OUTSIDE
        self.oldest_written = min(self.oldest_written, made_at)
        if old.is_parameter:
            call.is_replayable = False
        if old.is_sharded or any(old is new for new, _ in call.results):
            return  # Its shards are gathered again, or the call is given this storage twice.
        is_small_source = old.operation is None and old.is_sealed and old.nbytes <= _SMALL_BYTES
        new = self._activations.before_write(old, storage, keeps_old=is_small_source)
        if old.operation is None and old.held is None:
            call.is_replayable = False  # Nothing could bring the old contents back.
        new.number = call.number
        new.result_index = len(call.overwritten)
        call.overwritten.append(old)
        call.results.append((new, tensor))

    def _leave_out_statistics(
        self, call: CurrentCall, traits: OperatorTraits, args: Any, kwargs: Any
    ) -> None:
        """In training, batch norm is replayed without the running statistics that it updates."""
        if traits.training is not None and not traits.training.of(args, kwargs):
            return
        for argument in traits.statistics:
            tensor = argument.of(args, kwargs)
            if tensor is None:
                continue
            self.oldest_written = OUTSIDE
            if self._is_plain(tensor):
                self._activations.on_write(tensor)
            if argument.position < len(args):
                view = call.args[argument.position]
                call.args[argument.position] = None
            else:
                view = call.kwargs[argument.name]
                call.kwargs[argument.name] = None
            if view is not None and call.inputs.pop(view.value, None) is not None:
                self._activations.make_opaque(view.value, tensor.untyped_storage())

    def _make_inputs_opaque(self, call: CurrentCall) -> None:
        """The call may write any input without saying so. Each one becomes a new source."""
        for value, tensor in list(call.inputs.items()):
            if value in call.overwritten or value.is_sharded or value.is_parameter:
                continue
            del call.inputs[value]
            new = self._activations.make_opaque(value, tensor.untyped_storage())
            if call.is_on_side_stream:
                new.is_movable = False

    def _note_resized(self, call: CurrentCall) -> None:
        """An `out` argument may have grown, and then the call cannot be repeated as it was."""
        for value, tensor in call.results[: len(call.overwritten)]:
            nbytes = tensor.untyped_storage().nbytes()
            if value.storage_ref is not None and nbytes != value.storage_ref.nbytes:
                self._ledger.resize(value.storage_ref, nbytes)
                call.is_replayable = False

    def _is_plain(self, tensor: Tensor) -> bool:
        """Whether it is a dense tensor on the kind of device that is recorded."""
        if self._device_type == "cuda":  # `is_cuda` is faster than `device`.
            return tensor.is_cuda and tensor_info.is_dense(tensor)
        return tensor.device.type == self._device_type and tensor_info.is_dense(tensor)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an operator's argument or result. It is several times as fast as a pytree."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []
