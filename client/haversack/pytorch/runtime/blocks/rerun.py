"""One checkpointed call: lets go of what it saved, and runs it again when that is needed.

All is held until the call has ended, which is no more than its backward pass will hold. Until then
nothing is lost if the block turns out to be unsafe.
"""

from __future__ import annotations

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from haversack.errors import warn
from haversack.pytorch.compat import modules, runtime
from haversack.pytorch.offload.saved import Offloaded, Shipment
from haversack.pytorch.runtime.blocks import arguments
from haversack.pytorch.runtime.blocks.ambient import Ambient, without_cast_cache
from haversack.pytorch.runtime.blocks.hooks import Hooks
from haversack.pytorch.runtime.blocks.state import State
from haversack_solver.errors import Error


class _Nesting(threading.local):
    """How many blocks the current thread is inside."""

    depth = 0


_nesting = _Nesting()


def is_in_block() -> bool:
    return _nesting.depth > 0


@contextmanager
def in_block() -> Iterator[None]:
    """What is called meanwhile is a part of the block, and no call of its own."""
    _nesting.depth += 1
    try:
        yield
    finally:
        _nesting.depth -= 1


class Freed(NamedTuple):
    """The memory that a checkpoint has freed by dropping saved tensors."""

    storages: tuple[int, ...]
    """The bytes of each freed storage, in the order in which they were saved."""
    places: tuple[float, ...]
    """The share of the saved tensors that must be let go of to free each."""
    copied: frozenset[int]
    """The ids of the arguments that are held as copies."""


class _Slot:
    """What autograd holds in the place of a saved tensor, so that the tensor can be dropped."""

    __slots__ = ("__weakref__", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.version = runtime.version_of(tensor)


class _Enough(Exception):
    """The rest of the block saves nothing, so it need not run."""


class Rerun:
    """The checkpoint of one call, built on saved-tensor hooks.

    `given` are the call's `args` and `kwargs`, and `own` the block's modules, with itself first.
    With no modules, this is the script's own checkpoint, whose side effects are repeated just as
    they are without Haversack.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        given: tuple[Any, Any],
        own: Sequence[nn.Module],
        device: torch.device,
        on_trouble: Callable[[str], None],
    ) -> None:
        self._function, self._device, self._on_trouble = function, device, on_trouble
        self._arguments, tensors, shared = arguments.kept(given)
        self.state = State(own, [function, *shared] if own else ())
        self.hooks = Hooks(own[1:], self.state) if own else None
        own_generators = [*self.state.generators, *(self.hooks.generators if self.hooks else ())]
        self._ambient, self._context = Ambient(device, own_generators), contextvars.copy_context()
        self._slots: list[weakref.ref[_Slot]] = []
        self._layouts: list[object] = []
        self._is_checked = False
        self._dropped = 0
        """How many of the first slots are let go of. The second run ends after them."""
        self._watched = [(t, runtime.version_of(t)) for t in (*self.state.tensors, *tensors)]
        """What the second run reads, each with its version."""
        self._saved_anyway: set[int] = set()
        """The ids of the watched tensors that the block as written saves, which must not change."""
        self._offloaded: Offloaded | None = None

    def first_run(self, args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(saved_tensors_hooks(self._pack, self._unpack))
            stack.enter_context(without_cast_cache())
            if self.hooks:
                stack.enter_context(self.hooks.in_first_run())
            results = self._function(*args, **kwargs)
        self._ambient.forget_unused()
        return results

    def changed(self) -> list[Tensor]:
        """The block's arguments, weights and large buffers that were changed in place."""
        return [t for t, version in self._watched if runtime.version_of(t) != version]

    def trial_run(self) -> tuple[Any, bool]:
        """Run again, and keep nothing. Returns the results, and whether the same would be saved."""
        layouts: list[object] = []
        with saved_tensors_hooks(lambda tensor: layouts.append(_layout(tensor)), _not_kept):
            return self._context.copy().run(self._run_again), layouts == self._layouts

    def keep(self) -> None:
        """Give up the checkpoint, and hold the saved tensors as if the block had run as written."""
        self._watched, self._arguments, self._offloaded = [], None, None
        del self.state, self.hooks

    def let_go(self, share: float, args: Any, kwargs: Any, results: Any) -> Freed:
        """Drop the first `share` of the saved tensors, and return what that has freed."""
        saved = {
            id(storage): (weakref.ref(storage), storage.nbytes(), number / len(self._slots))
            for number, reference in enumerate(self._slots, 1)
            for storage in self._storages(getattr(reference(), "tensor", None))
        }
        self._dropped = round(share * len(self._slots))
        self._drop()
        self._saved_anyway = {
            id(tensor) for tensor, _ in self._watched if self._is_among(tensor, saved)
        }
        given = arguments.tensors_in((args, kwargs))
        # A block that saves its input will have its result saved by the next one anyway.
        passes_on = any(self._is_among(tensor, saved) for tensor in given)
        returned = [] if passes_on else arguments.tensors_in(results)
        held = {id(storage) for tensor in returned for storage in self._storages(tensor)}
        gone = [rest for key, (ref, *rest) in saved.items() if key in held or ref() is None]
        freed = tuple(int(size) for size, _ in gone), tuple(place for _, place in gone)
        for node in {tensor.grad_fn for tensor in arguments.tensors_in(results)} - {None}:
            cast(Any, node).register_prehook(functools.partial(_check, weakref.ref(self)))
        if self.hooks is None:  # PyTorch's checkpoint saves its positional tensors, and no others.
            self._saved_anyway = set(map(id, self._arguments[0]))
            self._watched = [each for each in self._watched if id(each[0]) in self._saved_anyway]
            return Freed(*freed, frozenset())
        self.state.let_go_of_graphs()
        return Freed(*freed, self._copy_inputs(given))

    def offload(self, place: int, shipment: Shipment) -> None:
        """Move the call's input tensor at this position to the host, until the second run."""
        kept = arguments.tensors_in(self._arguments)[place : place + 1]
        if kept and not self._offloaded and (offloaded := shipment.send(old := kept[0])):
            self._offloaded, new = offloaded, offloaded.stand_in
            self._arguments = arguments.copied(self._arguments, lambda t: new if t is old else t)
            self._watched = [(new if t is old else t, version) for t, version in self._watched]
            self._saved_anyway = {id(new) if key == id(old) else key for key in self._saved_anyway}

    def before_change(self, weights: set[int]) -> None:
        """Recompute now if an optimizer is about to change weights that the second run reads.

        Under autocast the block saves only their casts, so a backward pass may still follow.
        """
        touched = {id(tensor) for tensor, _ in self._watched} & weights
        if touched and touched.isdisjoint(self._saved_anyway):
            self._restore()
            self.keep()

    def check(self) -> None:
        """Raise or warn if a tensor that the second run reads has changed.

        This runs once, as the call's backward pass begins, since an optimizer may step during it.
        """
        was_checked, self._is_checked = self._is_checked, True
        for tensor in () if was_checked else self.changed():
            if id(tensor) in self._saved_anyway:
                raise runtime.modified_in_place(tensor)
            warn(
                "a tensor that a checkpointed block reads was changed before its backward pass, so "
                "this step's gradients may differ. That block runs as it is written from now on"
            )
            self._on_trouble("a tensor that it reads changes before its backward pass")

    def _copy_inputs(self, given: list[Tensor]) -> frozenset[int]:
        """Copy the inputs that the block as written does not save: the script may change them."""
        copies: dict[int, Tensor] = {}
        originals = set()
        pairs = zip(given, arguments.tensors_in(self._arguments), strict=False)
        for original, kept in pairs:
            is_free = id(kept) not in self._saved_anyway and not isinstance(kept, nn.Parameter)
            if is_free and runtime.is_alias(original, kept):
                copies[id(kept)] = _shared_copy(original)
                originals.add(id(original))
        self._arguments = arguments.copied(self._arguments, lambda t: copies.get(id(t), t))
        self._watched = [
            (t, version) for t, version in self._watched if id(t) not in copies and not t.grad_fn
        ]
        return frozenset(originals)

    def _storages(self, tensor: Tensor | None) -> list[Any]:
        return [] if tensor is None else runtime.storages_of(tensor, self._device)

    def _is_among(self, tensor: Tensor, saved: dict[int, Any]) -> bool:
        return any(id(s) in saved and saved[id(s)][0]() is s for s in self._storages(tensor))

    def _pack(self, tensor: Tensor) -> _Slot:
        self._slots.append(weakref.ref(slot := _Slot(tensor)))
        self._layouts.append(_layout(tensor))
        return slot

    @runtime.untraced
    def _unpack(self, slot: _Slot) -> Tensor:
        if slot.tensor is None:
            _drop_retained()
            self._restore()
            if runtime.is_in_backward() and runtime.keeps_graph():
                _retained.append(self)
                runtime.after_backward(_drop_retained)
        assert slot.tensor is not None
        if runtime.version_of(slot.tensor) != slot.version:
            raise runtime.modified_in_place(slot.tensor)
        return slot.tensor

    def _drop(self) -> None:
        self._is_checked = False
        for reference in self._slots[: self._dropped]:
            if slot := reference():
                slot.tensor = None

    def _restore(self) -> None:
        self.check()
        slots = [reference() for reference in self._slots[: self._dropped]]
        while slots and slots[-1] is None:
            slots.pop()
        pending = list(zip(slots, self._layouts, strict=False))[::-1]

        def fill(tensor: Tensor) -> Tensor:
            if pending:
                slot, layout = pending.pop()
                if layout != _layout(tensor):
                    raise _different()
                if slot is not None:
                    slot.fill(tensor)
            if not pending and modules.may_raise_in_hooks():
                raise _Enough
            return tensor.detach()

        collectives = modules.collectives_so_far()
        with suppress(_Enough), saved_tensors_hooks(fill, lambda kept: kept):
            self._context.copy().run(self._run_again)
        if pending:
            raise _different()
        for slot in filter(None, slots):  # A buffer that the run changed has its old version again.
            assert slot.tensor is not None
            slot.version = min(slot.version, runtime.version_of(slot.tensor))
        if modules.collectives_so_far() != collectives:
            self._on_trouble("it communicates with other ranks")

    def _for_second_run(self, tensor: Tensor) -> Tensor:
        if self._offloaded and tensor is self._offloaded.stand_in:
            return self._offloaded.take().requires_grad_()
        return arguments.without_history(tensor)

    def _run_again(self) -> Any:
        args, kwargs = arguments.copied(self._arguments, self._for_second_run)
        with ExitStack() as stack:
            for context in (torch.enable_grad(), in_block(), self._ambient.as_it_was()):
                stack.enter_context(context)
            stack.enter_context(without_cast_cache())
            if self.hooks:
                stack.enter_context(self.state.as_it_was())
                stack.enter_context(self.hooks.in_second_run())
            return self._function(*args, **kwargs)


# A backward pass with `retain_graph=True` frees nothing, so what was restored is dropped again.
_retained: list[Rerun] = []
# Blocks share the copy of an input that they share, such as a mask.
_copies: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


@runtime.untraced
def _check(reference: Callable[[], Rerun | None], _gradients: object) -> None:
    if not torch.compiler.is_compiling() and (rerun := reference()):
        rerun.check()


def _drop_retained() -> None:
    while _retained:
        _retained.pop()._drop()


def _shared_copy(tensor: Tensor) -> Tensor:
    key = id(tensor), runtime.version_of(tensor)
    copy = _copies.get(key)
    if copy is None or vars(copy)["haversack_original"]() is not tensor:
        _copies[key] = copy = arguments.private_copy(tensor)
        vars(copy)["haversack_original"] = weakref.ref(tensor)
    return copy


def _layout(tensor: Tensor) -> object:
    return tensor.dtype, tensor.dim() if tensor.is_nested else tensor.shape


def _not_kept(_: object) -> Tensor:
    raise Error("it runs a backward pass of its own")


def _different() -> Exception:
    return Error(
        "a checkpointed block saved other tensors when it ran again, so it depends on something "
        "that has changed since its forward pass"
    )
