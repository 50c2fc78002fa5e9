"""Accounting, limits and cancellation, alone and under real solves."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from haversack_solver.errors import Cancelled, OutOfWorkspace
from haversack_solver.knapsack.problem import Problem
from haversack_solver.knapsack.solver import solve, warm_up
from haversack_solver.workspace import Workspace
from tests.instances import paper_problem
from tests.solver.knapsack.oracle import generate

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
TOUCHED_BYTES = 40_000_000


def long_problem(method):
    """One that takes seconds, and much memory."""
    if method == "auto":
        return Problem.of(*generate("correlated", 2000, 10**12, 0))
    case = paper_problem(20_000, 10_000_000)
    return Problem.of(case.memory, case.runtime, case.budget, method=method)


class Interrupted(Workspace):
    """Calls `interrupt` once the solve has touched much memory, and counts the checks from then."""

    def __init__(self, interrupt):
        super().__init__(threads=2)
        self.interrupt, self.checks, self.before = interrupt, 0, resident_bytes()

    def check(self):
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and (self.checks or resident_bytes() - self.before > TOUCHED_BYTES):
            self.checks += 1
            if self.checks == 1:
                self.interrupt(self)
        super().check()


def resident_bytes():
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


def test_accounting():
    workspace = Workspace(1000)
    kept = workspace.empty(10, np.int64)
    with workspace.scope():
        workspace.release(workspace.empty(100, np.int32))
        workspace.charge(20)
        workspace.empty(5, np.int8)
        assert workspace.held_bytes == 105
        with pytest.raises(OutOfWorkspace, match="at least 1001 bytes, and the limit is 1000"):
            workspace.charge(896)
    workspace.release(kept)
    assert (workspace.held_bytes, workspace.peak_bytes) == (0, 480)


def test_limits_refuse_or_grow_but_never_change_the_plan():
    problem = Problem.of(*generate("correlated", 100, 10**5, 0))
    plan = solve(problem, Workspace())
    assert solve(problem, Workspace(plan.stats.peak_bytes)) == plan
    assert solve(problem, Workspace(0, grow=lambda needed: needed)) == plan
    for limit in (0, 3000, plan.stats.peak_bytes - 1):
        workspace = Workspace(limit)
        with pytest.raises(OutOfWorkspace):
            solve(problem, workspace)
        assert workspace.held_bytes == 0


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("method", ["auto", "hirschberg"])
@pytest.mark.parametrize(
    ("interrupt", "error"),
    [
        (Workspace.cancel, Cancelled),
        (lambda _: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
    ids=["cancel", "ctrl-c"],
)
@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupted_solve_frees_everything(method, interrupt, error):
    warm_up()
    problem = long_problem(method)
    workspace, threads = Interrupted(interrupt), threading.active_count()
    with pytest.raises(error) as caught:
        solve(problem, workspace)
    # `caught` still holds the traceback, and so the solver's frames.
    assert resident_bytes() - workspace.before < TOUCHED_BYTES / 4, caught.traceback
    assert (workspace.held_bytes, workspace.checks) == (0, 1)
    assert threading.active_count() == threads


MEASURE = """
from pathlib import Path
import numpy as np
from haversack_solver.knapsack.problem import Problem
from haversack_solver.knapsack.solver import solve, warm_up
from haversack_solver.workspace import Workspace
from tests.instances import paper_problem
from tests.solver.knapsack.oracle import generate

def status(key):
    return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) * 1024

random, wide = np.random.default_rng(0), paper_problem(20, 10_000_000)
problem = {}
warm_up()
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS:")
peak = solve(problem, Workspace()).stats.peak_bytes
print((status("VmHWM:") - before) / peak)
"""


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize(
    ("problem", "least_share"),
    [
        ("Problem.of(random.random(10**6), random.random(10**6), 2e5)", 0.8),
        ("Problem.of(np.ones(10**6, int), np.ones(10**6, int), 10**6)", 0.8),
        ("Problem.of(wide.memory, wide.runtime, wide.budget, method='hirschberg')", 0.9),
        # A search reserves room for every state of a step to survive, and few do.
        ("Problem.of(*generate('correlated', 500, 10**12, 0), effort=20_000_000)", 0.4),
    ],
    ids=["many-floats", "plan-only", "hirschberg", "search"],
)
def test_the_peak_is_what_the_process_gains(problem, least_share):
    command = [sys.executable, "-c", MEASURE.format(problem)]
    share = float(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert least_share < share < 1.1
