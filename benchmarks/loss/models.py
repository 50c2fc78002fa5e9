"""Language models with published widths and vocabularies, in bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.loss.job import SHAPES, configuration
from benchmarks.peak.models import Job

LENGTH = 2048
_RANK = 16


def build(name: str, batch: int, layers: int | None = None, narrow: int = 1) -> Job:
    """`narrow` divides the widths, the vocabulary and, by half as much, the length."""
    config = configuration(name, layers, narrow)
    config.use_cache = False
    torch.manual_seed(0)
    model: Any = SHAPES[name][0](config)
    tokens = torch.randint(3, config.vocab_size, (batch, LENGTH // max(narrow // 2, 1)))
    block = type(model.model.layers[0]).__name__
    return Job(model, block, input_ids=tokens, labels=tokens.clone()).bfloat16()


def with_checkpoints(job: Job) -> Job:
    for block in job.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return job


def with_fused_loss(job: Job, rows: int | None) -> Job:
    """`linear_cross_entropy`, in chunks of `rows` or as PyTorch chooses."""
    method = None if rows else "auto"
    options = nn.LinearCrossEntropyOptions(True, batch_chunk_size=rows, chunking_method=method)
    loss = functools.partial(functional.linear_cross_entropy, options=options)
    job.model = _OwnLoss(job.model, loss)
    return job


def with_flat_loss(job: Job) -> Job:
    """`auto_chunker` leaves the loss of `transformers` whole, but takes this one."""

    def loss(states: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(states, weight).float(), labels)

    job.model = _OwnLoss(job.model, loss)
    return job


def with_adapters(job: Job) -> Job:
    """LoRA on every matrix of every block, and all else frozen."""
    job.requires_grad_(False)
    for module in [each for block in job.blocks for each in block.modules()]:
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear):
                setattr(module, name, _Adapted(child))
    return job


class _OwnLoss(nn.Module):
    def __init__(self, model: Any, loss: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        states = self.model.model(input_ids).last_hidden_state.flatten(0, 1)
        shifted = functional.pad(labels, (0, 1), value=-100)[:, 1:].flatten()
        return self.loss(states, self.model.lm_head.weight, shifted)


class _Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, _RANK, bias=False, dtype=torch.bfloat16)
        self.up = nn.Linear(_RANK, frozen.out_features, bias=False, dtype=torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.frozen(x), self.up(self.down(x)))
