"""Keeps a job's profile beside PyTorch's compile cache, and in its folder of recordings."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from pathlib import Path

import torch

from haversack.pytorch.compat import runtime
from haversack.recordings import steps
from haversack.settings import Settings
from haversack.step.notices import Notices
from haversack.step.profile import Profile
from haversack_solver.errors import Error


class ProfileFiles:
    """The controller's `Store`, as one JSON file for each script, command line and rank."""

    def __init__(self, settings: Settings, overhead: int) -> None:
        self._file, self._recordings = _file_for(settings, overhead), settings.record
        self._notices = Notices(raises=False)

    def load(self) -> Profile | None:
        """A job that is recorded starts afresh, so that all its graphs are planned."""
        with contextlib.suppress(OSError, Error):
            return None if self._recordings else steps.load(self._file)
        return None

    def save(self, profile: Profile, is_final: bool) -> None:
        if is_final:
            with contextlib.suppress(OSError):
                steps.write(profile, self._file)
        if self._recordings and profile.microbatches:
            try:
                steps.write(profile, self._recordings / f"step-{os.environ.get('RANK', 0)}.json")
            except OSError as error:
                self._notices.once("record", f"the step could not be recorded: {error}")


def _file_for(settings: Settings, overhead: int) -> Path:
    """Named by all that tells one job from another. The overhead stands for its allocator."""
    script = b""
    with contextlib.suppress(OSError, IndexError):
        script = Path(sys.argv[0]).read_bytes()
    ranks = [os.environ.get(name) for name in ("RANK", "WORLD_SIZE")]
    job = repr(
        (
            settings.cache_key(),
            settings.memory,
            overhead,
            torch.__version__,
            sys.argv,
            ranks,
            script,
        )
    )
    name = hashlib.sha256(job.encode()).hexdigest()[:24]
    return runtime.cache_folder() / "haversack" / f"{name}.json"
