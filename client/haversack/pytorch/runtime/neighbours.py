"""The other jobs under Haversack on the same device.

Each would otherwise take all that is free. So each keeps a file that says what is enough for it, in
a folder named after the device, and holds a lock beside that file for as long as it lives.
"""

from __future__ import annotations

import contextlib
import getpass
import json
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import torch


class Neighbours:
    """This job's claim on a device, and its share given the claims of other jobs."""

    def __init__(self, device: torch.device, undo: ExitStack) -> None:
        module: Any = torch.get_device_module(device)
        self._file: Path | None = None
        self._claimed = ""
        identity = str(module.get_device_properties(device).uuid)
        if not identity.strip("0-"):
            return  # A driver that names no device leaves no way to tell two apart.
        # A job without a temporary folder or a user's name is taken to be alone too.
        with contextlib.suppress(OSError, KeyError):
            folder = Path(tempfile.gettempdir(), f"haversack-{getpass.getuser()}-{identity}")
            folder.mkdir(mode=0o700, exist_ok=True)
            undo.callback(_remove, file := folder / f"{uuid.uuid4().hex}.json")
            undo.enter_context(_lock_of(file))
            self._file = file
            self.claim(None)

    def claim(self, size: int | None) -> None:
        """Tell the other jobs how many bytes are enough for this one. None asks for all."""
        if self._file and (text := json.dumps(size)) != self._claimed:
            self._claimed = text
            with contextlib.suppress(OSError):
                (partial := self._file.with_suffix(".new")).write_text(text)
                partial.replace(self._file)

    def share_of(self, total: int) -> int:
        """This job's bytes: an equal part of the device, plus what others leave of their parts."""
        claims = []
        for file in self._file.parent.glob("*.json") if self._file else ():
            with contextlib.suppress(OSError, TypeError, ValueError):
                if file != self._file and _is_alive(file):
                    claims.append(int(json.loads(file.read_text()) or total))
        return total - sum(min(size, total // (len(claims) + 1)) for size in claims)


def _lock_of(file: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(file.with_suffix(".lock"), timeout=0, thread_local=False)


def _is_alive(file: Path) -> bool:
    try:
        with _lock_of(file):
            _remove(file)
    except filelock.Timeout:
        return True
    return False


def _remove(file: Path) -> None:
    for each in (file, file.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            each.unlink()
