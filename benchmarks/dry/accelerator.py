"""Gives the autograd engine an accelerator whose context, streams and events do nothing."""

import ctypes
import importlib.util
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".cpp")


def load() -> None:
    if "torch" in sys.modules:
        raise ImportError("import the dry run before torch, which looks for accelerators only once")
    spec = importlib.util.find_spec("torch")
    assert spec is not None
    torch = Path(str(spec.origin)).parent
    library = Path(sys.prefix, "dry-accelerator.so")
    if not library.exists() or library.stat().st_mtime < _SOURCE.stat().st_mtime:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        links = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["c++", *flags, str(_SOURCE), *links, "-o", str(library)], check=True)
    stub = ctypes.CDLL(str(library))
    # Between the two, since torch installs its own guard as it loads.
    importlib.import_module("torch")
    stub.install()
