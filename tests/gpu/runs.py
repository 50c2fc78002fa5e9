"""Runs an unedited script on a GPU or on the null runtime, and reads what it prints."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from haversack.estimate import null
from haversack.sizes import parse_size

JOB, MIB = Path(__file__).with_name("job.py"), 1 << 20
AMPLE_MIB = 400_000
PAGE_MIB = 20
"""Expandable segments take memory in pages of this size."""
IS_ON_NULL = "NULLGPU_MIB" in os.environ
"""Whether this very process runs on the null runtime."""
LONG_RUN = JOB.parents[1] / "pytorch" / "long_run.py"
NO_EXPANDING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


@dataclass
class Run:
    steps: list
    log: str
    status: int

    def of(self, name):
        return [step[name] for step in self.steps]

    @property
    def peak(self):
        return max(self.of("allocated"))

    @property
    def warnings(self):
        return re.findall(r"HaversackWarning: (.*)", self.log)

    @property
    def has_settled(self):
        return "settled: peak" in self.log

    @property
    def settled(self):
        """The sizes of its log line, which has one decimal."""
        line = re.search(r"settled: peak (.*?) of (.*?) \((.*?) planned", self.log)
        return dict(zip(("peak", "limit", "planned"), map(parse_size, line.groups()), strict=True))

    @property
    def offloaded(self):
        """What its settled step keeps on the host."""
        found = re.search(r"settled: .* offloads (.*?) to the host", self.log)
        return parse_size(found[1]) if found else 0

    def checked(self):
        assert self.status == 0, self.log[-4000:]
        assert "no longer enforced" not in self.log, self.log
        return self


def start(
    cache,
    offered_mib,
    *arguments,
    flags=("--memory=auto",),
    triton=False,
    env=None,
    launcher=(),
    streams=None,
):
    """On a null device that offers its allocator so much or, with None, on the real one.

    With no `flags`, it runs without Haversack. With no `streams`, it prints to pipes.
    """
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "OMP_WAIT_POLICY": "PASSIVE", **(env or {})}
    if offered_mib is not None:
        variables |= null.variables(int(offered_mib) + null.CONTEXT_MIB)
        variables |= {"NULLGPU_QUICK": "" if triton else "1"}
    command = ["-m", "haversack", "run", *flags] if flags else []
    return subprocess.Popen(
        [sys.executable, *launcher, *command, *map(str, arguments)],
        env=os.environ | variables,
        text=True,
        **(streams or {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}),
    )


def finish(process, timeout=None):
    try:
        printed, log = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return parse(printed, log, process.returncode)


def parse(printed, log, status):
    lines = re.findall(r'^\{"step".*\n', printed, re.MULTILINE)
    return Run(list(map(json.loads, lines)), log, status)


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def traced(cache, offered_mib, watcher, faults, *arguments, checks=True, **options):
    """The run, and the figures of its streams for each fault. `traced_job` describes the rest."""
    script = "-m", "tests.gpu.traced_job", str(watcher), ",".join(faults)
    done = run(cache, offered_mib, *script, *arguments, **options)
    lines = re.findall(r'^\{"fault".*', (done.checked() if checks else done).log, re.MULTILINE)
    return done, list(map(json.loads, lines))
