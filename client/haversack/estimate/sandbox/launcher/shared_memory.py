"""Keeps a script under Landlock to its own files in /dev/shm.

Python's locks and torch's shared tensors are files there, and no variable moves them. So Landlock
has to allow writes to the whole folder, where people also keep data sets and checkpoints.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from . import mirror

FOLDER = Path("/dev/shm").resolve()


class Change(NamedTuple):
    """What one system call does to files, by their resolved paths."""

    written: Path | None = None
    created: Path | None = None
    removed: Path | None = None


class SharedMemory:
    def __init__(self, own_folders: list[Path]) -> None:
        """The script may change all that is in `own_folders`, even if they lie here."""
        self._own_folders = own_folders
        self._own_files: set[Path] = set()

    def allow(self, change: Change) -> bool:
        """Whether the script may make the change. If so, note which files are then its own."""
        paths = [path for path in change if path is not None and self._is_guarded(path)]
        if not all(map(self._may_change, paths)):
            return False
        if change.removed is not None:
            self._own_files.discard(change.removed)
        if change.created is not None and change.created in paths:
            self._own_files.add(change.created)
        return True

    def _is_guarded(self, path: Path) -> bool:
        return path.is_relative_to(FOLDER) and not mirror.is_within(path, self._own_folders)

    def _may_change(self, path: Path) -> bool:
        """The folder itself is opened to make a file without a name."""
        return path in self._own_files or path == FOLDER or not os.path.lexists(path)

    def remove_own_files(self) -> None:
        for path in self._own_files.copy():
            with contextlib.suppress(OSError):
                path.unlink()
