"""The time to the end of a job's first step, in a new process: with an empty cache, and again."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext

from benchmarks.peak.results import AMPLE, CHECKPOINT, HAVERSACK, STOCK, Compile, Sweep


def measure(sweep: Sweep) -> Iterator[Compile]:
    first = sweep.points[0]
    peaks = {
        STOCK: None,
        AMPLE: sweep.one(HAVERSACK, AMPLE).asked_bytes,
        CHECKPOINT: sweep.one(CHECKPOINT).peak_bytes,
    }
    for setting, peak in peaks.items():
        job = json.dumps([first.device, first.model, first.precision, peak])
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = (_in_new_process(job, cache) for _ in range(2))
        yield Compile(first.device, sweep.name, setting, cold, cached)


def _in_new_process(job: str, cache: str) -> float:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
    command = [sys.executable, "-m", __name__, job]
    return float(subprocess.check_output(command, env=environment).split()[-1])


def _first_step(device: str, model: str, precision: str, peak: int | None) -> float:
    import torch

    import haversack
    from benchmarks.peak.devices import DEVICES, build

    job = build(DEVICES[device](), model, precision)
    started = time.perf_counter()
    with (
        nullcontext() if peak is None else haversack.register(peak=peak, chunk=False, offload=False)
    ):
        torch.compile(job, fullgraph=True)().backward()
    return time.perf_counter() - started


if __name__ == "__main__":
    print(_first_step(*json.loads(sys.argv[1])))
