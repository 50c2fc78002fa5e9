"""The way without user namespaces: the kernel refuses writes, devices and connections.

Landlock guards the files and the devices, and a seccomp filter the rest. The filter cannot read a
path, so it asks the keeper about each connection, and about each call that changes a file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct
import threading
from pathlib import Path
from typing import NamedTuple

from . import linux, mirror, seccomp, shared_memory
from .shared_memory import Change

_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_REMOVE_FILE = 1 << 5
_MAKE_REGULAR_FILE = 1 << 8
_CHANGE_FOLDER = 0x1FF << 4
"""To remove an entry, or to make one of any kind."""
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_SCOPE_SIGNALS = 1 << 1
_GET_VERSION = 1
_RULE_PATH_BENEATH = 1

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_AT_FDCWD = -100
_MAX_PATH_BYTES = 4096
_SOCKET_TYPE_MASK = 0xF
_CHANGES_OF_METADATA = (
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat", "file_setattr"),
    *("setxattr", "lsetxattr", "fsetxattr", "setxattrat"),
    *("removexattr", "lremovexattr", "fremovexattr", "removexattrat"),
)


class _PathArgument(NamedTuple):
    """The places of a path among a system call's arguments."""

    name: int
    folder: int | None = None
    """The descriptor that a relative path starts from. With None, it is the working directory."""


_NAME_ALONE = _PathArgument(0)
_NAME_IN_FOLDER = _PathArgument(1, folder=0)
_OPENS = {"open": _NAME_ALONE, "openat": _NAME_IN_FOLDER}
"""Their flags follow the name."""
_WRITES = {"creat": {"created": _NAME_ALONE}, "truncate": {"written": _NAME_ALONE}}
"""For each call: the argument that has each field of its `Change`."""
_CHANGES_OF_NAMES = {
    "unlink": {"removed": _NAME_ALONE},
    "unlinkat": {"removed": _NAME_IN_FOLDER},
    "rename": {"removed": _NAME_ALONE, "created": _PathArgument(1)},
    "renameat": {"removed": _NAME_IN_FOLDER, "created": _PathArgument(3, folder=2)},
    "renameat2": {"removed": _NAME_IN_FOLDER, "created": _PathArgument(3, folder=2)},
    # A file could be written through its new name.
    "link": {"written": _NAME_ALONE, "created": _PathArgument(1)},
    "linkat": {"written": _NAME_IN_FOLDER, "created": _PathArgument(3, folder=2)},
}
"""Unlike the calls above, they act on a symbolic link itself."""


class Confinement:
    """The keeper makes it and supervises it, and the script's process enters it."""

    def __init__(self, scratch: Path, writable: list[Path]) -> None:
        version = _version()
        self._own_folders = [scratch, *writable]
        self._ruleset = _ruleset(version, self._own_folders)
        self.mirror = mirror.Mirror(scratch, writable)
        self.shared_memory = shared_memory.SharedMemory(self._own_folders)
        self._rules = _filter_rules(version)
        self._keepers_end, self._scripts_end = socket.socketpair()

    def enter(self) -> None:
        self.mirror.enter()
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        linux.call("landlock_restrict_self", self._ruleset, 0)
        listener = seccomp.install(self._rules)
        socket.send_fds(self._scripts_end, [b"1"], [listener])
        os.close(listener)

    def supervise(self) -> None:
        self._scripts_end.close()
        _, listeners, _, _ = socket.recv_fds(self._keepers_end, 1, 1)
        if listeners:
            threading.Thread(target=self._serve, args=listeners, daemon=True).start()

    def _serve(self, listener: int) -> None:
        while True:
            with contextlib.suppress(OSError):  # The caller was killed or interrupted.
                request = seccomp.receive(listener)
                if request.call == "connect":
                    error = 0 if self._is_own_socket(request) else errno.ECONNREFUSED
                else:
                    error = 0 if self._may_change(request) else errno.EACCES
                seccomp.answer(listener, request, error)

    def _may_change(self, request: seccomp.Request) -> bool:
        """False for others' files in shared memory. Landlock decides about all the rest."""
        try:
            change = self._prepare_change(request)
        except (OSError, OverflowError):
            return True
        return self.shared_memory.allow(change)

    def _prepare_change(self, request: seccomp.Request) -> Change:
        """Have the mirror copy a file that is about to be written."""
        if request.call in _OPENS:
            argument = _OPENS[request.call]
            flags = request.arguments[argument.name + 1]
            path = _read_path(request, argument)
            self.mirror.prepare_write(path, truncates=bool(flags & os.O_TRUNC))
            path = Path(os.path.realpath(path))
            return Change(created=path) if flags & os.O_CREAT else Change(written=path)
        paths = {}
        for field, argument in (_WRITES | _CHANGES_OF_NAMES)[request.call].items():
            path = _read_path(request, argument)
            if request.call in _WRITES:
                paths[field] = Path(os.path.realpath(path))
            else:
                paths[field] = Path(os.path.realpath(path.parent), path.name)
        return Change(**paths)

    def _is_own_socket(self, request: seccomp.Request) -> bool:
        """A data loader's workers pass their tensors through a socket in the temporary folder."""
        _, address, length = request.arguments[:3]
        try:
            name = request.read(address, min(length, _MAX_PATH_BYTES))[2:].partition(b"\0")[0]
            path = os.path.realpath(Path(f"/proc/{request.thread}/cwd", os.fsdecode(name)))
        except (OSError, OverflowError):
            return False
        is_abstract = not name
        return not is_abstract and mirror.is_within(Path(path), self._own_folders)


def _read_path(request: seccomp.Request, argument: _PathArgument) -> Path:
    """The path by which the keeper reaches what the caller has named."""
    descriptor = _AT_FDCWD if argument.folder is None else request.arguments[argument.folder]
    is_from_cwd = descriptor & 0xFFFFFFFF == _AT_FDCWD & 0xFFFFFFFF
    folder = "cwd" if is_from_cwd else f"fd/{descriptor}"
    name = request.read(request.arguments[argument.name], _MAX_PATH_BYTES).partition(b"\0")[0]
    return Path(f"/proc/{request.thread}", folder, os.fsdecode(name))


def _version() -> int:
    return linux.call("landlock_create_ruleset", None, 0, _GET_VERSION)


def _ruleset(version: int, own_folders: list[Path]) -> int:
    guarded = _READ_FILE | _WRITE_FILE | _CHANGE_FOLDER
    if version >= 2:
        guarded |= _MOVE_BETWEEN_FOLDERS
    if version >= 3:
        guarded |= _TRUNCATE
    scopes = _SCOPE_SIGNALS if version >= 6 else 0
    attributes = struct.pack("QQQ", guarded, 0, scopes)
    ruleset = linux.call("landlock_create_ruleset", attributes, len(attributes), 0)

    def allow(path: Path, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            rule = struct.pack("=Qi", rights & guarded, descriptor)
            linux.call("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule, 0)
        finally:
            os.close(descriptor)

    use_file = _READ_FILE | _WRITE_FILE | _TRUNCATE
    # A GPU can be driven through a device that is open for reading, so /dev is left out.
    shared = {path: _READ_FILE for path in Path("/").iterdir() if path.name != "dev"}
    shared |= {Path("/dev", name): use_file for name in _DEVICES}
    shared[shared_memory.FOLDER] = use_file | _MAKE_REGULAR_FILE | _REMOVE_FILE
    for path, rights in shared.items():
        with contextlib.suppress(OSError):
            allow(path, rights)
    for output in (1, 2):  # So that /dev/stdout opens. A pipe needs no rule, and takes none.
        with contextlib.suppress(OSError):
            allow(Path(f"/proc/self/fd/{output}").resolve(), _WRITE_FILE | _TRUNCATE)
    for folder in own_folders:
        allow(folder, guarded)
    return ruleset


def _filter_rules(version: int) -> list[seccomp.Rule]:
    rule = seccomp.Rule
    refuse = seccomp.fail_with(errno.EACCES)
    is_unix = seccomp.Test(0, socket.AF_UNIX)
    rules = []

    # Only Unix sockets that must connect before they send.
    for name in ("socket", "socketpair"):
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            is_connected = seccomp.Test(1, kind, _SOCKET_TYPE_MASK)
            rules.append(rule(name, seccomp.ALLOW, (is_unix, is_connected)))
        rules.append(rule(name, refuse))
    rules.append(rule("connect", seccomp.ASK))

    # These would get past the filter.
    rules.append(rule("io_uring_setup", seccomp.fail_with(errno.ENOSYS)))
    rules.append(rule("openat2", seccomp.fail_with(errno.ENOSYS)))

    # Before its third version, Landlock lets any file be truncated.
    if version < 3:
        rules.append(rule("truncate", refuse))
        for name, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                truncates = seccomp.Test(flags, mode | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC)
                rules.append(rule(name, refuse, (truncates,)))
    for name, argument in _OPENS.items():
        for flag in (os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC):
            rules.append(rule(name, seccomp.ASK, (seccomp.Test(argument.name + 1, flag, flag),)))
    rules += [rule(name, seccomp.ASK) for name in (*_WRITES, *_CHANGES_OF_NAMES)]

    # Landlock does not guard modes, owners and times. Such calls succeed and do nothing, since
    # copying a file makes them. `Path.touch` creates a file only if setting its time has failed.
    touches_by_name = (seccomp.Test(0, _AT_FDCWD), seccomp.Test(2, 0))
    rules.append(rule("utimensat", refuse, touches_by_name))
    rules += [rule(name, seccomp.PRETEND) for name in _CHANGES_OF_METADATA]
    return rules
