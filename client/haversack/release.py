"""Tells this code from any other in a cache key. Installs from git can share a version."""

import functools
import hashlib
from pathlib import Path

from haversack._version import __version__


@functools.cache
def release() -> str:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return f"haversack {__version__}+{hashlib.sha256(source).hexdigest()[:12]}"
