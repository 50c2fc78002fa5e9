"""The time until a job has settled, beside the same steps without Haversack, on the null runtime.

    python -m benchmarks.settling [JOB ...]

No kernel runs there, so all the time goes into compiling and planning.
"""

import sys
import tempfile
import time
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
_SHARE = 0.7


def _timed(folder: Path, offered_mib: float, job: list[str], flags: list[str]) -> tuple[float, Run]:
    """A folder that is new stands for a fresh install: Numba's cache is in it too."""
    started, variables = time.perf_counter(), {"NUMBA_CACHE_DIR": str(folder / "numba")}
    done = run(folder, offered_mib, JOB, *job, flags=flags, env=variables).checked()
    return time.perf_counter() - started, done


def _row(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as stock, tempfile.TemporaryDirectory() as ours:
        (first, plain), (again, _) = (_timed(Path(stock), AMPLE_MIB, _JOBS[name], []) for _ in "12")
        offered, flags = _SHARE * plain.peak / MIB + 1024, ["--memory=auto"]
        times = [_timed(Path(ours), offered, _JOBS[name], flags)[0] for _ in "12"]
    pairs = zip(times, (first, again), strict=True)
    cells = [f"{own:.1f} s / {theirs:.1f} s = {own / theirs:.2f}" for own, theirs in pairs]
    print(row := [f"`{' '.join(_JOBS[name])}`", *cells], flush=True)
    return row


def main() -> None:
    rows = [_row(name) for name in sys.argv[1:] or _JOBS]
    table = markdown(["Job", "First run / stock's", "Second run / stock's"], rows)
    fill_in(Path("docs/peak-benchmarks.md"), {"settling": table})


if __name__ == "__main__":
    main()
