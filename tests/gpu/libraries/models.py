"""Randomly initialised models, large on a GPU and small on a CPU."""

import tokenizers
import torch
import transformers

ON_GPU = torch.cuda.is_available()
WORDS, LENGTH, WIDTH = (8000, 1024, 1024) if ON_GPU else (200, 192, 128)


def llama(**changes):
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
    config.update(changes)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = {"<pad>": 0, "<eos>": 1, "<unk>": 2} | {f"w{i}": i for i in range(3, WORDS)}
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", eos_token="<eos>"
    )


def tokens(rows):
    return torch.randint(3, WORDS, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
