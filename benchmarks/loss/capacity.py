"""What whole models can run on a null device of 80 GB. Every figure is that of a run."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.pages import size
from tests import nullgpu
from tests.gpu import runs

JOB = Path(__file__).with_name("job.py")
_OFFERED_MIB = 81_559 - nullgpu.CONTEXT_MIB  # An H100's.
# The rivals get the allocator's setting that Haversack turns on.
_EXPANDING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_MOST_BATCH = 400

# Each with a batch at which Haversack's lowest plan should just fill the device.
BATCHES = {
    "Llama 3.2 1B": (["Llama 3.2 1B"], 340),
    "Llama 3.1 8B, LoRA": (["Llama 3.1 8B", "--lora"], 110),
}
WAYS = ("Stock", "Checkpoints and a chunked loss", "Haversack")
CONTEXTS = {"Llama 3.1 8B": 170_000, "Qwen2.5 7B": 200_000, "Pythia 6.9B": 150_000}


def largest_batches(arguments: list[str], first_try: int) -> list[int]:
    """For each way. Haversack's is the first that runs, from `first_try` downwards."""
    stock, careful = (_until_it_fails([*arguments, *more]) for more in ([], ["--careful"]))
    batch = first_try
    while _run([*arguments, "--batches", batch], "--memory=auto").status:
        batch -= max(batch // 30, 1)
    return [stock, careful, batch]


def long_context(model: str, tokens: int) -> list[str]:
    """With LoRA on one sequence."""
    done = _run([model, "--lora", "--length", tokens], "--memory=auto").checked()
    last = re.findall(r"haversack: graph .*recomputes (\d+%), (computes.*chunks)", done.log)[-1]
    return [model, f"{tokens:,}", size(done.peak), *last]


def _until_it_fails(arguments: list[str]) -> int:
    """One compilation serves all the batch sizes."""
    done = _run([*arguments, "--steps", 2, "--batches", *range(2, _MOST_BATCH)])
    assert "OutOfMemoryError" in done.log, done.log
    return max(int(step["batch"]) for step in done.steps if step["step"])


def _run(arguments: Iterable[object], *flags: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        options = {"flags": flags, "env": {} if flags else _EXPANDING}
        done = runs.run(cache, _OFFERED_MIB, JOB, *arguments, **options)
    print(
        *arguments,
        *flags,
        done.status,
        done.steps[-1:],
        *re.findall("haversack: .*", done.log),
        flush=True,
    )
    return done
