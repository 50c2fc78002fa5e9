"""The architectures under test, each in the proportions of a published model.

`narrow` divides every width, and the vocabulary with them, so that the logits keep their share of
the memory. At 1 the widths are the published ones. Only the depth is always cut, to compile sooner.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from benchmarks.peak.unet import UNet

BFLOAT16, AUTOCAST = "bfloat16", "autocast"


class Job(nn.Module):
    """A model and its batch. Calling it gives the loss."""

    def __init__(self, model: nn.Module, block: str, **batch: Tensor) -> None:
        super().__init__()
        self.model = model.train()
        self.blocks = [module for module in model.modules() if type(module).__name__ == block]
        self.autocast = False
        for name, tensor in batch.items():
            self.register_buffer(name, tensor)

    def forward(self) -> Any:
        batch = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        device = next(iter(batch.values())).device.type
        with torch.autocast(device, torch.bfloat16, enabled=self.autocast):
            result = self.model(**batch)
        return result if isinstance(result, Tensor) else result.loss


@dataclass(frozen=True)
class _Size:
    narrow: int

    def __call__(self, width: int) -> int:
        return max(width // self.narrow // 8, 1) * 8

    @property
    def layers(self) -> int:
        return 4 if self.narrow == 1 else 3

    def heads(self, count: int) -> int:
        return max(count // self.narrow, 1)

    def pick(self, real: Any, narrowed: Any) -> Any:
        return real if self.narrow == 1 else narrowed


def _text(model: Any, block: str, batch: int, length: int) -> Job:
    tokens = torch.randint(3, model.config.vocab_size, (batch, length))
    return Job(model, block, input_ids=tokens, labels=tokens.clone())


def _images(model: Any, block: str, batch: int, side: int) -> Job:
    # Otherwise the first call sets it, and the second is compiled again.
    model.config.problem_type = "single_label_classification"
    labels = torch.randint(model.config.num_labels, (batch,))
    return Job(model, block, pixel_values=torch.randn(batch, 3, side, side), labels=labels)


def _decoder(size: _Size, vocabulary: int, width: int, inner: int, heads: int, keys: int) -> Any:
    return {
        "vocab_size": size(vocabulary),
        "hidden_size": size(width),
        "intermediate_size": size(inner),
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.pick(heads, heads // keys),
        "num_key_value_heads": size.pick(keys, 1),
        "use_cache": False,
    }


def llama(size: _Size) -> Job:
    """Llama 3.2 1B: tied embeddings."""
    shape = _decoder(size, 128_256, 2048, 8192, 32, 8)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=True, **shape))
    return _text(model, "LlamaDecoderLayer", 4, size.pick(2048, 256))


def qwen(size: _Size) -> Job:
    """Qwen3 8B: untied, with a norm on queries and keys."""
    shape = _decoder(size, 151_936, 4096, 12_288, 32, 8)
    config = hf.Qwen3Config(head_dim=size.pick(128, 64), **shape)
    return _text(hf.Qwen3ForCausalLM(config), "Qwen3DecoderLayer", 4, size.pick(4096, 256))


def gpt2(size: _Size) -> Job:
    """GPT-2 medium: biases, and dropout."""
    config = hf.GPT2Config(
        vocab_size=size.pick(50_257, size(50_257)),
        n_embd=size(1024),
        n_layer=size.layers,
        n_head=size.heads(16),
        bos_token_id=0,
        eos_token_id=0,
    )
    config.use_cache = False
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks the graph.
    return _text(model, "GPT2Block", *size.pick((16, 1024), (8, 128)))


def moe(size: _Size) -> Job:
    """OLMoE 1B-7B: 8 of 64 experts for each token, through grouped matmuls."""
    shape = _decoder(size, 50_304, 2048, 1024, 16, 16) | {"num_hidden_layers": 2}
    experts, chosen = size.pick((64, 8), (16, 4))
    shape |= {"num_experts": experts, "num_experts_per_tok": chosen, "eos_token_id": 0}
    config = hf.OlmoeConfig(**shape)
    config._experts_implementation = "grouped_mm"
    return _text(hf.OlmoeForCausalLM(config), "OlmoeDecoderLayer", 4, size.pick(4096, 256))


def bert(size: _Size) -> Job:
    """BERT large, as a masked language model."""
    config = hf.BertConfig(
        vocab_size=size.pick(30_522, size(30_522)),
        hidden_size=size(1024),
        intermediate_size=size(4096),
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads(16),
    )
    return _text(hf.BertForMaskedLM(config), "BertLayer", *size.pick((32, 512), (8, 128)))


def t5(size: _Size) -> Job:
    """T5 large: an encoder and a decoder."""
    config = hf.T5Config(
        vocab_size=size(32_128),
        d_model=size(1024),
        d_ff=size(4096),
        num_layers=2,
        num_heads=size.heads(16),
    )
    config.decoder_start_token_id, config.use_cache = 0, False
    model = hf.T5ForConditionalGeneration(config)
    return _text(model, "T5Block", *size.pick((32, 512), (8, 128)))


def vit(size: _Size) -> Job:
    """ViT large."""
    side = size.pick(224, 128)
    config = hf.ViTConfig(
        image_size=side,
        hidden_size=size(1024),
        intermediate_size=size(4096),
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads(16),
    )
    config.num_labels = size(1000)
    return _images(hf.ViTForImageClassification(config), "ViTLayer", size.pick(128, 32), side)


def resnet(size: _Size) -> Job:
    """ResNet-50's blocks, one or two to a stage."""
    quarter = _Size(min(size.narrow, 4))
    widths = [quarter(width) for width in (256, 512, 1024, 2048)]
    config = hf.ResNetConfig(embedding_size=quarter(64), hidden_sizes=widths, depths=[2, 2, 1, 1])
    config.num_labels = size(1000)
    model = hf.ResNetForImageClassification(config)
    return _images(model, "ResNetBottleNeckLayer", *size.pick((128, 224), (16, 96)))


def unet(size: _Size) -> Job:
    """A diffusion model's U-Net."""
    batch, side = size.pick((32, 128), (8, 48))
    noisy, noise = torch.randn(2, batch, 4, side, side)
    return Job(UNet(size.pick(128, 32)), "Residual", noisy=noisy.clone(), noise=noise.clone())


MODELS: dict[str, Callable[[_Size], Job]] = {
    each.__name__: each for each in (llama, qwen, gpt2, moe, bert, t5, vit, resnet, unet)
}


def build(model: str, precision: str, narrow: int = 1) -> Job:
    """The same job on every call: all in bfloat16, or in float32 under autocast."""
    torch.manual_seed(0)
    job = MODELS[model](_Size(narrow))
    job.autocast = precision == AUTOCAST
    return job if job.autocast else job.bfloat16()
