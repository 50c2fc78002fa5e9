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
    def __init__(self, device: torch.device, undo: ExitStack) -> None:
        module: Any = torch.get_device_module(device)
        self._file: Path | None = None
        self._claimed: object = None
        # A job without a temporary folder or a user's name is simply taken to be alone.
        with contextlib.suppress(OSError, KeyError):
            name = f"haversack-{getpass.getuser()}-{module.get_device_properties(device).uuid}"
            file = Path(tempfile.gettempdir(), name, f"{uuid.uuid4().hex}.json")
            file.parent.mkdir(mode=0o700, exist_ok=True)
            undo.callback(_remove, file)
            undo.enter_context(_lock_of(file))
            self._file = file
            self.claim(None, module.memory_allocated(device))

    def claim(self, size: int | None, held: int) -> None:
        """`held` is what this job has on the device at the least."""
        if self._file and (size,) != self._claimed:
            self._claimed = (size,)
            with contextlib.suppress(OSError):
                (partial := self._file.with_suffix(".new")).write_text(json.dumps([size, held]))
                partial.replace(self._file)

    def share_of(self, total: int, taken: int) -> int:
        """An equal part of the device, and what others need less of. `taken` is not this job's."""
        # One that holds more than is taken is on another device of the same name.
        claims = [size or total for size, held in self._claims() if held <= taken]
        return total - sum(min(size, total // (len(claims) + 1)) for size in claims)

    def _claims(self) -> list[tuple[int | None, int]]:
        claims = []
        for file in self._file.parent.glob("*.json") if self._file else ():
            with contextlib.suppress(OSError, TypeError, ValueError):
                if file != self._file and _is_alive(file):
                    size, held = json.loads(file.read_text())
                    claims.append((size and int(size), int(held)))
        return claims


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
