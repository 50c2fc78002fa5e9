"""The one place where a solve gets memory and learns that it should stop.

Accounting here gives each request a true peak and a hard limit without a process of its own.
A workspace can refuse or cancel a solve. It never changes the answer.
"""

import contextlib
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from haversack_solver.errors import Cancelled, OutOfWorkspace

# Arrays from this size up are mapped directly, because malloc keeps freed blocks of up to 32 MiB.
_MAPPED_BYTES = 1 << 20
# Pages go back in steps of this size, since `madvise` holds the GIL.
_DISCARD_BYTES = 1 << 25
# The kernel may promise more than exists, and then kill the process when the pages are touched.
_MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@dataclass(frozen=True)
class Footprint:
    """What a solve will ask of its workspace, known from the request alone."""

    least: int
    """Bytes that it certainly needs."""
    most: int
    """Bytes that are certainly enough."""
    threads: int = 1
    """Threads that it can keep busy."""


class Workspace:
    """The memory, threads and cancel flag of one solve."""

    def __init__(
        self,
        limit: int | None = None,
        *,
        threads: int = 1,
        grow: Callable[[int], int] | None = None,
    ) -> None:
        """When the total needed passes `limit`, `grow` is given it and returns a new limit."""
        self.limit = limit
        self.threads = threads
        self.held_bytes = 0
        self.peak_bytes = 0
        self._grow = grow
        self._cancelled = False
        self._arrays: dict[int, tuple[NDArray[Any], mmap.mmap | None]] = {}

    def cancel(self) -> None:
        """Make the solve raise `Cancelled` soon. Safe from any thread."""
        self._cancelled = True

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled("the solve was cancelled")

    def require(self, nbytes: int) -> None:
        """Raise `OutOfWorkspace` unless `nbytes` more could be held."""
        self.check()
        needed = self.held_bytes + nbytes
        if self.limit is not None and needed > self.limit:
            if self._grow is not None:
                self.limit = self._grow(needed)
            if needed > self.limit:
                raise OutOfWorkspace(needed, self.limit)
        if needed > _MACHINE_BYTES:
            raise OutOfWorkspace(needed, _MACHINE_BYTES)

    def charge(self, nbytes: int) -> None:
        """Account for memory that does not come from `empty`, until the enclosing `scope` ends."""
        self.require(nbytes)
        self.held_bytes += nbytes
        if self.held_bytes > self.peak_bytes:
            self.peak_bytes = self.held_bytes

    def charge_briefly(self, nbytes: int) -> None:
        """Account for memory that is given back before the workspace is next asked for any."""
        self.charge(nbytes)
        self.held_bytes -= nbytes

    def empty(self, length: int, dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised array, valid until it is released or the enclosing `scope` ends."""
        nbytes = length * np.dtype(dtype).itemsize
        self.charge(nbytes)
        try:
            pages = _map(nbytes) if nbytes >= _MAPPED_BYTES else None
            array: NDArray[Any] = np.ndarray(length, dtype, pages)
        except (MemoryError, OSError):
            self.held_bytes -= nbytes
            raise OutOfWorkspace(self.held_bytes + nbytes, self.held_bytes) from None
        self._arrays[id(array)] = array, pages
        return array

    def release(self, array: NDArray[Any]) -> None:
        """Give back an array from `empty`. Its pages go at once, whoever still refers to it."""
        _, pages = self._arrays.pop(id(array))
        self.held_bytes -= array.nbytes
        if pages is not None:
            for start in range(0, len(pages), _DISCARD_BYTES):
                pages.madvise(mmap.MADV_DONTNEED, start, _DISCARD_BYTES)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """On leaving, by any route, give back all that was allocated or charged inside.

        What was allocated outside must not be released inside.
        """
        return _Scope(self)


class _Scope:
    """A class, because a generator takes twice as long to enter and leave."""

    __slots__ = ("_held", "_outer", "_workspace")

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def __enter__(self) -> None:
        workspace = self._workspace
        self._held, self._outer = workspace.held_bytes, workspace._arrays
        workspace._arrays = {}

    def __exit__(self, *_: object) -> None:
        workspace = self._workspace
        for array, pages in list(workspace._arrays.values()):
            if pages is not None:
                workspace.release(array)
        workspace.held_bytes, workspace._arrays = self._held, self._outer


def _map(nbytes: int) -> mmap.mmap:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    # Huge pages are far quicker to fault in and to free. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
