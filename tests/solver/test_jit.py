"""Compilation: the cache, warming up, and the same plans however Numba is set."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haversack_solver.jit import product_less
from haversack_solver.knapsack.arithmetic import worth
from haversack_solver.knapsack.solver import warm_up
from haversack_solver.peak import solver as peak
from tests.solver import sweep

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
INT64 = st.integers(-(2**63), 2**63 - 1)


def python(code, cwd=ROOT, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", code]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@numba.njit
def compiled(a, b, c, d):
    return product_less(a, b, c, d), worth(a, max(c, 1), max(d, 1))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(INT64, INT64, INT64, INT64)
def test_wide_arithmetic_is_exact(a, b, c, d):
    quotient = min(max(a * max(d, 1) // max(c, 1), -(2**62)), 2**62 - 1)
    assert compiled(a, b, c, d) == (a * b < c * d, quotient)
    assert not compiled(a, b, b, a)[0]


@pytest.mark.parametrize(
    "variables",
    [{"NUMBA_DISABLE_JIT": 1}, {"NUMBA_BOUNDSCHECK": 1, "NUMBA_CPU_NAME": "generic"}],
    ids=["uncompiled", "bounds-checked-on-a-generic-cpu"],
)
def test_plans_do_not_depend_on_compilation(variables, tmp_path):
    code = "from tests.solver import sweep; print(sweep.digest())"
    assert python(code, NUMBA_CACHE_DIR=tmp_path, **variables) == sweep.digest()


def test_nothing_compiles_after_warm_up():
    # The child then starts from the cache, where loading a kernel does not load those it calls.
    warm_up()
    peak.warm_up()
    python("""
from haversack_solver.jit import KERNELS
from haversack_solver.knapsack.solver import warm_up
from haversack_solver.peak import solver as peak
from tests.solver import sweep

warm_up()
peak.warm_up()
for kernel in KERNELS:
    assert kernel.signatures, kernel
before = [len(kernel.signatures) for kernel in KERNELS]
sweep.digest()
sweep.solved([], [], 0)
sweep.solved([3, 4, 5], [2**40, 2**41 + 1, 3], 8, method="hirschberg")
sweep.solved([3e6, 4e6 + 1, 5e6], [2**40, 2**41 + 1, 3], 8e6, method="hirschberg")
assert [len(kernel.signatures) for kernel in KERNELS] == before
""")


def test_problems_and_plans_need_no_numba():
    python("import sys, haversack_solver.knapsack.plan; assert 'numba' not in sys.modules")


def write_kernel(folder, answer):
    imports = "from haversack_solver.jit import helper, kernel\n"
    (folder / "callee.py").write_text(f"{imports}@helper\ndef inner(): return {answer}")
    if not (folder / "caller.py").exists():
        source = f"{imports}from callee import inner\n@kernel\ndef outer(): return inner()"
        (folder / "caller.py").write_text(source)


CALL = "from caller import outer; print(outer(), len(outer.stats.cache_hits))"


def test_the_cache_is_used_until_a_callee_changes(tmp_path):
    write_kernel(tmp_path, 1)
    assert python(CALL, tmp_path) == "1 0"
    assert python(CALL, tmp_path) == "1 1"
    write_kernel(tmp_path, 22)
    assert python(CALL, tmp_path) == "22 0"


def test_kernels_work_without_a_writable_cache(tmp_path):
    write_kernel(tmp_path, 1)
    # A file in the way stops even root from making the folders.
    blocked = tmp_path / "__pycache__"
    blocked.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    assert python(CALL, tmp_path, **folders) == "1 0"
