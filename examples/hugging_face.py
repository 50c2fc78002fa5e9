"""An ordinary Hugging Face `Trainer` script, which knows nothing of Haversack.

    haversack run --peak 50% examples/hugging_face.py

It trains a small Llama from scratch on random tokens, so nothing is downloaded. It needs
`transformers` and `accelerate`.
"""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--backend", choices=["inductor", "aot_eager"], default="inductor")
options = parser.parse_args()

set_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.width,
        intermediate_size=options.width * 11 // 4,
        num_attention_heads=options.width // 32,
        vocab_size=128,
        attention_dropout=0.1,
        use_cache=False,
    )
)
rows = torch.randint(128, (3 * options.batch, options.length))
samples = [{"input_ids": tokens, "labels": tokens} for tokens in rows]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        torch_compile=True,
        torch_compile_backend=options.backend,
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    result = Trainer(model, arguments, train_dataset=samples).train()
print(f"mean loss {result.training_loss:.6f}")
