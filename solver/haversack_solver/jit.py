"""How this package uses Numba: three decorators, record types and 128-bit comparison.

Compiled code cannot allocate, so all its memory comes from a workspace. It cannot be interrupted
either, so a kernel does a bounded amount of work and returns to Python, which checks for
cancellation and receives Ctrl-C. Everything here also runs under `NUMBA_DISABLE_JIT=1`.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])

Array: TypeAlias = NDArray[Any]
Record: TypeAlias = Any
"""One element of an array of `record(...)`. Kernels receive it by reference."""

KERNELS: list[Any] = []
"""Every kernel defined so far."""

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep it on disk if there is a writable cache."""
    # Numba notices changes only in the kernel's own file. The name is part of the cache key, so
    # this makes a change to a helper or a constant in another file count too.
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename).parent)
    try:
        compiled = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        compiled = numba.njit(**_OPTIONS)(function)
    KERNELS.append(compiled)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function that only compiled code may call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """A helper that is copied into its callers. A call would copy all the arrays of a state."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def record(**fields: type[np.generic]) -> np.dtype[Any]:
    """A structured type. Kernels read its fields as attributes, and Python by subscript."""
    # Uncompiled kernels need np.record for the attributes. It is much slower to pass around.
    scalar = np.record if numba.config.DISABLE_JIT else np.void
    return np.dtype((scalar, np.dtype(list(fields.items()), align=True)))


@functools.cache
def _digest(folder: Path) -> str:
    """Of this package, and of a folder outside it."""
    sources = sorted({*Path(__file__).parent.rglob("*.py"), *folder.glob("*.py")})
    text = b"".join(path.read_bytes() for path in sources if path.is_file())
    return hashlib.sha256(text).hexdigest()[:12]


def _product_less_in_python(a: int, b: int, c: int, d: int) -> bool:
    return int(a) * int(b) < int(c) * int(d)


def _product_less_in_llvm(_typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        a, b, c, d = (builder.sext(argument, ir.IntType(128)) for argument in arguments)
        return builder.icmp_signed("<", builder.mul(a, b), builder.mul(c, d))

    return numba.boolean(numba.int64, numba.int64, numba.int64, numba.int64), generate


product_less: Callable[[int, int, int, int], bool] = (
    _product_less_in_python if numba.config.DISABLE_JIT else intrinsic(_product_less_in_llvm)
)
"""Whether a * b < c * d, exactly, for any four int64. Only compiled code may call it."""
