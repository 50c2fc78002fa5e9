"""Hugging Face's Trainer with gradient checkpointing, accumulation and evaluation."""

import tempfile

import transformers
from models import llama, tokens

rows = [{"input_ids": row, "labels": row} for row in tokens(96)]
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        gradient_checkpointing=True,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=3,
    )
    transformers.Trainer(llama(), arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
