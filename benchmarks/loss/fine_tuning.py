"""The largest batch of an uncompiled LoRA job on a null device of 24,000 MiB."""

from __future__ import annotations

import tempfile
from typing import NamedTuple

from haversack.estimate import null, search
from tests.gpu import runs

JOB = runs.JOB.with_name("libraries") / "lora.py"
HEADER = (
    "Largest batch, uncompiled",
    "Checkpoints",
    "The library's best options",
    "Haversack, `--offload never`",
    "Haversack, `--offload 16GiB`",
)
_OFFERED_MIB = 24_000 - null.CONTEXT_MIB
# The rivals get the allocator's setting that Haversack turns on.
_EXPANDING = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_HOST = "16GiB"


class Job(NamedTuple):
    arguments: list[str]
    best_options: list[str]
    """Besides checkpoints."""
    guesses: tuple[int, int, int, int]
    """Where each search begins."""


JOBS = {
    "`Trainer`, Llama 3.1 8B": Job([], ["--liger"], (2, 5, 12, 19)),
    "`Trainer`, Qwen2.5 7B": Job(["--model=Qwen2.5 7B"], ["--liger"], (2, 6, 13, 17)),
    "`Trainer`, Gemma 2 2B": Job(["--model=Gemma 2 2B"], ["--liger"], (2, 18, 22, 33)),
    "`SFTTrainer`, Llama 3.1 8B": Job(
        ["--trainer=sft"], ["--liger", "--offloading"], (5, 8, 13, 19)
    ),
    "`DPOTrainer`, Llama 3.1 8B": Job(
        ["--trainer=dpo"], ["--liger", "--offloading"], (3, 5, 8, 16)
    ),
    "A GRPO loop, Llama 3.1 8B": Job(
        ["--trainer=grpo"], ["--liger", "--row-by-row"], (2, 5, 12, 19)
    ),
}


def largest_batches(job: Job) -> list[int]:
    """For each column of `HEADER`."""
    ways = [
        (["--checkpoints"], []),
        (["--checkpoints", *job.best_options], []),
        ([], ["--memory=auto", "--offload=never"]),
        ([], ["--memory=auto", f"--offload={_HOST}"]),
    ]
    return [
        _largest([*job.arguments, *options], flags, guess)
        for (options, flags), guess in zip(ways, job.guesses, strict=True)
    ]


def _largest(arguments: list[str], flags: list[str], guess: int) -> int:
    """A batch that fits, where the next one does not."""
    outcomes: dict[int, bool] = {}
    while batch := search.next_number(outcomes, running=(), guesses=(guess, guess + 1)):
        outcomes[batch] = _fits([*arguments, f"--batch={batch}"], flags)
    fitting, _ = search.bounds(outcomes)
    return fitting


def _fits(arguments: list[str], flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        variables = {} if flags else _EXPANDING
        done = runs.run(cache, _OFFERED_MIB, JOB, *arguments, flags=flags, env=variables)
    print(*arguments, *flags, "fails" if done.status else "fits", flush=True)
    if "OutOfMemoryError" in done.log and done.status:
        return False
    return bool(done.checked().steps)
