"""The one suite that does not compare solvers: how long a new process takes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.knapsack.results import Result
from benchmarks.knapsack.solvers import AUTO

START_UP = "start-up"
_FIRST_SOLVE = """
import haversack
haversack.solve([(7919 * i) % 1009 + 1 for i in range(200)], range(500, 700), 50_000)
"""
_WARM_UP = "from haversack_solver.knapsack.solver import warm_up; warm_up()"


def start_up() -> Iterator[Result]:
    """Whole processes, from the start of Python to its exit."""
    for case, code in (("First solve", _FIRST_SOLVE), ("Every kernel", _WARM_UP)):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("no cache", "cache"):
                started = time.perf_counter()
                variables = {**os.environ, "NUMBA_CACHE_DIR": cache}
                subprocess.run([sys.executable, "-c", code], env=variables, check=True)
                yield Result(
                    START_UP, f"{case}, {state}", AUTO, seconds=time.perf_counter() - started
                )
