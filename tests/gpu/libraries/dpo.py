"""TRL's DPOTrainer with a frozen reference model, on a shallow model with wide MLPs."""

import tempfile

import datasets
import trl
from models import LENGTH, ON_GPU, WIDTH, llama, tokenizer, tokens

shape = {"num_hidden_layers": 2, "intermediate_size": 24 * WIDTH}
texts = [" ".join(f"w{word}" for word in row) for row in tokens(192).tolist()]
half = len(texts[0].split()) // 2
pairs = {"prompt": [], "chosen": [], "rejected": []}
for first, second in zip(texts[::2], texts[1::2], strict=True):
    pairs["prompt"].append(" ".join(first.split()[:half]))
    pairs["chosen"].append(" " + " ".join(first.split()[half + 1 :]))
    pairs["rejected"].append(" " + " ".join(second.split()[half + 1 :]))
with tempfile.TemporaryDirectory() as folder:
    trl.DPOTrainer(
        llama(**shape),
        llama(**shape),
        trl.DPOConfig(folder, num_train_epochs=1, use_cpu=not ON_GPU, max_length=LENGTH),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=tokenizer(),
    ).train()
