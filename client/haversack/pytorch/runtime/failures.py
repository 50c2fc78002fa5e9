"""What happens when a job runs out of memory all the same."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

import torch

_NOTED = "haversack_is_noted"


def add_note(error: BaseException, note: Callable[[], str]) -> None:
    """Add a note to an out-of-memory error, once. It joins the message, which is what is logged."""
    if isinstance(error, torch.OutOfMemoryError) and _NOTED not in vars(error):
        vars(error)[_NOTED] = True
        error.args = (f"{error}\n\n{note()}",)


@contextmanager
def before_traceback(tell: Callable[[BaseException], None]) -> Iterator[None]:
    """Call `tell` on an uncaught error. One in uncompiled code passes no frame of Haversack's."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        tell(error)
        earlier(kind, error, trace)

    sys.excepthook = hook
    try:
        yield
    finally:
        if sys.excepthook is hook:
            sys.excepthook = earlier


def rewinder(device: torch.device) -> Callable[[], object]:
    """Puts the device's generator back to where it is now, so that a second try draws the same."""
    generator = torch.get_device_module(device).default_generators[device.index or 0]
    offset = generator.get_offset()
    return lambda: generator.set_offset(offset)
