"""How this package uses Numba: three decorators, records, scratch space and 128-bit comparison.

Compiled code cannot allocate, so all its memory comes from a workspace. It cannot be interrupted
either, so a kernel does a bounded amount of work and returns to Python, which checks for
cancellation and receives Ctrl-C. Everything here also runs under `NUMBA_DISABLE_JIT=1`.
"""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])

Array: TypeAlias = NDArray[Any]
Record: TypeAlias = Any
"""One element of an array of `record(...)`. Kernels receive it by reference."""

KERNELS: list[Any] = []
"""Every kernel defined so far."""

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_cache_has_failed = False


def kernel(function: F) -> F:
    """Compile a function that Python calls, and keep it on disk if the cache works."""
    # Numba notices changes only in the kernel's own file. The name is part of the cache key, so
    # this makes a change to a helper or a constant in another file count too.
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename).parent)
    compiled = numba.njit(**_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        try:
            compiled._cache = _Cache(function)  # What `cache=True` does, with our class.
        except (RuntimeError, OSError) as error:
            _warn_once("has no folder that can be written to", error)
    KERNELS.append(compiled)
    return cast(F, compiled)


def helper(function: F) -> F:
    """Compile a function that only compiled code may call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """A helper that is copied into its callers. A call would copy all the arrays of a state."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def fill_cache(package: str, warm_up: Callable[[], None]) -> None:
    """Calls `warm_up` if a cache lacks kernels of this package. Processes take turns at that."""
    import fcntl  # Windows has none.

    own = (each for each in KERNELS if each.__module__.startswith(package))
    caches = [each._cache for each in own if isinstance(getattr(each, "_cache", None), _Cache)]
    if not any(cache.is_empty() for cache in caches):
        return
    folder = os.open(caches[0].cache_path, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if any(cache.is_empty() for cache in caches):
            warm_up()
    finally:
        os.close(folder)


def record(**fields: type[np.generic]) -> np.dtype[Any]:
    """A structured type. Kernels read its fields as attributes, and Python by subscript."""
    # Uncompiled kernels need np.record for the attributes. It is much slower to pass around.
    scalar = np.record if numba.config.DISABLE_JIT else np.void
    return np.dtype((scalar, np.dtype(list(fields.items()), align=True)))


@helper
def carve(scratch: Array, length: int, dtype: Any) -> tuple[Array, Array]:
    """Split an array of `length` elements off the start of some bytes. Returns it and the rest."""
    end = length * scratch[:0].view(dtype).itemsize
    return scratch[:end].view(dtype), scratch[end:]


class _Cache(FunctionCache):  # type: ignore[misc]  # Numba is untyped.
    """Numba's own lets a full disk or a damaged file raise from the call of a kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._files = f"*.{function.__qualname__}-*.nb[ic]"

    def is_empty(self) -> bool:
        return not any(Path(self.cache_path).glob(self._files))

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception as error:  # Unpickling a damaged file can raise anything.
            self._discard("cannot be read", error)
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            self._discard("cannot be written", error)

    def _discard(self, fault: str, error: Exception) -> None:
        _warn_once(f"in {self.cache_path} {fault}", error)
        # The code goes with the index, or a new index could point at another signature's.
        with contextlib.suppress(OSError):
            for file in Path(self.cache_path).glob(self._files):
                file.unlink(missing_ok=True)


def _warn_once(fault: str, error: Exception) -> None:
    global _cache_has_failed
    if not _cache_has_failed:
        _cache_has_failed = True
        # Logged, because `warnings.warn` would stop a job that runs under `-W error`.
        logging.getLogger("haversack").warning(
            f"Numba's cache {fault} ({type(error).__name__}: {error}). Haversack compiles its "
            "kernels instead, which can take a minute. NUMBA_CACHE_DIR names another folder."
        )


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
