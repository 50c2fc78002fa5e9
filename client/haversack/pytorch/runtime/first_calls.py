"""What a compiled graph was called with, so that a second call can give the same results.

The script may overwrite an input between the passes, even through `.data`. The recorder tells of
such a write beforehand. The old values are then copied, if the call has to run again or if they are
small. Otherwise the call can no longer be dropped.

The recorder does not hear of a write by an extension's kernel. So tiny inputs that the script may
keep, such as buffers, are copied at the call. A call that saves too little to afford that is never
dropped.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from haversack.pytorch.compat import autograd_state, kernel_settings, storages, tensor_info
from haversack.pytorch.eager.recorder import ZERO_3_MARK
from haversack.pytorch.eager.values import layout_of
from haversack.pytorch.runtime.devices import is_accelerator, setter_of
from haversack.pytorch.runtime.saved_parameters import has_moved

# An input this small is always held, or copied before a write.
_TINY_BYTES = 64 << 10
# The copies that a call makes at once may take this share of what it saves, and these bytes more.
_COPIED_SHARE = 1 / 32
_COPIED_BYTES = 4 << 10
# An input this small is copied as soon as its call is dropped.
_SMALL_BYTES = 1 << 20
_waiting: set[weakref.ref[FirstCall]] = set()
"""Unlike a `WeakSet`, it can be copied while another thread adds to it."""
_latest: deque[weakref.ref[FirstCall]] = deque(maxlen=4)
"""The last few calls. Each new call checks whether their parameters have left the device."""


def _waiting_calls() -> list[FirstCall]:
    return [call for reference in _waiting.copy() if (call := reference()) is not None]


def any_is_dropped() -> bool:
    return any(call.is_dropped for call in _waiting_calls())


def reads(storage: UntypedStorage) -> bool:
    """Whether a second run of any call would read this storage. Any thread may ask."""
    return any(call.reads(storage) for call in _waiting_calls())


def before_write(storage: UntypedStorage) -> None:
    for call in _waiting_calls():
        call.before_write(storage)


def ignore_writes(storage: UntypedStorage) -> None:
    """The storage is about to get the values back that it had at the calls."""
    for call in _waiting_calls():
        call.forget(storage)


def before_step(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer's fused kernels may write without the recorder seeing it."""
    for call in _waiting_calls():
        call.before_step(stepped_by(optimizer))


def stepped_by(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    """The parameters that its next step changes."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return (each for each in parameters if each.grad is not None)


class _Input:
    """A tensor that the call was given."""

    __slots__ = (
        "_held",
        "_layout",
        "_nbytes",
        "_requires_grad",
        "_storage",
        "_version",
        "counter",
        "is_copy",
    )

    def __init__(self, tensor: Tensor, is_held: bool) -> None:
        """Unless it `is_held`, it does not keep its memory alive."""
        self._requires_grad = tensor.requires_grad
        self._version = tensor_info.version_of(tensor)
        self._held: Tensor | None = None
        self.is_copy = False
        self.counter: Tensor
        """A tensor that shares the input's version counter."""
        if is_held:
            self._held = tensor.detach()
            self.counter = self._held
        else:
            self.counter = storages.version_counter_of(tensor)
            self._storage = weakref.ref(tensor.untyped_storage())
            self._nbytes = tensor.untyped_storage().nbytes()
            self._layout = layout_of(tensor)

    def _whole_storage(self) -> UntypedStorage | None:
        """None if it has been freed or shrunk. A new tensor would grow it, with any values."""
        storage = self._storage()
        return storage if storage is not None and storage.nbytes() >= self._nbytes else None

    def peek(self) -> Tensor | None:
        """The input, or None if it has been freed."""
        if self._held is not None:
            return self._held
        storage = self._whole_storage()
        return None if storage is None else storages.tensor_on(storage, *self._layout)

    @property
    def is_intact(self) -> bool:
        is_alive = self._held is not None or self._whole_storage() is not None
        return is_alive and tensor_info.version_of(self.counter) == self._version

    def hold(self) -> None:
        self._held = self.peek()

    def copy(self) -> None:
        tensor = self.peek()
        assert tensor is not None
        if not tensor_info.is_dense(tensor):
            copy = tensor.clone()
        elif _span_bytes(tensor) > tensor.untyped_storage().nbytes():
            return  # FSDP has freed it, and will gather it again.
        else:
            # The compiled code expects the same strides, so any gaps are copied too.
            flat = tensor.as_strided([tensor_info.spanned_elements(tensor)], [1])
            copy = flat.clone().as_strided(tensor.shape, tensor.stride())
        self._held = copy
        self.counter = copy
        self._version = tensor_info.version_of(copy)
        self.is_copy = True

    def argument(self) -> Tensor:
        assert self._held is not None
        return self._held.detach().requires_grad_(self._requires_grad)


class FirstCall:
    """The arguments and the settings of one call. Use it with the dispatch modes off."""

    def __init__(
        self,
        args: Sequence[Any],
        device: torch.device,
        has_draws: bool,
        saved_bytes: int,
        max_held_bytes: int,
    ) -> None:
        """Make it before the call.

        Args:
            args: The call's arguments.
            device: The device that it runs on.
            has_draws: Whether the graph draws random numbers.
            saved_bytes: What the call will save for its backward pass.
            max_held_bytes: How much of the inputs may be kept alive only for a second run.
        """
        self._device = device
        self._spare_bytes = max_held_bytes
        self._bytes_for_copies = _COPIED_BYTES + int(_COPIED_SHARE * saved_bytes)
        self._refilled: set[int] = set()
        """The identities of the storages that will get their values back, as under FSDP."""
        self._is_broken = False
        """Whether something has happened that rules out a second run."""
        self._saved: set[int] | None = None
        """Once the call is dropped: the identities of the storages that autograd had saved."""
        self.activation_bytes = 0
        """The bytes of the inputs that an earlier operator has computed."""
        self._args = [self._note(each) if isinstance(each, Tensor) else each for each in args]
        self._inputs = [each for each in self._args if type(each) is _Input]
        self._parameters = [
            (own, given.counter)
            for own, given in zip(args, self._args, strict=True)
            if type(own) is nn.Parameter and given is not None and not given.is_copy
        ]
        """Each parameter, with an alias of the data that it had at the call."""
        self._by_storage: dict[int, list[_Input]] | None = None
        self._settings = kernel_settings.of_graphs()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}  # A graph on any device may have CPU operators too.
        ]
        generators = _generators(device) if has_draws else []
        self._random_states = [(each, each.get_state()) for each in generators]
        for earlier in _latest:
            if (call := earlier()) is not None:
                call._let_go_if_moved()
        _latest.append(weakref.ref(self))
        _waiting.add(weakref.ref(self, _waiting.discard))

    def _let_go_if_moved(self) -> None:
        """A library may move each layer's parameters off the device, so do not keep them there.

        A call that has been dropped cannot do without them.
        """
        if not self.is_dropped and self._parameters and has_moved(*self._parameters[0]):
            self._is_broken = True
            self._args = []
            self._inputs = []
            self._parameters = []
            self._by_storage = None

    def _note(self, tensor: Tensor) -> _Input | None:
        loses_sign_in_copy = tensor.is_conj() or tensor.is_neg()
        if tensor.is_inference() or hasattr(tensor, ZERO_3_MARK) or loses_sign_in_copy:
            self._is_broken = True
            return None
        if not tensor_info.is_dense(tensor):
            return _Input(tensor, is_held=True)
        storage = tensor.untyped_storage()
        # FSDP1 passes views of its flat parameter.
        if isinstance(tensor, nn.Parameter) or isinstance(storages.base_of(tensor), nn.Parameter):
            given = _Input(tensor, is_held=True)
            may_change_unseen = storages.has_other_writer(storage)
        else:
            given = _Input(tensor, is_held=self._can_afford(storage.nbytes()))
            may_change_unseen = storages.has_other_writer(storage) or not storages.may_seal(storage)
            if tensor.grad_fn is not None:
                self.activation_bytes += storage.nbytes()
            elif _span_bytes(tensor) <= _TINY_BYTES:
                self._copy_at_once(given, _span_bytes(tensor))
                return given
        if may_change_unseen:
            self._keep_values(given)
        return given

    def _copy_at_once(self, given: _Input, nbytes: int) -> None:
        self._bytes_for_copies -= nbytes
        if self._bytes_for_copies >= 0:
            given.copy()
        else:
            self._is_broken = True

    def _can_afford(self, nbytes: int) -> bool:
        """Whether so many more bytes may be held. If so, they come off the spare bytes."""
        if nbytes > self._spare_bytes:
            return nbytes <= _TINY_BYTES
        self._spare_bytes -= nbytes
        return True

    def _keep_values(self, given: _Input) -> None:
        """The input is about to change. Copy it, or else give up on a second run."""
        tensor = given.peek()
        if tensor is None or not given.is_intact:
            return
        if self.is_dropped or self._can_afford(_span_bytes(tensor)):
            given.copy()
        else:
            self._is_broken = True

    @property
    def is_dropped(self) -> bool:
        return self._saved is not None

    @property
    def is_repeatable(self) -> bool:
        """Whether all the inputs are still there, and unchanged."""
        self._let_go_if_moved()
        return not self._is_broken and all(each.is_intact for each in self._inputs)

    def hold(self) -> None:
        """Keep all the inputs alive from now on."""
        for each in self._inputs:
            each.hold()

    def dropped(self, saved_identities: set[int]) -> None:
        """Copy the small inputs that autograd had not saved, in case of an unseen write."""
        self._saved = saved_identities
        for identity, inputs in list(self._inputs_by_storage().items()):
            if identity in saved_identities:
                continue
            for each in inputs:
                tensor = each.peek()
                if tensor is not None and _span_bytes(tensor) <= _SMALL_BYTES:
                    each.copy()
        self._by_storage = None

    def reads(self, storage: UntypedStorage) -> bool:
        return not self._is_broken and storages.identity(storage) in self._inputs_by_storage()

    def before_write(self, storage: UntypedStorage) -> None:
        if not self._is_broken:
            for each in self._inputs_by_storage().pop(storages.identity(storage), ()):
                self._keep_values(each)

    def forget(self, storage: UntypedStorage) -> None:
        self._refilled.add(storages.identity(storage))
        if self._by_storage is not None:
            self._by_storage.pop(storages.identity(storage), None)

    def before_step(self, parameters: Iterable[Tensor]) -> None:
        """An optimizer is about to change these parameters."""
        for parameter in parameters:
            for storage in tensor_info.storages_of(parameter, self._device):
                identity = storages.identity(storage)
                if self._saved is None or identity not in self._saved:
                    self.before_write(storage)
                elif identity in self._inputs_by_storage():
                    # Autograd too would refuse a saved tensor that has changed, so make no copy.
                    self._is_broken = True

    def _inputs_by_storage(self) -> dict[int, list[_Input]]:
        by_storage = self._by_storage
        if by_storage is None:
            by_storage = defaultdict(list)
            for each in self._inputs:
                for storage in _storages_of(each.peek(), self._device):
                    if storages.identity(storage) not in self._refilled:
                        by_storage[storages.identity(storage)].append(each)
            self._by_storage = by_storage
        return by_storage

    def arguments(self) -> list[Any]:
        if not self.is_repeatable:
            raise autograd_state.modified_in_place(
                "an input that Haversack recomputes a graph from"
            )
        return [each.argument() if type(each) is _Input else each for each in self._args]

    @contextlib.contextmanager
    def with_settings(self) -> Iterator[None]:
        """Restore autocast and the kernels' settings, to run the graph or to compile it."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(autograd_state.as_a_plain_forward())
            stack.enter_context(kernel_settings.in_force(self._settings))
            for kind, dtype, is_enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled=is_enabled))
            yield

    @contextlib.contextmanager
    def with_draws(self) -> Iterator[None]:
        """Restore the generators, so that the same random numbers are drawn."""
        with contextlib.ExitStack() as stack:
            for generator, state in self._random_states:
                setter = setter_of(generator)
                stack.callback(setter.set_state, setter.get_state())
                setter.set_state(state)
            yield


def _span_bytes(tensor: Tensor) -> int:
    elements = (
        tensor_info.spanned_elements(tensor) if tensor_info.is_dense(tensor) else tensor.numel()
    )
    return elements * tensor.itemsize


def _storages_of(tensor: Tensor | None, device: torch.device) -> list[UntypedStorage]:
    if tensor is None:
        return []
    if tensor_info.is_dense(tensor):
        return [tensor.untyped_storage()]
    return tensor_info.storages_of(tensor, device)


def _generators(device: torch.device) -> list[torch.Generator]:
    generators = [torch.default_generator]
    if is_accelerator(device):
        generators.append(torch.get_device_module(device).default_generators[device.index or 0])
    return generators
