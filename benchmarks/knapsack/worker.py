"""Measures one solver on a list of cases, under caps on time and memory.

Each solver gets a process, because their libraries conflict. That forks for each case, so that a
case can be stopped, and finds no memory that an earlier one left behind.
"""

import dataclasses
import multiprocessing
import resource
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import journal, resident
from benchmarks.knapsack.results import FAILED, FINISHED, TOO_LARGE, TOO_SLOW, Result
from benchmarks.knapsack.solvers import PEERS, SOLVERS
from tests.instances import Case, paper_problem

MEMORY_CAP = 16 << 30
_SETUP_SECONDS = 30
_MOST_RUNS = 51
_REPEAT_SECONDS = 0.05
_WARM_UP = paper_problem(20, 1000)


def measure(
    suite: str, solver: str, cases: Sequence[Case], cap: float, peers: Path, out: Path
) -> None:
    """Append a result to `out` for each case. `cap` is in seconds, and `peers` holds libraries."""
    process = multiprocessing.get_context("spawn").Process(
        target=_work, args=(suite, solver, cases, cap, out)
    )
    # A spawned process starts with a copy of this path.
    path = sys.path.copy()
    sys.path[:0] = [str(peers)] if solver in PEERS else []
    process.start()
    sys.path[:] = path
    process.join()
    if process.exitcode:
        raise RuntimeError(f"{solver} could not be measured")


def _work(suite: str, solver: str, cases: Sequence[Case], cap: float, out: Path) -> None:
    if solver not in PEERS:
        from haversack_solver.knapsack.solver import warm_up

        warm_up()
    # This imports the library without running it: PyTorch's threads do not survive a fork.
    SOLVERS[solver](_WARM_UP)
    for case in cases:
        blank = Result(suite, case.name, solver, optimum=case.optimum)
        child = multiprocessing.get_context("fork").Process(
            target=_measure_case, args=(blank, case, cap, out)
        )
        child.start()
        child.join()
        if child.exitcode:
            outcome = TOO_SLOW if child.exitcode == -signal.SIGALRM else FAILED
            _record(out, dataclasses.replace(blank, outcome=outcome))


def _measure_case(blank: Result, case: Case, cap: float, out: Path) -> None:
    signal.alarm(_SETUP_SECONDS)
    # After a fork, the solver's code is not resident until it has run.
    SOLVERS[blank.solver](_WARM_UP)()
    call = SOLVERS[blank.solver](case)
    resource.setrlimit(resource.RLIMIT_AS, (resident.status("VmSize") + MEMORY_CAP,) * 2)
    resident.reset_peak()
    before, peak = resident.status("VmRSS"), 0
    times: list[float] = []
    solving_times = []
    while len(times) < _MOST_RUNS and sum(times) < _REPEAT_SECONDS:
        signal.setitimer(signal.ITIMER_REAL, cap)
        started = time.perf_counter()
        try:
            answer = call()
        except (MemoryError, RuntimeError) as error:
            large = isinstance(error, MemoryError) or "allocate" in str(error)
            _record(out, dataclasses.replace(blank, outcome=TOO_LARGE if large else FAILED))
            return
        times.append(time.perf_counter() - started)
        signal.setitimer(signal.ITIMER_REAL, 0)
        solving_times.append(answer.solving_seconds)
        peak = peak or max(resident.status("VmHWM") - before, 1)
    result = dataclasses.replace(
        blank,
        seconds=statistics.median(times),
        solving_seconds=statistics.median(solving_times),
        peak_bytes=peak,
        value=sum(case.runtime[i] for i in answer.saved),
        excess=max(sum(case.memory[i] for i in answer.saved) - case.budget, 0),
        bound=answer.bound,
    )
    _record(out, result)


def _record(out: Path, result: Result) -> None:
    journal.append(out, result)
    shown = f"{result.seconds * 1e3:.2f} ms" if result.outcome == FINISHED else result.outcome
    print(f"{result.suite:11} {result.solver:21} {result.case:62} {shown:>12}", flush=True)
