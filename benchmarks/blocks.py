"""Uncompiled jobs, the cost of keeping watch, and a job whose sizes vary in two dimensions."""

import tempfile
from pathlib import Path

from benchmarks.pages import fill_in, markdown
from benchmarks.turns import against_first, in_turns
from tests.pytorch.metered import run

_STEPS, _SETTLED = 46, 6
# Each of its twelve shapes has come three times by then.
_VARYING_STEPS, _VARYING_SETTLED = 72, 36
_AMPLE = ["--memory=auto"]


def _uncompiled(folder: Path) -> list[list[str]]:
    plain = ["memory_job.py", "uncompiled", "wide"]
    everywhere = [*plain, "checkpoints"]
    peaks = [max(run(folder, *job, "--steps=2").of("peak")) for job in (plain, everywhere)]
    halfway = [f"--memory={sum(peaks) // 2}"]
    jobs = [(plain, []), (everywhere, []), (plain, halfway), (everywhere, halfway), (plain, _AMPLE)]
    runs = in_turns(folder, jobs, _STEPS)
    theirs, *ours, ample = against_first(runs, _SETTLED)
    rows = [["Uncompiled, a checkpoint on every block", f"{theirs:.3f}", ""]]
    for name, ratio, job in zip(("plain", "checkpointed"), ours, runs[2:], strict=False):
        won, used = (theirs - ratio) / (theirs - 1), 2 * max(job.of("peak")) / sum(peaks)
        note = f"wins back {won:.0%} of that time, in {used:.0%} of the limit"
        rows.append([f"The {name} script, limited to halfway", f"{ratio:.3f}", note])
    return [*rows, ["Uncompiled, ample memory", f"{ample:.3f}", ""]]


def _watched(folder: Path) -> list[list[str]]:
    job = ["memory_job.py", "wide"]
    [ratio] = against_first(in_turns(folder, [(job, []), (job, _AMPLE)], _STEPS), _SETTLED)
    return [["Compiled, ample memory", f"{ratio:.3f}", "the watch alone"]]


def _two_dimensions(folder: Path) -> list[list[str]]:
    job = ["memory_job.py", "rows"]
    limit = max(run(folder, *job, "--steps=12").of("peak")) * 65 // 100
    runs = in_turns(folder, [(job, []), (job, [f"--memory={limit}"])], _VARYING_STEPS)
    [ratio] = against_first(runs, _VARYING_SETTLED)
    note = (
        f"{runs[1].compilations} compilations, {max(runs[1].of('peak')) / limit:.0%} of the limit"
    )
    return [["Compiled, rows and lengths vary, 65% of its peak", f"{ratio:.3f}", note]]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        parts = _uncompiled, _watched, _two_dimensions
        rows = [row for part in parts for row in part(Path(folder))]
    print(table := markdown(["Job", "Time / the plain script's", ""], rows))
    fill_in(Path("docs/peak-benchmarks.md"), {"blocks": table})


if __name__ == "__main__":
    main()
