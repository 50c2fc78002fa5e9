"""Compile caches that hold no graph and no plan, but need not build every kernel again."""

import getpass
import itertools
import string
import tempfile
from pathlib import Path

_KERNELS = Path(tempfile.gettempdir(), f"haversack-test-kernels-{getpass.getuser()}")
# Inductor files source and binaries under two characters of their content's hash, in base 32.
_FOLDERS = ["locks", *map("".join, itertools.product(string.ascii_lowercase + "234567", repeat=2))]


def with_shared_kernels(cache):
    """Prepares a folder for TORCHINDUCTOR_CACHE_DIR, and returns its name.

    In an empty one, inductor first spends up to 20 s on finding the CPU's vector instructions.
    """
    cache.mkdir(parents=True, exist_ok=True)
    if not (cache / "locks").exists():
        for name in _FOLDERS:
            (_KERNELS / name).mkdir(parents=True, exist_ok=True)
            (cache / name).symlink_to(_KERNELS / name)
    return str(cache)
