"""Randomly initialised models, large on a GPU and small on a CPU."""

import torch
import transformers

ON_GPU = torch.cuda.is_available()
WORDS, LENGTH, WIDTH = (8000, 1024, 1024) if ON_GPU else (200, 192, 128)


def llama():
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=LENGTH,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(rows):
    return torch.randint(3, WORDS, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
