"""`make test-gpu`: six jobs on a real device, each unplanned, with checkpoints and planned.

A planned job's allocator is held to its limit. Without a device, the jobs run on the null runtime,
which has no values and no times. Arguments choose jobs by name.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from haversack.planning import Planner
from haversack.recordings import steps
from haversack.step.assignment import Assignment
from haversack.wire.step import ALLOCATE
from tests.gpu.runs import JOB, MIB, NO_EXPANDING, as_flags, finish, start
from tests.nullgpu import CONTEXT_MIB

SECONDS, NULL_MIB = 570, 80_000
SHARE = 0.7
"""The limit, as a share of the unplanned peak."""
MOST_GRADIENT_ERROR = 0.03
"""Relative. A plan changes what is rounded to bfloat16."""
OFFLOADING_BLOCKS, OFFLOADING_GRAPH = "Uncompiled ViT, offloading", "ViT, offloading"
OFFLOADING = {OFFLOADING_BLOCKS: (0.22, "auto"), OFFLOADING_GRAPH: (SHARE, "4GiB")}
"""Their shares, and their hosts. The first repeats just what the run with checkpoints does, so the
difference between those two times is what its copies do not hide.
"""
SMALL = {"width": 1024, "length": 1024, "steps": 8}
BLOCKS = SMALL | {"compile": "blocks", "layers": 12}
DEEP = SMALL | {"model": "vit", "width": 512, "batch": 24}
JOBS = {
    "Decoder": (SMALL | {"batch": 32}, None),
    "ViT by block, accumulating, fixed segments": (
        BLOCKS | {"model": "vit", "accumulate": 2},
        NO_EXPANDING,
    ),
    OFFLOADING_BLOCKS: (DEEP | {"layers": 24, "compile": "none"}, None),
    OFFLOADING_GRAPH: (DEEP | {"layers": 2, "width": 4096}, None),
    "Decoder, CUDA graphs": (SMALL | {"batch": 32, "mode": "reduce-overhead"}, None),
    "Encoder-decoder by block, lengths vary": (BLOCKS | {"model": "seq2seq", "vary": 1}, None),
}
PEAKS = "Limit", "Planned", "Allocated", "Reserved", "Offloaded"
MEASURES = "Gradients", "Step", "Estimate", "Stock", "Checkpoints"
IS_REAL = torch.cuda.is_available()


def milliseconds(job):
    return 1000 * statistics.median(job.of("seconds")[-4:])


def added_milliseconds(cache, microbatches):
    """The price of the plans that the job ended with."""
    profile = steps.load(max(cache.glob("haversack/*.json"), key=lambda file: file.stat().st_mtime))
    planner, target = Planner(""), profile.target_bytes
    plans = (
        Assignment.best(profile, seen, target, lambda p: planner.ask(ALLOCATE, p)[0], open_to=())
        for seen in profile.microbatches
    )
    return microbatches * statistics.mean(each.cost for each in plans) / 1e9


def gradient_error(*files):
    expected, got = (torch.cat(torch.load(file)).double() for file in files)
    return float((got - expected).norm() / expected.norm())


def row(folder, name, deadline):
    """Its cells, and whether it has passed."""
    (options, env), (share, host) = JOBS[name], OFFLOADING.get(name, (SHARE, "never"))

    def run(flags=(), **more):
        arguments = [JOB, *as_flags(options | more)]
        process = start(folder, None if IS_REAL else NULL_MIB, *arguments, flags=flags, env=env)
        return finish(process, max(deadline - time.monotonic(), 0) if IS_REAL else None).checked()

    files = folder / "stock.pt", folder / "planned.pt"
    total = (
        torch.cuda.get_device_properties(0).total_memory
        if IS_REAL
        else (NULL_MIB + CONTEXT_MIB) * MIB
    )
    stock = run(gradients=files[0] if IS_REAL else "")
    limit = int(share * stock.peak)
    flags = [f"--memory={limit}", f"--offload={host}"]
    # A cap refuses tensors that CUDA graphs' pool has room for, and the job would go uncaptured.
    cap = {} if "mode" in options else {"fraction": limit / total}
    ours = run(flags, **cap, gradients=files[1] if IS_REAL else "")
    print(*ours.warnings, sep="\n", end="\n" * bool(ours.warnings), file=sys.stderr)
    sizes = limit, ours.settled["planned"], ours.peak, max(ours.of("reserved")), ours.offloaded
    cells = [f"{size / MIB:,.0f}" for size in sizes]
    fits = max(ours.of("reserved")) <= limit and bool(ours.offloaded) == (name in OFFLOADING)
    if not IS_REAL:
        return cells, fits
    error, blocks = gradient_error(*files), run(checkpoints=1)
    estimate = milliseconds(stock) + added_milliseconds(folder, options.get("accumulate", 1))
    cells += [f"{error:.1e}", f"{milliseconds(ours):.1f}", f"{estimate:.1f}"]
    cells += [f"{milliseconds(job):.1f} at {job.peak / MIB:,.0f}" for job in (stock, blocks)]
    return cells, fits and error <= MOST_GRADIENT_ERROR


def main():
    device = torch.cuda.get_device_name() if IS_REAL else "The null runtime"
    units = "peaks in MiB" + ", relative error of gradients, times in ms" * IS_REAL
    table = Table(
        "Job", *PEAKS, *MEASURES * IS_REAL, title=f"{device}, torch {torch.__version__}: {units}"
    )
    deadline, failures = time.monotonic() + SECONDS, 0
    with tempfile.TemporaryDirectory() as folder:
        for name in JOBS:
            if not all(word in name for word in sys.argv[1:]):
                continue
            try:
                cells, has_passed = row(Path(folder), name, deadline)
            except subprocess.TimeoutExpired:
                cells, has_passed = ["out of time"], False
            except AssertionError as error:
                print(f"{name}: {error}", file=sys.stderr)
                cells, has_passed = ["failed"], False
            table.add_row(name + " (FAILED)" * (not has_passed), *cells)
            failures += not has_passed
    Console(width=160).print(table)
    return failures


sys.exit(main())
