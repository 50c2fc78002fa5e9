"""An ordinary `Trainer` script on a pretrained model, with evaluation. See memory_job.py."""

import ctypes
import json
import sys
import tempfile

import peft
import torch
import transformers as hf

take_peak = ctypes.CDLL(None).meter_take_peak
take_peak.restype = ctypes.c_long


class Figures(hf.TrainerCallback):
    def on_log(self, _arguments, _state, _control, logs, **_):
        if "loss" in logs:
            print(json.dumps({"rank": 0, "peak": take_peak(), "loss": logs["loss"]}), flush=True)


hf.set_seed(0)
torch.set_num_threads(1)
model = hf.AutoModelForSequenceClassification.from_pretrained(
    "sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=6 if "lora" in sys.argv else 3
)
for weight in model.parameters():
    weight.data = weight.data.clone()  # The meter does not see a mapped file.
if "lora" in sys.argv:
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
batch = 16 if "lora" in sys.argv else 32
samples = [
    {"input_ids": row, "labels": row[0] % 2} for row in torch.randint(30_000, (8 * batch, 128))
]

with tempfile.TemporaryDirectory() as folder:
    arguments = hf.TrainingArguments(
        folder,
        torch_compile=True,
        torch_compile_backend="aot_eager",
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=4,
        num_train_epochs=1,
        eval_strategy="steps",
        eval_steps=3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    data = {"train_dataset": samples, "eval_dataset": samples[:4]}
    hf.Trainer(model, arguments, callbacks=[Figures], **data).train()
