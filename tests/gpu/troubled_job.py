"""A small job for a GPU, which gets into the trouble that its arguments name. See job.py.

The allocator's own trace gives each step's peak, whatever has been done to its statistics.
"""

import ctypes
import json
import sys
import time
from itertools import accumulate

import torch
from torch import nn

MIB, WIDTH, ROWS, STEPS = 1 << 20, 1024, 32 * 1024, 8
troubles = set(sys.argv[1:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def take(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def take_outside_torch(mib):
    torch.cuda.empty_cache()
    assert not ctypes.CDLL(None).cudaMalloc(
        ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib * MIB)
    )


def traced_peak(start):
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    signs = {"alloc": 1, "free_requested": -1}
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    return max(accumulate((signs.get(e["action"], 0) * e["size"] for e in events), initial=start))


def loss_at(step):
    x = torch.randn(ROWS, WIDTH, device="cuda")
    if "intruder" in troubles and step == 4:
        x = model[0](x)
        take_outside_torch(1300)
        return model[1:](x).square().mean()
    loss = model(x).square().mean()
    if "extra call" in troubles and step % 3 == 0 < step:
        loss = loss + model(x.flip(0)).square().mean()
    if "penalty" in troubles and step % 3 == 0 < step:
        take(1500)
    return loss


with torch.device("cpu" if "starts on the cpu" in troubles else "cuda"):
    model = nn.Sequential(*(Block() for _ in range(8)))
if "starts on the cpu" in troubles:
    model(torch.randn(2, WIDTH))
    model.cuda()
optimizer, kept = torch.optim.AdamW(model.parameters()), []
how = {"mode": "reduce-overhead"} if "cuda graphs" in troubles else {"backend": "aot_eager"}
for module in [] if "uncompiled" in troubles else model if "blocks" in troubles else [model]:
    module.compile(**how)
if "high record" in troubles:
    take(7000)
if traces := torch.cuda.get_allocator_backend() == "native":
    torch.cuda.memory._record_memory_history(context=None)
for step in range(STEPS):
    start = torch.cuda.memory_allocated()
    if "shares" in troubles and not step:
        loss_at(step).backward()
        time.sleep(20)  # Until the other job has come this far too.
    if "library" in troubles and step == 4:
        take_outside_torch(1000)
    if "growth" in troubles and step >= 3:
        kept.append(take(200))
    loss = loss_at(step)
    if "skips" not in troubles or step % 3 or not step:
        if "retains" in troubles and step % 3 == 0:
            loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if "evaluates" in troubles and step == 3:
        take(4500)
    figures = {"allocated": traced_peak(start) if traces else 0, "step": step}
    figures |= {
        "record": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
    }
    figures["other_record"] = torch.accelerator.max_memory_allocated()
    figures["pools"] = (
        len({s["segment_pool_id"] for s in torch.cuda.memory_snapshot()}) if traces else 1
    )
    if "resets" in troubles:
        torch.cuda.reset_peak_memory_stats()
    print(json.dumps({"step": step} | figures), flush=True)
