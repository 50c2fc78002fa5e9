"""Times several jobs against each other."""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import truediv
from pathlib import Path

from tests.pytorch.metered import Run, run


def in_turns(folder: Path, jobs: list[tuple[list[str], list[str]]], steps: int) -> list[Run]:
    """One step of each at a time, since a machine's speed drifts. A job is arguments and flags."""
    ring = Path(tempfile.mkdtemp(dir=folder))
    paths = [ring / str(number) for number in range(len(jobs))]
    for path in paths:
        os.mkfifo(path)

    def take_turns(number: int) -> Run:
        (arguments, flags), after = jobs[number], (number + 1) % len(jobs)
        turns = f"--steps={steps}", "--turns", paths[number], paths[after]
        try:
            done: Run = run(folder, *arguments, *turns, flags=flags)
            return done
        finally:
            pipes[after].write(bytes(steps))  # Nobody waits for a job that has failed.

    with ExitStack() as stack, ThreadPoolExecutor(len(jobs)) as threads:
        pipes = [stack.enter_context(path.open("r+b", buffering=0)) for path in paths]
        pipes[0].write(b".")
        return list(threads.map(take_turns, range(len(jobs))))


def against_first(runs: list[Run], settled: int) -> list[float]:
    """The median ratio of each later run's steps to the first one's, from that step on."""
    base, *others = (each.of("seconds")[settled:] for each in runs)
    return [statistics.median(map(truediv, seconds, base)) for seconds in others]
