"""Confines a script, so that it changes no file, reaches no service and opens no GPU.

The kernel enforces this for the script and all that it starts. `launcher` says how.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from haversack_solver.errors import Error

# As a top-level package, the launcher starts without the cost of importing `haversack`.
_START = "import sys; sys.path.append(sys.argv.pop(1)); import launcher; launcher.main()"
_WAYS = ("namespaces", "landlock")
_CAVEAT = (
    "User namespaces do not work here, so the script runs in a mirror of its working directory: "
    "it cannot write to other folders or use TCP."
)
_REMOVAL_ATTEMPTS = 20


class CannotConfine(Error):
    """This system has no way to keep a script from doing harm."""


def check() -> str | None:
    """A caveat if only the weaker way of confining a script works here.

    Raises:
        CannotConfine: Neither way works.
    """
    return _CAVEAT if _way() == "landlock" else None


def command(argv: list[str], scratch: Path, writable: Sequence[Path]) -> list[str]:
    """The command line that runs `argv` confined, with the same environment and directory.

    It exits with the script's status, 128 + N for signal N, or 125 if it could not confine it.
    All that the script started is killed when the script, the command or this process ends.

    Args:
        argv: The script's command line.
        scratch: An empty folder for the writes that are thrown away. Delete it with `remove`.
        writable: Existing folders whose writes are real.
    """
    return _command(_way(), argv, scratch, writable)


def remove(scratch: Path) -> None:
    """Delete a scratch folder, whatever modes it has. Links in it are not followed."""
    # Processes that have just been killed may still be writing to it.
    for attempts_left in reversed(range(_REMOVAL_ATTEMPTS)):
        if not scratch.exists():
            return
        try:
            _unlock(scratch)
            shutil.rmtree(scratch)
        except OSError:
            if not attempts_left:
                raise
            time.sleep(0.05)


def _unlock(top: Path) -> None:
    folders = [top]
    while folders:
        folder = folders.pop()
        folder.chmod(0o700)
        with os.scandir(folder) as entries:
            folders += [Path(each) for each in entries if each.is_dir(follow_symlinks=False)]


def _command(way: str, argv: list[str], scratch: Path, writable: Sequence[Path]) -> list[str]:
    settings = {
        "way": way,
        "owner": os.getpid(),
        "scratch": str(scratch.resolve()),
        "writable": [str(folder.resolve()) for folder in writable],
    }
    here = str(Path(__file__).parent)
    return [sys.executable, "-I", "-S", "-c", _START, here, json.dumps(settings), *argv]


@functools.cache
def _way() -> str:
    """The first way that can run a command. Systems refuse at too many points to ask them."""
    if sys.platform != "linux":
        raise CannotConfine("only Linux can confine the script: use a Linux machine or WSL 2")
    reasons = []
    for way in _WAYS:
        scratch = Path(tempfile.mkdtemp(prefix="haversack-"))
        try:
            trial = subprocess.run(
                _command(way, [sys.executable, "-I", "-S", "-c", ""], scratch, []),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
        finally:
            remove(scratch)
        if trial.returncode == 0:
            return way
        last_line = trial.stderr.strip().rpartition("\n")[2]
        reason = last_line.removeprefix("haversack: cannot confine the script: ")
        reasons.append(reason or f"status {trial.returncode}")
    raise CannotConfine(
        f"the script cannot be kept from your files here ({'; '.join(reasons)}): allow user "
        "namespaces, or use Linux 5.13 or later with Landlock (in Docker, version 23 or later)"
    )
