"""Brings the calls of uncompiled blocks, and of `checkpoint`, to the latest registration.

Blocks are looked for when a module is first called with gradients, and again after each new
optimizer. At all other times only the blocks themselves are touched. Dynamo is shown none of this,
so a model that it traces compiles as it would without Haversack.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from haversack.pytorch.compat import modules, patches
from haversack.pytorch.runtime.blocks import structure


class Listener(Protocol):
    """What receives the diverted calls of blocks, whole models and `checkpoint`."""

    compiles_models: bool

    def call_block(self, module: nn.Module, entry: Entry, args: Any, kwargs: Any) -> Any: ...

    def call_model(self, module: nn.Module, entry: Entry, args: Any, kwargs: Any) -> Any: ...

    def logits_made(self, logits: int) -> None:
        """An uncompiled head has computed this many logits, in its first call."""

    def call_checkpoint(self, function: Any, args: Any, kwargs: Any) -> Any: ...

    def compiler_starts(self) -> None:
        """Dynamo is about to trace a frame."""

    def forgiving(self) -> Any:
        """A context in which a fault of Haversack's does not stop the job."""


@dataclass(eq=False)
class Entry:
    """A module whose calls are diverted: a block, a whole model to compile, or an output head."""

    name: str
    stack: int
    """The id of the block's container. Dynamo traces the blocks of one stack with the same code."""
    diversion: modules.Call
    is_model: bool = False
    is_flat: bool = False
    is_head: bool = False
    is_used: bool = False
    """Whether a call of the module was followed, so that it stays diverted whatever Dynamo does."""
    is_retired: bool = False
    """Whether the module is no longer diverted, mostly because Dynamo traces it."""


_listeners: list[Listener | None] = []
_entries: weakref.WeakKeyDictionary[nn.Module, Entry] = weakref.WeakKeyDictionary()
_patched, _watch = ExitStack(), list[ExitStack]()


@contextmanager
def install(listener: Listener | None) -> Iterator[None]:
    """Installations nest. Under None, blocks run as they are written."""
    if listener and not any(_listeners):
        _patch()
    _listeners.append(listener)
    _start_watching()
    try:
        yield
    finally:
        _listeners.pop()
        if not any(_listeners):
            _stop_watching()
            _patched.close()
            for module, entry in _entries.items():
                _set_diverted(module, entry, False)
            _entries.clear()


def note_traced(inputs: Sequence[Any]) -> None:
    """Stop diverting the unused stacks whose weights are among the inputs of a Dynamo graph."""
    given = set(map(id, inputs))
    unused = [(module, entry) for module, entry in _entries.items() if not entry.is_used]
    stacks = {e.stack for m, e in unused if not given.isdisjoint(map(id, m.parameters()))}
    for _, entry in unused:
        entry.is_retired |= entry.stack in stacks


def forget_tracing(model: nn.Module) -> None:
    """Divert the model's blocks again, since it runs uncompiled from now on."""
    for module in model.modules():
        if (entry := _entries.get(module)) is not None:
            entry.is_retired = entry.is_model
            _set_diverted(module, entry, not entry.is_model)


def _patch() -> None:
    add_weights, replicate = patches.ADD_WEIGHTS.stock, patches.REPLICATE.stock
    compile_frame = patches.COMPILE_FRAME.stock

    @modules.not_traced
    def adding_weights(*args: Any, **kwargs: Any) -> Any:
        _start_watching()
        return add_weights(*args, **kwargs)

    def replicating(module: nn.Module) -> Any:
        replica = replicate(module)
        if (entry := _entries.get(module)) is not None:
            _set_diverted(replica, entry, False)  # Its calls would go to the original.
        return replica

    def compiling(*args: Any, **kwargs: Any) -> Any:
        _discover()
        if listener := _listeners[-1]:
            listener.compiler_starts()
        _divert_unused(False)
        try:
            return compile_frame(*args, **kwargs)
        finally:
            _divert_unused(True)

    def checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
        if (listener := _listeners[-1] if _listeners else None) is None:
            return patches.CHECKPOINT.stock(function, *args, **kwargs)
        return listener.call_checkpoint(function, args, kwargs)

    _patched.enter_context(patches.ADD_WEIGHTS.by(adding_weights))
    _patched.enter_context(patches.REPLICATE.by(replicating))
    _patched.enter_context(patches.COMPILE_FRAME.by(compiling))
    _patched.enter_context(modules.replacing_checkpoint(checkpoint))


def _start_watching() -> None:
    if _watch or not any(_listeners):
        return
    stock = patches.MODULE_CALL.stock

    @modules.not_compiled
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and next(module.parameters(), None) is not None:
            _discover()
        return stock(module, *args, **kwargs)

    _watch.append(ExitStack())
    _watch[0].enter_context(patches.MODULE_CALL.by(call))


def _stop_watching() -> None:
    while _watch:
        _watch.pop().close()


@modules.not_traced
def _discover() -> None:
    listener = _listeners[-1] if _watch else None
    _stop_watching()
    if listener is None:
        return
    with listener.forgiving():
        for found in (blocks := structure.all_blocks()):
            stack = id(found.owners[-1] if found.owners else found.module)
            for owner in (*found.owners, *[found.module][: found.is_flat]):
                if listener.compiles_models and not _is_parallel_wrapper(owner):
                    _add(owner, type(owner).__name__, id(owner), is_model=True)
            _add(found.module, found.name, stack, is_flat=found.is_flat)
        for head in structure.heads_of(blocks):
            _add(head, "head", id(head), is_head=True)


def _is_parallel_wrapper(module: nn.Module) -> bool:
    kinds = nn.DataParallel, nn.parallel.DistributedDataParallel
    return isinstance(module, kinds) or modules.unwrapped(module) is not module


def _add(module: nn.Module, name: str, stack: int, **how: bool) -> None:
    if (entry := _entries.get(module)) is not None:
        entry.is_flat |= how.get("is_flat", False)
    elif modules.diversion(module) is None:
        # Weakly, or deleting a model would no longer free its memory at once.
        diversion = functools.partial(_diverted, weakref.ref(module))
        # A module with a parametrized weight is copied attribute by attribute, this one included.
        vars(diversion)["__deepcopy__"] = lambda _: None
        _entries[module] = entry = Entry(name, stack, diversion, **how)
        _set_diverted(module, entry, True)


@modules.not_compiled
def _diverted(reference: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    module = reference()
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or modules.is_under_dynamo():
        return modules.undiverted(module)(*args, **kwargs)
    entry, listener = _entries.get(module), _listeners[-1] if _listeners else None
    if entry is None or listener is None:
        return modules.undiverted(module)(*args, **kwargs)
    if entry.is_head:
        entry.is_retired = True
        _set_diverted(module, entry, False)
        results = modules.undiverted(module)(*args, **kwargs)
        listener.logits_made(results.numel() if isinstance(results, torch.Tensor) else 0)
        return results
    call = listener.call_model if entry.is_model else listener.call_block
    return call(module, entry, args, kwargs)


def _divert_unused(is_diverted: bool) -> None:
    for module, entry in _entries.items():
        if not entry.is_used:
            _set_diverted(module, entry, is_diverted and not entry.is_retired)


def _set_diverted(module: nn.Module, entry: Entry, is_diverted: bool) -> None:
    """The script may have compiled the module since."""
    if modules.diversion(module) in (None, entry.diversion):
        modules.divert(module, entry.diversion if is_diverted else None)
