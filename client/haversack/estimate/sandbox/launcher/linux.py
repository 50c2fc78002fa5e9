"""The system calls that Python lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import struct

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_CAPABILITY_VERSION = 0x20080522
_FILE_CAPABILITIES = 0b11011
"""CAP_CHOWN, CAP_DAC_OVERRIDE, CAP_FOWNER and CAP_FSETID, by which root uses others' files."""

_NUMBERS = {
    # On x86-64 and on ARM64, which lacks the older calls.
    "chmod": (90, None),
    "chown": (92, None),
    "connect": (42, 203),
    "creat": (85, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "file_setattr": (469, 469),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "io_uring_setup": (425, 425),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pivot_root": (155, 41),
    "removexattr": (197, 14),
    "removexattrat": (466, 466),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "seccomp": (317, 277),
    "setxattr": (188, 5),
    "setxattrat": (463, 463),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
_MACHINES = ("x86_64", "aarch64")

_Argument = int | bytes | os.PathLike[str] | str | ctypes.Array[ctypes.c_char] | None
_libc = ctypes.CDLL(None, use_errno=True)


def number(name: str) -> int | None:
    """A system call's number, if this machine has the call."""
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise OSError(f"{machine} processors are not supported")
    return _NUMBERS[name][_MACHINES.index(machine)]


@functools.cache
def name_of(call_number: int) -> str:
    return next(name for name in _NUMBERS if number(name) == call_number)


def call(name: str, *arguments: _Argument) -> int:
    """Call the C library's function of this name, or the system call if it is listed above."""
    converted = [_convert(argument) for argument in arguments]
    if name in _NUMBERS:
        result: int = _libc.syscall(_convert(number(name)), *converted)
    else:
        result = getattr(_libc, name)(*converted)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _convert(argument: _Argument) -> object:
    if isinstance(argument, int):
        return ctypes.c_ulong(argument)
    if isinstance(argument, (str, os.PathLike)):
        return os.fsencode(argument)
    return argument


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def drop_privileges() -> None:
    """Give up for good the power to mount, to make devices and to change the system."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    _effective, permitted = struct.unpack_from("II", held)
    kept = permitted & _FILE_CAPABILITIES
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
