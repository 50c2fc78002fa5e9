"""Has another process compile the planner's kernels, while PyTorch traces the job's first graph.

They reach this one through Numba's cache. A thread would not do, since Numba holds the GIL.
"""

import functools
import os
import subprocess
import sys

from haversack import resources
from haversack.wire.peak import PLAN_PEAK

_PACKAGE = "haversack_solver.peak"
_running: dict[int, "subprocess.Popen[bytes]"] = {}


@functools.cache
def start() -> None:
    """Once, and by one rank of a node."""
    if os.environ.get("LOCAL_RANK", "0") != "0" or resources.cpu_count() < 2:
        return
    from haversack_solver import jit  # Numba takes half a second to import.

    if PLAN_PEAK.solver and jit.are_worth_caching(_PACKAGE):
        # The path leaves out the folders that add code to each Python that a job starts.
        code = f"import sys; sys.path[:] = {sys.path!r}; import {_PACKAGE}.solver as s; s.warm_up()"
        environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
        quiet = subprocess.DEVNULL
        _running[os.getpid()] = subprocess.Popen(
            [sys.executable, "-c", code], env=environment, stdin=quiet, stdout=quiet, stderr=quiet
        )


def wait() -> None:
    """If it has failed, this process compiles them itself."""
    if process := _running.pop(os.getpid(), None):
        process.wait()
