"""Keeps the choice for a graph that PyTorch's cache will not keep, beside that cache.

It turns away any graph that enters `torch.autocast`, as most language models do. Inductor still
finds the code of both halves, and this spares the planning and the check.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from haversack.pytorch.compat import runtime
from haversack.pytorch.compat.compilation import Compilation
from haversack.pytorch.compat.partition import Partition
from haversack.recordings.documents import write_whole


def file_for(partition: Partition, compilation: Compilation) -> Path | None:
    """None if nothing may be kept."""
    if (identity := compilation.identity(partition.joint)) is None:
        return None
    name = hashlib.sha256(f"{identity}{partition.budget}".encode()).hexdigest()[:32]
    return runtime.cache_folder() / "haversack" / "graphs" / name


def read(file: Path | None) -> dict[str, Any] | None:
    """A file that is missing or damaged is None."""
    if file is not None:
        with contextlib.suppress(OSError, ValueError):
            digest, _, text = file.read_text(encoding="utf-8").partition("\n")
            if digest == _digest(text):
                return dict(json.loads(text))
    return None


def write(file: Path | None, entry: dict[str, Any]) -> None:
    if file is not None:
        with contextlib.suppress(OSError):
            write_whole(file, f"{_digest(text := json.dumps(entry))}\n{text}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
