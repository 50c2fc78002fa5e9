"""An ordinary `Trainer` script on a pretrained language model. See memory_job.py."""

import ctypes
import json
import sys
import tempfile

import torch
import transformers as hf

take_peak = ctypes.CDLL(None).meter_take_peak
take_peak.restype = ctypes.c_long


class Figures(hf.TrainerCallback):
    def on_log(self, _arguments, _state, _control, logs, **_):
        if "loss" in logs:
            peak, resident = take_peak(), take_peak()
            figures = {"rank": 0, "peak": peak, "resident": resident, "loss": logs["loss"]}
            print(json.dumps(figures), flush=True)


hf.set_seed(0)
torch.set_num_threads(1)
model = hf.AutoModelForCausalLM.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=2, dtype=torch.float32
)
for weight in model.parameters():
    weight.data = weight.data.clone()  # The meter does not see a mapped file.
backend, batch = sys.argv[1], int(sys.argv[2])
samples = [{"input_ids": row, "labels": row} for row in torch.randint(49_152, (4 * batch, 256))]

with tempfile.TemporaryDirectory() as folder:
    arguments = hf.TrainingArguments(
        folder,
        torch_compile=True,
        torch_compile_backend=backend,
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    hf.Trainer(model, arguments, train_dataset=samples, callbacks=[Figures]).train()
