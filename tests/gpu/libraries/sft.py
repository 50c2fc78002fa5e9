"""TRL's SFTTrainer with LoRA and its defaults, which include a checkpoint on every layer."""

import sys
import tempfile

import datasets
import peft
import trl
from models import LENGTH, ON_GPU, llama, tokenizer, tokens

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
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05),
    ).train()
