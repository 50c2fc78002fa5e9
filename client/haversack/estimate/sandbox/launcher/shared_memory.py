"""Keeps a script under Landlock to its own files in /dev/shm.

Python's locks and torch's shared tensors are files there, and no variable moves them. So Landlock
has to allow writes to the whole folder, where people also keep data sets and checkpoints.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

FOLDER = Path("/dev/shm").resolve()


class SharedMemory:
    def __init__(self) -> None:
        self._own_files: set[Path] = set()

    def claim(self, path: Path) -> bool:
        """Whether the script may change this resolved path. A name that is free becomes its own."""
        if not path.is_relative_to(FOLDER):
            return True
        if not os.path.lexists(path):
            self._own_files.add(path)
        return path in self._own_files or path == FOLDER

    def remove_own_files(self) -> None:
        for path in self._own_files.copy():
            with contextlib.suppress(OSError):
                path.unlink()
