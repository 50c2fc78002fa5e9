"""Lets Numba load kernels from a folder that it cannot write to.

A kernel that is missing there is compiled at every start. The image has them all, because each
solver's `warm_up` must run every kernel.
"""

from numba.core.caching import UserProvidedCacheLocator


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]  # Numba is untyped.
    def ensure_cache_path(self) -> None:
        """Numba's own version tries a write, and ignores the whole cache if that fails."""
