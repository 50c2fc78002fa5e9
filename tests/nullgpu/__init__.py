"""The null CUDA runtime: runs an unedited script on torch's CUDA build, with no GPU.

    python -m tests.nullgpu MIB [-m module] script.py ...

It stands for an H100 of so many MiB. Everything above the CUDA runtime is real, but no kernel runs:
docs/cuda.md says what that can show. It needs a C compiler, Triton and a build for CUDA 13.

Triton's compiler is slow. NULLGPU_QUICK=1 leaves its kernels out, and with them the autotuner.
"""

import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

CONTEXT_MIB = 520
"""What each process takes of the device before its first tensor, as in null.c."""

_FOLDER = Path(__file__).parent
_CALLERS = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")


def variables(mib):
    """Those that put a process on a null device of this size."""
    library = _library()
    paths = [str(_FOLDER / "startup"), os.environ.get("PYTHONPATH")]
    return {
        "NULLGPU_MIB": str(mib),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def _library():
    """null.c, and a stub that reports success for every other function that torch may call."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source, headers = _FOLDER / "null.c", torch.parent / "nvidia/cu13/include"
    compilers_headers = torch.parent / "triton/backends/nvidia/include"
    digest = hashlib.sha256(source.read_bytes() + bytes(torch)).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"nullgpu-{os.getuid()}-{digest}", "libcuda.so.1")
    if library.exists():
        return library
    callers = [torch / f"lib/lib{name}.so" for name in _CALLERS]
    undefined = subprocess.check_output(["nm", "-Du", *callers], text=True)
    names = {*re.findall(r" U ((?:__)?cu(?:da|blas)?[A-Z]\w+)", undefined)}
    names |= {*re.findall(r"\b(cu[A-Z]\w+)\b", (headers / "cuda.h").read_text())}
    library.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        stubs, built = Path(scratch, "stubs.c"), Path(scratch, library.name)
        lines = (f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in names)
        stubs.write_text("".join(sorted(lines)))
        flags = ["-O1", "-w", "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"]
        flags += [f"-I{compilers_headers}"]
        subprocess.run(["cc", *flags, source, stubs, "-o", built], check=True)
        built.replace(library)
    return library
