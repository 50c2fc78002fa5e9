"""The time until a job has settled, beside the same steps without Haversack, on the null runtime.

    python -m benchmarks.settling [JOB ...]

No kernel runs there, so all the time goes into compiling and planning.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.pages import fill_in, markdown
from tests.gpu.runs import AMPLE_MIB, JOB, MIB, Run, run

_JOBS = {
    "uncompiled": ["--compile=no", "--layers=32"],
    "whole": ["--layers=4"],
    "blocks": ["--compile=blocks", "--layers=32"],
    "varying": ["--layers=4", "--vary=1", "--steps=14"],
    "deep": ["--layers=32"],
}
_SHARE, _TRIES = 0.7, 3


def _timed(folder: Path, offered_mib: float, job: list[str], flags: list[str]) -> tuple[float, Run]:
    """A folder that is new stands for a fresh install: Numba's cache is in it too."""
    started, variables = time.perf_counter(), {"NUMBA_CACHE_DIR": str(folder / "numba")}
    done = run(folder, offered_mib, JOB, *job, flags=flags, env=variables).checked()
    return time.perf_counter() - started, done


def _second_runs(folder: Path, *runs: Callable[[], tuple[float, Run]]) -> tuple[float, ...]:
    """The best time of each. Every try starts from the caches that the first run left."""
    times = []
    with tempfile.TemporaryDirectory() as spare:
        _wait_for_numba(folder)
        shutil.copytree(folder, spare, dirs_exist_ok=True)
        for _ in range(_TRIES):
            times.append([each()[0] for each in runs])
            shutil.rmtree(folder)
            shutil.copytree(spare, folder)
    return tuple(map(min, zip(*times, strict=True)))


def _wait_for_numba(folder: Path) -> None:
    """It outlasts a short job that needs no kernel."""
    code = "from haversack import warm_up; warm_up.start(); warm_up.wait()"
    variables = os.environ | {"NUMBA_CACHE_DIR": str(folder / "ours" / "numba")}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


def _row(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        stock = functools.partial(_timed, Path(folder, "stock"), AMPLE_MIB, _JOBS[name], [])
        first, plain = stock()
        offered, flags = _SHARE * plain.peak / MIB + 1024, ["--memory=auto"]
        ours = functools.partial(_timed, Path(folder, "ours"), offered, _JOBS[name], flags)
        pairs = [(ours()[0], first), _second_runs(Path(folder), ours, stock)]
    cells = [f"{own:.1f} s / {theirs:.1f} s = {own / theirs:.2f}" for own, theirs in pairs]
    print(row := [f"`{' '.join(_JOBS[name])}`", *cells], flush=True)
    return row


def main() -> None:
    rows = [_row(name) for name in sys.argv[1:] or _JOBS]
    table = markdown(["Job", "First run / stock's", "Second run / stock's"], rows)
    fill_in(Path("docs/peak-benchmarks.md"), {"settling": table})


if __name__ == "__main__":
    main()
