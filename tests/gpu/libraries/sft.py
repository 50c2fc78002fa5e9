"""TRL's SFTTrainer with LoRA and its defaults, which include a checkpoint on every layer."""

import sys
import tempfile

import datasets
import peft
import tokenizers
import transformers
import trl
from models import LENGTH, ON_GPU, WORDS, llama, tokens

words = {"<pad>": 0, "<eos>": 1, "<unk>": 2} | {f"w{i}": i for i in range(3, WORDS)}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>")),
    pad_token="<pad>",
    eos_token="<eos>",
)
rows = [row[: LENGTH - 8 * (n % 5)] for n, row in enumerate(tokens(48).tolist())]
with tempfile.TemporaryDirectory() as folder:
    trl.SFTTrainer(
        llama(),
        trl.SFTConfig(
            folder,
            num_train_epochs=1,
            use_cpu=not ON_GPU,
            torch_compile="--compile" in sys.argv,
        ),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05),
    ).train()
