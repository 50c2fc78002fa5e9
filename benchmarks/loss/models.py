"""Language models with published widths and vocabularies, in bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.peak.models import Job

LENGTH = 2048
_RANK = 16
# The class, vocabulary, width, feed-forward width, heads, key heads, their depth, and layers.
_SHAPES: dict[str, tuple[Any, ...]] = {
    "Llama 3.2 1B": (hf.LlamaForCausalLM, 128_256, 2048, 8192, 32, 8, 64, 16),
    "Qwen2.5 0.5B": (hf.Qwen2ForCausalLM, 151_936, 896, 4864, 14, 2, 64, 24),
    "Gemma 3 1B": (hf.Gemma3ForCausalLM, 262_144, 1152, 6912, 4, 1, 256, 26),
    "Llama 3.1 8B": (hf.LlamaForCausalLM, 128_256, 4096, 14_336, 32, 8, 128, 32),
}


def build(name: str, batch: int, layers: int | None = None, narrow: int = 1) -> Job:
    """`narrow` divides the widths, the vocabulary and, by half as much, the length."""
    kind, vocabulary, width, inner, heads, keys, depth, published = _SHAPES[name]
    config = kind.config_class(
        vocab_size=vocabulary // narrow,
        hidden_size=width // narrow,
        intermediate_size=inner // narrow,
        num_attention_heads=max(heads // narrow, 1),
        num_key_value_heads=max(keys // narrow, 1),
        head_dim=depth,
        num_hidden_layers=layers or published,
        tie_word_embeddings="8B" not in name,
        use_cache=False,
    )
    torch.manual_seed(0)
    model: Any = kind(config)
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
