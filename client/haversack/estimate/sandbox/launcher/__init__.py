"""Runs a command confined. It imports only the standard library, so that it starts quickly.

There are three processes. The launcher ends with its owner. Its child, the keeper, ends all that
the script has started once the script or the launcher has ended. The keeper's child is the script.

    namespaces     the preferred way: a private view of the files, and a network of its own
    landlock       the way without user namespaces: the kernel refuses what would do harm
    seccomp        refuses what Landlock cannot
    mirror         a copy of the working directory, where a script under Landlock may write
    shared_memory  keeps a script under Landlock to its own files in /dev/shm
    linux          the system calls that Python lacks
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from . import landlock, linux, namespaces

_CANNOT_CONFINE = 125
_CANNOT_START = 127
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
_OWNER_CHECK_SECONDS = 0.1


def main() -> None:
    # A signal to the group is for the script. The launcher and the keeper wait for theirs.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_SIGNALS, signal.SIGINT})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _exit_with(_launch)


def _launch() -> int:
    settings = json.loads(sys.argv[1])
    argv = sys.argv[2:]
    scratch = Path(settings["scratch"])
    writable = [Path(folder) for folder in settings["writable"]]
    parent = os.getppid()
    with contextlib.suppress(PermissionError):
        os.kill(settings["owner"], 0)  # Fails if the owner has already gone.

    if settings["way"] == "namespaces":
        view = namespaces.FileView(argv, scratch, writable)
        namespaces.unshare()
        keeper = _fork(partial(_keep_in_namespaces, view, argv))
    else:
        keeper = _fork(partial(_keep_under_landlock, argv, scratch, writable))

    # The kernel's own signal for a parent's death would come when the parent's thread ends.
    while True:
        received = signal.sigtimedwait(_SIGNALS, _OWNER_CHECK_SECONDS)
        if os.getppid() != parent or (received and received.si_signo == signal.SIGTERM):
            os.kill(keeper, signal.SIGTERM)
        ended, status = os.waitpid(keeper, os.WNOHANG)
        if ended:
            return _exit_code(status)


def _keep_in_namespaces(view: namespaces.FileView, argv: list[str]) -> int:
    """This is the first process of a PID namespace, so the kernel kills the others with it."""
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    view.enter()
    return _wait_for(_fork(partial(_execute, argv)))


def _keep_under_landlock(argv: list[str], scratch: Path, writable: list[Path]) -> int:
    linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGTERM)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    confinement = landlock.Confinement(scratch, writable)

    def start() -> int:
        confinement.enter()
        return _execute(confinement.mirror.redirect(argv))

    script = _fork(start)
    try:
        # It must outlive a signal to the group, to kill the processes that have left the group.
        os.setpgid(0, 0)
        confinement.supervise()
        return _wait_for(script)
    finally:
        _kill_descendants()
        confinement.shared_memory.remove_own_files()


def _execute(argv: list[str]) -> int:
    linux.drop_privileges()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"haversack: cannot start {argv[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_START


def _wait_for(script: int) -> int:
    """Also collects the orphans that end in the meantime."""
    while signal.sigwait(_SIGNALS) == signal.SIGCHLD:
        while True:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == script:
                return _exit_code(status)
            if not ended:
                break
    return 128 + signal.SIGTERM


def _kill_descendants() -> None:
    """The children of a killed process become this one's, and are killed in the next round."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> list[int]:
    children = []
    for process in Path("/proc").iterdir():
        if process.name.isdigit():
            with contextlib.suppress(OSError):
                fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
                if int(fields[1]) == os.getpid():
                    children.append(int(process.name))
    return children


def _exit_code(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _fork(function: Callable[[], int]) -> int:
    child = os.fork()
    if child == 0:
        _exit_with(function)
    return child


def _exit_with(function: Callable[[], int]) -> NoReturn:
    code = _CANNOT_CONFINE
    try:
        code = function()
    except Exception as error:
        print(f"haversack: cannot confine the script: {error}", file=sys.stderr)
    finally:
        os._exit(code)
