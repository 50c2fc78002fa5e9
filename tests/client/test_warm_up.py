"""Another process compiles the planner's kernels for a fresh install."""

import os
import subprocess
import sys

import pytest

from haversack import resources

SCRIPT = """
from haversack import warm_up
from haversack_solver import jit
from haversack_solver.peak import solver

warm_up.start()
warm_up.wait()
solver.warm_up()
print(sum(len(kernel.stats.cache_misses) for kernel in jit.KERNELS))
"""


@pytest.mark.slow
@pytest.mark.skipif(resources.cpu_count() < 2, reason="it needs a core of its own")
def test_the_job_finds_every_kernel_in_the_cache(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables) == b"0\n"
