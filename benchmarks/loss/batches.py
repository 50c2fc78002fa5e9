"""The largest batch that fits 80 GB, for whole models in the dry run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import torch

import haversack
from benchmarks.dry import step as dry
from benchmarks.loss import models
from benchmarks.peak.models import Job

JOBS: dict[str, Callable[[int], Job]] = {
    "Llama 3.2 1B": lambda batch: models.build("Llama 3.2 1B", batch),
    "Llama 3.1 8B, LoRA": lambda batch: models.with_adapters(models.build("Llama 3.1 8B", batch)),
}
WAYS = ("Stock", "A checkpoint on every block", "Haversack")
# As under `memory`, a twentieth is left to the allocator.
_ROOM = 80 * 10**9 * 19 // 20
_FIRST_BATCH = 8


def largest(name: str, way: str) -> int:
    """On the line through the peaks at a small batch, and at the one that they suggest."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    weights = list(dry.place(lambda: JOBS[name](1)).parameters())
    # AdamW keeps two moments of each weight that is trained.
    room = _ROOM - sum(weight.nbytes * (1 + 2 * weight.requires_grad) for weight in weights)

    def peak(batch: int) -> int:
        change = models.with_checkpoints if way == WAYS[1] else lambda job: job
        job = dry.place(lambda: change(JOBS[name](batch)))
        with haversack.register(peak="min") if way == WAYS[2] else nullcontext():
            found = dry.measure(job).peak_bytes
        print(name, way, batch, found, room, flush=True)
        return found

    first = peak(_FIRST_BATCH)
    near = max(_FIRST_BATCH * room // first, 1)
    near += near == _FIRST_BATCH
    second = peak(near)
    return near + (room - second) * (near - _FIRST_BATCH) // (second - first)
