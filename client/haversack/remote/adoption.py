"""Hides the courier from a script that is its container's process 1, and so has adopted it.

Such a script may call `os.wait()` until no child is left. The courier ends only after the script,
so that would never return. These calls therefore fail when only couriers are left, as they would
without Haversack.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_WAITS_FOR_ANY_CHILD: dict[str, Callable[..., bool]] = {
    "wait": lambda: True,
    "wait3": lambda options: True,
    "wait4": lambda pid, options: pid == -1,
    "waitpid": lambda pid, options: pid == -1,
    "waitid": lambda idtype, pid, options: idtype == os.P_ALL,
}
_hidden_groups: set[int] = set()


def hide(process_group: int) -> None:
    if os.getpid() != 1:
        return
    if not _hidden_groups:
        for name, is_for_any_child in _WAITS_FOR_ANY_CHILD.items():
            setattr(os, name, _without_couriers(getattr(os, name), is_for_any_child))
    _hidden_groups.add(process_group)


def _without_couriers(
    stock: Callable[..., Any], is_for_any_child: Callable[..., bool]
) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wait(*args: Any, **kwargs: Any) -> Any:
        if is_for_any_child(*args, **kwargs) and _has_only_couriers():
            raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))
        return stock(*args, **kwargs)

    return wait


def _has_only_couriers() -> bool:
    groups = set(_groups_of_children())
    return bool(groups) and groups <= _hidden_groups


def _groups_of_children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # The process has just ended.
            _state, parent, group, *_ = status.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(group)
