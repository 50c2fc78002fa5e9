"""Makes deferred tensors whole before a C++ extension is called with them.

An extension's function asks a tensor for its pointer with no operator in between, and a deferred
tensor has none. Python's profile hook sees such a call coming, though not its arguments. So the
calling frame's variables are made whole, and so are the latest tensors, which may have no name.

The hook slows Python down. It is on only in the first pass that defers a width, from the seed to
the backward pass. If it has to act, that width is never deferred again.

A thread has one such hook. A profiler that has it keeps it, and calls are then not seen.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterator
from types import FrameType
from typing import Any

from haversack.pytorch.compat import dynamo

# The tensors that one expression may have made, as in `kernel(logits[:, 1:].float())`.
_LATEST = 4
# How many operators may lie between such an expression and the call.
_MAX_OPERATORS = 8
# What pybind11 binds a function to. Its newer releases have a type of their own for that.
_BINDINGS = "PyCapsule", "pybind11"


class ExtensionWatch:
    def __init__(self) -> None:
        self._latest: deque[tuple[weakref.ref[Any], int]] = deque(maxlen=_LATEST)
        self._tensor_type: type | None = None
        """The type of the deferred tensors, while the hook is on."""
        self._operators = 0

    def start(self, tensor_type: type) -> None:
        if sys.getprofile() is None:
            self._tensor_type = tensor_type
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        self._tensor_type = None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def after_operator(self, has_buffers: bool) -> None:
        """Stop once no deferred tensor is left. An evaluation has no backward pass to stop it."""
        self._operators += 1
        if self._tensor_type is not None and not has_buffers:
            self.stop()

    def note(self, tensor: Any) -> None:
        if self._tensor_type is not None:
            self._latest.append((weakref.ref(tensor), self._operators))

    @dynamo.untraced
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not _is_foreign(function):
            return
        if self._tensor_type is None:  # Another thread has ended the pass.
            self.stop()
            return
        recent = [
            each() for each, count in self._latest if self._operators - count < _MAX_OPERATORS
        ]
        found: list[Any] = [
            each for each in (*recent, *_variables(frame)) if type(each) is self._tensor_type
        ]
        for each in found:
            each.buffer.make_whole()
            each.buffer.seed.width.give_up()


def _is_foreign(function: Any) -> bool:
    """Whether it is an extension's, or one of the few of PyTorch's that skip the dispatcher."""
    if not type(function.__self__).__name__.startswith(_BINDINGS):
        return bool(function.__name__ == "_to_dlpack")
    takes_tensors = "Tensor" in (function.__doc__ or "")  # pybind11 writes the signature there.
    return takes_tensors and (function.__module__ or "torch").partition(".")[0] != "torch"


def _variables(frame: FrameType) -> Iterator[Any]:
    """And what those hold, if they are containers, as a model's output is."""
    for value in list(frame.f_locals.values()):
        yield value
        if issubclass(type(value), dict):
            yield from dict.values(value)
        elif issubclass(type(value), list | tuple):
            yield from value
