"""What whole models can run on a null device of 80 GB. Every figure is that of a run."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.pages import size
from haversack.estimate import null
from tests.gpu import runs

JOB = Path(__file__).with_name("job.py")
_OFFERED_MIB = 81_559 - null.CONTEXT_MIB  # An H100's.
# The rivals get the allocator's setting that Haversack turns on.
_EXPANDING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_MAX_BATCH = 400

# Each with a batch at which Haversack's lowest plan should just fill the device.
BATCHES = {
    "Llama 3.2 1B": (["Llama 3.2 1B"], 340),
    "Llama 3.1 8B, LoRA": (["Llama 3.1 8B", "--lora"], 110),
}
WAYS = ("Stock PyTorch", "Checkpoints and a chunked loss", "Haversack")
_SCRIPTS = {
    "Compiled": [],
    "Uncompiled": ["--uncompiled"],
}
# The host is given as a size, since the null runtime's pinned memory takes none of the real one.
CONTEXTS = [
    ("Llama 3.1 8B", "Compiled", 170_000, "never"),
    ("Qwen2.5 7B", "Compiled", 200_000, "never"),
    ("Pythia 6.9B", "Compiled", 150_000, "never"),
    ("Llama 3.1 8B", "Compiled", 500_000, "160GiB"),
    ("Qwen2.5 7B", "Compiled", 500_000, "160GiB"),
    ("Pythia 6.9B", "Compiled", 500_000, "160GiB"),
    ("Llama 3.1 8B", "Uncompiled", 240_000, "160GiB"),
]
_OVERLAP_TOKENS, _OVERLAP_MIB = 65_536, 36_000
_LINK_GIGABYTES = 48


def largest_batches(arguments: list[str], first_try: int) -> list[int]:
    """For each way. Haversack's is the first that runs, from `first_try` downwards."""
    stock, careful = (_until_it_fails([*arguments, *more]) for more in ([], ["--careful"]))
    batch = first_try
    while _run([*arguments, "--batches", batch], "--memory=auto", "--offload=never").status:
        batch -= max(batch // 30, 1)
    return [stock, careful, batch]


def long_context(model: str, script: str, tokens: int, host: str) -> list[str]:
    """With LoRA on one sequence."""
    arguments = [model, "--lora", "--length", tokens, *_SCRIPTS[script]]
    if script != "Compiled":
        arguments.append("--steps=6")  # Its first plan comes after two steps.
    done = _run(arguments, "--memory=auto", f"--offload={host}").checked()
    return [
        model,
        script,
        f"{tokens:,}",
        size(done.peak),
        size(done.offloaded) if done.offloaded else "0",
    ]


def overlap(script: str) -> list[str]:
    """A step's estimated time, over that of its kernels alone, on a device that needs the host.

    It is the sixth step, since an uncompiled job takes five to settle.
    """
    arguments = "Llama 3.1 8B", "--lora", "--steps=6", f"--length={_OVERLAP_TOKENS}"
    with tempfile.TemporaryDirectory() as cache:
        how = _OVERLAP_MIB, _LINK_GIGABYTES, ["none"] * 3, JOB, *arguments, *_SCRIPTS[script]
        done, [*_, step] = runs.traced(cache, *how, flags=["--memory=auto", "--offload=20GiB"])
    assert not step["races"], step["races"]
    return [script, size(done.offloaded), f"{step['seconds'] / step['busy_seconds']:.3f}"]


def _until_it_fails(arguments: list[str]) -> int:
    """One compilation serves all the batch sizes."""
    done = _run([*arguments, "--steps", 2, "--batches", *range(2, _MAX_BATCH)])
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
