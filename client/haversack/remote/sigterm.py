"""Lets the courier know that SIGTERM has ended a job, without changing how the job ends.

A handler in Python would run only when the main thread next runs bytecode, so a job that hangs in
a collective could no longer be stopped. `faulthandler` has one in C. It writes to a pipe, and then
lets the signal take its course. The courier looks only at whether anything was written.
"""

import contextlib
import faulthandler
import os
import re
import signal
import threading
from pathlib import Path

_pipe: tuple[int, int] | None = None
_forking = threading.local()


def reading_end() -> int:
    return _ends()[0]


def watch() -> None:
    """Install the handler. A job that has its own, now or later, keeps that instead.

    `faulthandler` installs its handler only once. So a script that sets its own later, and then
    calls `faulthandler.register` for SIGTERM, gets no traceback.
    """
    if _has_default_action():
        faulthandler.register(signal.SIGTERM, _ends()[1], all_threads=False, chain=True)


def _has_default_action() -> bool:
    """Ask Linux, which also knows of handlers that were set from C. False if it cannot say."""
    try:
        status = Path("/proc/self/status").read_text(errors="replace")
    except OSError:
        return False
    masks = [int(mask, 16) for mask in re.findall(r"^Sig(?:Cgt|Ign):\s*(\w+)", status, re.M)]
    sigterm_bit = 1 << (signal.SIGTERM - 1)
    return bool(masks) and not any(mask & sigterm_bit for mask in masks)


def _ends() -> tuple[int, int]:
    global _pipe
    if _pipe is None:
        _pipe = _new_pipe()
    return _pipe


def _new_pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def _before_fork() -> None:
    """A child inherits the handler, so its signals must wait until it has a pipe of its own."""
    _forking.mask = None
    if _pipe is not None:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    mask = getattr(_forking, "mask", None)
    if mask is not None and signal.SIGTERM not in mask:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _in_child() -> None:
    with contextlib.suppress(OSError):
        if _pipe is not None:
            for new, inherited in zip(_new_pipe(), _pipe, strict=True):
                os.dup2(new, inherited, inheritable=False)
                os.close(new)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
