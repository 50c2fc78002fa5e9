"""Haversack's algorithms: NumPy and Numba only, with no gRPC, torch or I/O.

This package is internal; programs use `haversack`.
"""

# Changes whenever some request may get a different plan. Ranks that disagree about what to
# recompute can hang a job, so a registration accepts plans only from its own revision.
REVISION = 3
